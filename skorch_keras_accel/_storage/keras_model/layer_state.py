"""Describes a model's layers for stored state: their kinds, and what training changes in them."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import keras
import numpy as np

from ..._compat import keras as keras_compat
from ..._keras.object_graph import is_library, own_attributes


def visible_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yield a layer and the sublayers that the user put together.

    Those inside Keras's own layers are left out, because they may change between versions.
    """
    yield layer
    if isinstance(layer, keras.Model) or not is_library(layer):
        for sublayer in keras_compat.tracked(layer)["layers"]:
            if not isinstance(sublayer, keras.layers.InputLayer):
                yield from visible_layers(sublayer)


def kinds(model: keras.Model) -> list[str]:
    """Describe each layer by its class and activation, which variable shapes do not show."""
    found = []
    for layer in visible_layers(model):
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        found.append(type(layer).__name__ + (f"({activation})" if activation else ""))
    return found


def outline(model: keras.Model) -> list[dict[str, str]]:
    """Describe each layer by its class, its simple public settings and its functions' names."""
    found = []
    for layer in visible_layers(model):
        public = {k: v for k, v in own_attributes(layer).items() if k[0] != "_" and k != "name"}
        simple = {k: repr(v) for k, v in public.items() if isinstance(v, int | float | str)}
        functions = {k: v.__name__ for k, v in public.items() if isinstance(v, FunctionType)}
        found.append({**simple, **functions, "class": type(layer).__name__})
    return found


def numbers(model: keras.Model) -> list[dict[str, Any]]:
    """Return the numeric attributes of each layer, such as a dropout rate or a counter."""
    layers = (own_attributes(layer).items() for layer in visible_layers(model))
    return [{k: v for k, v in each if isinstance(v, int | float | np.number)} for each in layers]


def changes(model: keras.Model, initial: list[dict[str, Any]]) -> dict[str, Any]:
    """Return which variables are trainable, and the numeric attributes changed since `initial`."""
    pairs = zip(numbers(model), initial, strict=False)
    changed = [{k: v for k, v in now.items() if v != before.get(k)} for now, before in pairs]
    return {"layers": changed, "trains": [each.value.requires_grad for each in model.variables]}


def apply_changes(model: keras.Model, changed: dict[str, Any]) -> None:
    """Restore what `changes` returned."""
    for layer, attributes in zip(visible_layers(model), changed["layers"], strict=False):
        for name, value in attributes.items():
            setattr(layer, name, value)
    for variable, trains in zip(model.variables, changed["trains"], strict=True):
        variable.trainable = trains
