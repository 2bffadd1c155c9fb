"""The net's overridable methods, as the plain callables that the parts of a fit are given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from skorch.history import History

from .._utils.types import StepFunction

Closure = Callable[[], torch.Tensor]


@dataclass(frozen=True)
class ForwardMethods:
    """The methods with which an engine computes a batch's output and loss."""

    set_training: Callable[[bool], None]
    infer: Callable[..., Any]
    get_loss: Callable[..., torch.Tensor]
    evaluation_step: Callable[..., Any]


@dataclass(frozen=True)
class LoopMethods:
    """The methods with which the loop makes updates and reports them.

    Attributes
    ----------
    history
        Returns the net's history, which a callback may replace.
    as_batch
        Takes a batch and `training`, and returns it in the form that the step methods take.
    show_outputs
        Takes a batch, `training` and the model's output, and gives them to the callbacks that
        only collect outputs. Steps that run without hooks between them use it afterwards.
    overrides_step_single
        Tells whether the user has replaced `train_step_single`. A callback may do that between two
        batches, so the plan cannot say.
    """

    history: Callable[[], History]
    as_batch: Callable[..., Any]
    notify: Callable[..., None]
    show_outputs: Callable[..., None]
    train_step_single: StepFunction
    validation_step: StepFunction
    overrides_step_single: Callable[[], bool]
    get_train_step_accumulator: Callable[[], Any]
    get_all_learnable_params: Callable[[], Iterator[tuple[str, torch.Tensor]]]
    step_optimizers: Callable[[Closure | None], None]
    zero_grad: Callable[[], None]


def method_of(owner: object, name: str) -> Callable[..., Any]:
    """Return a function that looks a method up on each call, since a callback may replace it."""
    return lambda *args, **kwargs: getattr(owner, name)(*args, **kwargs)
