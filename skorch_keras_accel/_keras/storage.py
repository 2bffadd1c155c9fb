"""Keras objects as plain data, and back.

Keras's own pickling loses unregistered classes, lambdas that use globals, seed positions and
whatever a `get_config` forgets. Here a model is stored as three things:

- a blueprint that builds it again: its Keras config, its build function or its parts;
- patches: each attribute in which a model built from the blueprint differs from the original;
- the values of its variables, by position.

The blueprint is tried out when the model is stored, so a failure shows then and not on loading.
"""

import copy
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from types import FunctionType
from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._random import seeded
from . import blueprint, variables
from .blueprint import ByValue, Recipe
from .object_graph import ATOMS, COLLECTIONS, contents, home, map_container, own_attributes, walk
from .optimizer import load_optimizer_state, optimizer_state

TAG = "__keras__"
COMPONENTS = {
    "optimizers": keras.optimizers.Optimizer,
    "losses": keras.losses.Loss,
    "metrics": keras.metrics.Metric,
}


def freeze(value: Any, model: Any = None) -> Any:
    """Replace the Keras objects in a value, also inside lists, tuples and dicts, by plain data."""
    if isinstance(value, keras.Layer):
        return freeze_model(value)
    if isinstance(value, keras.Variable):
        described = {"trainable": value.trainable, "dtype": value.dtype, "name": value.name}
        return {TAG: "variable", "value": value.value.detach().cpu(), **described}
    if type(value) is keras.optimizers.OptimizerMap:
        return _freeze_optimizer_map(value.default_optimizer, dict(value), model)
    if isinstance(value, keras.optimizers.Optimizer):
        return _freeze_optimizer(value, model)
    if isinstance(value, keras.losses.Loss | keras.metrics.Metric):
        return _freeze_component(value)
    if isinstance(value, keras.distribution.DataParallel | keras.distribution.ModelParallel):
        return _freeze_distribution(value)
    if isinstance(value, torch.Tensor) and model is not None:
        return value.detach().cpu()
    if isinstance(value, FunctionType | type):
        return ByValue.if_needed(value)
    return map_container(lambda item: freeze(item, model), value)


def thaw(value: Any, model: Any = None) -> Any:
    """Undo `freeze`, with new Keras objects on every call."""
    kind = value.get(TAG) if type(value) is dict else None
    if kind == "model":
        with _building():
            return _fill(blueprint.build(value["blueprint"], thaw), value)
    if kind == "variable":
        described = {key: value[key] for key in ("trainable", "dtype", "name")}
        return keras.Variable(value["value"].clone(), **described)
    if kind == "optimizer":
        return _thaw_optimizer(value, model)
    if kind == "optimizer map":
        parts = thaw(value["optimizers"], model)
        rules = {pattern: parts[index] for pattern, index in value["rules"].items()}
        return keras.optimizers.OptimizerMap(parts[0], rules)
    if kind == "distribution":
        return _thaw_distribution(value)
    if kind == "component":
        return _patch(_new_component(value), value["patches"], model)
    if isinstance(value, ByValue):
        return value.obj
    return map_container(lambda item: thaw(item, model), value)


def duplicate(value: Any, model: Any = None) -> Any:
    """Copy the Keras objects in a value. Optimizers start afresh; all else is shared."""
    if isinstance(value, keras.Layer):
        stored, twin = _freeze_model(value, None, None)
        stored["optimizers"] = []
        with _building():
            return _fill(twin, stored)
    return thaw(freeze(value, model), model)


# Models


def freeze_model(model: Any, recipe: Recipe | None = None, inputs: Any = None) -> dict[str, Any]:
    """Store a model whole. `inputs` describes a batch that makes it create its variables."""
    return _freeze_model(model, recipe, inputs)[0]


def _freeze_model(model: Any, recipe: Recipe | None, inputs: Any) -> tuple[dict[str, Any], Any]:
    failure = None
    for make_blueprint in blueprint.candidates(model, recipe, inputs, partial(freeze, model=model)):
        try:
            with _building():
                plan = make_blueprint()
                twin = blueprint.build(plan, thaw)
            patches = _model_patches(model, twin)
        except Exception as error:
            failure = error
            continue
        arguments = keras_compat.compile_arguments(model)
        stored = {
            TAG: "model",
            "blueprint": plan,
            "patches": patches,
            "values": list(variables.PositionalState(model).state_dict().values()),
            "compile": freeze(arguments, model),
            "optimizers": [optimizer_state(each, model) for each in optimizers_of(model)],
        }
        return stored, twin
    raise ValueError(
        f"The Keras model {model.name!r} cannot be copied or stored, because it cannot be built "
        f"again: {str(failure).strip()}\nGive its custom classes a get_config that returns their "
        "constructor's arguments, or pass a function that builds the model as `module`."
    ) from failure


def _fill(model: Any, stored: dict[str, Any]) -> Any:
    variables.assign(variables.tensors(model), stored["values"], "model")
    if stored["compile"]:
        keras_compat.forget_compilation(model)
        keras.Model.compile(model, **thaw(stored["compile"], model), auto_scale_loss=False)
    holders = _holders(model)
    for position, patches in stored["patches"].items():
        _patch(holders[position], patches, model)
    for optimizer, state in zip(optimizers_of(model), stored["optimizers"], strict=False):
        load_optimizer_state(optimizer, model, state)
    return model


def optimizers_of(model: Any) -> list[Any]:
    """Return `model.optimizer` and any that a custom `compile` keeps beside it."""
    found = (value for _, value in sorted(vars(model).items()))
    return [value for value in found if isinstance(value, keras.optimizers.Optimizer)]


@contextmanager
def _building() -> Iterator[None]:
    """Build without side effects: values, names and the caller's generators are not ours."""
    with (
        seeded(0),
        keras_compat.fresh_names(),
        keras_compat.own_seed_generator(),
        keras_compat.without_distribution(),
        keras.device("cpu"),
        warnings.catch_warnings(action="ignore"),
    ):
        yield


def _holders(model: Any) -> list[Any]:
    return [*keras_compat.all_layers(model), *model.variables]


def _model_patches(model: Any, twin: Any) -> dict[int, dict[str, Any]]:
    originals, copies = _holders(model), _holders(twin)
    positions = {id(each): position for position, each in enumerate(copies)}
    if len(originals) != len(copies):  # A config forgets that a nested model shares an `Input`.
        originals, copies = (
            [each for each in holders if not isinstance(each, keras.layers.InputLayer)]
            for holders in (originals, copies)
        )
    if list(map(_kind, originals)) != list(map(_kind, copies)):
        raise ValueError("the rebuilt model has other layers or variables")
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
            patches[positions[id(other)]] = freeze(differences, model)
    return patches


def _kind(holder: Any) -> Any:
    if isinstance(holder, keras.Variable):
        return holder.shape, holder.dtype
    return type(holder).__qualname__


# Patches


def _attributes(obj: Any) -> dict[str, Any]:
    if isinstance(obj, keras.Variable):
        state = {"trainable": obj.trainable, "requires_grad": obj.value.requires_grad}
        return {"regularizer": obj.regularizer, "constraint": obj.constraint, **state}
    return own_attributes(obj)


def _differences(original: Any, twin: Any) -> dict[str, Any]:
    theirs = _attributes(twin)
    return {
        key: value
        for key, value in _attributes(original).items()
        if key not in theirs or not _same(value, theirs[key], set())
    }


def _same(a: Any, b: Any, seen: set[int]) -> bool:
    """Compare two attributes, taking layers and variables on trust: they have their own turn."""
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
    if isinstance(a, type) and a.__qualname__ != b.__qualname__:
        return False
    ours, theirs = dict(contents(a)), dict(contents(b))
    if not ours and not isinstance(a, (dict, FunctionType, *COLLECTIONS)):
        return not theirs and getattr(a, "__dict__", None) == {}
    seen = seen | {id(a)}
    return ours.keys() == theirs.keys() and all(_same(ours[k], theirs[k], seen) for k in ours)


def _patch(obj: Any, patches: dict[str, Any], model: Any) -> Any:
    for name, value in thaw(copy.deepcopy(patches), model).items():
        holder = obj.value if name == "requires_grad" and isinstance(obj, keras.Variable) else obj
        keras_compat.untracked_setattr(holder, name, value)
    if isinstance(obj, keras.Variable) and "trainable" in patches:
        obj.value.requires_grad = patches.get("requires_grad", obj.value.requires_grad)
    return obj


# Optimizers, losses and metrics


def _class_reference(obj: Any) -> Any:
    """Name Keras's own classes by their public path, since their modules move."""
    cls = type(obj)
    for package, base in COMPONENTS.items():
        public = getattr(getattr(keras, package), cls.__name__, None)
        if isinstance(obj, base) and public in cls.__mro__ and home(cls).startswith("keras."):
            return f"{package}.{cls.__name__}"
    return ByValue.if_needed(cls)


def _class(reference: Any) -> Any:
    if isinstance(reference, str):
        package, name = reference.split(".")
        return getattr(getattr(keras, package), name)
    return thaw(reference)


def _freeze_optimizer(optimizer: Any, model: Any) -> dict[str, Any]:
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
    rate = config.get("learning_rate")
    if callable(rate):
        config["learning_rate"] = ByValue.if_needed(rate)
    return {
        TAG: "optimizer",
        "class": _class_reference(optimizer),
        "config": freeze(config, model),
        "excluded_positions": positions,
        "excluded_pattern": pattern,
    }


def _explicit_map(multi: Any, model: Any) -> Any:
    """Write out what a function chooses for each weight, so that its optimizers can be copied."""
    given = keras_compat.optimizer_map(multi)
    if model is None or type(given) is keras.optimizers.OptimizerMap:
        return given
    rules: dict[str, Any] = {}
    for variable in variables.learnable(model).values():
        part = keras_compat.part_for(multi, variable)
        if rules.setdefault(variable.path, part) is not part:
            raise ValueError(
                f"The MultiOptimizer has different optimizers for two weights with the path "
                f"{variable.path!r}. Give their layers different names."
            )
    return keras.optimizers.OptimizerMap(next(iter(rules.values())), rules)


def _freeze_optimizer_map(default: Any, rules: dict[str, Any], model: Any) -> dict[str, Any]:
    parts = list(dict.fromkeys([default, *rules.values()]))  # Several rules may share one.
    positions = {pattern: parts.index(part) for pattern, part in rules.items()}
    return {TAG: "optimizer map", "optimizers": freeze(parts, model), "rules": positions}


def _thaw_optimizer(stored: dict[str, Any], model: Any) -> Any:
    optimizer = _class(stored["class"])(**thaw(stored["config"], model))
    positions, pattern = stored["excluded_positions"], stored["excluded_pattern"]
    if positions or pattern:
        excluded = [model.variables[position] for position in positions]
        optimizer.exclude_from_weight_decay(excluded, [pattern] if pattern else None)
    return optimizer


def _freeze_component(obj: Any) -> dict[str, Any]:
    stored = {TAG: "component", "class": _class_reference(obj)}
    try:
        twin = _new_component({**stored, "config": (config := obj.get_config())})
    except Exception:  # No usable config: the patches will hold every attribute.
        twin = _new_component({**stored, "config": (config := None)})
    patches = {**_differences(obj, twin), "name": obj.name}  # Names are numbered as they come.
    frozen = freeze({"config": config, "patches": patches}, model=obj)
    return {**stored, **frozen}


def _new_component(stored: dict[str, Any]) -> Any:
    cls = _class(stored["class"])
    if stored["config"] is not None:
        return cls.from_config(thaw(stored["config"]))
    obj = cls.__new__(cls)
    base = keras.losses.Loss if isinstance(obj, keras.losses.Loss) else keras.metrics.Metric
    base.__init__(obj)
    return obj


# Distributions, which come to hold process groups


def _freeze_distribution(distribution: Any) -> dict[str, Any]:
    mesh, layouts = distribution.device_mesh, None
    if isinstance(distribution, keras.distribution.ModelParallel):
        layouts = {key: each.axes for key, each in keras_compat.layout_map(distribution).items()}
    return {
        TAG: "distribution",
        "mesh": (tuple(mesh.shape), list(mesh.axis_names), mesh.devices.tolist()),
        "batch_axis": distribution.batch_dim_name,
        "layouts": layouts,
    }


def _thaw_distribution(stored: dict[str, Any]) -> Any:
    mesh = keras.distribution.DeviceMesh(*stored["mesh"])
    if stored["layouts"] is None:
        return keras.distribution.DataParallel(mesh)
    layouts = keras.distribution.LayoutMap(mesh)
    layouts.update(stored["layouts"])
    return keras.distribution.ModelParallel(layout_map=layouts, batch_dim_name=stored["batch_axis"])
