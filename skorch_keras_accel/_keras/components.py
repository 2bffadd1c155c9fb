"""Builds the model, loss and optimizer of a Keras net from its parameters."""

import os
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._storage.keras_model import layer_state
from .._utils.files import PathLike
from .._utils.seeding import seeded
from .._utils.types import Params
from . import compiling, constants, offload, probe
from .adapter import KerasAdapter, Structure
from .building import build_model
from .optimizer import KerasOptimizer, unwrapped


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
        model, state.recipe, state.sources = build_model(net.module, given, shapes)
    except (AttributeError, TypeError) as error:
        # A build function that takes `input_shape` for a dict gets an input for each column.
        if not hasattr(net, "feature_names_in_") or not isinstance(shapes["input_shape"], tuple):
            raise
        shapes["input_shape"] = dict.fromkeys(net.feature_names_in_.tolist(), (1,))
        try:
            model, state.recipe, state.sources = build_model(net.module, given, shapes)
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
    state.structure = Structure.of(model)
    state.initial_numbers = layer_state.numbers(model)
    state.is_new = True
    return try_module(adapter)


def try_module(adapter: KerasAdapter) -> tuple[Any, Any]:
    """Return made-up rows and the model's output for them, and note whether that has a mask."""
    model, state = adapter.model, adapter.model_state
    x = state.inputs.example(model)
    has_output = adapter.has_own("call") or not adapter.has_own("train_step")
    y_pred = probe.trial(model, x) if has_output else None
    state.masks_output = bool(probe.masks(y_pred))
    return x, y_pred


def _in_force(adapter: KerasAdapter, name: str) -> Any:
    """Return a parameter, or None if a later `module_.compile` has overruled it."""
    return None if name in adapter.model_state.overruled else getattr(adapter.net, name)


def _options_in_force(adapter: KerasAdapter, prefix: str) -> Params:
    options = adapter.net.get_params_for(prefix)
    overruled = adapter.model_state.overruled
    return {key: value for key, value in options.items() if f"{prefix}__{key}" not in overruled}


def make_criterion(adapter: KerasAdapter) -> object:
    """Choose the loss and the metrics, and compile the model with them."""
    model, state = adapter.model, adapter.model_state
    targets = state.targets
    chosen = _in_force(adapter, "criterion")
    if chosen is None:
        chosen = state.compiled_with.get("loss")
    if chosen is None:
        chosen = targets.default_loss(state.inputs.float_dtype)
    has_own_loss = adapter.has_own("compute_loss")
    needs_none = has_own_loss or adapter.has_own("train_step")
    if chosen is None and not needs_none and getattr(targets, "like", None) is not None:
        raise ValueError("There is no loss to compare the output with y. Set criterion.")
    criterion = compiling.make_criterion(chosen, _options_in_force(adapter, "criterion"))
    if criterion is not None:
        targets.adapt(criterion)
    if (is_torch := compiling.is_torch_criterion(criterion)) and has_own_loss:
        raise ValueError(
            f"{type(model).__name__} has its own compute_loss, which cannot reach a torch "
            "criterion. Use a Keras loss."
        )
    compiling.recompile(model, loss=None if is_torch else criterion, **make_metrics(adapter))
    return criterion


def make_metrics(adapter: KerasAdapter) -> Params:
    """Choose the metrics, and return them as arguments for `compile`."""
    state = adapter.model_state
    chosen = _in_force(adapter, "metrics")
    # `metrics` replaces all that were compiled, the weighted ones too.
    given = state.compiled_with if chosen is None else {"metrics": chosen}
    metrics = {k: compiling.make_metrics(given.get(k)) for k in ("metrics", "weighted_metrics")}
    state.targets.adapt_to_metrics(list(metrics.values()))
    return metrics


def make_optimizer(adapter: KerasAdapter) -> torch.optim.Optimizer:
    """Choose the optimizer, and compile the model with it if it is one of Keras's."""
    net, model = adapter.net, adapter.model
    given = _in_force(adapter, "optimizer")
    if compiling.is_torch_optimizer(given):
        args, params = net.get_params_for_optimizer("optimizer", net.get_all_learnable_params())
        optimizer = net.optimizer(*args, **_with_rate(params, net.lr, "lr"))
        compiling.recompile(model, optimizer=None)
        return optimizer
    if adapter.torch_params():
        raise ValueError(
            "A Keras optimizer cannot train the parameters of a torch criterion or module. "
            "Use a torch optimizer."
        )
    options = _options_in_force(adapter, "optimizer")
    params = _with_rate(options, _in_force(adapter, "lr"), "learning_rate")
    compiled = adapter.model_state.compiled_with.get("optimizer")
    chosen = next(x for x in (given, compiled, keras.optimizers.Adam) if x is not None)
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
    if optimizer is None or not optimizer.built:
        return
    built_on = keras_compat.built_on(optimizer)
    # Keras would also overwrite a frozen weight, with its average from when it last trained.
    frozen = [variable for variable in built_on if optimizer.use_ema and not variable.trainable]
    kept = [variable.value.detach().clone() for variable in frozen]
    optimizer.finalize_variable_values(built_on)
    for variable, value in zip(frozen, kept, strict=True):
        variable.assign(value)
