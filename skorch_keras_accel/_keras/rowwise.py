"""Tells whether a model may predict more rows at a time than its batch size."""

import math

import keras
from keras import layers

from .._compat import keras as keras_compat
from .._data import Loader
from .stock import has_hooks, has_replaced_methods, is_stock

#: The number of activation values that one call may hold in memory.
MOST_VALUES = 2**21
#: In inference these layers treat each row by itself, and need little memory beyond their output.
LAYERS = {
    layers.Activation,
    layers.Add,
    layers.BatchNormalization,
    layers.Concatenate,
    layers.Dense,
    layers.Dropout,
    layers.ELU,
    layers.Embedding,
    layers.Flatten,
    layers.GaussianNoise,
    layers.InputLayer,
    layers.LayerNormalization,
    layers.LeakyReLU,
    layers.PReLU,
    layers.ReLU,
    layers.Reshape,
    layers.Softmax,
}


def max_rows_per_call(model: keras.Model) -> int:
    """Return how many rows fit into one call, or 0 if one row might affect another's output."""
    if has_hooks(model) or has_replaced_methods(model):
        return 0

    values_per_row = 0
    for layer, _, kwargs, outputs in keras_compat.plain_wiring(model):
        if kwargs.get("training") or not _keeps_rows_apart(layer):
            return 0
        for output in outputs:
            if not _is_batch_of_fixed_rows(output.shape):
                return 0
            values_per_row += math.prod(output.shape[1:])
    return MOST_VALUES // values_per_row if values_per_row else 0


def _is_batch_of_fixed_rows(shape: tuple[int | None, ...]) -> bool:
    """Tell whether a symbolic shape has any number of rows, and further axes of known lengths."""
    return len(shape) >= 2 and shape[0] is None and None not in shape[1:]


def _keeps_rows_apart(layer: keras.Layer) -> bool:
    """Tell whether a call of a layer in inference is sure to treat each row by itself."""
    if type(layer) not in LAYERS or not is_stock(layer) or has_hooks(layer):
        return False

    # Axis 0 holds the rows, and a negative axis other than the last might be that one too.
    axes = keras.tree.flatten(getattr(layer, "axis", -1))
    if any(axis == 0 or axis < -1 for axis in axes):
        return False

    activation = getattr(layer, "activation", keras.activations.linear)
    if isinstance(activation, keras.Layer):
        return _keeps_rows_apart(activation)
    return any(activation is built_in for built_in in vars(keras.activations).values())


def enlarge_batches(model: keras.Model, batches: Loader) -> None:
    """Multiply a loader's `batch_size`, as far as the model's rows cannot affect each other."""
    size = batches.batch_size
    if size is not None and len(batches) > 1:
        batches.batch_size = size * max(1, max_rows_per_call(model) // size)
