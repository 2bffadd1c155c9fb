"""Tasks that can wait in mid-call while others run.

They are greenlets, not threads, so Ctrl-C reaches whichever one runs, and all share one team of
OpenMP threads.
"""

import contextvars
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import sklearn
import torch
from greenlet import getcurrent, greenlet
from joblib import parallel_config

from .._compat import keras as keras_compat
from .._random import scope_depth, share_turn, suspended


class Task(greenlet):
    """A call that runs from `resume` until it ends or calls `wait`."""

    def __init__(self, function: Callable[[], Any]) -> None:
        super().__init__(function)
        self.gr_context = contextvars.copy_context()
        self.result: Any = None
        self.is_closing = False
        #: The seeded blocks that are around the task, and so not its own to step out of.
        self.outer_scopes = 0

    @classmethod
    def current(cls) -> Self | None:
        """Return the task that the calling code is in."""
        task = getcurrent()
        return task if isinstance(task, cls) and not task.is_closing else None

    def resume(self) -> None:
        """Let the task run until it waits or ends. Raise what it raises."""
        self.outer_scopes = scope_depth()
        with _own_settings():
            self.result = self.switch()

    def wait(self) -> None:
        """From inside the task: hand control back until the next `resume`."""
        share_turn()
        with suspended(self.outer_scopes), _own_settings():
            self.parent.switch()

    def cancel(self) -> None:
        """Unwind a task that waits. Its errors on the way must not hide the cause of this."""
        self.is_closing = True
        share_turn()
        with _own_settings(), suppress(Exception):
            self.throw()


@contextmanager
def _own_settings() -> Iterator[None]:
    """Undo what other tasks do meanwhile to the settings of the thread that all share."""
    with (
        warnings.catch_warnings(),
        sklearn.config_context(),
        parallel_config(),
        keras_compat.own_thread_state(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
    ):
        yield
