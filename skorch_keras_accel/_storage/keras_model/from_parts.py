"""Rebuilds a custom layer from its parts, without calling its constructor.

This is for instances whose config cannot rebuild them, such as a Model subclass with constructor
arguments and no `get_config`.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras

from ..._compat import keras as keras_compat
from ..._keras.object_graph import map_container, own_attributes
from ..._utils.types import Params

#: `serialize` or `deserialize`, which are passed in because their module imports this one.
Converter = Callable[[Any], Any]
PART = "__part__"


@contextmanager
def dissected(layers: list[keras.Layer], serialize: Converter) -> Iterator[list[Params]]:
    """Yield a description of each layer. In the block, its config refers to that by index."""
    descriptions = [_describe(layer, serialize) for layer in layers]
    with ExitStack() as undo:
        for index, layer in enumerate(layers):
            undo.callback(vars(layer).pop, "get_config", None)
            vars(layer)["get_config"] = partial(_config, layer, index)
        yield descriptions


def _config(layer: keras.Layer, index: int) -> dict[str, Any]:
    sublayers = keras_compat.tracked(layer)["layers"]
    return {"index": index, "layers": keras.saving.serialize_keras_object(sublayers)}


def _describe(layer: keras.Layer, serialize: Converter) -> Params:
    """Describe a layer by its weights, its seed generators and its attributes.

    Where an attribute holds a sublayer, weight or seed generator, its position is stored instead.
    """
    tracked = keras_compat.tracked(layer)
    places = {id(part): (kind, i) for kind in tracked for i, part in enumerate(tracked[kind])}

    def refer(value: object) -> Any:
        return {PART: places[id(value)]} if id(value) in places else map_container(refer, value)

    def weight(variable: keras.Variable) -> dict[str, Any]:
        return {"shape": variable.shape, "dtype": variable.dtype, "name": variable.name}

    return {
        "name": layer.name,
        "dtype": keras.dtype_policies.serialize(layer.dtype_policy),
        "trainable": list(map(weight, tracked["trainable"])),
        "non_trainable": list(map(weight, tracked["non_trainable"])),
        "seed_generators": [each.get_config() for each in tracked["seed_generators"]],
        "attributes": serialize(refer(own_attributes(layer))),
    }


class Assembler:
    """Replaces a dissected class when Keras reads the config, and rebuilds its layers."""

    def __init__(self, cls: Any, descriptions: list[Params], deserialize: Converter) -> None:
        self.cls, self.descriptions, self.deserialize = cls, descriptions, deserialize

    def from_config(self, config: dict[str, Any]) -> keras.Layer:
        described = self.descriptions[config["index"]]
        layer = self.cls.__new__(self.cls)
        base = keras.Model if issubclass(self.cls, keras.Model) else keras.Layer
        base.__init__(layer, name=described["name"], dtype=described["dtype"])
        add_weight = partial(layer.add_weight, initializer="zeros")
        generators = described["seed_generators"]
        parts = {
            "layers": keras.saving.deserialize_keras_object(config["layers"]),
            "trainable": [add_weight(**each) for each in described["trainable"]],
            "non_trainable": [add_weight(**v, trainable=False) for v in described["non_trainable"]],
            "seed_generators": [keras.random.SeedGenerator(**each) for each in generators],
        }
        for part in (*parts["layers"], *parts["seed_generators"]):
            keras_compat.track(layer, part)  # This order fixes that of the model's variables.

        def resolve(value: object) -> Any:
            if isinstance(value, dict) and PART in value:
                kind, index = value[PART]
                return parts[kind][index]
            return map_container(resolve, value)

        for name, value in resolve(self.deserialize(described["attributes"])).items():
            setattr(layer, name, value)
        return layer
