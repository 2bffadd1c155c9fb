"""Large products of `Dense` and `EinsumDense` through oneDNN, where that is faster than MKL.

`benchmarks/dense_kernel.py` measures the gain.
"""

import math
import re
from collections.abc import Sequence
from functools import partial
from typing import Any

import keras
import torch
from torch import Tensor

from ..._compat.torch import onednn_linear
from . import lora
from .operands import computes_in_float32, read_variable

#: Torch multiplies matrices with MKL, which reaches half of oneDNN's speed on these processors.
PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and hasattr(torch.cpu, "get_capabilities")  # The torch that torch-xla needs lacks it.
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    and torch.backends.mkldnn.is_available()
)
#: With fewer rows, or fewer multiplications, oneDNN takes longer to start than it saves.
FEWEST_ROWS = 16
FEWEST_PRODUCTS = 2**22
#: An equation that sums over the last axes of the input and the first axes of the kernel.
MATRIX_PRODUCT = re.compile(
    r"(?P<rows>[a-z]+?)(?P<summed>[a-z]+),(?P=summed)(?P<columns>[a-z]+)->(?P=rows)(?P=columns)"
)


def dense(layer: keras.Layer, inputs: Any, training: object = None) -> Any:
    if layer.lora_enabled:
        return lora.dense(layer, inputs, fast=partial(_affine, layer, inputs, n_summed_axes=1))
    return _call(layer, inputs, n_summed_axes=1)


def einsum_dense(layer: keras.Layer, inputs: Any, training: object = None) -> Any:
    n_summed_axes = _n_summed_axes(layer.equation)
    if n_summed_axes is None:
        return lora.einsum_dense(layer, inputs) if layer.lora_enabled else NotImplemented

    if layer.lora_enabled:
        fast = partial(_affine, layer, inputs, n_summed_axes=n_summed_axes)
        return lora.einsum_dense(layer, inputs, fast=fast)
    return _call(layer, inputs, n_summed_axes=n_summed_axes)


def _n_summed_axes(equation: str) -> int | None:
    """Return how many axes a matrix product sums over, or None for any other equation."""
    match = MATRIX_PRODUCT.fullmatch(equation)
    if match is None:
        return None
    letters = match["rows"] + match["summed"] + match["columns"]
    if len(set(letters)) < len(letters):  # An axis with two roles makes it another operation.
        return None
    return len(match["summed"])


def _call(layer: keras.Layer, x: Any, *, n_summed_axes: int) -> Any:
    if not PREFERS_ONEDNN:
        return NotImplemented
    y = _affine(layer, x, layer.kernel, layer.bias, n_summed_axes=n_summed_axes)
    if y is NotImplemented or layer.activation is None:
        return y
    return layer.activation(y)


def _affine(
    layer: keras.Layer, x: Any, kernel: Any, bias: Any = None, *, n_summed_axes: int
) -> Any:
    """Return `x @ kernel + bias`, where the kernel's first axes are summed with the last of `x`."""
    if not PREFERS_ONEDNN or not computes_in_float32(layer, x):
        return NotImplemented
    if not x.is_cpu or not torch.backends.mkldnn.enabled:
        return NotImplemented

    kernel_shape = tuple(kernel.shape)
    row_shape = x.shape[:-n_summed_axes]
    column_shape = kernel_shape[n_summed_axes:]
    n_rows = row_shape.numel()
    if n_rows < FEWEST_ROWS or n_rows * math.prod(kernel_shape) < FEWEST_PRODUCTS:
        return NotImplemented
    if x.shape[-n_summed_axes:] != kernel_shape[:n_summed_axes]:  # An axis of size 1 broadcasts.
        return NotImplemented

    kernel = read_variable(kernel)
    bias = read_variable(bias)
    x_matrix = x.reshape(n_rows, -1)
    kernel_matrix = kernel.reshape(-1, math.prod(column_shape))

    # oneDNN can add the bias only if that has one value for each column.
    fuses_bias = bias is not None and bias.shape == column_shape
    y = _product(bias.flatten() if fuses_bias else None, x_matrix, kernel_matrix)
    y = y.view(*row_shape, *column_shape)
    if bias is not None and not fuses_bias:
        y = y + bias
    return y


@torch.library.custom_op("skorch_keras_accel::product", mutates_args=())
def _product(bias: Tensor | None, x: Tensor, kernel: Tensor) -> Tensor:
    """Like `torch.addmm`. oneDNN's own operator has no gradient, and inductor cannot call it."""
    transposed = kernel.T if kernel.T.is_contiguous() else kernel.contiguous().T
    return onednn_linear(x.contiguous(), transposed, bias)


def _save_for_backward(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
    _, x, kernel = inputs
    ctx.save_for_backward(x, kernel)


def _backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    x, kernel = ctx.saved_tensors
    needs_d_bias, needs_d_x, needs_d_kernel = ctx.needs_input_grad

    d_bias = d_y.sum(0) if needs_d_bias else None
    d_x = _product(None, d_y, kernel.T) if needs_d_x else None
    d_kernel = _product(None, x.T.contiguous(), d_y) if needs_d_kernel else None
    return d_bias, d_x, d_kernel


def _empty_product(bias: Tensor | None, x: Tensor, kernel: Tensor) -> Tensor:
    """Tell the compiler the shape of the result."""
    return x.new_empty(len(x), kernel.shape[1])


def _vmap_product(info: object, in_dims: Any, *operands: Any) -> tuple[Tensor, int]:
    """Multiply for a stack of nets with torch's own operators. The nets are the result's axis 0."""
    # A nested `vmap` would do too, but torch fails an internal assertion on that.
    bias, x, kernel = (
        operand if axis is None else operand.movedim(axis, 0)
        for operand, axis in zip(operands, in_dims, strict=True)
    )
    product = x @ kernel
    return (product if bias is None else product + bias.unsqueeze(-2)), 0


_product.register_autograd(_backward, setup_context=_save_for_backward)
_product.register_fake(_empty_product)
_product.register_vmap(_vmap_product)
