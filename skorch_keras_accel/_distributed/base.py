"""`Strategy`: the interface, which is also how a fit runs in a single process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from skorch.history import History

from .._fit.model import FittedModel
from .._fit.plan import FitPlan, StepOwner
from .._storage.files import read_state
from .._utils.types import Params, Step, StepFunction, T
from .group import Group


@dataclass(eq=False, kw_only=True)
class Strategy:
    """How one fit is spread over processes. The methods stand in the order that a fit calls them.

    In a single process there is nothing to do. A new strategy overrides what it needs, and gets a
    branch in `select.py`.

    Attributes
    ----------
    as_batch
        Takes a batch and `training`, and returns it in the form that the net's step methods take.
    group
        The processes of the fit, if there are several.
    """

    model: FittedModel
    as_batch: Callable[..., Any]
    group: Group | None = None

    def move_to(self, device: torch.device) -> None:
        """Put the model where it is to train."""
        self.model.move_to(device)

    def session(self, seed: int) -> AbstractContextManager[object]:
        """Return the scope of the whole fit, given this process's seed."""
        return nullcontext()

    def synchronize(self, n_past_epochs: int) -> None:
        """Give all processes the first one's weights: at the start, and after `on_train_begin`."""

    def check_same_fit(self, params: Params, data: object, hashable: Callable[..., object]) -> None:
        """Refuse a fit for which the processes were given different parameters or data."""

    def epochs(self) -> AbstractContextManager[object]:
        """Return the scope of all epochs. After it, each process must have the whole model."""
        return nullcontext()

    def before_hook(self, hook: str, plan: FitPlan) -> None:
        """Get ready for the callbacks of a hook, other than those of a batch."""

    def seed_epoch(self, seed: int, epoch: int) -> None:
        """Seed whatever must differ between the processes."""

    def begin_pass(
        self, plan: FitPlan, owner: StepOwner, *, training: bool, is_replayed: bool
    ) -> None:
        """Get ready for the training or the validation batches of an epoch."""

    def batches(self, source: Iterable[Any], training: bool) -> Iterator[Any]:
        """Yield what the loop takes for each batch."""
        return (self.as_batch(batch, training=training) for batch in source)

    def loss_divisor(self, batch: Any) -> float | None:
        """Return what the loss of an item of `batches` is divided by, or None if it is a sum."""
        return self.model.loss_divisor(batch)

    def compute(self, step_fn: StepFunction, batch: Any, ends_window: bool = False) -> Step:
        """Return a step's result for a whole batch. At a window's end, so are the gradients."""
        return step_fn(batch)

    def whole_step(self, step_fn: StepFunction, batch: Any) -> Step:
        """Like `compute`, for a training step in which the model applies its own gradients."""
        return step_fn(batch)

    def end_pass(self) -> None:
        """Finish whatever the batches of a pass have left open."""

    def any_shard(self, found: bool) -> bool:
        """Tell whether something was found in this process's weights, or in any other's shards."""
        return found

    def metrics(self, read: Callable[[], Params]) -> Params:
        """Return the metrics over the rows of all processes, given a function that reads them."""
        return read()

    def end_epoch(self, history: History, stops: bool) -> bool:
        """Tell whether any process stops after this epoch, given whether this one does."""
        return stops

    def from_first(self, topic: str, value: T) -> T:
        """Return the value that the first process has."""
        return value

    def read_checkpoint(self, path: Path | None) -> Params | None:
        """Return the state in the file that the first process names, if it names one."""
        state = None if path is None else read_state(path)
        return self.from_first("a checkpoint", state)

    def check_whole(self) -> None:
        """Raise if the weights cannot be saved or loaded at this moment."""
