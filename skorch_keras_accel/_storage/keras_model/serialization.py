"""Keras objects as plain data, and back.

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
import numpy as np
import torch
from keras.optimizers import OptimizerMap

from ..._compat import keras as keras_compat
from ..._keras import constants, variables
from ..._keras.object_graph import (
    ATOMS,
    COLLECTIONS,
    contents,
    home,
    is_library,
    map_container,
    own_attributes,
    walk,
)
from ..._keras.optimizer import load_optimizer_state, optimizer_state
from ..._utils.seeding import seeded
from ..._utils.types import Arrays
from . import assets, blueprint, layer_values, safe_configs
from .blueprint import ByValue, Recipe

Stored = dict[str, Any]
Distribution: TypeAlias = keras.distribution.DataParallel | keras.distribution.ModelParallel
TAG = "__keras__"
COMPONENTS = {"optimizers": keras.Optimizer, "losses": keras.Loss, "metrics": keras.Metric}


def serialize(value: Any, model: keras.Model | None = None) -> Any:
    """Replace the Keras objects in a value, also inside lists, tuples and dicts, by plain data.

    `model` is the model that the value belongs to, whose variables an optimizer may refer to.
    """
    if isinstance(value, keras.Layer):
        return serialize_model(value)[0]
    if isinstance(value, keras.Variable):
        described = {"trainable": value.trainable, "dtype": value.dtype, "name": value.name}
        return {TAG: "variable", "value": value.value.detach().cpu(), **described}
    if type(value) is OptimizerMap:
        default, rules = value.default_optimizer, dict(value)
        parts = list(dict.fromkeys([default, *rules.values()]))  # Several rules may share one.
        positions = {pattern: parts.index(part) for pattern, part in rules.items()}
        return {TAG: "optimizer map", "optimizers": serialize(parts, model), "rules": positions}
    if isinstance(value, keras.optimizers.Optimizer):
        return _serialize_optimizer(value, model)
    if isinstance(value, keras.losses.Loss | keras.metrics.Metric):
        return _serialize_component(value)
    if isinstance(value, Distribution):
        return _serialize_distribution(value)
    if isinstance(value, torch.Tensor) and model is not None:
        return value.detach().cpu()
    if isinstance(value, FunctionType | type):
        return ByValue.if_needed(value)
    return map_container(lambda item: serialize(item, model), value)


def deserialize(value: Any, model: keras.Model | None = None) -> Any:
    """Undo `serialize`, with new Keras objects on every call."""
    kind = value.get(TAG) if type(value) is dict else None
    if kind == "model":
        with _building():
            return _fill(blueprint.build(value["blueprint"], deserialize), value)
    if kind == "variable":
        described = {key: value[key] for key in ("trainable", "dtype", "name")}
        return keras.Variable(value["value"].clone(), **described)
    if kind == "optimizer":
        return _deserialize_optimizer(value, model)
    if kind == "optimizer map":
        parts = deserialize(value["optimizers"], model)
        rules = {pattern: parts[index] for pattern, index in value["rules"].items()}
        return OptimizerMap(parts[0], rules)
    if kind == "distribution":
        return _deserialize_distribution(value)
    if kind == "component":
        component = _patch(_new_component(value), value["patches"], model)
        held = layer_values.loose_variables([component], getattr(component, "variables", []))
        for variable, stored in zip(held, value.get("loose", ()), strict=False):
            variable.assign(stored)
        return component
    if isinstance(value, ByValue):
        return value.obj
    return map_container(lambda item: deserialize(item, model), value)


def duplicate(value: object, model: keras.Model | None = None) -> Any:
    """Copy the Keras objects in a value. Optimizers start afresh; all else is shared."""
    if isinstance(value, keras.Layer):
        stored, twin = serialize_model(value)
        stored["optimizers"] = []
        with _building():
            return _fill(twin, stored)
    return deserialize(serialize(value, model), model)


# Models


def serialize_model(
    model: keras.Layer, recipe: Recipe | None = None, inputs: Arrays | None = None
) -> tuple[Stored, keras.Layer]:
    """Return the stored form of a model, and the copy that was built to test its blueprint.

    `inputs` describes a batch that makes the model create its variables.
    """
    failure = None
    files = assets.read(model)
    candidates = blueprint.candidates(model, recipe, inputs, partial(serialize, model=model))
    for make_blueprint in candidates:
        try:
            with _building():
                plan = make_blueprint()
                if files:
                    plan["assets"] = files
                twin = blueprint.build(plan, deserialize)
            patches = _model_patches(model, twin)
        except Exception as error:
            failure = error
            continue
        if "config" in plan and safe_configs.is_required():  # Refuse now what could not be loaded.
            safe_configs.check(plan["config"], plan["objects"])
        stored = {
            TAG: "model",
            "blueprint": plan,
            "patches": patches,
            "values": list(variables.PositionalState(model).state_dict().values()),
            "loose": [tensor.detach().cpu() for tensor in layer_values.loose_tensors(model)],
            "paths": [variable.path for variable in model.variables],
            "compile": serialize(keras_compat.compile_arguments(model), model),
            "optimizers": [optimizer_state(each, model) for each in optimizers_of(model)],
        }
        return stored, twin
    raise ValueError(
        f"The Keras model {model.name!r} cannot be copied or stored, because it cannot be built "
        f"again: {str(failure).strip()}\nGive its custom classes a get_config that returns their "
        "constructor's arguments, or pass a function that builds the model as `module`."
    ) from failure


def _fill(model: keras.Layer, stored: Stored) -> keras.Layer:
    """Give a newly built model the stored values, compile settings, patches and optimizer state."""
    variables.assign(variables.tensors(model), stored["values"], "model")
    # A rebuilt model may name its variables differently, and optimizers choose weights by path.
    for variable, path in zip(model.variables, stored.get("paths", ()), strict=False):
        keras_compat.set_path(variable, path)
    if stored["compile"]:
        keras_compat.forget_compilation(model)
        keras.Model.compile(model, **deserialize(stored["compile"], model), auto_scale_loss=False)
    holders = _layers_and_variables(model)
    for position, patches in stored["patches"].items():
        _patch(holders[position], patches, model)
    if stored.get("loose"):
        variables.assign(layer_values.loose_tensors(model), stored["loose"], "model")
    for optimizer, state in zip(optimizers_of(model), stored["optimizers"], strict=False):
        load_optimizer_state(optimizer, model, state)
    return model


def optimizers_of(model: keras.Layer) -> list[keras.Optimizer]:
    """Return `model.optimizer` and any that a custom `compile` keeps beside it."""
    found = (value for _, value in sorted(vars(model).items()))
    return [value for value in found if isinstance(value, keras.optimizers.Optimizer)]


@contextmanager
def _building() -> Iterator[None]:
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


def _layers_and_variables(model: keras.Layer) -> list[keras.Layer | keras.Variable]:
    """Return the objects that can be patched. A patch refers to them by position in this list."""
    return [*keras_compat.all_layers(model), *model.variables]


def _model_patches(model: keras.Layer, twin: keras.Layer) -> dict[int, dict[str, Any]]:
    """Return the attributes in which the rebuilt `twin` differs, by position of their owner.

    Raises if patches cannot make the two equal. Input layers are skipped when the counts differ,
    because a config does not record that a nested model shares an `Input`.
    """
    originals, copies = _layers_and_variables(model), _layers_and_variables(twin)
    positions = {id(each): position for position, each in enumerate(copies)}
    if len(originals) != len(copies):
        originals = [each for each in originals if not isinstance(each, keras.layers.InputLayer)]
        copies = [each for each in copies if not isinstance(each, keras.layers.InputLayer)]
    if list(map(_kind, originals)) != list(map(_kind, copies)):
        raise ValueError("the rebuilt model has other layers or variables")
    graph_constants = partial(layer_values.fixed_digest, closures=False)  # Closures get patches.
    if graph_constants(model) != graph_constants(twin):
        raise ValueError("the rebuilt model has other constants")
    own = set(map(id, originals))
    if own & set(map(id, copies)):
        raise ValueError("the rebuilt model shares layers with the original")
    patches = {}
    for original, other in zip(originals, copies, strict=True):
        differences = _differences(original, other)
        plain = [each for each in differences.values() if not isinstance(each, keras.Optimizer)]
        if any(id(obj) in own for _, obj, _ in walk(plain)):
            raise ValueError(f"{original.name!r} refers to other layers in {sorted(differences)}")
        if differences:
            patches[positions[id(other)]] = serialize(differences, model)
    return patches


def _kind(holder: keras.Layer | keras.Variable) -> object:
    """Return what must be equal between a layer or variable and its rebuilt copy."""
    if isinstance(holder, keras.Variable):
        return holder.shape, holder.dtype
    return _code_of(type(holder))


def _code_of(cls: type) -> object:
    """Return what tells a class from a later one of its name, but not from another of its code."""
    own_bases = [base for base in cls.__mro__ if not is_library(base)]
    methods = (member for base in own_bases for member in vars(base).values())
    return cls.__qualname__, [each.__code__ for each in methods if isinstance(each, FunctionType)]


# Patches


def _attributes(obj: object) -> dict[str, Any]:
    if isinstance(obj, keras.Variable):
        state = {"trainable": obj.trainable, "requires_grad": obj.value.requires_grad}
        return {"regularizer": obj.regularizer, "constraint": obj.constraint, **state}
    return own_attributes(obj)


def _differences(original: object, twin: object) -> dict[str, Any]:
    ours, theirs = _attributes(original), _attributes(twin)
    return {k: v for k, v in ours.items() if k not in theirs or not _same(v, theirs[k], set())}


def _same(a: Any, b: Any, seen: set[int]) -> bool:
    """Compare two attribute values. Layers and variables pass, as they are compared separately."""
    if a is b or id(a) in seen:
        return True
    for trusted in (keras.Layer, keras.Variable, keras.KerasTensor, keras.Initializer):
        if isinstance(a, trusted):
            return isinstance(b, trusted)
    if type(a).__qualname__ != type(b).__qualname__ or isinstance(a, keras.optimizers.Optimizer):
        return False
    if isinstance(a, keras.metrics.Metric | keras.random.SeedGenerator | torch.nn.Module):
        return True
    if isinstance(a, (*ATOMS, slice)):
        return bool(a == b)
    if isinstance(a, np.ndarray):
        return np.array_equal(a, b)
    if isinstance(a, torch.Tensor):
        return a.dtype == b.dtype and torch.equal(a.cpu(), b.cpu())
    if isinstance(a, FunctionType) and a.__code__ is not b.__code__:
        return False
    if isinstance(a, type) and _code_of(a) != _code_of(b):
        return False
    ours, theirs = dict(contents(a)), dict(contents(b))
    if not ours and not isinstance(a, (dict, FunctionType, *COLLECTIONS)):
        return not theirs and getattr(a, "__dict__", None) == {}
    seen = seen | {id(a)}
    return ours.keys() == theirs.keys() and all(_same(ours[k], theirs[k], seen) for k in ours)


def _patch(obj: object, patches: dict[str, Any], model: keras.Model | None) -> Any:
    """Set the stored attributes on a layer, variable, loss or metric, and return it."""
    for name, value in deserialize(copy.deepcopy(patches), model).items():
        holder = obj.value if name == "requires_grad" and isinstance(obj, keras.Variable) else obj
        keras_compat.untracked_setattr(holder, name, value)
    if isinstance(obj, keras.Variable) and "trainable" in patches:
        obj.value.requires_grad = patches.get("requires_grad", obj.value.requires_grad)
    return obj


# Optimizers, losses and metrics


def _class_reference(obj: object) -> object:
    """Return an object's class in a form that can be stored.

    Keras's own classes are stored by public name, since their modules move between versions.
    """
    cls = type(obj)
    for package, base in COMPONENTS.items():
        public = getattr(getattr(keras, package), cls.__name__, None)
        if isinstance(obj, base) and public in cls.__mro__ and home(cls).startswith("keras."):
            return f"{package}.{cls.__name__}"
    return ByValue.if_needed(cls)


def _resolve_class(reference: object) -> Any:
    if isinstance(reference, str):
        package, name = reference.split(".")
        cls = getattr(getattr(keras, package), name) if package in COMPONENTS else None
        if not (isinstance(cls, type) and issubclass(cls, COMPONENTS[package])):
            raise ValueError(
                f"The stored net names {reference!r} as its optimizer, loss or metric."
            )
        return cls
    return deserialize(reference)


def _serialize_optimizer(optimizer: keras.Optimizer, model: keras.Model | None) -> Stored:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        names = ("inner_optimizer", "initial_scale", "dynamic_growth_steps", "name")
        config = {name: getattr(optimizer, name) for name in names}
    elif keras_compat.is_multi(optimizer):
        config = {"loss_scale_factor": optimizer.loss_scale_factor, "name": optimizer.name}
        config["optimizer_map"] = _explicit_map(optimizer, model)
    else:
        config = keras_compat.optimizer_config(optimizer)
    excluded, pattern = keras_compat.decay_exclusions(optimizer)
    positions = [i for i, v in enumerate(getattr(model, "variables", ())) if id(v) in excluded]
    if len(positions) < len(excluded):
        raise ValueError(
            "The optimizer's exclude_from_weight_decay names variables of another model. Exclude "
            "them by name (var_names), or compile the model with this optimizer."
        )
    if callable(rate := config.get("learning_rate")):
        config["learning_rate"] = ByValue.if_needed(rate)
    recipe = {"class": _class_reference(optimizer), "config": serialize(config, model)}
    exclusions = {"excluded_positions": positions, "excluded_pattern": pattern}
    return {TAG: "optimizer", **recipe, **exclusions}


def _explicit_map(multi: keras.optimizers.MultiOptimizer, model: keras.Model | None) -> object:
    """Return the map of a `MultiOptimizer` as an `OptimizerMap`, also if it is a function.

    The optimizers that a function returns could not be copied, so its choice for each weight is
    written out.
    """
    given = keras_compat.optimizer_map(multi)
    if model is None or type(given) is OptimizerMap:
        return given
    rules: dict[str, Any] = {}
    for variable in variables.learnable(model).values():
        part = keras_compat.part_for(multi, variable)
        if rules.setdefault(variable.path, part) is not part:
            raise ValueError(
                f"The MultiOptimizer has different optimizers for two weights with the path "
                f"{variable.path!r}. Give their layers different names."
            )
    return OptimizerMap(next(iter(rules.values())), rules)


def _deserialize_optimizer(stored: Stored, model: keras.Model) -> keras.Optimizer:
    optimizer = _resolve_class(stored["class"])(**deserialize(stored["config"], model))
    positions, pattern = stored["excluded_positions"], stored["excluded_pattern"]
    if positions or pattern:
        excluded = [model.variables[position] for position in positions]
        optimizer.exclude_from_weight_decay(excluded, [pattern] if pattern else None)
    return optimizer


def _serialize_component(obj: keras.Loss | keras.Metric) -> Stored:
    """Store a loss or metric as its config, plus patches for whatever the config misses.

    The name is always patched, because Keras numbers default names in order of creation.
    """
    stored = {TAG: "component", "class": _class_reference(obj)}
    try:
        twin = _new_component({**stored, "config": (config := obj.get_config())})
    except Exception:  # No usable config: the patches will hold every attribute.
        twin = _new_component({**stored, "config": (config := None)})
    patches = {**_differences(obj, twin), "name": obj.name}
    held = layer_values.loose_variables([obj], getattr(obj, "variables", []))
    if held:
        stored["loose"] = [variable.value.detach().cpu() for variable in held]
    return stored | serialize({"config": config, "patches": patches}, model=obj)


def _new_component(stored: Stored) -> keras.Loss | keras.Metric:
    """Create a loss or metric from its config or, without one, by skipping its constructor."""
    cls = _resolve_class(stored["class"])
    if stored["config"] is not None:
        return cls.from_config(deserialize(stored["config"]))
    obj = cls.__new__(cls)
    base = keras.losses.Loss if isinstance(obj, keras.losses.Loss) else keras.metrics.Metric
    base.__init__(obj)
    return obj


# Distributions


def _serialize_distribution(distribution: Distribution) -> Stored:
    """Store only a distribution's settings, since one that was used holds process groups."""
    mesh, layouts = distribution.device_mesh, None
    if isinstance(distribution, keras.distribution.ModelParallel):
        layouts = {key: each.axes for key, each in keras_compat.layout_map(distribution).items()}
    arguments = tuple(mesh.shape), list(mesh.axis_names), mesh.devices.tolist()
    batch_axis = distribution.batch_dim_name
    return {TAG: "distribution", "mesh": arguments, "batch_axis": batch_axis, "layouts": layouts}


def _deserialize_distribution(stored: Stored) -> Distribution:
    mesh = keras.distribution.DeviceMesh(*stored["mesh"])
    if stored["layouts"] is None:
        return keras.distribution.DataParallel(mesh)
    layouts = keras.distribution.LayoutMap(mesh)
    layouts.update(stored["layouts"])
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name=stored["batch_axis"])
