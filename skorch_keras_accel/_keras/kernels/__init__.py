"""Faster forms of Keras's built-in layers, which use torch's fused operators.

A kernel is a function that stands in for one method of a layer. It takes the layer and the method's
arguments, and returns `NotImplemented` for a case that it does not cover. Keras's method then runs.

A new kernel gets a line in `KERNELS`, and its layer one in `KNOWN` of `_compat/keras_objects.py`.
"""

from contextlib import AbstractContextManager
from functools import partial

import keras
from keras import layers

from ..._compat import keras as keras_compat
from ..stock import is_stock
from ..substitutes import Kernel, Substitute, substituted
from . import attention, batch_norm, convolution, dense, gru, layer_norm, lstm, pooling, recurrent

#: For each exact class, the method that is replaced and its kernel. A subclass may do anything.
KERNELS: dict[type, tuple[str, Kernel]] = {
    layers.Dense: ("call", dense.dense),
    layers.EinsumDense: ("call", dense.einsum_dense),
    layers.LSTM: ("inner_loop", partial(recurrent.inner_loop, lstm.run)),
    layers.GRU: ("inner_loop", partial(recurrent.inner_loop, gru.run)),
    layers.BatchNormalization: ("call", batch_norm.call),
    layers.LayerNormalization: ("call", layer_norm.call),
    layers.MultiHeadAttention: (keras_compat.ATTENTION_METHOD, attention.attend),
    layers.Conv1D: ("call", convolution.call),
    layers.Conv2D: ("call", convolution.call),
    layers.Conv3D: ("call", convolution.call),
    layers.MaxPooling1D: ("call", pooling.call),
    layers.MaxPooling2D: ("call", pooling.call),
    layers.AveragePooling1D: ("call", pooling.call),
    layers.AveragePooling2D: ("call", pooling.call),
}


def using_kernels(model: keras.Model) -> AbstractContextManager[None]:
    """Let a model's layers use their kernels in a block.

    The block must include the backward pass, in which a checkpointed layer is called again.
    """
    substitutes = []
    for layer in keras_compat.all_layers(model):
        if type(layer) in KERNELS:
            method, kernel = KERNELS[type(layer)]
            substitutes.append(Substitute(layer, method, partial(_run_if_stock, kernel)))
    return substituted(substitutes)


def _run_if_stock(kernel: Kernel, layer: keras.Layer, /, *args: object, **kwargs: object) -> object:
    # A hook may change the layer before any call, so the layer is checked on every call.
    if not is_stock(layer):
        return NotImplemented
    return kernel(layer, *args, **kwargs)
