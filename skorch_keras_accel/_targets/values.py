"""Targets that are numbers."""

import math
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import torch
from sklearn.metrics import r2_score

from .._compat import keras as keras_compat
from .._data import check_targets, check_weights, leaves, map_arrays
from .._data.arrays import broadcastable
from .._keras import probe
from .._utils.types import NestedTensors
from . import metrics


class Targets:
    """Converts the user's y into the target of the loss, and the model's output back.

    Subclasses are dataclasses of plain data, because they are stored with the net. `output` holds
    arrays with no rows that are shaped like the model's output, for the subclasses whose output may
    be more than a table.
    """

    output: Any = None
    #: Whether rows without a y can only be predicted, and not trained on.
    needs_y = False

    def shapes(self) -> dict[str, Any]:
        """Return the sizes that a build function may ask for, such as `n_outputs`."""
        raise NotImplementedError

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        """Record what a new model returns for `x`, and raise if that cannot match the targets."""
        raise NotImplementedError

    def output_width(self) -> int:
        """Return the number of values in one row of the model's output."""
        return sum(math.prod(each.shape[1:]) for each in leaves(self.output))

    def default_loss(self, dtype: str) -> keras.Loss | None:
        """Return the loss to use when the user has set none, if there is one."""
        return None

    def adapt(self, criterion: object) -> None:
        """Choose the form of target that a criterion needs, and raise if it does not fit."""

    def adapt_to_metrics(self, given: object) -> None:
        """Choose the form of target that the metrics need, and raise if they do not fit."""

    def has_inner_axes(self) -> bool:
        """Tell whether a loss may have more values than one for each row."""
        return any(each.ndim > 2 for each in leaves(self.output))

    def counted(self, target: Any) -> torch.Tensor | None:
        """Return which rows or positions of a target count, or None if all do."""
        return None

    def for_loss(self, target: Any, y_pred: Any, weight: Any, is_torch: bool) -> tuple[Any, ...]:
        """Return target, output and sample weights as a Keras or a torch loss takes them."""
        return target, y_pred, weight

    def for_metrics(self, target: Any, y_pred: Any, weight: Any) -> tuple[Any, ...]:
        """Convert the arguments of the loss into the form that the metrics have in common."""
        return target, y_pred, weight

    def serving_metrics(
        self, model: keras.Model, *, converted: bool, allow_nan: bool, nonlinearity: Any
    ) -> AbstractContextManager[None]:
        """Within this block, give each compiled metric the arguments that it is defined on.

        `converted` tells whether the caller has already passed them through `for_metrics`.
        """
        return nullcontext()

    def weights_by_output(self, weights: dict[str, np.ndarray]) -> Any:
        """Nest sample weights that are given by the names of outputs as the output is nested."""
        if len(weights) > 1:
            raise ValueError(
                f"sample_weight has the keys {list(weights)}, but the model has one output. Pass "
                "one array."
            )
        return next(iter(weights.values()))

    def keep_on_next_bind(self) -> None:
        """Make the next `bind` keep what is known, as its model is about to get stored weights."""

    def check(self, y: np.ndarray) -> None:
        """Raise for targets that the model was not built for."""

    def encode(self, x: Any, y: Any) -> Any:
        """Return the arrays that the loss compares the output with."""
        raise NotImplementedError


@dataclass
class Values(Targets):
    """Numbers for any loss, as Keras takes them: an array, a dict by output name, or none.

    `like` holds arrays with no rows that are shaped like y. If y was a data frame, `columns` has
    its names, by which it may hold the targets of several outputs.
    """

    like: Any = None
    output: Any = None
    output_names: list[str] | None = None
    columns: list[str] | None = None

    def shapes(self) -> dict[str, Any]:
        if self.like is None:
            return {}
        widths = map_arrays(lambda y: y.shape[-1] if y.ndim > 1 else 1, self.like)
        return {"n_outputs": widths, "target_shape": map_arrays(lambda y: y.shape[1:], self.like)}

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        self.output = probe.describe(y_pred)
        self.output_names = list(getattr(model, "output_names", None) or ())

    def encode(self, x: Any, y: Any) -> Any:
        if y is None:
            return None
        y = map_arrays(
            lambda each: each if each.dtype.kind in "fiu" else check_targets(each, "y", True), y
        )
        if isinstance(y, np.ndarray) and self._has_column_per_output():
            y = {name: y[:, position] for position, name in enumerate(self.columns or ())}
        if isinstance(y, dict) and not isinstance(self.output, dict):
            names = self.output_names or []
            if set(names) != set(y):
                return y
            y = [y[name] for name in names] if isinstance(self.output, list) else y[names[0]]
        is_alike = type(y) is type(self.output) and len(leaves(y)) == len(leaves(self.output))
        if not is_alike or (isinstance(y, dict) and y.keys() != self.output.keys()):
            return y
        return map_arrays(aligned, y, self.output)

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
            weight = weights.get(name, np.ones((n_rows, *output.shape[1:-2])))
            # Keras adds one axis to the weights of rows. With two, it would line them up wrongly.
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


def aligned(y: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Add or drop a last axis of size 1 to match the output.

    A loss would otherwise broadcast `(n,)` and `(n, 1)` to `(n, n)`.
    """
    if output.ndim == y.ndim + 1 and output.shape[-1] == 1:
        return y[..., None]
    return y[..., 0] if y.ndim == output.ndim + 1 and y.shape[-1] == 1 else y


@dataclass
class Regression(Values):
    """One array of numbers, which the model's output has the shape of."""

    needs_y = True

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        super().bind(model, x, y_pred)
        if isinstance(self.output, dict | list):
            raise ValueError(
                "The model has several outputs. Join them with keras.layers.Concatenate, or use "
                "KerasNet with a dict of targets."
            )
        if self.like is None and self.output is not None:
            self.like = self.output[:, 0] if self.output.shape[1:] == (1,) else self.output
        if self.output is not None and aligned(self.like, self.output).shape != self.output.shape:
            raise ValueError(
                f"The model's output has shape {shape_text(self.output)}, but the target has shape "
                f"{shape_text(self.like)}. Give the last layer n_outputs units. For a wider "
                "output, such as quantiles, set criterion and a predict_nonlinearity that maps it "
                "to the target."
            )

    def default_loss(self, dtype: str) -> keras.Loss | None:
        return None if self.output is None else keras.losses.MeanSquaredError(dtype=dtype)

    def adapt_to_metrics(self, given: object) -> None:
        if self.output is not None and self.output.shape[1:] in ((), (1,)):
            metrics.check_for_one_target(given)

    def serving_metrics(
        self, model: keras.Model, *, converted: bool, allow_nan: bool, nonlinearity: Any
    ) -> AbstractContextManager[None]:
        if not allow_nan or self.output is None:
            return nullcontext()
        return keras_compat.metric_arguments(model, metrics.without_missing_targets)

    def check(self, y: np.ndarray) -> None:
        output = self.output
        if output is not None and aligned(y, output).shape[1:][-1:] != output.shape[1:][-1:]:
            raise ValueError(
                f"y has shape {shape_text(y)}, but the net was built for "
                f"{shape_text(self.like)}. Call fit to start anew."
            )

    def encode(self, x: Any, y: Any) -> Any:
        target = super().encode(x, y)
        return target if target.dtype.kind == "f" else target.astype(float)

    def decode(self, y_pred: np.ndarray) -> np.ndarray:
        return aligned(y_pred, self.like)


@dataclass
class Reconstruction(Regression):
    """The target is the input itself, as for an autoencoder."""

    needs_y = False

    def check(self, y: np.ndarray) -> None:
        """Accept any y, since it is not used."""

    def encode(self, x: Any, y: Any) -> Any:
        """Return x; or None for a model with its own training step, as in Keras's `fit(X)`."""
        return None if self.output is None else super().encode(x, x.copy())


def r2_by_output(y: np.ndarray, predicted: np.ndarray, weight: Any) -> float:
    """Return the mean R² of the outputs, each over the rows in which its target is not missing."""
    if (predicted := aligned(predicted, y)).shape != y.shape:
        raise ValueError(f"y has shape {y.shape}, but the prediction has {predicted.shape}.")
    weight = broadcastable(check_weights(1 if weight is None else weight, y.shape), y.ndim)
    weights = np.where(np.isnan(y), 0, weight)
    columns = (each.reshape(len(y), -1).T for each in (np.nan_to_num(y), predicted, weights))
    scores = [
        r2_score(truth, found, sample_weight=counts)
        for truth, found, counts in zip(*columns, strict=True)
        if np.count_nonzero(counts) > 1
    ]
    if not scores:
        raise ValueError("R² needs an output with at least two targets that are not missing.")
    return float(np.mean(scores))


def shape_text(array: np.ndarray) -> str:
    return str(("n", *array.shape[1:])).replace("'", "")
