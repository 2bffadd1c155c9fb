"""The weights of quantized layers. Keras keeps them among the buffers, but no step changes them."""

import keras

from .._compat import keras as keras_compat
from .._compat import keras_adapters
from .object_graph import is_library


def quantized_weights(model: keras.Model) -> list[keras.Variable]:
    """Return the integer kernels of a model's quantized layers, with their scales."""
    found = []
    for layer in keras_compat.all_layers(model):
        if not keras_adapters.is_quantized(layer):
            continue
        # A subclass may assign to anything, and in float8 the scales follow the data.
        if is_library(layer) and layer.quantization_mode != "float8":
            found += keras_compat.tracked(layer)["non_trainable"]
    return found
