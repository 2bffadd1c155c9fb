"""Keras objects as plain data, and back.

Each object becomes a dict whose `TAG` entry names its kind. The keys of these dicts are part of the
pickle format, and of the hashes that name checkpoints.

Keras's own pickling loses unregistered classes, lambdas that use globals, seed positions and
whatever a `get_config` forgets. Here a model is stored as three things:

- a blueprint that builds it again: its Keras config, its build function or its parts;
- patches: each attribute in which a model built from the blueprint differs from the original;
- the values and paths of its variables, by position.

The blueprint is tried out when the model is stored, so a failure shows then and not on loading.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any, TypeAlias

import keras
import torch
from keras.optimizers import OptimizerMap

from ..._compat import keras as keras_compat
from ..._compat.torch import is_copy_on_write
from ..._keras import constants, shared_weights, variables
from ..._keras.disk_weights import VariablesToDisk
from ..._keras.model_optimizers import held_by
from ..._keras.object_graph import map_container
from ..._keras.optimizer import load_optimizer_state, optimizer_state
from ..._utils import cheap_copies, disk
from ..._utils.seeding import seeded
from ..._utils.types import Arrays, Recipe, Tensors
from . import assets, distributions, further_optimizers, layer_values, optimizers, safe_configs
from .blueprint import Blueprint, blueprint_makers, build_from_blueprint
from .distributions import Distribution
from .patches import apply_patch, find_model_patches, find_patch, patchable_parts
from .references import ByValue, class_reference, resolve_class

TAG = "__keras__"

Stored = dict[str, Any]
LossOrMetric: TypeAlias = keras.losses.Loss | keras.metrics.Metric


def serialize(value: Any, model: keras.Model | None = None) -> Any:
    """Replace the Keras objects in a value, also inside lists, tuples and dicts, by plain data.

    `model` is the model that the value belongs to, whose variables an optimizer may refer to. A
    loss or a metric is the `model` of its own attributes. Only with one do tensors go to the CPU.
    """
    if isinstance(value, keras.Layer):
        stored, _ = serialize_model(value)
        return stored
    if isinstance(value, keras.Variable):
        return _serialize_variable(value)
    if type(value) is OptimizerMap:
        return _serialize_optimizer_map(value, model)
    if isinstance(value, keras.optimizers.Optimizer):
        return _serialize_optimizer(value, model)
    if isinstance(value, LossOrMetric):
        return _serialize_loss_or_metric(value)
    if isinstance(value, Distribution):
        return {TAG: "distribution", **distributions.settings_of(value)}
    if isinstance(value, torch.Tensor) and model is not None:
        return value.detach().cpu()
    if isinstance(value, FunctionType | type):
        return ByValue.if_needed(value)
    return map_container(lambda item: serialize(item, model), value)


def deserialize(value: Any, model: keras.Model | None = None) -> Any:
    """Undo `serialize`, with new Keras objects on every call."""
    if isinstance(value, ByValue):
        return value.obj

    kind = value.get(TAG) if type(value) is dict else None
    if kind == "model":
        return _deserialize_model(value)
    if kind == "variable":
        return _deserialize_variable(value)
    if kind == "optimizer map":
        return _deserialize_optimizer_map(value, model)
    if kind == "optimizer":
        return _deserialize_optimizer(value, model)
    if kind == "component":
        return _deserialize_loss_or_metric(value, model)
    if kind == "distribution":
        return distributions.from_settings(value)
    return map_container(lambda item: deserialize(item, model), value)


def duplicate(value: object, model: keras.Model | None = None) -> Any:
    """Copy the Keras objects in a value, and share the rest. Optimizers start without state.

    The weights of a layer are cheap copies, which take memory only once they are written to.
    """
    if not isinstance(value, keras.Layer):
        return deserialize(serialize(value, model), model)

    stored, twin = serialize_model(value, shares_weights=True)
    stored["optimizers"] = []
    stored.pop("further_optimizers", None)
    with _isolated_build():
        _restore_model(twin, stored)
    return twin


# Models


def serialize_model(
    model: keras.Layer,
    recipe: Recipe | None = None,
    inputs: Arrays | None = None,
    *,
    shares_weights: bool = False,
) -> tuple[Stored, keras.Layer]:
    """Return the stored form of a model, and the twin that was built to test its blueprint.

    `inputs` describes a batch that makes the model create its variables. With `shares_weights`, the
    twin shares the memory of the model's large weights. The stored form is then only good for
    restoring that twin, since the patches were found by comparing with it.
    """
    state = variables.PositionalState(model).state_dict(for_sharing=shares_weights)
    values = list(state.values())
    placeholders = values if shares_weights else []
    blueprint, twin, patches = _find_blueprint(model, recipe, inputs, placeholders)

    # A config that loading would refuse is refused now.
    if "config" in blueprint and safe_configs.is_required():
        safe_configs.check(blueprint["config"], blueprint["objects"])

    stored = {
        TAG: "model",
        "blueprint": blueprint,
        "patches": patches,
        "values": values,
        "loose": [tensor.detach().cpu() for tensor in layer_values.loose_tensors(model)],
        "paths": [variable.path for variable in model.variables],
        "compile": serialize(keras_compat.compile_arguments(model), model),
        "optimizers": [
            optimizer_state(optimizer, model) for optimizer in _direct_optimizers(model)
        ],
    }
    further = further_optimizers.states(model, twin=twin)
    if further:
        stored["further_optimizers"] = further
    return stored, twin


def _direct_optimizers(model: keras.Layer) -> list[keras.Optimizer]:
    return [held.optimizer for held in held_by(model) if held.is_direct]


def _find_blueprint(
    model: keras.Layer, recipe: Recipe | None, inputs: Arrays | None, placeholders: Tensors
) -> tuple[Blueprint, keras.Layer, dict[int, Stored]]:
    """Return the first blueprint that works, the twin that it built, and the twin's patches."""
    asset_files = assets.read(model)

    failure = None
    for make_blueprint in blueprint_makers(model, recipe, inputs, partial(serialize, model=model)):
        try:
            with _isolated_build():
                blueprint = make_blueprint()
                if asset_files:
                    blueprint["assets"] = asset_files
                values = variables.tensors(model)
                twin, blueprint = _build_for_values(blueprint, values, placeholders)
            patches = find_model_patches(original=model, twin=twin)
            further_optimizers.check_twin(model, twin, patches)
            return blueprint, twin, serialize(patches, model)
        except disk.NoRoomError:
            raise
        except Exception as error:  # The user's code may raise anything.
            failure = error

    raise ValueError(
        f"The Keras model {model.name!r} cannot be copied or stored, because it cannot be built "
        f"again: {str(failure).strip()}\nGive its custom classes a get_config that returns their "
        "constructor's arguments, or pass a function that builds the model as `module`."
    ) from failure


def _deserialize_model(stored: Stored) -> keras.Layer:
    with _isolated_build():
        model, _ = _build_for_values(stored["blueprint"], stored["values"], placeholders=[])
        if variables.may_share_memory(model):  # The models of a pickle may have values in common.
            stored = stored | {"values": list(map(cheap_copies.for_sharing, stored["values"]))}
        _restore_model(model, stored)
    return model


def _build_for_values(
    blueprint: Blueprint, values: Tensors, placeholders: Tensors
) -> tuple[keras.Model, Blueprint]:
    """Like `build_from_blueprint`, for a model that is to get some values: on disk, if those are.

    Otherwise its large variables share the memory of the `placeholders` until then.
    """
    if any(map(disk.is_on_disk, values)):
        with VariablesToDisk(is_blank=True) as blanking:
            model, blueprint = build_from_blueprint(blueprint, deserialize)
        if _are_all_stored(blanking.created(), model):
            return model, blueprint
        with VariablesToDisk():
            return build_from_blueprint(blueprint, deserialize)

    if any(map(is_copy_on_write, placeholders)):
        with shared_weights.with_placeholders(placeholders) as sharing:
            model, blueprint = build_from_blueprint(blueprint, deserialize)
        if _are_all_stored(sharing.replaced(), model):
            return model, blueprint
    return build_from_blueprint(blueprint, deserialize)


def _are_all_stored(tensors: Tensors, model: keras.Model) -> bool:
    """Tell whether each tensor will get a value. One in a closure, say, keeps its initial one."""
    restored = [*variables.tensors(model), *layer_values.loose_tensors(model)]
    return {id(tensor) for tensor in tensors} <= {id(tensor) for tensor in restored}


def _restore_model(model: keras.Layer, stored: Stored) -> None:
    """Give a newly built model the stored values, compile settings, patches and optimizer state."""
    variables.assign(variables.tensors(model), stored["values"], "model")

    # A rebuilt model may name its variables differently, and optimizers choose weights by path.
    for variable, path in zip(model.variables, stored.get("paths", ()), strict=False):
        keras_compat.set_path(variable, path)

    if stored["compile"]:
        keras_compat.forget_compilation(model)
        keras.Model.compile(model, **deserialize(stored["compile"], model), auto_scale_loss=False)

    parts = patchable_parts(model)
    for position, patch in stored["patches"].items():
        _apply_stored_patch(parts[position], patch, model)

    if stored.get("loose"):
        variables.assign(layer_values.loose_tensors(model), stored["loose"], "model")

    for optimizer, state in zip(_direct_optimizers(model), stored["optimizers"], strict=False):
        load_optimizer_state(optimizer, model, state)
    further_optimizers.load_states(model, stored.get("further_optimizers", {}))


def _apply_stored_patch(obj: object, patch: Stored, model: keras.Model | None) -> None:
    # The patch is copied, so that `obj` shares no array with the stored form or with the original.
    apply_patch(obj, deserialize(copy.deepcopy(patch), model))


@contextmanager
def _isolated_build() -> Iterator[None]:
    """Build models on the CPU, leaving the caller's random generators and layer numbering alone."""
    with (
        seeded(0),
        keras_compat.fresh_names(),
        keras_compat.own_seed_generator(),
        keras_compat.without_distribution(),
        keras.device("cpu"),
        constants.adopting(),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


# Variables


def _serialize_variable(variable: keras.Variable) -> Stored:
    return {
        TAG: "variable",
        "value": variable.value.detach().cpu(),
        "trainable": variable.trainable,
        "dtype": variable.dtype,
        "name": variable.name,
    }


def _deserialize_variable(stored: Stored) -> keras.Variable:
    return keras.Variable(
        stored["value"].clone(),
        trainable=stored["trainable"],
        dtype=stored["dtype"],
        name=stored["name"],
    )


# Optimizers, without their state


def _serialize_optimizer(optimizer: keras.Optimizer, model: keras.Model | None) -> Stored:
    arguments = optimizers.constructor_arguments(optimizer, model)
    exclusions = optimizers.decay_exclusions(optimizer, model)
    return {
        TAG: "optimizer",
        "class": class_reference(optimizer),
        "config": serialize(arguments, model),
        **exclusions,
    }


def _deserialize_optimizer(stored: Stored, model: keras.Model) -> keras.Optimizer:
    cls = resolve_class(stored["class"])
    optimizer = cls(**deserialize(stored["config"], model))
    optimizers.apply_decay_exclusions(optimizer, stored, model)
    return optimizer


def _serialize_optimizer_map(optimizer_map: OptimizerMap, model: keras.Model | None) -> Stored:
    # Several rules may share an optimizer, so each optimizer is stored once, the default first.
    rules = dict(optimizer_map)
    distinct = list(dict.fromkeys([optimizer_map.default_optimizer, *rules.values()]))
    return {
        TAG: "optimizer map",
        "optimizers": serialize(distinct, model),
        "rules": {pattern: distinct.index(optimizer) for pattern, optimizer in rules.items()},
    }


def _deserialize_optimizer_map(stored: Stored, model: keras.Model | None) -> OptimizerMap:
    distinct = deserialize(stored["optimizers"], model)
    rules = {pattern: distinct[index] for pattern, index in stored["rules"].items()}
    return OptimizerMap(distinct[0], rules)


# Losses and metrics


def _serialize_loss_or_metric(obj: LossOrMetric) -> Stored:
    """Store a loss or metric as its config, plus a patch for whatever the config misses."""
    reference = class_reference(obj)
    try:
        config = obj.get_config()
        twin = _new_loss_or_metric(reference, config)
    except Exception:  # Without a usable config, the patch holds every attribute.
        config = None
        twin = _new_loss_or_metric(reference, config)

    patch = find_patch(original=obj, twin=twin)
    patch["name"] = obj.name  # Keras numbers default names in order of creation.

    stored = {TAG: "component", "class": reference}
    loose_variables = _loose_variables_of(obj)
    if loose_variables:
        stored["loose"] = [variable.value.detach().cpu() for variable in loose_variables]
    stored["config"] = serialize(config, model=obj)
    stored["patches"] = serialize(patch, model=obj)
    return stored


def _deserialize_loss_or_metric(stored: Stored, model: keras.Model | None) -> LossOrMetric:
    obj = _new_loss_or_metric(stored["class"], stored["config"])
    _apply_stored_patch(obj, stored["patches"], model)
    for variable, value in zip(_loose_variables_of(obj), stored.get("loose", ()), strict=False):
        variable.assign(value)
    return obj


def _new_loss_or_metric(reference: object, config: Stored | None) -> LossOrMetric:
    """Create a loss or metric from its config or, without one, by skipping its constructor."""
    cls = resolve_class(reference)
    if config is not None:
        return cls.from_config(deserialize(config))

    obj = cls.__new__(cls)
    base = keras.losses.Loss if isinstance(obj, keras.losses.Loss) else keras.metrics.Metric
    base.__init__(obj)
    return obj


def _loose_variables_of(obj: LossOrMetric) -> list[keras.Variable]:
    return layer_values.loose_variables([obj], listed=getattr(obj, "variables", []))
