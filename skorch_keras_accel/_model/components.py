"""Builds the model, loss and optimizer of a Keras net from its parameters, and updates them."""

import math
import os
from typing import Any

import keras
import numpy as np
import torch
from skorch import NeuralNet
from skorch.callbacks import LRScheduler

from .._compat import keras as keras_compat
from .._keras import compiling, constants, layer_state, offload, probe, variables
from .._keras.building import build_model
from .._keras.optimizer import KerasOptimizer, unwrapped
from .._utils.devices import resolved
from .._utils.files import PathLike
from .._utils.seeding import seeded
from .._utils.types import Params
from .adapter import KerasAdapter

#: The component of a fitted net that a parameter outdates.
COMPONENT_OF = {name: name for name in ("module", "criterion", "optimizer", "callbacks")}
COMPONENT_OF |= {"metrics": "criterion", "lr": "optimizer"}
#: Parameters that a Keras optimizer takes up in mid-training, as its attributes of that name.
LIVE_OPTIONS = {"beta_1", "beta_2", "epsilon", "rho", "weight_decay"}


def load_trained(source: keras.Model | PathLike, max_memory: Any, folder: PathLike | None) -> Any:
    """Return the model that `from_keras` is given, or that its file holds."""
    with seeded(0), keras.device("cpu"), keras_compat.without_distribution(), constants.adopting():
        if max_memory is not None or folder is not None:
            source = offload.load(source, max_memory, folder)
        elif isinstance(source, str | os.PathLike):
            source = keras.saving.load_model(source)
    if not isinstance(source, keras.Model) or not source.built:
        raise TypeError(f"from_keras needs a built keras.Model or its file, got {source!r}.")
    return source


def make_module(adapter: KerasAdapter) -> keras.Model:
    net, state = adapter.net, adapter.model_state
    shapes, given = state.targets.shapes() | state.inputs.shapes(), net.get_params_for("module")
    if hasattr(net, "n_features_in_"):
        shapes["n_features_in"] = net.n_features_in_
    try:
        model, state.recipe = build_model(net.module, given, shapes)
    except (AttributeError, TypeError) as error:
        # A build function that takes `input_shape` for a dict gets an input for each column.
        if not hasattr(net, "feature_names_in_") or not isinstance(shapes["input_shape"], tuple):
            raise
        shapes["input_shape"] = dict.fromkeys(net.feature_names_in_.tolist(), (1,))
        try:
            model, state.recipe = build_model(net.module, given, shapes)
        except Exception:
            raise error from error.__cause__
    return model


def examine_module(adapter: KerasAdapter) -> tuple[Any, Any]:
    """Take note of what a new model is like. Return made-up rows and its output for them.

    The output is None for a model that has a `train_step` but no `call`.
    """
    model, state = adapter.model, adapter.model_state
    state.inputs = state.inputs.bound_to(model, list(getattr(adapter.net, "feature_names_in_", ())))
    probe.create_variables(model, state.inputs.described())
    state.compiled_with = keras_compat.compile_arguments(model)
    state.n_learnable = len(variables.learnable(model))
    state.initial_numbers = layer_state.numbers(model)
    x = state.inputs.example(model)
    has_output = adapter.has_own("call") or not adapter.has_own("train_step")
    y_pred = probe.trial(model, x) if has_output else None
    state.masks_output, state.is_new = bool(probe.masks(y_pred)), True
    return x, y_pred


def make_criterion(adapter: KerasAdapter) -> object:
    """Choose the loss and the metrics, and compile the model with them."""
    net, model, state = adapter.net, adapter.model, adapter.model_state
    targets, compiled = state.targets, state.compiled_with
    chosen = net.criterion if net.criterion is not None else compiled.get("loss")
    if chosen is None:
        chosen = targets.default_loss(state.inputs.float_dtype)
    has_own_loss = adapter.has_own("compute_loss")
    needs_none = has_own_loss or adapter.has_own("train_step")
    if chosen is None and not needs_none and getattr(targets, "like", None) is not None:
        raise ValueError("There is no loss to compare the output with y. Set criterion.")
    if (criterion := compiling.make_criterion(chosen, net.get_params_for("criterion"))) is not None:
        targets.adapt(criterion)
    if (is_torch := compiling.is_torch_criterion(criterion)) and has_own_loss:
        raise ValueError(
            f"{type(model).__name__} has its own compute_loss, which cannot reach a torch "
            "criterion. Use a Keras loss."
        )
    # `metrics` replaces all that were compiled, the weighted ones too.
    given = compiled if net.metrics is None else {"metrics": net.metrics}
    metrics = {k: compiling.make_metrics(given.get(k)) for k in ("metrics", "weighted_metrics")}
    targets.adapt_to_metrics(list(metrics.values()))
    compiling.recompile(model, loss=None if is_torch else criterion, **metrics)
    return criterion


def make_optimizer(adapter: KerasAdapter) -> torch.optim.Optimizer:
    """Choose the optimizer, and compile the model with it if it is one of Keras's."""
    net, model = adapter.net, adapter.model
    if compiling.is_torch_optimizer(net.optimizer):
        args, params = net.get_params_for_optimizer("optimizer", net.get_all_learnable_params())
        optimizer = net.optimizer(*args, **_with_rate(params, net.lr, "lr"))
        compiling.recompile(model, optimizer=None)
        return optimizer
    if adapter.torch_params():
        raise ValueError(
            "A Keras optimizer cannot train the parameters of a torch criterion or module. "
            "Use a torch optimizer."
        )
    params = _with_rate(net.get_params_for("optimizer"), net.lr, "learning_rate")
    compiled = adapter.model_state.compiled_with.get("optimizer")
    chosen = next(x for x in (net.optimizer, compiled, keras.optimizers.Adam) if x is not None)
    optimizer = compiling.make_optimizer(chosen, params, model)
    compiling.recompile(model, optimizer=optimizer, auto_scale_loss=True)
    return KerasOptimizer(model)


def _with_rate(params: Params, lr: object, name: str) -> Params:
    """Give the learning rate the name that the optimizer has for it, if any was chosen."""
    rates = [params.pop("learning_rate", None), params.pop("lr", None), lr]
    rate = next((each for each in rates if each is not None), None)
    return params if rate is None else {**params, name: rate}


def finish_training(model: keras.Model) -> None:
    """Do what Keras does at the end of a fit: with `use_ema`, take on the averaged weights."""
    optimizer = unwrapped(model.optimizer)
    if optimizer is not None and (trained := keras_compat.built_on(optimizer)):
        optimizer.finalize_variable_values(trained)


# Changes to a fitted net


def set_params(adapter: KerasAdapter, params: Params, in_fit: bool) -> None:
    """Store parameters, and note which built components they outdate."""
    net, outdated = adapter.net, set()
    if net.initialized_ and params.get("device") is not None:
        adapter.move_to(resolved(params["device"]))
        adapter.move_training_state()
        adapter.state.placed_on = None
    for name, value in params.items():
        component, before = COMPONENT_OF.get(name.partition("__")[0]), vars(net).get(name, net)
        is_simple = isinstance(before, str | int | float) and type(before) is type(value)
        is_same = before is value or (is_simple and before == value)
        if component == "module" and in_fit and not is_same:
            raise ValueError(f"{name} cannot be changed in the middle of a fit.")
        if net.initialized_ and component and not _set_live(adapter, name, value) and not is_same:
            outdated.add(component)
        vars(net)[name] = value
    adapter.model_state.outdated |= outdated


def check_schedules(net: NeuralNet) -> None:
    schedulers = (getattr(each, "lr_scheduler_", None) for _, each in net.callbacks_)
    if any(each and each.optimizer is not net.optimizer_ for each in schedulers):
        raise ValueError(
            "The optimizer was replaced in the middle of a fit, but LRScheduler drives the old "
            "one. Replace it between calls to partial_fit."
        )


def _set_live(adapter: KerasAdapter, name: str, value: Any) -> bool:
    """Apply a parameter to the built component as it stands, and tell whether that was possible."""
    optimizer, (prefix, _, option) = adapter.net.optimizer_, name.partition("__")
    if prefix == "callbacks" and "__" in option:
        callback, _, key = option.partition("__")
        found = dict(adapter.net.callbacks_).get(callback)
        if found is None or isinstance(found, LRScheduler) or isinstance(value, str):
            return False
        found.set_params(**{key: value})
        return True
    option = "lr" if name in ("lr", "optimizer__learning_rate") else option
    is_numeric = isinstance(value, float | int | np.floating | tuple)
    if prefix not in ("lr", "optimizer") or not is_numeric:
        return False
    if not isinstance(optimizer, KerasOptimizer):
        for group in optimizer.param_groups if option in optimizer.defaults else ():
            group[option] = value
        return option in optimizer.defaults
    if keras_compat.is_multi(optimizer.inner):
        return False
    rate = keras_compat.learning_rate_source(optimizer.inner)
    if option == "lr" and isinstance(rate, keras.Variable) and 0 <= value < math.inf:
        optimizer.param_groups[0]["lr"] = value
    elif option in LIVE_OPTIONS and hasattr(optimizer.inner, option):
        setattr(optimizer.inner, option, value)
    else:
        return False
    return True


def follow_model(adapter: KerasAdapter) -> bool:
    """Catch up with what the user has done to the model itself. Tell whether they compiled it."""
    net, model, state = adapter.net, adapter.model, adapter.model_state
    learnable = list(variables.learnable(model).values())  # `enable_lora`, for one, adds some.
    if state.n_learnable != len(learnable) and isinstance(net.optimizer_, KerasOptimizer):
        net.optimizer_.track(learnable)
    elif state.n_learnable != len(learnable):
        state.outdated |= {"optimizer"}
    state.n_learnable = len(learnable)
    if model.optimizer in (None, getattr(net.optimizer_, "optimizer", None)):
        return False
    if model.loss is not None:
        state.targets.adapt(model.loss)
        net.criterion_ = model.loss
    state.targets.adapt_to_metrics(keras_compat.compile_arguments(model)["metrics"])
    net.optimizer_ = KerasOptimizer(model)
    return True
