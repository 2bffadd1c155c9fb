"""The two small records that change as a net is used: one for the net, one for each fit."""

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass, field

import torch

from .._utils.types import Params
from .accumulation import Window
from .epoch_bar import EpochBar


@dataclass
class NetState:
    """What a net remembers between calls, beside its public attributes.

    Attributes
    ----------
    seed
        The seed that was drawn when the net was initialized. A numeric `random_state` wins over it.
    placed_on
        The device that the modules are known to be on.
    accelerator_defaults
        The settings of an accelerator that the net has left behind in a pickle.
    callback_states
        The states that callbacks get back after `on_train_begin`, which resets them.
    has_trained
        Whether the latest call has made an update, which a rollback must then keep.
    relay
        In a worker, this sends the history to the calling process, where trackers and plots are.
    has_screen
        In a worker, whether the calling process prints to a terminal or a notebook.
    undo_loading
        While `load_params` runs, this puts back the parts that it has begun to load.
    """

    seed: int | None = None
    placed_on: torch.device | None = None
    accelerator_defaults: Params = field(default_factory=dict)
    callback_states: dict[str, Params] = field(default_factory=dict)
    has_trained: bool = False
    relay: Callable[[list[Params]], None] | None = None
    has_screen: bool = False
    undo_loading: ExitStack | None = None


@dataclass
class Progress:
    """Where one fit stands.

    Attributes
    ----------
    epochs, resumed_epochs
        How many epochs it was asked for, and how many of them an earlier run has already done.
    window
        The accumulation window of the step that is running.
    updated
        Whether the last training batch ended in an update: not in mid-window, not on overflow.
    checks_steps
        Whether each step's loss and gradient are read and checked before its update.
    stopping
        Whether a callback has set the model's `stop_training`.
    bar
        The progress bar of the running epoch, if anybody would see it.
    interrupt
        A Ctrl-C to raise again once the callbacks have finished.
    """

    epochs: int
    resumed_epochs: int = 0
    window: Window | None = None
    updated: bool = True
    checks_steps: bool = True
    n_updates: int = 0
    stopping: bool = False
    bar: EpochBar | None = None
    interrupt: KeyboardInterrupt | None = None

    def close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None
