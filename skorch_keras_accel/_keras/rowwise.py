"""Tells whether a model may predict more rows at a time than its batch size."""

import math

import keras

from .._compat import keras as keras_compat
from .object_graph import home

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
    calls, values = keras_compat.plain_wiring(model), 0
    for layer, _, kwargs, outputs in calls:
        if type(layer) not in LAYERS or kwargs.get("training") or "call" in vars(layer):
            return 0
        axes = keras.tree.flatten(getattr(layer, "axis", -1))
        activation = getattr(layer, "activation", keras.activations.linear)
        may_span_rows = any(axis < 1 and axis != -1 for axis in axes)
        if may_span_rows or not home(activation).startswith("keras."):
            return 0
        for shape in (each.shape for each in outputs):
            if len(shape) < 2 or shape[0] is not None or None in shape[1:]:
                return 0
            values += math.prod(shape[1:])
    return MOST_VALUES // values if values else 0
