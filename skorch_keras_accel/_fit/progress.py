"""`Progress`: where one fit stands."""

from dataclasses import dataclass

from .accumulation import Window
from .epoch_bar import EpochBar


@dataclass
class Progress:
    """The part of a running fit that changes from step to step.

    Attributes
    ----------
    epochs, resumed_epochs
        How many epochs the fit was asked for, and how many of them an earlier run has already done.
    epoch, last_epoch
        The numbers in the history of the running epoch, and of the last one that is planned.
    seed
        The seed from which, with its number, each epoch's random stream is made.
    window
        The accumulation window of the step that is running.
    updated
        Whether the last training batch ended in an update: not in mid-window, not on overflow.
    checks_steps
        Whether each step's loss and gradient are read and checked before its update.
    weights_are_lost
        Whether the shards of the weights could not be gathered, so that the updates are gone.
    stopping
        Whether a callback has set the model's `stop_training`.
    bar
        The progress bar of the running epoch, if anybody would see it.
    interrupt
        A Ctrl-C to raise again once the callbacks have finished.
    """

    epochs: int
    resumed_epochs: int = 0
    epoch: int = 0
    last_epoch: int = 0
    seed: int = 0
    window: Window | None = None
    updated: bool = True
    checks_steps: bool = True
    n_updates: int = 0
    weights_are_lost: bool = False
    stopping: bool = False
    bar: EpochBar | None = None
    interrupt: KeyboardInterrupt | None = None

    def close_bar(self) -> None:
        if self.bar is not None:
            self.bar.close()
            self.bar = None
