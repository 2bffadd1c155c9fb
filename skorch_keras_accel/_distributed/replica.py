"""`Replica`: what a strategy must do differently for a torch module and for a Keras model."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any, ClassVar

import torch
from torch.nn.parameter import is_lazy

from .._fit.model import FittedModel
from .._utils.torch_settings import adopt_torch_settings, torch_settings
from .._utils.types import Params, Tensors
from .group import Group

#: Takes attributes of the net by name, and returns a scope in which the net has those instead.
StandIn = Callable[..., AbstractContextManager[object]]


class Replica:
    """One process's copy of a model of torch modules. `KerasReplica` is that of a Keras model."""

    #: Whether the model's `loss_divisor` reads only the y of a batch, and the length of its X.
    divisor_depends_only_on_y: ClassVar[bool] = True
    #: Whether the model's layers can add terms to the loss.
    can_add_losses: ClassVar[bool] = False

    def __init__(self, model: FittedModel) -> None:
        self.model = model

    def check_shareable(self) -> None:
        """Refuse a model that cannot train on several processes."""
        if any(map(is_lazy, [*self.model.learnable(), *self.model.buffers()])):
            raise ValueError(
                "A lazy module cannot train on several processes, as each would draw its own "
                "weights. Give it its sizes."
            )

    def process_settings(self) -> list[Callable[[], object]]:
        """Return functions that give a new process the global settings of this one."""
        return [partial(adopt_torch_settings, torch_settings())]

    def after_broadcast(self) -> None:
        """Catch up with tensors that have been overwritten with those of the first process."""

    def all_modules(self) -> list[torch.nn.Module]:
        """Return the modules that hold all torch layers, also those inside a Keras model."""
        return self.model.torch_modules()

    def own_randomness(self, data_parallel_rank: int) -> AbstractContextManager[object]:
        """Return a scope in which seeded layers draw differently for each part of a batch."""
        return nullcontext()

    def using_moments(self, moments: Callable[..., Tensors]) -> AbstractContextManager[object]:
        """Return a scope in which batch norms that are not torch's take their statistics so."""
        return nullcontext()

    def combining_updates(self, combine: Callable[..., Any]) -> AbstractContextManager[object]:
        """Return a scope in which the gradients of the model's own updates go through `combine`."""
        return nullcontext()

    def penalty(self) -> float:
        """Return the part of the last step's loss that is not a sum over its rows."""
        return 0.0

    def added_loss(self) -> float:
        """Return the part of `penalty` that the last eager step has computed from its rows."""
        return 0.0

    def begin_pass(self, training: bool) -> None:
        """Get ready for a pass whose batches are shared among processes."""

    def watches_next_step(self) -> bool:
        """Tell whether `measuring` must see the model's Python run in the next step."""
        return False

    def measuring(self, group: Group, row_share: float) -> AbstractContextManager[object]:
        """Return the scope of a step, after which the processes' metrics must add up."""
        return nullcontext()

    def read_metrics_from(self, totals: Tensors, read: Callable[[], Params]) -> Params:
        """Call `read` as if the model's metrics had other sums."""
        return read()

    # A copy that accelerate has prepared

    def as_module(self, mode: str) -> torch.nn.Module:
        """Return one torch module that has all trained weights, for a mode of accelerate."""
        return self.model.module

    def using_copy(
        self, prepared: torch.nn.Module, stand_in: StandIn
    ) -> AbstractContextManager[object]:
        """Return a scope in which the net computes with a prepared copy of `as_module`."""
        return stand_in(module_=prepared)
