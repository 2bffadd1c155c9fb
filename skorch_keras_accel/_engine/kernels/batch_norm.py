"""`BatchNormalization` in one operator, with Keras's rule for the moving statistics."""

from typing import Any

import keras
import torch

from ..._compat import keras as keras_compat
from .operands import SINGLE_OR_HALF, is_plain, value


def call(layer: keras.Layer, inputs: Any, training: bool | None = None, mask: object = None) -> Any:
    learns = bool(training and layer.trainable)
    is_variant = layer.synchronized or getattr(layer, "renorm", False) or mask is not None
    is_variant = is_variant or keras_compat.has_other_moments(layer)
    is_covered = is_plain(inputs, SINGLE_OR_HALF) and layer.variable_dtype == "float32"
    has_numbers = type(layer.momentum) is type(layer.epsilon) is float and layer.epsilon > 0
    if not (is_covered and has_numbers) or inputs.ndim < 2 or (learns and is_variant):
        return NotImplemented
    as_rows = layer.axis in (-1, inputs.ndim - 1) and inputs.is_contiguous()
    x = inputs.flatten(0, -2) if as_rows else inputs.movedim(layer.axis, 1)
    gamma = value(layer.gamma) if layer.scale else None
    beta = value(layer.beta) if layer.center else None
    moving_mean, moving_variance = value(layer.moving_mean), value(layer.moving_variance)
    # Torch would track the unbiased variance, so in training it is given no statistics. Otherwise
    # it gets copies, which it keeps for the backward pass: another call may change the originals.
    given = [None if learns else each.clone() for each in (moving_mean, moving_variance)]
    y, mean, inverse_std = torch.native_batch_norm(
        x.float(), gamma, beta, given[0], given[1], learns, 0.0, layer.epsilon
    )
    if learns:
        variance = (inverse_std.pow(-2) - layer.epsilon).relu()
        layer.moving_mean.assign(mean.lerp(moving_mean, layer.momentum))
        layer.moving_variance.assign(variance.lerp(moving_variance, layer.momentum))
    y = y.reshape(inputs.shape) if as_rows else y.movedim(1, layer.axis)
    return keras.ops.cast(y, layer.compute_dtype)
