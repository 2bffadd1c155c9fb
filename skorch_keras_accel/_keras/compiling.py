"""Turns the `criterion`, `optimizer`, `lr` and `metrics` parameters into a compiled model."""

import copy
import math
from numbers import Real
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat import keras_optimizers
from .._storage.keras_model.serialization import deserialize, duplicate, serialize
from .._utils.types import Params
from .optimizer import unwrapped


def recompile(model: keras.Model, auto_scale_loss: bool = False, **changes: object) -> None:
    """Change some of a model's `compile` arguments, bypassing any override of `compile`."""
    arguments = {"optimizer": None, **keras_compat.compile_arguments(model), **changes}
    keras_compat.forget_compilation(model)
    keras.Model.compile(model, **arguments, auto_scale_loss=auto_scale_loss)
    keras_compat.mark_compilation(model)


# The criterion


def is_torch_criterion(criterion: object) -> bool:
    """Tell whether a criterion is a torch module, or a class of them, and not one of Keras's."""
    cls = criterion if isinstance(criterion, type) else type(criterion)
    return issubclass(cls, torch.nn.Module) and not issubclass(cls, keras.Layer)


def make_criterion(criterion: Any, params: Params) -> Any:
    """Return a torch criterion, or a loss in any form that `compile` takes.

    `params` holds the `criterion__` parameters.
    """
    if isinstance(criterion, type):
        return criterion(**params)
    if is_torch_criterion(criterion):
        return _copy_torch_criterion(criterion, params)

    if not params:
        _refuse_torch_function(criterion)
        return criterion

    if isinstance(criterion, keras.losses.Loss):
        return type(criterion).from_config({**criterion.get_config(), **params})
    if isinstance(criterion, str):
        return _loss_class(criterion)(**params)
    raise _inapplicable_parameter(criterion, name=next(iter(params)))


def _copy_torch_criterion(criterion: torch.nn.Module, params: Params) -> torch.nn.Module:
    copied = copy.deepcopy(criterion)
    for name, value in params.items():
        if not hasattr(copied, name):
            raise _inapplicable_parameter(copied, name=name)
        setattr(copied, name, value)
    return copied


def _inapplicable_parameter(criterion: object, name: str) -> ValueError:
    return ValueError(
        f"criterion__{name} cannot be applied to {criterion!r}. Pass a loss class that "
        "takes it as criterion."
    )


def _refuse_torch_function(criterion: Any) -> None:
    module_name = getattr(criterion, "__module__", None) or ""
    if module_name.startswith("torch."):
        raise ValueError(
            f"criterion={criterion.__name__} is a torch function, and would be called as Keras "
            "calls a loss: (y_true, y_pred). Pass its torch.nn class instead."
        )


def _loss_class(name: str) -> type[keras.Loss]:
    """Return the Loss class for a name, also where Keras resolves the name to a function."""
    loss = keras.losses.get(name)
    if isinstance(loss, keras.losses.Loss):
        return type(loss)

    # The class of the function `mean_squared_error` is `MeanSquaredError`.
    classes = {
        class_name.lower(): member
        for class_name, member in vars(keras.losses).items()
        if isinstance(member, type)
    }
    return classes[loss.__name__.replace("_", "")]


def is_any_crossentropy(loss: object) -> bool:
    """Tell whether a loss is a name for which Keras picks a cross-entropy once it sees shapes."""
    return isinstance(loss, str) and loss.lower() in ("ce", "crossentropy")


def flat_losses(criterion: object) -> list[Any]:
    """Return the losses of a possibly nested criterion as a list, with names resolved."""
    losses = []
    for loss in keras.tree.flatten(criterion):
        if isinstance(loss, str) and not is_any_crossentropy(loss):
            losses.append(keras.losses.get(loss))
        elif loss is not None:
            losses.append(loss)
    return losses


# The optimizer


def is_torch_optimizer(optimizer: object) -> bool:
    """Tell whether the `optimizer` parameter is a torch optimizer's class, or a partial of one."""
    cls = getattr(optimizer, "func", optimizer)
    return isinstance(cls, type) and issubclass(cls, torch.optim.Optimizer)


def make_optimizer(optimizer: object, params: Params, model: keras.Model) -> keras.Optimizer:
    """Return a new Keras optimizer from a name, class or instance, with `params` applied."""
    if "param_groups" in params:
        raise ValueError(
            "optimizer__param_groups needs a torch optimizer. With Keras's, give each group of "
            "weights its own optimizer in a keras.optimizers.MultiOptimizer."
        )
    if "learning_rate" in params:
        params = {**params, "learning_rate": _checked_learning_rate(params["learning_rate"])}

    if isinstance(optimizer, keras.optimizers.Optimizer):
        return _copy_optimizer(optimizer, params, model)

    if isinstance(optimizer, str):
        optimizer = type(keras.optimizers.get(optimizer))
    made = optimizer(**params) if callable(optimizer) else None
    if not isinstance(made, keras.optimizers.Optimizer):
        raise TypeError(
            "optimizer must be a Keras optimizer's name, class or instance, or a torch optimizer "
            f"class, got {optimizer!r}."
        )
    if keras_optimizers.is_multi(made):  # The optimizers inside it may be the user's own objects.
        return duplicate(made, model)
    return made


def _checked_learning_rate(rate: object) -> object:
    """Return a schedule as it is, and a number as the Python float that Keras insists on."""
    if callable(rate):
        return rate
    if not isinstance(rate, Real) or not 0 <= float(rate) < math.inf:
        raise ValueError(f"lr must be a non-negative number or a Keras schedule, got {rate!r}.")
    return float(rate)


def _copy_optimizer(
    optimizer: keras.Optimizer, params: Params, model: keras.Model
) -> keras.Optimizer:
    if params and keras_optimizers.is_multi(unwrapped(optimizer)):
        name = next(iter(params))
        net_parameter = "lr" if name == "learning_rate" else f"optimizer__{name}"
        raise ValueError(
            f"{net_parameter} cannot be applied to a MultiOptimizer. Set it on each of the "
            "optimizers in it."
        )

    serialized = serialize(optimizer, model)
    # The parameters are meant for the optimizer inside a `LossScaleOptimizer`, if this is one.
    innermost = serialized["config"].get("inner_optimizer", serialized)
    innermost["config"].update(params)
    return deserialize(serialized, model)


# The metrics


def make_metrics(metrics: object) -> Any:
    """Return metrics for `compile`, with no state shared with the user's objects."""
    if metrics is None:
        return None
    if not isinstance(metrics, list | tuple | dict):
        metrics = [metrics]
    return keras.tree.map_structure(_make_metric, metrics)


def _make_metric(metric: object) -> object:
    return metric() if isinstance(metric, type) else duplicate(metric)
