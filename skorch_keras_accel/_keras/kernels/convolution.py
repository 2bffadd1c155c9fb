"""Channels-last convolutions with their bias in one operator, and no copies of the data."""

import math
from typing import Any

import keras
import torch
from torch import Tensor

from .operands import as_image, computes_in_float32, from_image, image_sizes, read_variable


def call(layer: keras.Layer, inputs: Any) -> Any:
    if not computes_in_float32(layer, inputs) or layer.data_format != "channels_last":
        return NotImplemented
    # Keras turns a kernel of size 1 into a matrix product, which is faster still.
    if math.prod(layer.kernel_size) == 1:
        return NotImplemented

    image = as_image(inputs)
    kernel = read_variable(layer.kernel)
    if inputs.ndim == 3:  # The sequence has become an image of one row.
        kernel = kernel[None]
    # A kernel's axes are (*window, input, output) in Keras, and (output, input, *window) in torch.
    kernel = kernel.movedim((-1, -2), (0, 1))

    strides = image_sizes(layer.strides)
    dilations = image_sizes(layer.dilation_rate)
    pads = []
    for axis, length in enumerate(image.shape[2:]):
        span = (kernel.shape[2 + axis] - 1) * dilations[axis] + 1
        pads.append(_padding(layer.padding, length=length, span=span, stride=strides[axis]))

    if all(before == after for before, after in pads):
        padding = [before for before, _ in pads]
    else:  # Torch's convolution can only pad both ends alike.
        image = _pad(image, pads)
        padding = [0] * len(pads)

    is_2d = image.ndim == 4
    kernel = kernel.clone(memory_format=torch.channels_last if is_2d else torch.channels_last_3d)
    bias = read_variable(layer.bias) if layer.use_bias else None
    convolve = torch.conv2d if is_2d else torch.conv3d
    y = convolve(
        image,
        kernel,
        bias,
        stride=strides,
        padding=padding,
        dilation=dilations,
        groups=layer.groups,
    )

    y = from_image(y, inputs.ndim)
    return y if layer.activation is None else layer.activation(y)


def _padding(mode: str, *, length: int, span: int, stride: int) -> tuple[int, int]:
    """Return how many zeros go before the data on one axis, and how many after it.

    `span` is the length that the kernel covers, with its dilation.
    """
    if mode == "causal":
        return span - 1, 0
    if mode != "same":
        return 0, 0

    left_for_last_window = length % stride or stride
    total = max(0, span - left_for_last_window)
    before = total // 2
    return before, total - before


def _pad(image: Tensor, pads: list[tuple[int, int]]) -> Tensor:
    """Add zeros before and after the data on each spatial axis."""
    sizes = []
    for before, after in reversed(pads):  # Torch lists the last axis first.
        sizes += [before, after]
    return torch.nn.functional.pad(image, sizes)
