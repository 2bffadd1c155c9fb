"""Channels-last pooling without padding, and without copies of the data."""

from typing import Any

import keras
from torch.nn.functional import avg_pool2d, max_pool2d

from .operands import as_image, for_image, from_image, is_single

POOLS: dict[str, Any] = {"max": max_pool2d, "average": avg_pool2d}


def call(layer: keras.Layer, inputs: Any) -> Any:
    is_covered = is_single(layer, inputs) and layer.data_format == "channels_last"
    if not is_covered or layer.padding != "valid" or layer.pool_mode not in POOLS:
        return NotImplemented
    pool = POOLS[layer.pool_mode]
    pooled = pool(as_image(inputs), for_image(layer.pool_size), for_image(layer.strides))
    return from_image(pooled, inputs.ndim)
