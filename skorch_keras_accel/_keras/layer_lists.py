"""Lists a model's layers. Stored files name layers by their positions in these lists."""

from collections.abc import Iterator

import keras

from .._compat import keras as keras_compat
from .object_graph import is_library


def layers_without_inputs(model: keras.Layer) -> list[keras.Layer]:
    """Return a model and its layers, each before its sublayers. A copy gives the same order."""
    layers = keras_compat.all_layers(model)
    return [layer for layer in layers if not isinstance(layer, keras.layers.InputLayer)]


def visible_layers(layer: keras.Layer) -> Iterator[keras.Layer]:
    """Yield a layer and the sublayers that the user put together.

    The sublayers of Keras's own layers are left out, because they may change between versions.
    """
    yield layer
    if isinstance(layer, keras.Model) or not is_library(layer):
        for sublayer in keras_compat.tracked(layer)["layers"]:
            if not isinstance(sublayer, keras.layers.InputLayer):
                yield from visible_layers(sublayer)
