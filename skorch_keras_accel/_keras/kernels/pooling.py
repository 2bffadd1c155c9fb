"""Channels-last pooling without padding, and without copies of the data."""

from typing import Any

import keras
from torch.nn.functional import avg_pool2d, max_pool2d

from .operands import as_image, computes_in_float32, from_image, image_sizes

POOLS: dict[str, Any] = {"max": max_pool2d, "average": avg_pool2d}


def call(layer: keras.Layer, inputs: Any) -> Any:
    if not computes_in_float32(layer, inputs) or layer.data_format != "channels_last":
        return NotImplemented
    if layer.padding != "valid" or layer.pool_mode not in POOLS:
        return NotImplemented

    pool = POOLS[layer.pool_mode]
    pooled = pool(
        as_image(inputs),
        kernel_size=image_sizes(layer.pool_size),
        stride=image_sizes(layer.strides),
    )
    return from_image(pooled, inputs.ndim)
