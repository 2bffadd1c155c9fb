"""`WorkerLink`: the tie between a worker of `num_processes` and the process that calls `fit`."""

from collections.abc import Callable
from dataclasses import dataclass

from skorch.history import History


@dataclass(frozen=True)
class WorkerLink:
    """What the copy of a net in a worker knows of the calling process.

    Attributes
    ----------
    send_history
        Sends the new epochs to the calling process, where the trackers and the plots are.
    has_screen
        Whether the calling process prints to a terminal or a notebook.
    """

    send_history: Callable[[History], None]
    has_screen: bool
