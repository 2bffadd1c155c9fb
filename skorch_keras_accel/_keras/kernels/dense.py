"""Large products of `Dense` and `EinsumDense` through oneDNN, where that is faster than MKL."""

import math
import re
from collections.abc import Sequence
from typing import Any

import keras
import torch
from torch import Tensor

from ..._compat.torch import onednn_linear
from .operands import is_single, value

#: Torch multiplies matrices with MKL, which reaches half of oneDNN's speed on these processors.
PREFERS_ONEDNN = (
    torch.backends.cpu.get_cpu_capability() == "AVX512"
    and "AMD" in torch.cpu.get_capabilities()["cpu_name"]
    and torch.backends.mkldnn.is_available()
)
#: With fewer rows or multiplications than this, oneDNN takes longer to start than it saves.
FEWEST_ROWS, FEWEST_PRODUCTS = 16, 2**22
#: An equation that sums over the last axes of the input and the first axes of the kernel.
PRODUCT = re.compile(r"([a-z]+?)([a-z]+),\2([a-z]+)->\1\3")


def dense(layer: keras.Layer, inputs: Any, training: object = None) -> Any:
    return _call(layer, inputs, 1)


def einsum_dense(layer: keras.Layer, inputs: Any, training: object = None) -> Any:
    if not (match := PRODUCT.fullmatch(layer.equation)):
        return NotImplemented
    rows, summed, columns = match.groups()
    if len(set(rows + summed + columns)) < len(rows + summed + columns):
        return NotImplemented
    return _call(layer, inputs, len(summed))


def _call(layer: keras.Layer, x: Any, n_summed: int) -> Any:
    if not (PREFERS_ONEDNN and is_single(layer, x) and x.is_cpu and torch.backends.mkldnn.enabled):
        return NotImplemented
    rows, shape = x.shape[:-n_summed], tuple((kernel := layer.kernel).shape)
    is_large = rows.numel() >= FEWEST_ROWS and rows.numel() * math.prod(shape) >= FEWEST_PRODUCTS
    if not is_large or x.shape[-n_summed:] != shape[:n_summed]:  # An axis of size 1 broadcasts.
        return NotImplemented
    kernel, bias, columns = value(kernel), value(layer.bias), shape[n_summed:]
    is_per_column = bias is not None and bias.shape == columns
    operands = x.reshape(rows.numel(), -1), kernel.reshape(-1, math.prod(columns))
    y = _product(bias.flatten() if is_per_column else None, *operands).view(*rows, *columns)
    y = y if bias is None or is_per_column else y + bias
    return y if layer.activation is None else layer.activation(y)


@torch.library.custom_op("skorch_keras_accel::product", mutates_args=())
def _product(bias: Tensor | None, x: Tensor, kernel: Tensor) -> Tensor:
    """Like `torch.addmm`. oneDNN's own operator has no gradient, and inductor cannot call it."""
    transposed = kernel.T if kernel.T.is_contiguous() else kernel.contiguous().T
    return onednn_linear(x.contiguous(), transposed, bias)


def _save(ctx: Any, inputs: Sequence[Tensor], output: Tensor) -> None:
    ctx.save_for_backward(*inputs[1:])


def _backward(ctx: Any, d_y: Tensor) -> tuple[Tensor | None, ...]:
    (x, kernel), (for_bias, for_x, for_kernel) = ctx.saved_tensors, ctx.needs_input_grad
    return (
        d_y.sum(0) if for_bias else None,
        _product(None, d_y, kernel.T) if for_x else None,
        _product(None, x.T.contiguous(), d_y) if for_kernel else None,
    )


def _plain(bias: Tensor | None, x: Tensor, kernel: Tensor) -> Tensor:
    return x @ kernel if bias is None else x @ kernel + bias


_product.register_autograd(_backward, setup_context=_save)
_product.register_fake(lambda _, x, kernel: x.new_empty(len(x), kernel.shape[1]))
_product.register_vmap(lambda _, axes, *tensors: (torch.vmap(_plain, axes)(*tensors), 0))
