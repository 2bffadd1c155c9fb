"""`BatchNormalization` in few operators, with Keras's rule for the moving statistics.

Torch's operator multiplies before it subtracts the mean, which loses all digits of a column such
as a date. So the mean is always subtracted here first. Each channel is one column throughout.
"""

import itertools
import math
from typing import Any

import keras
import torch
from torch import Tensor

from ..._compat.keras_objects import reduction_axes
from .operands import SINGLE_OR_HALF, is_plain, value

#: On a CPU, torch's operator adds up a column row by row in float32. With this many rows, the sums
#: are still right to four digits. With millions, they are off by percents.
MOST_ROWS_IN_SEQUENCE = 4096


def call(layer: keras.Layer, inputs: Any, training: bool | None = None, mask: object = None) -> Any:
    learns = bool(training and layer.trainable)
    if not _is_covered(layer, inputs):
        return NotImplemented
    if learns and (layer.synchronized or layer.renorm or mask is not None):
        return NotImplemented

    channels_last = inputs.movedim(layer.axis, -1)
    rows = channels_last.flatten(0, -2).float()
    gamma = value(layer.gamma) if layer.scale else None
    beta = value(layer.beta) if layer.center else None
    normalize = _by_batch_statistics if learns else _by_moving_statistics
    y = normalize(layer, rows, gamma, beta)
    y = y.reshape(channels_last.shape).movedim(-1, layer.axis).contiguous()
    return keras.ops.cast(y, layer.compute_dtype)


def _is_covered(layer: keras.Layer, inputs: Any) -> bool:
    if not is_plain(inputs, SINGLE_OR_HALF) or inputs.ndim < 2:
        return False
    other_axes = [axis for axis in range(inputs.ndim) if axis != layer.axis % inputs.ndim]
    return (
        layer.variable_dtype == "float32"
        and type(layer.momentum) is float
        and type(layer.epsilon) is float
        and layer.epsilon > 0
        and reduction_axes(layer) == other_axes
    )


def _by_moving_statistics(
    layer: keras.Layer, x: Tensor, gamma: Tensor | None, beta: Tensor | None
) -> Tensor:
    scale = (value(layer.moving_variance) + layer.epsilon).rsqrt()
    if gamma is not None:
        scale = scale * gamma
    centred = x - value(layer.moving_mean)
    return centred * scale if beta is None else torch.addcmul(beta, centred, scale)


def _by_batch_statistics(
    layer: keras.Layer, x: Tensor, gamma: Tensor | None, beta: Tensor | None
) -> Tensor:
    """Normalize by the batch's own statistics, and move the layer's towards them."""
    # No shift changes the output, so this one needs no gradient, and its rounding does no harm.
    shift = x.detach().mean(0)
    shifted = x - shift

    if x.is_cpu and len(x) > MOST_ROWS_IN_SEQUENCE:
        gamma = torch.ones_like(shift) if gamma is None else gamma
        beta = torch.zeros_like(shift) if beta is None else beta
        y, mean, variance = _ManyRows.apply(shifted, gamma, beta, layer.epsilon)
    else:
        # Torch would track the unbiased variance, so it is given no moving statistics.
        y, mean, inverse_std = torch.native_batch_norm(
            shifted, gamma, beta, None, None, training=True, momentum=0.0, eps=layer.epsilon
        )
        variance = (inverse_std.pow(-2) - layer.epsilon).relu()

    layer.moving_mean.assign((shift + mean).lerp(value(layer.moving_mean), layer.momentum))
    layer.moving_variance.assign(variance.lerp(value(layer.moving_variance), layer.momentum))
    return y


class _ManyRows(torch.autograd.Function):
    """Batch norm of roughly centred columns, with sums that are precise for any number of rows.

    It returns the output, the mean and the variance. Autograd would take twice as many passes over
    the data as the gradient that is written out here.
    """

    @staticmethod
    def forward(ctx: Any, x: Tensor, gamma: Tensor, beta: Tensor, epsilon: float) -> Any:
        mean, variance = _moments(x)
        inverse_std = (variance + epsilon).rsqrt()
        scale = gamma * inverse_std

        ctx.epsilon = epsilon
        ctx.save_for_backward(x, gamma, mean, inverse_std)
        ctx.mark_non_differentiable(mean, variance)
        return torch.addcmul(beta - mean * scale, x, scale), mean, variance

    @staticmethod
    def backward(ctx: Any, *d_outputs: Tensor) -> tuple[Tensor, Tensor, Tensor, None]:
        x, gamma, mean, inverse_std = ctx.saved_tensors
        if torch.is_grad_enabled():  # The gradient will itself be differentiated, as in a penalty.
            mean, variance = _moments(x)
            inverse_std = (variance + ctx.epsilon).rsqrt()

        d_y = d_outputs[0]
        d_beta, products = _column_sums(d_y, x)
        d_gamma = (products - mean * d_beta) * inverse_std

        scale = gamma * inverse_std
        through_variance = -scale * inverse_std * d_gamma / len(x)
        through_mean = -scale * d_beta / len(x) - mean * through_variance
        d_x = torch.addcmul(through_mean, x, through_variance)
        return d_x.addcmul_(d_y, scale), d_gamma, d_beta, None


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of each column. The mean must be small beside the values."""
    total, squares = _column_sums(x, x)
    mean = total / len(x)
    return mean, (squares / len(x) - mean * mean).relu()


def _column_sums(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return `first.sum(0)` and `(first * second).sum(0)`, in one pass and without the product.

    These are the gradients of the weights of a batch norm that changes nothing. Several rows are
    laid side by side for it, so that none of its sums is long.
    """
    if torch.is_grad_enabled():
        return first.sum(0), (first * second).sum(0)

    n_rows, n_columns = first.shape
    fewest = math.ceil(n_rows / MOST_ROWS_IN_SEQUENCE)
    # It must divide the number of rows, so that no row is left over.
    side_by_side = next(count for count in itertools.count(fewest) if n_rows % count == 0)
    width = side_by_side * n_columns
    _, products, totals = torch.ops.aten.native_batch_norm_backward(
        grad_out=first.reshape(-1, width).contiguous(),
        input=second.reshape(-1, width).contiguous(),
        weight=first.new_ones(width),
        running_mean=first.new_zeros(width),
        running_var=first.new_ones(width),
        save_mean=first.new_empty(0),
        save_invstd=first.new_empty(0),
        train=False,
        eps=0.0,
        output_mask=[False, True, True],
    )
    return totals.view(-1, n_columns).sum(0), products.view(-1, n_columns).sum(0)
