"""Takes a custom layer apart, and rebuilds it from the parts without calling its constructor.

This is for instances whose config cannot rebuild them, such as a Model subclass with constructor
arguments and no `get_config`. A layer's parts are its sublayers, weights and seed generators.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras

from ..._compat import keras as keras_compat
from ..._keras.object_graph import map_container, own_attributes
from ..._utils.types import Params

#: `serialize` or `deserialize`, which are passed in because their module imports this one.
Converter = Callable[[Any], Any]
#: In a stored attribute, `{PART: (kind, index)}` stands for one of the layer's parts.
PART = "__part__"


@contextmanager
def dissected(layers: list[keras.Layer], serialize: Converter) -> Iterator[list[Params]]:
    """Yield a description of each layer, and replace the layers' `get_config` for the block.

    A layer's config then has only the index of its description and the configs of its sublayers.
    """
    descriptions = [_describe(layer, serialize) for layer in layers]
    try:
        for index, layer in enumerate(layers):
            vars(layer)["get_config"] = partial(_dissected_config, layer, index)
        yield descriptions
    finally:
        for layer in layers:
            vars(layer).pop("get_config", None)


def _dissected_config(layer: keras.Layer, index: int) -> Params:
    sublayers = keras_compat.tracked(layer)["layers"]
    return {"index": index, "layers": keras.saving.serialize_keras_object(sublayers)}


def _describe(layer: keras.Layer, serialize: Converter) -> Params:
    """Describe a layer by its weights, its seed generators and its attributes."""
    parts = keras_compat.tracked(layer)
    positions = {}
    for kind, parts_of_kind in parts.items():
        for index, part in enumerate(parts_of_kind):
            positions[id(part)] = (kind, index)

    def with_positions(value: object) -> Any:
        if id(value) in positions:
            return {PART: positions[id(value)]}
        return map_container(with_positions, value)

    return {
        "name": layer.name,
        "dtype": keras.dtype_policies.serialize(layer.dtype_policy),
        "trainable": [_describe_weight(weight) for weight in parts["trainable"]],
        "non_trainable": [_describe_weight(weight) for weight in parts["non_trainable"]],
        "seed_generators": [generator.get_config() for generator in parts["seed_generators"]],
        "attributes": serialize(with_positions(own_attributes(layer))),
    }


def _describe_weight(weight: keras.Variable) -> Params:
    return {"shape": weight.shape, "dtype": weight.dtype, "name": weight.name}


class Assembler:
    """Stands in for a dissected class while Keras reads a config, and rebuilds its layers."""

    def __init__(self, cls: Any, descriptions: list[Params], deserialize: Converter) -> None:
        self.cls = cls
        self.descriptions = descriptions
        self.deserialize = deserialize

    def from_config(self, config: Params) -> keras.Layer:
        """Rebuild one layer. Keras calls this with the config that `dissected` gave the layer."""
        description = self.descriptions[config["index"]]

        layer = self.cls.__new__(self.cls)
        base = keras.Model if issubclass(self.cls, keras.Model) else keras.Layer
        base.__init__(layer, name=description["name"], dtype=description["dtype"])
        parts = _add_parts(layer, description, sublayer_configs=config["layers"])

        def with_parts(value: object) -> Any:
            if isinstance(value, dict) and PART in value:
                kind, index = value[PART]
                return parts[kind][index]
            return map_container(with_parts, value)

        attributes = with_parts(self.deserialize(description["attributes"]))
        for name, value in attributes.items():
            setattr(layer, name, value)
        return layer


def _add_parts(
    layer: keras.Layer, description: Params, sublayer_configs: list[Params]
) -> dict[str, list[Any]]:
    """Create the parts of an empty layer, and return them as `keras_compat.tracked` would."""
    sublayers = keras.saving.deserialize_keras_object(sublayer_configs)
    add_weight = partial(layer.add_weight, initializer="zeros")
    trainable = [add_weight(**weight) for weight in description["trainable"]]
    frozen = [add_weight(**weight, trainable=False) for weight in description["non_trainable"]]
    generators = [keras.random.SeedGenerator(**config) for config in description["seed_generators"]]

    # The order in which parts are tracked decides the order of the model's variables.
    for part in [*sublayers, *generators]:
        keras_compat.track(layer, part)

    return {
        "layers": sublayers,
        "trainable": trainable,
        "non_trainable": frozen,
        "seed_generators": generators,
    }
