"""Layers with LoRA, without a merged kernel: `x @ W + (x @ a) @ b` in place of `x @ (W + a @ b)`.

Autograd would keep each merged kernel until the backward pass, which makes a second copy of the
frozen weights. It would also compute a gradient of that size. A quantized layer needs nothing from
here, as Keras applies its adapters apart.

These kernels use Keras's operations, so they serve for any dtype, device and sharded tensor.
"""

import string
from collections.abc import Callable
from typing import Any

import keras
from keras import ops

from ..._compat import keras_adapters

#: Multiplies a layer's input by a kernel in a quicker way, or returns `NotImplemented`.
FastProduct = Callable[[Any], Any]


def dense(
    layer: keras.Layer, inputs: Any, training: object = None, *, fast: FastProduct | None = None
) -> Any:
    kernel, a, b = _weights(layer, layer.lora_kernel_a, layer.lora_kernel_b)
    base = NotImplemented if fast is None else fast(kernel)
    if base is NotImplemented:
        base = ops.matmul(inputs, kernel)

    low_rank = ops.matmul(inputs, a) * _scale(layer)
    return _with_bias_and_activation(layer, ops.add(base, ops.matmul(low_rank, b)))


def einsum_dense(
    layer: keras.Layer, inputs: Any, training: object = None, *, fast: FastProduct | None = None
) -> Any:
    b_equation = _equation_for_b(layer.equation)
    if b_equation is None:
        return NotImplemented

    kernel, a, b = _weights(layer, layer.lora_kernel_a, layer.lora_kernel_b)
    base = NotImplemented if fast is None else fast(kernel)
    if base is NotImplemented:
        base = ops.einsum(layer.equation, inputs, kernel)

    # `a` is like the kernel, but its last axis has the length of the rank.
    low_rank = ops.einsum(layer.equation, inputs, a) * _scale(layer)
    return _with_bias_and_activation(layer, ops.add(base, ops.einsum(b_equation, low_rank, b)))


def embedding(layer: keras.Layer, inputs: Any) -> Any:
    table, a, b = _weights(layer, layer.lora_embeddings_a, layer.lora_embeddings_b)
    indices = ops.cast(inputs, "int32")
    low_rank = ops.take(a, indices, axis=0) * _scale(layer)
    y = ops.add(ops.take(table, indices, axis=0), ops.matmul(low_rank, b))
    return ops.cast(y, layer.compute_dtype)


def _equation_for_b(equation: str) -> str | None:
    """Return the equation that widens the rank's axis of a layer's output to that of the kernel.

    The result is None unless the kernel's last axis goes straight to the output.
    """
    operands, _, output = equation.partition("->")
    last_axis = operands[-1]
    if operands.count(last_axis) != 1 or last_axis not in output:
        return None
    rank_axis = next(letter for letter in string.ascii_letters if letter not in equation)
    return f"{output.replace(last_axis, rank_axis)},{rank_axis}{last_axis}->{output}"


def _weights(layer: keras.Layer, a: keras.Variable, b: keras.Variable) -> list[Any]:
    """Return the base and its two adapters in the dtype that Keras gives to their sum."""
    variables = (keras_adapters.base_weight(layer), a, b)
    return [ops.cast(variable, layer.compute_dtype) for variable in variables]


def _scale(layer: keras.Layer) -> float:
    return layer.lora_alpha / layer.lora_rank


def _with_bias_and_activation(layer: keras.Layer, y: Any) -> Any:
    if layer.bias is not None:
        y = ops.add(y, layer.bias)
    return y if layer.activation is None else layer.activation(y)
