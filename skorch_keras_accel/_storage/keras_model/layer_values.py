"""The values that a model computes with although they are not among its variables.

Examples are a random mask that a layer draws as it is built, and the state of a stateful LSTM. A
model that is built again would have others.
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
from ..._keras.object_graph import is_library, map_container, own_attributes
from ..._utils.code_pickles import uses_of_globals
from ..._utils.types import Params
from .code_names import mentioned_names
from .layer_state import visible_layers


def loose_variables(holders: list[Any], listed: list[keras.Variable]) -> list[keras.Variable]:
    """Return the variables that some layers or losses hold, less those that a model has listed."""
    known = set(map(id, listed))
    found = []
    for holder in holders:
        attributes = own_attributes(holder)
        for name in sorted(attributes):
            value = attributes[name]
            for item in value if isinstance(value, list | tuple) else [value]:
                if isinstance(item, keras.Variable) and id(item) not in known:
                    known.add(id(item))
                    found.append(item)
    return found


def loose_tensors(model: keras.Layer) -> list[torch.Tensor]:
    variables = loose_variables(keras_compat.all_layers(model), model.variables)
    return [variable.value for variable in variables]


def constants(model: keras.Model, with_settings: bool = True) -> Params:
    """Return the numeric attributes of the user's own layers, by names such as "2/mask".

    Numbers and lists count as settings, such as a dropout rate, unless the layer may have drawn
    them at random. Arrays never do.
    """
    found = {}
    for position, layer in enumerate(visible_layers(model)):
        if is_library(layer) and not isinstance(layer, keras.layers.Lambda):
            continue
        # What `call` keeps comes from a batch, which must not be stored.
        skipped = _keras_attributes() | _assigned_in(type(layer).call)
        for name, value in own_attributes(layer).items():
            if name in skipped or not _is_numeric(value):
                continue
            has_arrays = any(map(_is_array, keras.tree.flatten(value)))
            if with_settings or has_arrays or _may_be_drawn(type(layer), name):
                found[f"{position}/{name}"] = map_container(lambda item: item, value)
    return found


def _may_be_drawn(cls: Any, attribute: str) -> bool:
    """Tell whether a layer uses random numbers as it is made, and does not take the attribute."""
    if attribute in inspect.signature(cls.__init__).parameters:
        return False
    methods = [inspect.unwrap(cls.__init__), inspect.unwrap(cls.build)]
    names = (name for method in methods for name in mentioned_names(method.__code__))
    return any("rand" in name or "rng" in name for name in names)


def set_constants(model: keras.Model, stored: Params) -> None:
    """Give the layers what `constants` has returned. Arrays of the user's are not overwritten."""
    layers = list(visible_layers(model))
    current = constants(model)
    for key in stored.keys() & current.keys():
        position, _, name = key.partition("/")
        value = _with_types_of(current[key], stored[key])
        if _digest([value]) != _digest([current[key]]):
            keras_compat.untracked_setattr(layers[int(position)], name, value)


def _with_types_of(like: Any, value: Any) -> Any:
    """Make arrays, tensors and numbers of the leaves of a stored value, as `like` has them."""
    leaves, stored_leaves = keras.tree.flatten(like), keras.tree.flatten(value)
    if len(leaves) != len(stored_leaves):
        return value
    converted: list[Any] = []
    for leaf, stored in zip(leaves, stored_leaves, strict=True):
        if isinstance(leaf, torch.Tensor):
            converted.append(torch.as_tensor(stored).to(leaf.device))
        elif isinstance(leaf, np.ndarray):
            converted.append(np.asarray(from_torch(stored), leaf.dtype))
        else:
            converted.append(stored.item() if isinstance(stored, torch.Tensor) else stored)
    return keras.tree.pack_sequence_as(like, converted)


def fixed_digest(model: keras.Layer, closures: bool = True) -> str:
    """Hash the arrays that cannot be set: in the graph of a functional model, and in closures."""
    arrays: list[object] = []
    for layer in visible_layers(model):
        if isinstance(layer, keras.Function):
            for _, args, kwargs, _ in keras_compat.wiring(layer):
                arrays += filter(_is_array, keras.tree.flatten([args, kwargs]))
        if closures:
            arrays += _in_closures(layer)
    return _digest(sorted(_digest([array]) for array in arrays))


def _in_closures(layer: keras.Layer) -> Iterator[object]:
    for function in own_attributes(layer).values():
        if isinstance(function, FunctionType) and function.__closure__ and not is_library(function):
            for value, is_measured in uses_of_globals(function):
                if _is_array(value) and not is_measured:
                    yield value


def _is_array(value: object) -> bool:
    if isinstance(value, np.ndarray):
        return value.dtype.kind in "biuf"
    return type(value) is torch.Tensor and value.layout is torch.strided and not value.is_meta


def _is_numeric(value: object) -> bool:
    """Tell whether a value is an array, a number, or a container that holds only those."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, list | tuple):
        return bool(value) and all(_is_numeric(x) or isinstance(x, bool | np.bool_) for x in value)
    return _is_array(value) or (isinstance(value, Number) and not isinstance(value, bool | complex))


def _digest(values: list[Any]) -> str:
    """Hash numbers by their values in float32, to which Keras's configs may round them."""
    digest = hashlib.blake2b(digest_size=12)
    for leaf in keras.tree.flatten(values):
        array = np.asarray(from_torch(leaf))
        digest.update((array.astype(np.float32) if array.dtype.kind == "f" else array).tobytes())
    return digest.hexdigest()


@functools.cache
def _keras_attributes() -> frozenset[str]:
    with keras_compat.fresh_names():
        return frozenset(vars(keras.Model()))


@functools.lru_cache(256)
def _assigned_in(call: Any) -> frozenset[str]:
    """Return the attributes that a method sets, or to which it adds an item."""
    steps = list(dis.get_instructions(call))
    names = {step.argval for step in steps if step.opname == "STORE_ATTR"}
    for step, after in pairwise(steps):
        if step.opname == "LOAD_ATTR" and after.argval in ("append", "extend"):
            names.add(step.argval)
    return frozenset(names)
