"""Steps in where a model's own `train_step` hands gradients to an optimizer."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._utils.modules import replaced

Gradients = Sequence[torch.Tensor | None]
#: From some weights and their gradients to the gradients that are to be applied.
Combine = Callable[[Sequence[torch.Tensor], Gradients], Gradients]


@contextmanager
def combining(model: keras.Model, combine: Combine) -> Iterator[None]:
    """In a block, pass the gradients of each update by the model's optimizers through `combine`."""
    found = {id(each): each for each in keras.tree.flatten(_optimizer_holders(model))}.values()
    outer = [each for each in found if isinstance(each, keras.Optimizer | torch.optim.Optimizer)]
    inner = {id(getattr(each, "inner_optimizer", None)) for each in outer}
    with ExitStack() as undo:
        for each in (each for each in outer if id(each) not in inner):
            if isinstance(each, keras.Optimizer):
                undo.enter_context(replaced(each, apply=partial(_apply, each, each.apply, combine)))
            else:
                undo.enter_context(each.register_step_pre_hook(partial(_before_step, combine)))
        yield


def _optimizer_holders(model: keras.Model) -> list[object]:
    """Return the attributes of a model that may be optimizers, or lists or dicts of them."""
    attributes = sorted(vars(model).items())
    return [value for name, value in attributes if name not in keras_compat.BASE_ATTRIBUTES]


def _apply(
    optimizer: keras.Optimizer,
    apply: Callable[..., None],
    combine: Combine,
    grads: Gradients,
    trainable_variables: Any = None,
) -> None:
    variables = None if trainable_variables is None else list(trainable_variables)
    weights = [each.value for each in variables or keras_compat.built_on(optimizer)]
    apply(combine(weights, list(grads)), variables)


def _before_step(combine: Combine, optimizer: torch.optim.Optimizer, *_: object) -> None:
    params = [each for group in optimizer.param_groups for each in group["params"]]
    for param, gradient in zip(params, combine(params, [p.grad for p in params]), strict=True):
        param.grad = gradient
