"""Intercepts the gradients that a model's own `train_step` hands to its optimizers.

That is the only point at which several processes can combine the gradients of such a step.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any

import keras
import torch

from .._compat import keras_optimizers
from .._utils.modules import replaced
from .model_optimizers import optimizers_of

Gradients = Sequence[torch.Tensor | None]
#: Takes some weights and their gradients, and returns the gradients that are to be applied.
Combine = Callable[[Sequence[torch.Tensor], Gradients], Gradients]


@contextmanager
def combining(model: keras.Model, combine: Combine) -> Iterator[None]:
    """In a block, pass the gradients of each update by the model's optimizers through `combine`."""
    with ExitStack() as stack:
        for optimizer in _outermost_optimizers(model):
            if isinstance(optimizer, keras.Optimizer):
                stack.enter_context(_combining_in_keras(optimizer, combine))
            else:
                stack.enter_context(_combining_in_torch(optimizer, combine))
        yield


def _outermost_optimizers(model: keras.Model) -> list[Any]:
    """Leave out an optimizer that another one wraps, or its gradients would be combined twice."""
    optimizers = optimizers_of(model)
    wrapped_ids = {id(getattr(optimizer, "inner_optimizer", None)) for optimizer in optimizers}
    return [optimizer for optimizer in optimizers if id(optimizer) not in wrapped_ids]


def _combining_in_keras(
    optimizer: keras.Optimizer, combine: Combine
) -> AbstractContextManager[object]:
    original_apply = optimizer.apply

    def apply(grads: Gradients, trainable_variables: Any = None) -> None:
        variables = None if trainable_variables is None else list(trainable_variables)
        weights = [variable.value for variable in variables or keras_optimizers.built_on(optimizer)]
        original_apply(combine(weights, list(grads)), variables)

    return replaced(optimizer, apply=apply)


def _combining_in_torch(
    optimizer: torch.optim.Optimizer, combine: Combine
) -> AbstractContextManager[object]:
    def before_step(*_: object) -> None:
        params = [param for group in optimizer.param_groups for param in group["params"]]
        gradients = combine(params, [param.grad for param in params])
        for param, gradient in zip(params, gradients, strict=True):
            param.grad = gradient

    return optimizer.register_step_pre_hook(before_step)
