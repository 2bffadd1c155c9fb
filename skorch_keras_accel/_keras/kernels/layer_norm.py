"""`LayerNormalization` over the last axes, in one operator."""

from typing import Any

import keras
import torch

from .operands import FLOAT32_OR_HALF, is_plain_tensor, read_variable


def call(layer: keras.Layer, inputs: Any) -> Any:
    if not is_plain_tensor(inputs, FLOAT32_OR_HALF) or layer.variable_dtype != "float32":
        return NotImplemented
    if layer.rms_scaling or type(layer.epsilon) is not float:
        return NotImplemented

    axes = sorted(axis % inputs.ndim for axis in keras.tree.flatten(layer.axis))
    first_axis = axes[0]
    if axes != list(range(first_axis, inputs.ndim)):  # Torch normalizes only the last axes.
        return NotImplemented

    y = torch.layer_norm(
        inputs.float(),
        normalized_shape=inputs.shape[first_axis:],
        weight=read_variable(layer.gamma),
        bias=read_variable(layer.beta),
        eps=layer.epsilon,
    )
    return keras.ops.cast(y, layer.compute_dtype)
