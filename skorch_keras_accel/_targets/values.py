"""Targets that are numbers."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
from sklearn.metrics import r2_score

from .._compat import keras as keras_compat
from .._data import check_targets, check_weights, leaves, map_arrays
from .._data.arrays import broadcastable
from .._keras import probe
from .._utils.types import NestedTensors
from . import metrics
from .base import Targets


@dataclass
class Values(Targets):
    """Numbers for any loss, as Keras takes them: an array, a dict by output name, or none.

    The fields are stored in users' files under their names.
    """

    #: Arrays with no rows that are shaped like y.
    like: Any = None
    #: Arrays with no rows that are shaped like the model's output.
    output: Any = None
    #: The names that a functional model has for its outputs.
    output_names: list[str] | None = None
    #: The columns of y if it was a data frame. They may name the model's outputs.
    columns: list[str] | None = None

    def shapes(self) -> dict[str, Any]:
        if self.like is None:
            return {}
        return {
            "n_outputs": map_arrays(lambda y: y.shape[-1] if y.ndim > 1 else 1, self.like),
            "target_shape": map_arrays(lambda y: y.shape[1:], self.like),
        }

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        self.output = probe.describe(y_pred)
        self.output_names = list(getattr(model, "output_names", None) or ())

    def encode(self, x: Any, y: Any) -> Any:
        if y is None:
            return None
        y = map_arrays(_as_numbers, y)

        if isinstance(y, np.ndarray) and self._has_column_per_output():
            y = {name: y[:, position] for position, name in enumerate(self.columns or ())}

        # Targets that cannot be paired with the outputs go to the loss as they are.
        if isinstance(y, dict) and not isinstance(self.output, dict):
            names = self.output_names or []
            if set(names) != set(y):
                return y
            y = [y[name] for name in names] if isinstance(self.output, list) else y[names[0]]
        if not self._is_nested_like_output(y):
            return y
        return map_arrays(aligned, y, self.output)

    def _is_nested_like_output(self, y: Any) -> bool:
        if type(y) is not type(self.output) or len(leaves(y)) != len(leaves(self.output)):
            return False
        return not isinstance(y, dict) or y.keys() == self.output.keys()

    def weights_by_output(self, weights: dict[str, np.ndarray]) -> Any:
        outputs = self._named_outputs()
        if not outputs:
            return super().weights_by_output(weights)
        if not weights.keys() <= outputs.keys():
            raise ValueError(
                f"sample_weight has the keys {list(weights)}, but the model's outputs are named "
                f"{list(outputs)}."
            )

        n_rows = len(leaves(weights)[0])
        complete = {}
        for name, output in outputs.items():
            # Keras adds one axis to weights that lack it. If they lacked two of the loss's axes,
            # it would line them up wrongly.
            ones = np.ones((n_rows, *output.shape[1:-2]))
            weight = weights.get(name, ones)
            if weight.ndim < output.ndim - 2:
                raise ValueError(
                    f"The output {name!r} has the shape {shape_text(output)}, so its sample_weight "
                    "needs a value for each position."
                )
            complete[name] = weight
        return complete if isinstance(self.output, dict) else list(complete.values())

    def _named_outputs(self) -> dict[str, np.ndarray]:
        """Return the model's outputs by name, if it has several or returns a dict."""
        if isinstance(self.output, dict):
            return self.output
        if isinstance(self.output, list):
            return dict(zip(self.output_names or (), self.output, strict=False))
        return {}

    def _has_column_per_output(self) -> bool:
        return self.columns is not None and set(self.columns) == set(self._named_outputs())


@dataclass
class BaseRegression(Values):
    """One array of numbers that is to be predicted. Subclasses say how the output relates to it."""

    needs_y = True

    def decode(self, y_pred: np.ndarray) -> np.ndarray:
        """Return the predictions in the shape that y had."""
        return aligned(y_pred, self.like)


@dataclass
class Regression(BaseRegression):
    """A regression in which the model's output has the shape of y.

    `output` is None for a model that has only a training step of its own, and no `call`.
    """

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        super().bind(model, x, y_pred)
        if self.output is None:
            return
        if isinstance(self.output, dict | list):
            raise ValueError(
                "The model has several outputs. Join them with keras.layers.Concatenate, or use "
                "KerasNet with a dict of targets."
            )

        if self.like is None:  # A trained model has only its output to go by.
            self.like = self.output[:, 0] if self.output.shape[1:] == (1,) else self.output
        if not can_align(self.like, self.output):
            raise ValueError(
                f"The model's output has shape {shape_text(self.output)}, but the target has shape "
                f"{shape_text(self.like)}. Give the last layer n_outputs units. For a wider "
                "output, such as quantiles, set criterion and a predict_nonlinearity that maps it "
                "to the target."
            )

    def default_loss(self, dtype: str) -> keras.Loss | None:
        return None if self.output is None else keras.losses.MeanSquaredError(dtype=dtype)

    def adapt_to_metrics(self, given: object) -> None:
        if self.output is not None and has_one_value_per_row(self.output):
            metrics.check_for_one_target(given)

    def check(self, y: np.ndarray) -> None:
        if self.output is None:
            return
        # Only the last axis must match. The axes before it, such as time, may vary in length.
        y_row_shape = aligned(y, self.output).shape[1:]
        output_row_shape = self.output.shape[1:]
        if y_row_shape[-1:] != output_row_shape[-1:]:
            raise ValueError(
                f"y has shape {shape_text(y)}, but the net was built for "
                f"{shape_text(self.like)}. Call fit to start anew."
            )

    def encode(self, x: Any, y: Any) -> Any:
        target = super().encode(x, y)
        return target if target.dtype.kind == "f" else target.astype(float)

    def metric_argument_scope(
        self, model: keras.Model, *, converted: bool, allow_nan: bool, nonlinearity: Any
    ) -> AbstractContextManager[None]:
        if not allow_nan or self.output is None:
            return nullcontext()
        return keras_compat.metric_arguments(model, metrics.without_missing_targets)


@dataclass
class Reconstruction(Regression):
    """The target is the input itself, as for an autoencoder."""

    needs_y = False

    def check(self, y: np.ndarray) -> None:
        """Accept any y, since it is not used."""

    def encode(self, x: Any, y: Any) -> Any:
        """Return x; or None for a model with its own training step, as in Keras's `fit(X)`."""
        return None if self.output is None else super().encode(x, x.copy())


def _as_numbers(y: np.ndarray) -> np.ndarray:
    return y if y.dtype.kind in "fiu" else check_targets(y, "y", allow_nan=True)


def aligned(array: np.ndarray, like: np.ndarray) -> np.ndarray:
    """Add or drop a last axis of size 1, so that an array has as many axes as `like`.

    A loss would otherwise broadcast `(n,)` and `(n, 1)` to `(n, n)`.
    """
    if like.ndim == array.ndim + 1 and like.shape[-1] == 1:
        return array[..., None]
    if array.ndim == like.ndim + 1 and array.shape[-1] == 1:
        return array[..., 0]
    return array


def can_align(array: np.ndarray, like: np.ndarray) -> bool:
    """Tell whether two arrays have the same shape, but for a last axis of size 1."""
    return aligned(array, like).shape == like.shape


def has_one_value_per_row(array: np.ndarray) -> bool:
    return array.shape[1:] in ((), (1,))


def shape_text(array: np.ndarray) -> str:
    """Write an array's shape for a message, with any number of rows, as in "(n, 3)"."""
    return str(("n", *array.shape[1:])).replace("'", "")


def r2_by_output(y: np.ndarray, predicted: np.ndarray, weight: Any) -> float:
    """Return the mean R² of the outputs, each over the rows in which its target is not missing."""
    predicted = aligned(predicted, y)
    if predicted.shape != y.shape:
        raise ValueError(f"y has shape {y.shape}, but the prediction has {predicted.shape}.")

    weight = check_weights(1 if weight is None else weight, y.shape)
    weights = np.where(np.isnan(y), 0, broadcastable(weight, y.ndim))

    # From here on, the three arrays have a column for each output.
    n_rows = len(y)
    truth = np.nan_to_num(y).reshape(n_rows, -1)
    predicted = predicted.reshape(n_rows, -1)
    weights = weights.reshape(n_rows, -1)

    scores = [
        r2_score(truth[:, column], predicted[:, column], sample_weight=weights[:, column])
        for column in range(truth.shape[1])
        if np.count_nonzero(weights[:, column]) > 1
    ]
    if not scores:
        raise ValueError("R² needs an output with at least two targets that are not missing.")
    return float(np.mean(scores))
