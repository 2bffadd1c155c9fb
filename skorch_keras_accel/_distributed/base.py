"""`Strategy`: the interface, which is also how a fit runs in a single process."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from .._fit.adapter import ModelAdapter
from .._fit.setup import FitSetup
from .._utils.types import Params, Step, StepFunction, T


class Strategy:
    """How one fit is spread over processes. The methods stand in the order that a fit calls them.

    In a single process there is nothing to do. A new strategy overrides what it needs, and gets a
    line in `select.py`.
    """

    #: Whether other processes take part, and whether each holds only a part of the weights.
    is_distributed = False
    is_sharded = False
    #: Whether the model that trains has gone through `accelerator.prepare`.
    is_prepared = False

    def __init__(self, setup: FitSetup[ModelAdapter]) -> None:
        self.setup, self.adapter = setup, setup.adapter

    def move_to(self, device: torch.device) -> None:
        """Put the model where it is to train."""
        self.adapter.move_to(device)

    def session(self, seed: int) -> AbstractContextManager[object]:
        """Return the scope of the whole fit, given this process's seed."""
        return nullcontext()

    def check_same_fit(self, data: object) -> None:
        """Refuse a fit for which the processes were given different data or parameters."""

    def begin_training(self) -> None:
        """Called after `on_train_begin`, in which a callback may have loaded other weights."""

    def epochs(self) -> AbstractContextManager[object]:
        """Return the scope of all epochs. After it, each process must have the whole model."""
        return nullcontext()

    def before_hook(self, hook: str) -> None:
        """Called before the callbacks of an event, other than those of a batch."""

    def seed_epoch(self, seed: int, epoch: int) -> None:
        """Seed whatever must differ between the processes."""

    def why_not_traced(self) -> str | None:
        """Return what this strategy needs an eager step for, if anything."""
        return None

    def begin_pass(self, training: bool, is_stock: bool, is_recorded: bool) -> None:
        """Called before the training batches of an epoch, and before its validation batches.

        `is_stock` tells that no code of the user's gets a batch before `compute` does.
        """

    def batches(self, source: Iterable[Any], training: bool) -> Iterator[Any]:
        """Yield what the loop takes for each batch."""
        return (self.adapter.as_batch(batch, training) for batch in source)

    def loss_divisor(self, batch: Any) -> float | None:
        """Return what the loss of one of those is divided by, or None if it is a sum."""
        return self.adapter.loss_divisor(batch)

    def compute(self, step_fn: StepFunction, batch: Any, ends_window: bool = False) -> Step:
        """Return a step's result for a whole batch. At a window's end, so are the gradients."""
        return step_fn(batch)

    def whole_step(self, step_fn: StepFunction, batch: Any) -> Step:
        """Like `compute`, for a training step in which the model applies its own gradients."""
        return step_fn(batch)

    def end_pass(self) -> None:
        """Called after the last batch of a pass."""

    def any_shard(self, found: bool) -> bool:
        """Tell whether something was found in this process's weights, or in any other's shards."""
        return found

    def metrics(self, read: Callable[[], Params]) -> Params:
        """Return the metrics over the rows of all processes, given a function that reads them."""
        return read()

    def end_epoch(self, stops: bool) -> bool:
        """Tell whether any process stops after this epoch, given whether this one does."""
        return stops

    def from_first(self, topic: str, value: T) -> T:
        """Return the value that the first process has."""
        return value

    def check_whole(self) -> None:
        """Raise if the weights cannot be saved or loaded at this moment."""
