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
from ..._compat import keras_adapters
from ..stock import is_stock
from ..substitutes import Kernel, Substitute, substituted
from . import (
    attention,
    batch_norm,
    convolution,
    dense,
    gru,
    layer_norm,
    lora,
    lstm,
    pooling,
    recurrent,
)
from .operands import has_cast_weights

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
#: The kernels for the `call` of a layer with LoRA. Those in `KERNELS` lead to them too.
LORA_KERNELS: dict[type, Kernel] = {
    layers.Dense: lora.dense,
    layers.EinsumDense: lora.einsum_dense,
    layers.Embedding: lora.embedding,
}


def using_kernels(model: keras.Model) -> AbstractContextManager[None]:
    """Let a model's layers use their kernels in a block.

    The block must include the backward pass, in which a checkpointed layer is called again.
    """
    return substituted(kernel_substitutes(model))


def kernel_substitutes(model: keras.Model) -> list[Substitute]:
    substitutes = []
    for layer in keras_compat.all_layers(model):
        if type(layer) in KERNELS:
            method, kernel = KERNELS[type(layer)]
            substitutes.append(Substitute(layer, method, partial(_run_if_stock, kernel)))
        elif _has_lora_kernel(layer):
            substitutes.append(_lora_substitute(layer))
    return substitutes


def using_lora_kernels(model: keras.Model) -> AbstractContextManager[None]:
    """Like `using_kernels`, but only to keep layers with LoRA from merging their weights.

    These kernels also work on sharded weights, and leave only torch's usual nodes in autograd.
    """
    layers_with_lora = filter(_has_lora_kernel, keras_compat.all_layers(model))
    return substituted([_lora_substitute(layer) for layer in layers_with_lora])


def _has_lora_kernel(layer: keras.Layer) -> bool:
    return type(layer) in LORA_KERNELS and layer.lora_enabled


def _lora_substitute(layer: keras.Layer) -> Substitute:
    return Substitute(layer, "call", partial(_run_if_call_is_stock, LORA_KERNELS[type(layer)]))


def _run_if_call_is_stock(
    kernel: Kernel, layer: keras.Layer, /, *args: object, **kwargs: object
) -> object:
    # A sharded layer has a `forward` of its own, which fetches its weights and goes on to `call`.
    if not is_stock(keras_adapters.without_forward(layer)):
        return NotImplemented
    return kernel(layer, *args, **kwargs)


def _run_if_stock(kernel: Kernel, layer: keras.Layer, /, *args: object, **kwargs: object) -> object:
    # A hook may change the layer before any call, so the layer is checked on every call.
    if not is_stock(layer) or has_cast_weights(layer):
        return NotImplemented
    return kernel(layer, *args, **kwargs)
