"""Rebuilds a custom layer from its parts, without calling its constructor.

This is for instances whose config cannot rebuild them, such as a Model subclass with constructor
arguments and no `get_config`.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from .._compat import keras as keras_compat
from .object_graph import map_container, own_attributes

PART = "__part__"


@contextmanager
def dissected(layers: list[Any], freeze: Callable[[Any], Any]) -> Iterator[list[dict[str, Any]]]:
    """Have the layers' configs point into a list of descriptions, which the block receives."""
    descriptions = [_describe(layer, freeze) for layer in layers]
    try:
        for index, layer in enumerate(layers):
            vars(layer)["get_config"] = partial(_config, layer, index)
        yield descriptions
    finally:
        for layer in layers:
            vars(layer).pop("get_config", None)


def _config(layer: Any, index: int) -> dict[str, Any]:
    sublayers = keras_compat.tracked(layer)["layers"]
    return {"index": index, "layers": keras.saving.serialize_keras_object(sublayers)}


def _describe(layer: Any, freeze: Callable[[Any], Any]) -> dict[str, Any]:
    tracked = keras_compat.tracked(layer)
    kinds = ("layers", "trainable", "non_trainable", "seed_generators")
    places = {id(part): (kind, i) for kind in kinds for i, part in enumerate(tracked[kind])}

    def refer(value: Any) -> Any:
        return {PART: places[id(value)]} if id(value) in places else map_container(refer, value)

    def weight(variable: Any) -> dict[str, Any]:
        return {"shape": variable.shape, "dtype": variable.dtype, "name": variable.name}

    return {
        "name": layer.name,
        "dtype": keras.dtype_policies.serialize(layer.dtype_policy),
        "trainable": list(map(weight, tracked["trainable"])),
        "non_trainable": list(map(weight, tracked["non_trainable"])),
        "seed_generators": [each.get_config() for each in tracked["seed_generators"]],
        "attributes": freeze(refer(own_attributes(layer))),
    }


class Assembler:
    """Stands in for a dissected class when Keras reads the config."""

    def __init__(self, cls: Any, descriptions: list[dict[str, Any]], thaw: Callable[[Any], Any]):
        self.cls, self.descriptions, self.thaw = cls, descriptions, thaw

    def from_config(self, config: dict[str, Any]) -> Any:
        described = self.descriptions[config["index"]]
        layer = self.cls.__new__(self.cls)
        base = keras.Model if issubclass(self.cls, keras.Model) else keras.Layer
        base.__init__(layer, name=described["name"], dtype=described["dtype"])
        add_weight = partial(layer.add_weight, initializer="zeros")
        parts = {
            "layers": keras.saving.deserialize_keras_object(config["layers"]),
            "trainable": [add_weight(**each) for each in described["trainable"]],
            "non_trainable": [add_weight(**v, trainable=False) for v in described["non_trainable"]],
            "seed_generators": [
                keras.random.SeedGenerator(**g) for g in described["seed_generators"]
            ],
        }
        for part in (*parts["layers"], *parts["seed_generators"]):
            keras_compat.track(layer, part)  # In their old order, which fixes that of variables.

        def resolve(value: Any) -> Any:
            if isinstance(value, dict) and PART in value:
                kind, index = value[PART]
                return parts[kind][index]
            return map_container(resolve, value)

        for name, value in resolve(self.thaw(described["attributes"])).items():
            setattr(layer, name, value)
        return layer
