"""Patches: the attributes in which a rebuilt Keras object differs from its original.

A config misses whatever `get_config` forgets, and whatever was changed after construction. Such
attributes are found by comparing the original with a rebuilt twin, and are set again on loading.
"""

from types import FunctionType
from typing import Any, TypeAlias

import keras
import numpy as np
import torch

from ..._compat import keras as keras_compat
from ..._keras.model_optimizers import optimizers_in
from ..._keras.object_graph import ATOMS, COLLECTIONS, contents, is_library, own_attributes, walk
from . import layer_values

#: The original's values of the attributes that differ, by name.
Patch = dict[str, Any]
Patchable: TypeAlias = keras.Layer | keras.Variable

#: Two attributes of one of these types pass as equal. Layers and variables get their own patches.
NOT_COMPARED = (keras.Layer, keras.Variable, keras.KerasTensor, keras.Initializer)
#: Two attributes of one of these types pass as equal if their classes have the same name.
COMPARED_BY_CLASS = (
    keras.Metric,
    keras.random.SeedGenerator,
    torch.nn.Module,
    torch.optim.Optimizer,
)


# Finding and applying patches


def find_patch(*, original: object, twin: object) -> Patch:
    """Return the attributes of a layer, variable, loss or metric that its twin lacks or changed."""
    original_attributes = _attributes(original)
    twin_attributes = _attributes(twin)
    patch = {
        name: value
        for name, value in original_attributes.items()
        if name not in twin_attributes or not _is_equal(value, twin_attributes[name], set())
    }

    # Setting a variable's `trainable` sets its `requires_grad` to the same value. skorch's
    # `Unfreezer` changes only the latter, which must then be restored too.
    is_trainable_patched = isinstance(original, keras.Variable) and "trainable" in patch
    if is_trainable_patched and original_attributes["requires_grad"] != patch["trainable"]:
        patch["requires_grad"] = original_attributes["requires_grad"]
    return patch


def apply_patch(obj: object, patch: Patch) -> None:
    """Set the attributes that `find_patch` returned."""
    is_variable = isinstance(obj, keras.Variable)
    for name, value in patch.items():
        if not (is_variable and name == "requires_grad"):
            keras_compat.untracked_setattr(obj, name, value)

    # This flag belongs to the variable's tensor. It comes last, as setting `trainable` changes it.
    if isinstance(obj, keras.Variable) and "requires_grad" in patch:
        obj.value.requires_grad = patch["requires_grad"]


def find_model_patches(*, original: keras.Layer, twin: keras.Layer) -> dict[int, Patch]:
    """Return a patch for each layer and variable that differs, by position in `patchable_parts`.

    Raise a `ValueError` if patches cannot make the twin equal to the original.
    """
    original_parts = patchable_parts(original)
    twin_parts = patchable_parts(twin)
    positions = {id(part): position for position, part in enumerate(twin_parts)}

    if len(original_parts) != len(twin_parts):
        # A config does not record that a nested model shares an `Input` with the outer one.
        original_parts = _without_inputs(original_parts)
        twin_parts = _without_inputs(twin_parts)

    if [_kind_of(part) for part in original_parts] != [_kind_of(part) for part in twin_parts]:
        raise ValueError("the rebuilt model has other layers or variables")

    # The arrays in closures may differ, because a patch can replace the whole function.
    original_constants = layer_values.fixed_digest(original, with_closures=False)
    if layer_values.fixed_digest(twin, with_closures=False) != original_constants:
        raise ValueError("the rebuilt model has other constants")

    original_ids = {id(part) for part in original_parts}
    if any(id(part) in original_ids for part in twin_parts):
        raise ValueError("the rebuilt model shares layers with the original")

    patches = {}
    for part, twin_part in zip(original_parts, twin_parts, strict=True):
        patch = find_patch(original=part, twin=twin_part)
        if _refers_to_any(patch, original_ids):
            raise ValueError(f"{part.name!r} refers to other layers in {sorted(patch)}")
        if patch:
            patches[positions[id(twin_part)]] = patch
    return patches


def patchable_parts(model: keras.Layer) -> list[Patchable]:
    """Return a model's layers and variables. Stored patches refer to positions in this list."""
    return [*keras_compat.all_layers(model), *model.variables]


def _without_inputs(parts: list[Patchable]) -> list[Patchable]:
    return [part for part in parts if not isinstance(part, keras.layers.InputLayer)]


def _refers_to_any(patch: Patch, ids: set[int]) -> bool:
    # An optimizer refers to the model's variables, but its stored form has only their positions.
    optimizer_ids = {
        id(found) for found in optimizers_in(patch) if isinstance(found, keras.Optimizer)
    }
    nodes = walk(patch.values(), stop_at=lambda obj: id(obj) in optimizer_ids)
    return any(id(node.obj) in ids for node in nodes)


def _attributes(obj: object) -> dict[str, Any]:
    if isinstance(obj, keras.Variable):
        return {
            "regularizer": obj.regularizer,
            "constraint": obj.constraint,
            "trainable": obj.trainable,
            "requires_grad": obj.value.requires_grad,
        }
    return own_attributes(obj)


# Comparing


def _kind_of(part: Patchable) -> object:
    """Return what must be equal between a layer or variable and its rebuilt twin."""
    if isinstance(part, keras.Variable):
        return part.shape, part.dtype
    return _name_and_code(type(part))


def _name_and_code(cls: type) -> tuple[str, list[object]]:
    """Return a key that is equal for two classes with the same name and the same methods."""
    code: list[object] = []
    for base in cls.__mro__:
        if not is_library(base):
            methods = [member for member in vars(base).values() if isinstance(member, FunctionType)]
            code.extend(method.__code__ for method in methods)
    return cls.__qualname__, code


def _is_equal(value: Any, other: Any, enclosing_ids: set[int]) -> bool:
    """Compare an attribute of the original with the twin's.

    `enclosing_ids` has the objects that `value` was reached through, so that reference cycles end.
    """
    if value is other or id(value) in enclosing_ids:
        return True
    for cls in NOT_COMPARED:
        if isinstance(value, cls):
            return isinstance(other, cls)

    if type(value).__qualname__ != type(other).__qualname__:
        return False
    if isinstance(value, keras.optimizers.Optimizer):  # An optimizer is always stored.
        return False
    if isinstance(value, COMPARED_BY_CLASS):
        return True

    if isinstance(value, (*ATOMS, slice)):
        return bool(value == other)
    if isinstance(value, np.ndarray):
        return np.array_equal(value, other)
    if isinstance(value, torch.Tensor):
        return value.dtype == other.dtype and torch.equal(value.cpu(), other.cpu())

    if isinstance(value, FunctionType) and value.__code__ is not other.__code__:
        return False
    if isinstance(value, type) and _name_and_code(value) != _name_and_code(other):
        return False
    return _has_equal_contents(value, other, enclosing_ids | {id(value)})


def _has_equal_contents(value: object, other: object, enclosing_ids: set[int]) -> bool:
    items = dict(contents(value))
    other_items = dict(contents(other))
    if items.keys() != other_items.keys():
        return False

    if not items and not isinstance(value, (dict, FunctionType, *COLLECTIONS)):
        # An object that shows no contents may hide its state, unless its `__dict__` is empty.
        return getattr(value, "__dict__", None) == {}
    return all(_is_equal(items[key], other_items[key], enclosing_ids) for key in items)
