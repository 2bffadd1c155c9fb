"""From the `criterion`, `optimizer`, `lr` and `metrics` parameters to a compiled model."""

import copy
import math
from numbers import Real
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .optimizer import unwrapped
from .storage import duplicate, freeze, thaw


def recompile(model: Any, auto_scale_loss: bool = False, **changes: Any) -> None:
    """Change part of how a model is compiled, whatever a subclass has made of `compile`."""
    arguments = {"optimizer": None, **keras_compat.compile_arguments(model), **changes}
    keras_compat.forget_compilation(model)
    keras.Model.compile(model, **arguments, auto_scale_loss=auto_scale_loss)


def is_torch_criterion(criterion: Any) -> bool:
    cls = criterion if isinstance(criterion, type) else type(criterion)
    return issubclass(cls, torch.nn.Module) and not issubclass(cls, keras.Layer)


def is_torch_optimizer(optimizer: Any) -> bool:
    cls = getattr(optimizer, "func", optimizer)  # A partial of one counts too.
    return isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)


def make_criterion(criterion: Any, params: dict[str, Any]) -> Any:
    """Return a torch criterion, or a loss in any form that `compile` takes."""
    if isinstance(criterion, type):
        return criterion(**params)
    if is_torch_criterion(criterion):
        criterion = copy.deepcopy(criterion)
    elif not params:
        if (getattr(criterion, "__module__", None) or "").startswith("torch."):
            raise ValueError(
                f"criterion={criterion.__name__} is a torch function, and would be called as Keras "
                "calls a loss: (y_true, y_pred). Pass its torch.nn class instead."
            )
        return criterion
    elif isinstance(criterion, keras.losses.Loss):
        return type(criterion).from_config({**criterion.get_config(), **params})
    elif isinstance(criterion, str):
        return _loss_class(criterion)(**params)
    for name, value in params.items():
        if not (is_torch_criterion(criterion) and hasattr(criterion, name)):
            raise ValueError(
                f"criterion__{name} cannot be applied to {criterion!r}. Pass a loss class that "
                "takes it as criterion."
            )
        setattr(criterion, name, value)
    return criterion


def _loss_class(name: str) -> Any:
    loss = keras.losses.get(name)
    if isinstance(loss, keras.losses.Loss):
        return type(loss)
    wanted = loss.__name__.replace("_", "")
    return next(
        cls
        for key, cls in vars(keras.losses).items()
        if key.lower() == wanted and isinstance(cls, type)
    )


def flat_losses(criterion: Any) -> list[Any]:
    """Return each loss of a criterion, with names looked up."""
    losses = [each for each in keras.tree.flatten(criterion) if each is not None]
    by_shape = ("ce", "crossentropy")  # Keras picks one of three once it sees the shapes.
    return [
        keras.losses.get(x) if isinstance(x, str) and x.lower() not in by_shape else x
        for x in losses
    ]


def check_rate(rate: Any) -> Any:
    if callable(rate):
        return rate
    if not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
        raise ValueError(f"lr must be a non-negative number or a Keras schedule, got {rate!r}.")
    return float(rate)


def make_optimizer(optimizer: Any, params: dict[str, Any], model: Any) -> Any:
    """Return a new Keras optimizer from a name, class or instance, with `params` applied."""
    if "param_groups" in params:
        raise ValueError(
            "optimizer__param_groups needs a torch optimizer. With Keras's, give each group of "
            "weights its own optimizer in a keras.optimizers.MultiOptimizer."
        )
    if "learning_rate" in params:
        params["learning_rate"] = check_rate(params["learning_rate"])
    if isinstance(optimizer, str):
        optimizer = type(keras.optimizers.get(optimizer))
    if isinstance(optimizer, keras.optimizers.Optimizer):
        if params and keras_compat.is_multi(unwrapped(optimizer)):
            name = next(iter(params))
            raise ValueError(
                f"{'lr' if name == 'learning_rate' else f'optimizer__{name}'} cannot be applied to "
                "a MultiOptimizer. Set it on each of the optimizers in it."
            )
        stored = freeze(optimizer, model)
        stored["config"].get("inner_optimizer", stored)["config"].update(params)
        return thaw(stored, model)
    made = optimizer(**params) if callable(optimizer) else None
    if not isinstance(made, keras.optimizers.Optimizer):
        raise TypeError(
            "optimizer must be a Keras optimizer's name, class or instance, or a torch optimizer "
            f"class, got {optimizer!r}."
        )
    return duplicate(made, model) if keras_compat.is_multi(made) else made


def make_metrics(metrics: Any) -> Any:
    """Return metrics for `compile`, with no state shared with the user's objects."""
    if metrics is None:
        return None
    metrics = metrics if isinstance(metrics, list | tuple | dict) else [metrics]
    return keras.tree.map_structure(lambda m: m() if isinstance(m, type) else duplicate(m), metrics)
