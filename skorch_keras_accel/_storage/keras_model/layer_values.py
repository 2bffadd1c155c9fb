"""The values that a model computes with although they are not in `model.variables`.

A model that is built again may have other such values. There are three kinds:

- *Loose variables* are Keras variables that no layer lists, such as the state of a stateful LSTM.
- *Constants* are numeric attributes of a custom layer, such as a random mask that `build` draws.
- *Fixed arrays* are in a closure or in the graph of a functional model. They cannot be set, so they
  are only compared, by a hash.
"""

import dis
import functools
import hashlib
import inspect
from collections.abc import Iterator
from itertools import pairwise
from numbers import Number
from types import FunctionType
from typing import Any

import keras
import numpy as np
import torch

from ..._compat import keras as keras_compat
from ..._data import from_torch
from ..._keras.layer_lists import visible_layers
from ..._keras.object_graph import is_library, map_container, own_attributes
from ..._utils.code_names import mentioned_names, uses_of_globals
from ..._utils.types import Params

# Loose variables


def loose_variables(holders: list[Any], listed: list[keras.Variable]) -> list[keras.Variable]:
    """Return the variables in the attributes of layers, losses or metrics that are not `listed`."""
    known_ids = {id(variable) for variable in listed}
    loose = []
    for holder in holders:
        attributes = own_attributes(holder)
        for name in sorted(attributes):
            value = attributes[name]
            items = value if isinstance(value, list | tuple) else [value]
            for item in items:
                if isinstance(item, keras.Variable) and id(item) not in known_ids:
                    known_ids.add(id(item))
                    loose.append(item)
    return loose


def loose_tensors(model: keras.Layer) -> list[torch.Tensor]:
    """Return the tensors of a model's loose variables."""
    variables = loose_variables(keras_compat.all_layers(model), listed=model.variables)
    return [variable.value for variable in variables]


# Constants


def constants(model: keras.Model, *, with_settings: bool = True) -> Params:
    """Return the numeric attributes of the user's own layers, by keys such as "2/mask".

    Without `with_settings`, numbers and lists of numbers are left out, since they tend to be
    settings such as a dropout rate. They are kept if the layer may have drawn them at random.
    """
    found = {}
    for position, layer in enumerate(visible_layers(model)):
        if is_library(layer) and not isinstance(layer, keras.layers.Lambda):
            continue

        # An attribute that `call` sets comes from a batch, and training data must not be stored.
        skipped = _attributes_of_every_model() | _attributes_set_by(type(layer).call)
        for name, value in own_attributes(layer).items():
            if name in skipped or not _is_numeric(value):
                continue
            if with_settings or _has_arrays(value) or _may_be_random(type(layer), name):
                # A container is copied, so that the result holds none of Keras's tracked ones.
                found[f"{position}/{name}"] = map_container(lambda item: item, value)
    return found


def set_constants(model: keras.Model, stored: Params) -> None:
    """Give the layers what `constants` has returned.

    Attributes are replaced and not filled in place, since an array may be the user's own.
    """
    layers = list(visible_layers(model))
    current = constants(model)
    for key in stored.keys() & current.keys():
        position, _, name = key.partition("/")
        value = _converted(stored[key], like=current[key])
        if _digest([value]) != _digest([current[key]]):
            keras_compat.untracked_setattr(layers[int(position)], name, value)


def _converted(stored: Any, *, like: Any) -> Any:
    """Give a stored value the structure of `like`, and its tensors, arrays and numbers."""
    stored_leaves = keras.tree.flatten(stored)
    like_leaves = keras.tree.flatten(like)
    if len(stored_leaves) != len(like_leaves):
        return stored

    leaves: list[Any] = []
    for leaf, like_leaf in zip(stored_leaves, like_leaves, strict=True):
        if isinstance(like_leaf, torch.Tensor):
            leaves.append(torch.as_tensor(leaf).to(like_leaf.device))
        elif isinstance(like_leaf, np.ndarray):
            leaves.append(np.asarray(from_torch(leaf), like_leaf.dtype))
        elif isinstance(leaf, torch.Tensor):
            leaves.append(leaf.item())
        else:
            leaves.append(leaf)
    return keras.tree.pack_sequence_as(like, leaves)


def _may_be_random(layer_class: Any, attribute: str) -> bool:
    """Tell whether an attribute is no constructor argument, and the layer draws as it is built."""
    if attribute in inspect.signature(layer_class.__init__).parameters:
        return False

    names: set[str] = set()
    for method in (layer_class.__init__, layer_class.build):
        names |= mentioned_names(inspect.unwrap(method).__code__)
    return any("rand" in name or "rng" in name for name in names)


@functools.cache
def _attributes_of_every_model() -> frozenset[str]:
    with keras_compat.fresh_names():
        return frozenset(vars(keras.Model()))


@functools.lru_cache(maxsize=256)
def _attributes_set_by(method: Any) -> frozenset[str]:
    """Return the attributes that a method assigns, or to which it adds an item."""
    steps = list(dis.get_instructions(method))
    names = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    for step, next_step in pairwise(steps):
        if step.opname == "LOAD_ATTR" and next_step.argval in ("append", "extend"):
            names.add(step.argval)
    return frozenset(names)


# Fixed arrays


def fixed_digest(model: keras.Layer, *, with_closures: bool = True) -> str:
    """Hash the arrays that cannot be set: in the graph of a functional model, and in closures."""
    arrays: list[object] = []
    for layer in visible_layers(model):
        if isinstance(layer, keras.Function):
            arrays.extend(_arrays_in_graph(layer))
        if with_closures:
            arrays.extend(_arrays_in_closures(layer))

    digests = sorted(_digest([array]) for array in arrays)
    return _digest(digests)


def _arrays_in_graph(model: keras.Function) -> Iterator[object]:
    for _operation, args, kwargs, _outputs in keras_compat.wiring(model):
        for leaf in keras.tree.flatten([args, kwargs]):
            if _is_array(leaf):
                yield leaf


def _arrays_in_closures(layer: keras.Layer) -> Iterator[object]:
    for value in own_attributes(layer).values():
        if isinstance(value, FunctionType) and value.__closure__ and not is_library(value):
            for use in uses_of_globals(value):
                if _is_array(use.value) and not use.is_size_only:
                    yield use.value


# Arrays and numbers


def _is_array(value: object) -> bool:
    """Tell whether a value is a NumPy array of real numbers, or a dense tensor with values."""
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta


def _has_arrays(value: object) -> bool:
    return any(_is_array(leaf) for leaf in keras.tree.flatten(value))


def _is_numeric(value: object) -> bool:
    """Tell whether a value is an array, a number, or a container of only those and booleans."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        if not value:
            return False
        return all(_is_numeric(item) or isinstance(item, bool | np.bool_) for item in value)

    is_number = isinstance(value, Number) and not isinstance(value, bool | complex)
    return is_number or _is_array(value)


def _digest(values: list[Any]) -> str:
    """Hash numbers by their values in float32, to which Keras's configs may round them."""
    digest = hashlib.blake2b(digest_size=12)
    for leaf in keras.tree.flatten(values):
        array = np.asarray(from_torch(leaf))
        if array.dtype.kind == "f":
            array = array.astype(np.float32)
        digest.update(array.tobytes())
    return digest.hexdigest()
