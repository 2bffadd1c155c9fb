"""The Keras model for tables: an MLP that is an ensemble of members with shared weights.

This is the "mini" form of TabM, with piecewise-linear embeddings. See Gorishniy, Kotelnikov and
Babenko, "TabM: Advancing Tabular Deep Learning with Parameter-Efficient Ensembling", ICLR 2025.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import keras
from keras import KerasTensor, layers, ops
from torch import Tensor

from . import losses
from .columns import NumberEmbedding, TargetScale
from .members import MemberFactors, MemberHeads, MemberMean, Shape, SharedDropout

#: Takes the targets, the predictions and the sample weights.
ComputeLoss = Callable[[Any, Tensor, Any], Tensor]


@keras.saving.register_keras_serializable("skorch_keras_accel")
class Ensemble(keras.Model):
    """A model that predicts the mean of its members, and trains each member on its own loss.

    Its output has the shape (rows, outputs), but (rows, members, outputs) in training.
    """

    def compute_loss(
        self,
        x: Any = None,
        y: Any = None,
        y_pred: Any = None,
        sample_weight: Any = None,
        training: bool = True,
    ) -> Tensor:
        keras_loss = partial(super().compute_loss, x, training=training)
        last_step = self.layers[-2]  # Only `MemberMean` comes after it.
        if not isinstance(last_step, TargetScale):
            return self._mean_loss_of_members(keras_loss, y, y_pred, sample_weight)

        # The size of the loss must not depend on the target's unit, or gradients could vanish
        # beside the optimizer's epsilon.
        y = ops.reshape(y, (-1, y_pred.shape[-1]))
        if losses.is_unit_free(self.loss):
            y = y / last_step.scale
            y_pred = y_pred / last_step.scale
            return self._mean_loss_of_members(keras_loss, y, y_pred, sample_weight)

        # Any other loss would change its meaning in another unit, so only its result is scaled.
        loss = self._mean_loss_of_members(keras_loss, y, y_pred, sample_weight)
        return loss / _cost_of_one_deviation(keras_loss, last_step)

    def _mean_loss_of_members(
        self, keras_loss: ComputeLoss, y: Any, y_pred: Tensor, sample_weight: Any
    ) -> Tensor:
        if y_pred.ndim != 3:  # Outside training, the output is already the members' mean.
            return keras_loss(y, y_pred, sample_weight)

        n_members = y_pred.shape[1]
        if not losses.is_mean_over_rows(self.loss):
            by_member = [keras_loss(y, member, sample_weight) for member in y_pred.unbind(dim=1)]
            return ops.mean(ops.stack(by_member))

        # One call is quicker, in which each member's prediction is a row of its own.
        y_pred = ops.reshape(y_pred, (-1, y_pred.shape[2]))
        y = ops.repeat(y, n_members, axis=0)
        if sample_weight is not None:
            sample_weight = ops.repeat(sample_weight, n_members, axis=0)
        return keras_loss(y, y_pred, sample_weight)

    def compute_metrics(self, x: Any, y: Any, y_pred: Any, sample_weight: Any = None) -> Any:
        return super().compute_metrics(x, y, mean_of_members(y_pred), sample_weight)


def _cost_of_one_deviation(keras_loss: ComputeLoss, target_scale: TargetScale) -> Tensor:
    """Return what it costs to predict the mean for a target that is one standard deviation off.

    Where the loss gives no usable number for that, the result is 1.
    """
    mean = target_scale.mean[None]
    scale = target_scale.scale[None]
    # The target lies away from zero, since a relative error divides by it.
    target = ops.where(mean < 0, mean - scale, mean + scale)

    cost = keras_loss(target, mean, None) - keras_loss(target, target, None)
    cost = ops.abs(ops.stop_gradient(cost))
    return ops.where(ops.isfinite(cost) & (cost > 0), cost, 1.0)


def mean_of_members(output: Tensor) -> Tensor:
    """Return the ensemble's prediction from its output, whether or not that is from training."""
    return output.mean(dim=1) if output.ndim == 3 else output


def mean_in_float64(output: Tensor) -> Tensor:
    """Return the ensemble's prediction in the dtype that scikit-learn expects of a regressor."""
    return mean_of_members(output).double()


def build(
    input_shape: Shape | dict[str, Shape],
    n_outputs: int,
    target_shape: Shape,
    n_classes: int | None = None,
    n_categories: Sequence[int] = (),
    *,
    n_members: int,
    width: int,
    depth: int,
    dropout: float,
    n_bins: int,
    embedding_size: int,
) -> Ensemble:
    """Return a classifier if `n_classes` is given, and else a regressor."""
    _check_is_table(input_shape)
    inputs, vectors = _embed_columns(input_shape, n_categories, size=embedding_size, n_bins=n_bins)

    hidden = MemberFactors(n_members, name="factors")(vectors)
    for _ in range(depth):
        # This is the range that torch's linear layers start in, and so those of the paper.
        initializer = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
        hidden = layers.Dense(width, "relu", kernel_initializer=initializer)(hidden)
        hidden = SharedDropout(dropout)(hidden)
    scores = MemberHeads(n_outputs, name="heads")(hidden)

    # Half precision would be too coarse for a target in its own unit, or for a probability.
    dtype = keras.config.floatx()
    if n_classes is None:
        last_step = TargetScale(name="target_scale", dtype=dtype)
    else:
        is_multilabel = target_shape != ()
        last_step = layers.Activation("sigmoid" if is_multilabel else "softmax", dtype=dtype)
    output = MemberMean(name="mean", dtype=dtype)(last_step(scores))
    return Ensemble(inputs, output, name="tabm")


def _check_is_table(input_shape: Shape | dict[str, Shape]) -> None:
    if isinstance(input_shape, dict):
        is_table = input_shape.keys() == {"numeric", "categorical"}
    else:
        is_table = len(input_shape) == 1
    if not is_table:
        raise ValueError(
            f"X must be a data frame or a 2-D array, but its rows have the shape {input_shape}. "
            "For other data, give a model of your own to KerasClassifier or KerasRegressor."
        )


def _embed_columns(
    input_shape: Shape | dict[str, Shape], n_categories: Sequence[int], *, size: int, n_bins: int
) -> tuple[Any, KerasTensor]:
    """Return the model's inputs, and a vector for each column, as (rows, columns, size)."""
    embed_numbers = NumberEmbedding(size, n_bins, name="numbers", dtype=keras.config.floatx())
    if not isinstance(input_shape, dict):
        numbers = keras.Input(input_shape, name="numeric")
        return numbers, embed_numbers(numbers)

    numbers = keras.Input(input_shape["numeric"], name="numeric")
    codes = keras.Input(input_shape["categorical"], name="categorical", dtype="int32")
    vectors = [embed_numbers(numbers)]
    for column, n_codes in enumerate(n_categories):
        # A category's vector starts in about the range of a number's.
        embed_codes = layers.Embedding(n_codes, size, keras.initializers.RandomUniform(-0.3, 0.3))
        vectors.append(embed_codes(codes[:, column : column + 1]))
    return {"numeric": numbers, "categorical": codes}, ops.concatenate(vectors, axis=1)
