"""Turns the `criterion`, `optimizer`, `lr` and `metrics` parameters into a compiled model."""

import copy
import math
from numbers import Real
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._storage.keras_model.serialization import deserialize, duplicate, serialize
from .._utils.types import Params
from .optimizer import unwrapped


def recompile(model: keras.Model, auto_scale_loss: bool = False, **changes: object) -> None:
    """Change some of a model's `compile` arguments, bypassing any override of `compile`."""
    arguments = {"optimizer": None, **keras_compat.compile_arguments(model), **changes}
    keras_compat.forget_compilation(model)
    keras.Model.compile(model, **arguments, auto_scale_loss=auto_scale_loss)
    keras_compat.mark_compilation(model)


def is_torch_criterion(criterion: object) -> bool:
    cls = criterion if isinstance(criterion, type) else type(criterion)
    return issubclass(cls, torch.nn.Module) and not issubclass(cls, keras.Layer)


def is_torch_optimizer(optimizer: object) -> bool:
    cls = getattr(optimizer, "func", optimizer)  # A partial of one counts too.
    return isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)


def make_criterion(criterion: Any, params: Params) -> Any:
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


def _loss_class(name: str) -> type[keras.Loss]:
    """Return the Loss class for a name, also where Keras resolves the name to a function."""
    loss = keras.losses.get(name)
    if isinstance(loss, keras.losses.Loss):
        return type(loss)
    wanted = loss.__name__.replace("_", "")
    members = vars(keras.losses).items()
    return next(cls for key, cls in members if key.lower() == wanted and isinstance(cls, type))


def flat_losses(criterion: object) -> list[Any]:
    """Return the losses of a possibly nested criterion as a list, with names resolved."""
    losses = [each for each in keras.tree.flatten(criterion) if each is not None]
    by_shape = ("ce", "crossentropy")  # Keras picks one of three once it sees the shapes.
    return [
        keras.losses.get(x) if isinstance(x, str) and x.lower() not in by_shape else x
        for x in losses
    ]


def make_optimizer(optimizer: object, params: Params, model: keras.Model) -> keras.Optimizer:
    """Return a new Keras optimizer from a name, class or instance, with `params` applied."""
    if "param_groups" in params:
        raise ValueError(
            "optimizer__param_groups needs a torch optimizer. With Keras's, give each group of "
            "weights its own optimizer in a keras.optimizers.MultiOptimizer."
        )
    if "learning_rate" in params and not callable(rate := params["learning_rate"]):
        if not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
            raise ValueError(f"lr must be a non-negative number or a Keras schedule, got {rate!r}.")
        params["learning_rate"] = float(rate)
    if isinstance(optimizer, str):
        optimizer = type(keras.optimizers.get(optimizer))
    if isinstance(optimizer, keras.optimizers.Optimizer):
        if params and keras_compat.is_multi(unwrapped(optimizer)):
            name = next(iter(params))
            raise ValueError(
                f"{'lr' if name == 'learning_rate' else f'optimizer__{name}'} cannot be applied to "
                "a MultiOptimizer. Set it on each of the optimizers in it."
            )
        stored = serialize(optimizer, model)
        stored["config"].get("inner_optimizer", stored)["config"].update(params)
        return deserialize(stored, model)
    made = optimizer(**params) if callable(optimizer) else None
    if not isinstance(made, keras.optimizers.Optimizer):
        raise TypeError(
            "optimizer must be a Keras optimizer's name, class or instance, or a torch optimizer "
            f"class, got {optimizer!r}."
        )
    return duplicate(made, model) if keras_compat.is_multi(made) else made


def make_metrics(metrics: object) -> Any:
    """Return metrics for `compile`, with no state shared with the user's objects."""
    if metrics is None:
        return None
    metrics = metrics if isinstance(metrics, list | tuple | dict) else [metrics]
    return keras.tree.map_structure(lambda m: m() if isinstance(m, type) else duplicate(m), metrics)
