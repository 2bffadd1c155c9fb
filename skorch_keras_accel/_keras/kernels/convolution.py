"""Channels-last convolutions with their bias in one operator, and no copies of the data."""

import math
from collections.abc import Sequence
from typing import Any

import keras
import torch

from .operands import as_image, for_image, from_image, is_single, value


def call(layer: keras.Layer, inputs: Any) -> Any:
    is_covered = is_single(layer, inputs) and layer.data_format == "channels_last"
    # Keras turns a kernel of size 1 into a matrix product, which is faster still.
    if not is_covered or math.prod(layer.kernel_size) == 1:
        return NotImplemented
    x, kernel = as_image(inputs), value(layer.kernel)
    kernel = (kernel[None] if inputs.ndim == 3 else kernel).movedim((-1, -2), (0, 1))
    strides, dilations = for_image(layer.strides), for_image(layer.dilation_rate)
    spans = [(size - 1) * step + 1 for size, step in zip(kernel.shape[2:], dilations, strict=True)]
    before, after = _padding(layer.padding, x.shape[2:], spans, strides)
    if before != after:  # Torch's convolution pads both ends alike.
        ends = zip(reversed(before), reversed(after), strict=True)
        x = torch.nn.functional.pad(x, [size for pair in ends for size in pair])
        before = [0] * len(before)
    layout = torch.channels_last if x.ndim == 4 else torch.channels_last_3d
    kernel, bias = kernel.clone(memory_format=layout), value(layer.bias if layer.use_bias else None)
    convolve = torch.conv2d if x.ndim == 4 else torch.conv3d
    y = from_image(convolve(x, kernel, bias, strides, before, dilations, layer.groups), inputs.ndim)
    return y if layer.activation is None else layer.activation(y)


def _padding(
    mode: str, lengths: Sequence[int], spans: Sequence[int], strides: Sequence[int]
) -> tuple[list[int], list[int]]:
    """Return how many zeros go before the data on each axis, and how many after it."""
    none = [0] * len(spans)
    if mode != "same":
        return ([span - 1 for span in spans] if mode == "causal" else none), none
    axes = zip(lengths, spans, strides, strict=True)
    totals = [max(0, span - (length % stride or stride)) for length, span, stride in axes]
    return [total // 2 for total in totals], [total - total // 2 for total in totals]
