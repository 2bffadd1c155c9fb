"""The layers that make an ensemble of one MLP.

Between `MemberFactors` and `MemberMean`, a tensor has the shape (members, rows, features).
"""

from typing import Any

import keras
from keras import ops
from keras.initializers import RandomNormal
from keras.saving import register_keras_serializable
from torch import Tensor

Shape = tuple[int, ...]


@register_keras_serializable("skorch_keras_accel")
class MemberFactors(keras.Layer):
    """Gives each member the columns' vectors, side by side and times factors of its own.

    The factors start at random, which makes the members differ.
    """

    def __init__(self, n_members: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n_members = n_members

    def build(self, input_shape: Shape) -> None:
        _, n_columns, size = input_shape
        shape = (self.n_members, 1, n_columns * size)
        self.factors = self.add_weight(shape, RandomNormal(stddev=1.0), name="factors")

    def call(self, vectors: Tensor) -> Tensor:
        return ops.reshape(vectors, (1, -1, self.factors.shape[-1])) * self.factors

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        n_rows, n_columns, size = input_shape
        return (self.n_members, n_rows, n_columns * size)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "n_members": self.n_members}


@register_keras_serializable("skorch_keras_accel")
class SharedDropout(keras.layers.Dropout):
    """Dropout with one mask for all members. On a CPU, drawing a mask for each is slow."""

    def call(self, hidden: Tensor, training: bool = False) -> Tensor:
        if not training:
            return hidden
        return hidden * super().call(ops.ones_like(hidden[0]), training=True)


@register_keras_serializable("skorch_keras_accel")
class MemberHeads(keras.Layer):
    """A linear output layer for each member, which starts at zero."""

    def __init__(self, n_outputs: int, **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.n_outputs = n_outputs

    def build(self, input_shape: Shape) -> None:
        n_members, _, width = input_shape
        self.kernel = self.add_weight((n_members, width, self.n_outputs), "zeros", name="kernel")
        self.bias = self.add_weight((n_members, 1, self.n_outputs), "zeros", name="bias")

    def call(self, hidden: Tensor) -> Tensor:
        return ops.matmul(hidden, self.kernel) + self.bias

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return (*input_shape[:-1], self.n_outputs)

    def get_config(self) -> dict[str, Any]:
        return {**super().get_config(), "n_outputs": self.n_outputs}


@register_keras_serializable("skorch_keras_accel")
class MemberMean(keras.Layer):
    """Averages the members' predictions. In training it keeps them, as (rows, members, outputs)."""

    def call(self, predictions: Tensor, training: bool = False) -> Tensor:
        if training:
            return ops.swapaxes(predictions, 0, 1)
        return ops.mean(predictions, axis=0)

    def compute_output_shape(self, input_shape: Shape) -> Shape:
        return input_shape[1:]
