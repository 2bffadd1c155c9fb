"""Builds the model, the loss and the optimizer of a Keras net from its parameters."""

import os
import warnings
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._compat import keras_optimizers
from .._data import Batch, Loader
from .._storage.keras_model import layer_state
from .._utils.files import PathLike
from .._utils.seeding import seeded
from .._utils.types import Params
from . import adapting, archives, compiling, constants, garbage, offload, probe, rowwise, variables
from .building import ModelRecipe, build_model
from .model import FittedKerasModel, Structure
from .optimizer import KerasOptimizer, unwrapped

# The model


def load_trained(source: keras.Model | PathLike, max_memory: Any, folder: PathLike | None) -> Any:
    """Return the model that `from_keras` is given, or that its file holds."""
    with seeded(0), keras.device("cpu"), keras_compat.without_distribution(), constants.adopting():
        if max_memory is not None or folder is not None:
            source = offload.load(source, max_memory, folder)
        elif isinstance(source, str | os.PathLike):
            source = archives.load_model(source)
    if not isinstance(source, keras.Model) or not source.built:
        raise TypeError(f"from_keras needs a built keras.Model or its file, got {source!r}.")
    return source


def make_module(
    model: FittedKerasModel,
    builder: ModelRecipe,
    options: Params,
    *,
    n_features: int | None,
    feature_names: np.ndarray | None,
) -> keras.Model:
    """Build a Keras model for the inputs and targets of `model`, and note how it was built."""
    shapes = model.targets.shapes() | model.inputs.shapes()
    if n_features is not None:
        shapes["n_features_in"] = n_features

    garbage.collect_if_large()
    try:
        built = build_model(builder, options, shapes)
    except (AttributeError, TypeError) as error:
        # A build function that takes `input_shape` for a dict gets an input for each column.
        if feature_names is None or not isinstance(shapes["input_shape"], tuple):
            raise
        shapes["input_shape"] = dict.fromkeys(feature_names.tolist(), (1,))
        try:
            built = build_model(builder, options, shapes)
        except Exception:
            raise error from error.__cause__

    module, model.recipe, model.sources = built
    return module


def examine_module(model: FittedKerasModel, feature_names: list[str]) -> None:
    """Create the variables of a new Keras model, and take note of what it is like."""
    module = model.module
    model.inputs = model.inputs.bound_to(module, feature_names)
    probe.create_variables(module, model.inputs.described())
    garbage.watch(variables.tensors(module))
    model.compiled_with = keras_compat.compile_arguments(module)
    model.structure = Structure.of(module)
    model.initial_numbers = layer_state.numbers(module)
    model.is_new = True


def try_module(model: FittedKerasModel) -> tuple[Any, Any]:
    """Return made-up rows and the Keras model's output for them, and note whether it has a mask.

    The output is None for a model that has a `train_step` but no `call`.
    """
    x = model.inputs.example(model.module)
    has_output = model.has_own("call") or not model.has_own("train_step")
    y_pred = probe.trial(model.module, x) if has_output else None
    model.masks_output = bool(probe.masks(y_pred))
    return x, y_pred


def adapt_layers(model: FittedKerasModel, load_batches: Callable[[], Loader]) -> None:
    """Let preprocessing layers that lack their statistics or bin boundaries learn those."""
    module = model.module
    if not model.has_own("call"):
        name = adapting.unadapted(module)[0].name
        warnings.warn(
            f"{name} cannot be adapted, as the model has no call. Adapt it.", stacklevel=2
        )
        return

    def call(batch: Batch) -> object:
        return probe.call(module, batch[0], training=False)

    with seeded(0), model.fetching():
        batches = load_batches()
        rowwise.enlarge_batches(module, batches)
        adapting.adapt(module, call, batches)


# Parameters that a later `module_.compile` has overruled count as not given.


def in_force(model: FittedKerasModel, name: str, value: object) -> Any:
    return None if name in model.overruled else value


def _options_in_force(model: FittedKerasModel, prefix: str, options: Params) -> Params:
    return {
        key: value for key, value in options.items() if f"{prefix}__{key}" not in model.overruled
    }


# The loss and the metrics


def make_criterion(
    model: FittedKerasModel, given: object, options: Params, given_metrics: object
) -> object:
    """Choose the loss and the metrics, and compile the Keras model with them."""
    targets = model.targets
    chosen = in_force(model, "criterion", given)
    if chosen is None:
        chosen = model.compiled_with.get("loss")
    if chosen is None:
        chosen = targets.default_loss(model.inputs.float_dtype)

    has_own_loss = model.has_own("compute_loss")
    needs_loss = not has_own_loss and not model.has_own("train_step")
    if chosen is None and needs_loss and getattr(targets, "like", None) is not None:
        raise ValueError("There is no loss to compare the output with y. Set criterion.")

    criterion = compiling.make_criterion(chosen, _options_in_force(model, "criterion", options))
    if criterion is not None:
        targets.adapt(criterion)
    is_torch = compiling.is_torch_criterion(criterion)
    if is_torch and has_own_loss:
        raise ValueError(
            f"{type(model.module).__name__} has its own compute_loss, which cannot reach a torch "
            "criterion. Use a Keras loss."
        )

    metrics = make_metrics(model, given_metrics)
    compiling.recompile(model.module, loss=None if is_torch else criterion, **metrics)
    return criterion


def make_metrics(model: FittedKerasModel, given: object) -> Params:
    """Choose the metrics, and return them as arguments for `compile`."""
    chosen = in_force(model, "metrics", given)
    # The parameter replaces all metrics that were compiled, the weighted ones too.
    arguments = model.compiled_with if chosen is None else {"metrics": chosen}
    metrics = {
        name: compiling.make_metrics(arguments.get(name))
        for name in ("metrics", "weighted_metrics")
    }
    model.targets.adapt_to_metrics(list(metrics.values()))
    return metrics


# The optimizer


def make_keras_optimizer(
    model: FittedKerasModel, given: object, options: Params, lr: object
) -> KerasOptimizer:
    """Choose a Keras optimizer, compile the model with it, and return torch's view of it."""
    if model.torch_params():
        raise ValueError(
            "A Keras optimizer cannot train the parameters of a torch criterion or module. "
            "Use a torch optimizer."
        )
    chosen = in_force(model, "optimizer", given)
    if chosen is None:
        chosen = model.compiled_with.get("optimizer")
    if chosen is None:
        chosen = keras.optimizers.Adam

    options = _options_in_force(model, "optimizer", options)
    options = _with_rate(options, in_force(model, "lr", lr), name="learning_rate")
    optimizer = compiling.make_optimizer(chosen, options, model.module)
    compiling.recompile(model.module, optimizer=optimizer, auto_scale_loss=True)
    model.group_options = []
    return KerasOptimizer(model.module)


def make_torch_optimizer(
    model: FittedKerasModel, cls: Any, args: tuple[Any, ...], options: Params, lr: object
) -> torch.optim.Optimizer:
    # The constructor fills the groups with its defaults, so their own options are noted first.
    groups = args[0] if args and isinstance(args[0], list) else []
    model.group_options = [set(group) for group in groups if isinstance(group, dict)]
    optimizer = cls(*args, **_with_rate(options, lr, name="lr"))
    compiling.recompile(model.module, optimizer=None)
    return optimizer


def _with_rate(options: Params, lr: object, name: str) -> Params:
    """Give the learning rate the name that the optimizer has for it, if any was chosen."""
    options = dict(options)
    candidates = [options.pop("learning_rate", None), options.pop("lr", None), lr]
    rates = [rate for rate in candidates if rate is not None]
    if rates:
        options[name] = rates[0]
    return options


def finish_training(module: keras.Model) -> None:
    """Do what Keras does at the end of a fit: with `use_ema`, take on the averaged weights."""
    optimizer = unwrapped(module.optimizer)
    if optimizer is None or not optimizer.built:
        return
    built_on = keras_optimizers.built_on(optimizer)

    # Keras would also overwrite a frozen weight, with its average from when it last trained.
    frozen = [variable for variable in built_on if optimizer.use_ema and not variable.trainable]
    frozen_values = [variable.value.detach().clone() for variable in frozen]
    optimizer.finalize_variable_values(built_on)
    for variable, value in zip(frozen, frozen_values, strict=True):
        variable.assign(value)
