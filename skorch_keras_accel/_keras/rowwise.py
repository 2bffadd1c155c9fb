"""Tells whether a model may predict more rows at a time than its batch size."""

import math

import keras

from .._compat import keras as keras_compat
from .stock import has_hooks, has_replaced_methods, is_stock

#: The number of activation values that one call may hold in memory.
MOST_VALUES = 2**21
#: In inference these treat each row by itself, and need little memory beyond their output.
LAYERS = {
    getattr(keras.layers, name)
    for name in (
        *("InputLayer", "Dense", "Embedding", "Flatten", "Reshape", "Add", "Concatenate"),
        *("Activation", "ReLU", "LeakyReLU", "PReLU", "ELU", "Softmax", "Dropout", "GaussianNoise"),
        *("BatchNormalization", "LayerNormalization"),
    )
}


def most_rows(model: keras.Model) -> int:
    """Return how many rows fit into one call, or 0 if one row might affect another's output."""
    if has_hooks(model) or has_replaced_methods(model):
        return 0
    values = 0
    for layer, _, kwargs, outputs in keras_compat.plain_wiring(model):
        if kwargs.get("training") or not _keeps_rows_apart(layer):
            return 0
        for shape in (output.shape for output in outputs):
            if len(shape) < 2 or shape[0] is not None or None in shape[1:]:
                return 0
            values += math.prod(shape[1:])
    return MOST_VALUES // values if values else 0


def _keeps_rows_apart(layer: keras.Layer) -> bool:
    """Tell whether a call of a layer in inference is sure to treat each row by itself."""
    if type(layer) not in LAYERS or not is_stock(layer) or has_hooks(layer):
        return False
    axes = keras.tree.flatten(getattr(layer, "axis", -1))
    if any(axis < 1 and axis != -1 for axis in axes):
        return False
    activation = getattr(layer, "activation", keras.activations.linear)
    if isinstance(activation, keras.Layer):
        return _keeps_rows_apart(activation)
    return any(activation is function for function in vars(keras.activations).values())
