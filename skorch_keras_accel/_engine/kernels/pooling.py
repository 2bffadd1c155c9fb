"""Channels-last pooling without padding, and without copies of the data."""

from typing import Any

import keras
from torch.nn.functional import avg_pool2d, max_pool2d

from .operands import as_image, for_image, from_image, is_single


def call(layer: keras.Layer, inputs: Any) -> Any:
    is_covered = is_single(layer, inputs) and layer.data_format == "channels_last"
    if not is_covered or layer.padding != "valid":
        return NotImplemented
    pool: Any = max_pool2d if layer.pool_mode == "max" else avg_pool2d
    pooled = pool(as_image(inputs), for_image(layer.pool_size), for_image(layer.strides))
    return from_image(pooled, inputs.ndim)
