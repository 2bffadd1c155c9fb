"""A model's layers as stored state sees them: their kinds, and attributes that training changes."""

from collections.abc import Iterator
from types import FunctionType
from typing import Any

import keras
import numpy as np

from .._compat import keras as keras_compat
from .object_graph import is_library, own_attributes


def visible_layers(layer: Any) -> Iterator[Any]:
    """Yield the layers that the user put together. What is inside Keras's own may change."""
    yield layer
    if isinstance(layer, keras.Model) or not is_library(layer):
        for sublayer in keras_compat.tracked(layer)["layers"]:
            if not isinstance(sublayer, keras.layers.InputLayer):
                yield from visible_layers(sublayer)


def kinds(model: Any) -> list[str]:
    """Describe each layer by what the shapes of its variables do not show."""
    found = []
    for layer in visible_layers(model):
        activation = getattr(getattr(layer, "activation", None), "__name__", None)
        found.append(type(layer).__name__ + (f"({activation})" if activation else ""))
    return found


def outline(model: Any) -> list[dict[str, str]]:
    """Describe each layer by its class, its simple public settings and its functions' names."""
    found = []
    for layer in visible_layers(model):
        public = {k: v for k, v in own_attributes(layer).items() if k[0] != "_" and k != "name"}
        simple = {k: repr(v) for k, v in public.items() if isinstance(v, int | float | str)}
        functions = {k: v.__name__ for k, v in public.items() if isinstance(v, FunctionType)}
        found.append({**simple, **functions, "class": type(layer).__name__})
    return found


def numbers(model: Any) -> list[dict[str, Any]]:
    """Return the numeric attributes of each layer, such as a dropout rate or a counter."""
    return [
        {k: v for k, v in own_attributes(layer).items() if isinstance(v, int | float | np.number)}
        for layer in visible_layers(model)
    ]


def changes(model: Any, initial: list[dict[str, Any]]) -> dict[str, Any]:
    """Return which variables train, and the numbers that are no longer as they were built."""
    changed = [
        {name: value for name, value in now.items() if value != before.get(name)}
        for now, before in zip(numbers(model), initial, strict=False)
    ]
    return {"layers": changed, "trains": [each.value.requires_grad for each in model.variables]}


def apply_changes(model: Any, changed: dict[str, Any]) -> None:
    for layer, attributes in zip(visible_layers(model), changed["layers"], strict=False):
        for name, value in attributes.items():
            setattr(layer, name, value)
    for variable, trains in zip(model.variables, changed["trains"], strict=True):
        variable.trainable = trains
