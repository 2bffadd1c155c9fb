"""The layers that hold what the model has learnt of its raw numbers and of its targets."""

from typing import Any

import keras
import numpy as np
from keras import ops
from keras.initializers import RandomUniform
from keras.saving import register_keras_serializable
from torch import Tensor

from . import statistics

#: A standardized number is squashed smoothly, so that it stays within this distance of zero.
LARGEST_SCORE = 3.0
#: All bins of a column learn at once. They are damped, or they would soon memorize a small table.
BIN_DAMPING = 0.25
#: A prediction that must be positive bends towards zero below this share of the target's scale.
BEND = 0.05


@register_keras_serializable("skorch_keras_accel")
class NumberEmbedding(keras.Layer):
    """Turns each raw number into a vector, by a piecewise-linear function of its column.

    The vector is a linear function of the standardized number, plus a learnt amount for each bin
    that the number has passed, plus a learnt amount if the number is missing. The last two start
    at zero. Call `adapt` before training.
    """

    def __init__(self, size: int, n_bins: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.size = size
        self.n_bins = n_bins

    def build(self, input_shape: tuple[int, ...]) -> None:
        n_columns = input_shape[-1]
        per_column = (n_columns,)
        per_bin = (n_columns, self.n_bins)
        self.mean = self.add_weight(per_column, "zeros", trainable=False, name="mean")
        self.scale = self.add_weight(per_column, "ones", trainable=False, name="scale")
        self.bin_starts = self.add_weight(per_bin, "zeros", trainable=False, name="bin_starts")
        self.bin_slopes = self.add_weight(per_bin, "zeros", trainable=False, name="bin_slopes")
        self.bin_means = self.add_weight(per_bin, "zeros", trainable=False, name="bin_means")

        vectors = (n_columns, self.size)
        bound = self.size**-0.5
        self.linear = self.add_weight(vectors, RandomUniform(-bound, bound), name="linear")
        self.bias = self.add_weight(vectors, RandomUniform(-bound, bound), name="bias")
        self.if_missing = self.add_weight(vectors, "zeros", name="if_missing")
        self.per_bin = self.add_weight((*per_bin, self.size), "zeros", name="per_bin")

    def adapt(self, numbers: np.ndarray, weights: np.ndarray) -> None:
        """Learn the scale and the bins of each column from weighted rows, which may have NaN."""
        mean, scale = statistics.mean_and_scale(numbers, weights)
        self.mean.assign(mean)
        self.scale.assign(scale)

        starts, slopes, means = np.zeros((3, *self.bin_starts.shape))
        for index, column in enumerate(numbers.T):
            bins = statistics.bins_of(column, weights, n_bins=self.n_bins, fill_value=mean[index])
            starts[index], slopes[index], means[index] = bins
        self.bin_starts.assign(starts)
        self.bin_slopes.assign(slopes)
        self.bin_means.assign(means)

    def call(self, numbers: Tensor) -> Tensor:
        is_missing = ops.isnan(numbers)
        numbers = ops.where(is_missing, self.mean, numbers)

        score = (numbers - self.mean) / self.scale
        score = LARGEST_SCORE * ops.tanh(score / LARGEST_SCORE)

        # A bin holds 0 for a number below it, 1 for one above it, and a fraction for one inside.
        passed = ops.clip((numbers[..., None] - self.bin_starts) * self.bin_slopes, 0.0, 1.0)
        passed = BIN_DAMPING * (passed - self.bin_means)

        vectors = score[..., None] * self.linear + self.bias
        vectors = vectors + ops.einsum("rcb,cbv->rcv", passed, self.per_bin)
        return vectors + ops.cast(is_missing, score.dtype)[..., None] * self.if_missing

    def compute_output_shape(self, input_shape: tuple[int, ...]) -> tuple[int, ...]:
        return (*input_shape, self.size)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "size": self.size, "n_bins": self.n_bins}


@register_keras_serializable("skorch_keras_accel")
class TargetScale(keras.Layer):
    """Maps standardized predictions to the units of the targets. Call `adapt` before training.

    With `is_positive`, the predictions stay above zero, for a loss that takes their logarithm.
    """

    def __init__(self, is_positive: bool = False, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.is_positive = is_positive

    def build(self, input_shape: tuple[int, ...]) -> None:
        per_target = (input_shape[-1],)
        self.mean = self.add_weight(per_target, "zeros", trainable=False, name="mean")
        self.scale = self.add_weight(per_target, "ones", trainable=False, name="scale")

    def adapt(self, targets: np.ndarray, weights: np.ndarray) -> None:
        """Learn the mean and the scale of each column of targets from weighted rows."""
        mean, scale = statistics.mean_and_scale(targets, weights)
        self.mean.assign(mean)
        self.scale.assign(scale)

    def call(self, scores: Tensor) -> Tensor:
        predictions = scores * self.scale + self.mean
        if not self.is_positive:
            return predictions

        # This hyperbola meets the line with the same slope. An exponential would underflow, and
        # leave a row that is predicted far too low without a gradient.
        bend = BEND * self.scale
        bent = bend / (2 - ops.minimum(predictions / bend, 1.0))
        return ops.where(predictions < bend, bent, predictions)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "is_positive": self.is_positive}
