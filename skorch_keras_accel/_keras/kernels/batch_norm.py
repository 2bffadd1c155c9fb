"""`BatchNormalization` in few operators, with Keras's rule for the moving statistics.

Torch's operator multiplies before it subtracts the mean, which loses all digits of a column such
as a date. So the mean is always subtracted here first.

The input is reshaped to a matrix with one column for each channel. `d_x` is the gradient for `x`.
"""

import math
from typing import Any

import keras
import torch
from torch import Tensor

from ..._compat.keras_objects import reduction_axes
from .operands import FLOAT32_OR_HALF, is_plain_tensor, read_variable

#: On a CPU, torch's operator adds up a column row by row in float32. With this many rows, the sums
#: are still right to four digits. With millions, they are off by percents.
MAX_ROWS_PER_SUM = 4096


def call(layer: keras.Layer, inputs: Any, training: bool | None = None, mask: object = None) -> Any:
    if not _is_covered(layer, inputs):
        return NotImplemented
    uses_batch_statistics = training and layer.trainable
    if uses_batch_statistics and (layer.synchronized or layer.renorm or mask is not None):
        return NotImplemented

    channels_last = inputs.movedim(layer.axis, -1)
    rows = channels_last.flatten(0, -2).float()
    gamma = read_variable(layer.gamma) if layer.scale else None
    beta = read_variable(layer.beta) if layer.center else None

    if uses_batch_statistics:
        y = _by_batch_statistics(layer, rows, gamma=gamma, beta=beta)
    else:
        y = _by_moving_statistics(layer, rows, gamma=gamma, beta=beta)

    y = y.reshape(channels_last.shape).movedim(-1, layer.axis).contiguous()
    return keras.ops.cast(y, layer.compute_dtype)


def _is_covered(layer: keras.Layer, inputs: Any) -> bool:
    if not is_plain_tensor(inputs, FLOAT32_OR_HALF) or inputs.ndim < 2:
        return False

    channel_axis = layer.axis % inputs.ndim
    other_axes = [axis for axis in range(inputs.ndim) if axis != channel_axis]
    return (
        layer.variable_dtype == "float32"
        and type(layer.momentum) is float
        and type(layer.epsilon) is float
        and layer.epsilon > 0
        and reduction_axes(layer) == other_axes
    )


def _by_moving_statistics(
    layer: keras.Layer, x: Tensor, *, gamma: Tensor | None, beta: Tensor | None
) -> Tensor:
    """Normalize by the statistics that the layer has learnt."""
    scale = (read_variable(layer.moving_variance) + layer.epsilon).rsqrt()
    if gamma is not None:
        scale = scale * gamma

    centred = x - read_variable(layer.moving_mean)
    return centred * scale if beta is None else torch.addcmul(beta, centred, scale)


def _by_batch_statistics(
    layer: keras.Layer, x: Tensor, *, gamma: Tensor | None, beta: Tensor | None
) -> Tensor:
    """Normalize by the batch's own statistics, and move the layer's statistics towards them."""
    # The output is the same for any shift, so the shift needs no gradient and may be rounded.
    shift = x.detach().mean(0)
    shifted = x - shift

    if x.is_cpu and len(x) > MAX_ROWS_PER_SUM:
        gamma = torch.ones_like(shift) if gamma is None else gamma
        beta = torch.zeros_like(shift) if beta is None else beta
        y, mean, variance = _PreciseBatchNorm.apply(shifted, gamma, beta, layer.epsilon)
    else:
        # Torch would track the unbiased variance, so it is given no moving statistics.
        y, mean, inverse_std = torch.native_batch_norm(
            shifted,
            weight=gamma,
            bias=beta,
            running_mean=None,
            running_var=None,
            training=True,
            momentum=0.0,
            eps=layer.epsilon,
        )
        variance = (inverse_std.pow(-2) - layer.epsilon).relu()

    _update_moving_average(layer.moving_mean, shift + mean, layer.momentum)
    _update_moving_average(layer.moving_variance, variance, layer.momentum)
    return y


def _update_moving_average(average: keras.Variable, batch_value: Tensor, momentum: float) -> None:
    average.assign(batch_value.lerp(read_variable(average), momentum))


class _PreciseBatchNorm(torch.autograd.Function):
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
        if torch.is_grad_enabled():
            # The gradient will itself be differentiated, as in a gradient penalty. Autograd must
            # then see how the statistics depend on x.
            mean, variance = _moments(x)
            inverse_std = (variance + ctx.epsilon).rsqrt()

        d_y = d_outputs[0]
        d_beta, sum_of_products = _column_sums(d_y, x)
        d_gamma = (sum_of_products - mean * d_beta) * inverse_std

        scale = gamma * inverse_std
        through_variance = -scale * inverse_std * d_gamma / len(x)
        through_mean = -scale * d_beta / len(x) - mean * through_variance
        d_x = torch.addcmul(through_mean, x, through_variance)
        d_x.addcmul_(d_y, scale)
        return d_x, d_gamma, d_beta, None


def _moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Return the mean and variance of each column. The mean must be small beside the values."""
    total, sum_of_squares = _column_sums(x, x)
    mean = total / len(x)
    variance = (sum_of_squares / len(x) - mean * mean).relu()
    return mean, variance


def _column_sums(first: Tensor, second: Tensor) -> tuple[Tensor, Tensor]:
    """Return `first.sum(0)` and `(first * second).sum(0)`, in one pass and without the product.

    Torch has an operator for that: the two sums are the gradients for the bias and the weight of a
    batch norm that changes nothing. Several rows are laid side by side, so that no sum is long.
    """
    if torch.is_grad_enabled():  # The sums will be differentiated, so plain operators form them.
        return first.sum(0), (first * second).sum(0)

    n_rows, n_columns = first.shape
    side_by_side = math.ceil(n_rows / MAX_ROWS_PER_SUM)
    while n_rows % side_by_side:  # No row may be left over.
        side_by_side += 1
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
