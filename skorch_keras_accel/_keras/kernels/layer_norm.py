"""`LayerNormalization` over the last axes, in one operator."""

from typing import Any

import keras
import torch

from .operands import SINGLE_OR_HALF, is_plain, value


def call(layer: keras.Layer, inputs: Any) -> Any:
    is_covered = is_plain(inputs, SINGLE_OR_HALF) and layer.variable_dtype == "float32"
    if not is_covered or layer.rms_scaling or type(layer.epsilon) is not float:
        return NotImplemented
    axes = sorted(axis % inputs.ndim for axis in keras.tree.flatten(layer.axis))
    if axes != list(range(axes[0], inputs.ndim)):
        return NotImplemented
    shape, weights = inputs.shape[axes[0] :], map(value, (layer.gamma, layer.beta))
    y = torch.layer_norm(inputs.float(), shape, *weights, eps=layer.epsilon)  # type: ignore[misc]
    return keras.ops.cast(y, layer.compute_dtype)
