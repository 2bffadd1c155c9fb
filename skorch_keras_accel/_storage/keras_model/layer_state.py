"""Describes a model's layers for stored state: their kinds, and what training changes in them."""

from types import FunctionType
from typing import Any

import keras
import numpy as np

from ..._keras.layer_lists import visible_layers
from ..._keras.object_graph import own_attributes

#: For each layer, the name of its class under "class", and its settings as text.
Outline = list[dict[str, str]]
#: For each layer, its numeric attributes by name.
Numbers = list[dict[str, Any]]

NUMBER_TYPES = (int, float, np.number)


def kinds(model: keras.Model) -> list[str]:
    """Describe each layer by its class and activation, which variable shapes do not show."""
    return [_kind_of(layer) for layer in visible_layers(model)]


def _kind_of(layer: keras.Layer) -> str:
    class_name = type(layer).__name__
    activation = getattr(layer, "activation", None)
    activation_name = getattr(activation, "__name__", None)
    return f"{class_name}({activation_name})" if activation_name else class_name


def outline(model: keras.Model) -> Outline:
    """Describe each layer by its class, its simple public settings and its functions' names."""
    return [_outline_of(layer) for layer in visible_layers(model)]


def _outline_of(layer: keras.Layer) -> dict[str, str]:
    settings = {}
    for name, value in own_attributes(layer).items():
        if name.startswith("_") or name == "name":
            continue
        if isinstance(value, int | float | str):
            settings[name] = repr(value)
        elif isinstance(value, FunctionType):
            settings[name] = value.__name__
    settings["class"] = type(layer).__name__
    return settings


def numbers(model: keras.Model) -> Numbers:
    """Return the numeric attributes of each layer, such as a dropout rate or a counter."""
    return [_numbers_of(layer) for layer in visible_layers(model)]


def _numbers_of(layer: keras.Layer) -> dict[str, Any]:
    attributes = own_attributes(layer)
    return {name: value for name, value in attributes.items() if isinstance(value, NUMBER_TYPES)}


def changes(model: keras.Model, initial: Numbers) -> dict[str, Any]:
    """Return which variables are trainable, and the numeric attributes changed since `initial`."""
    changed = []
    for now, before in zip(numbers(model), initial, strict=False):
        changed.append({name: value for name, value in now.items() if value != before.get(name)})

    is_trainable = [variable.value.requires_grad for variable in model.variables]
    return {"layers": changed, "trains": is_trainable}


def apply_changes(model: keras.Model, changed: dict[str, Any]) -> None:
    """Restore what `changes` returned."""
    for layer, attributes in zip(visible_layers(model), changed["layers"], strict=False):
        for name, value in attributes.items():
            setattr(layer, name, value)

    for variable, is_trainable in zip(model.variables, changed["trains"], strict=True):
        variable.trainable = is_trainable
