"""A regression whose output is wider than its target, as for quantiles or a mean and a variance."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._keras import probe
from .._keras.compiling import flat_losses, is_torch_criterion
from . import metrics
from .values import BaseRegression, aligned, can_align, has_one_value_per_row, shape_text


@dataclass
class WideRegression(BaseRegression):
    """A regression in which `predict_nonlinearity` maps the output to the shape of y.

    The loss gets the whole output.
    """

    #: Whether the loss needs a single target as `(n, 1)` rather than `(n,)`. It is None if the loss
    #: gets y as the user gives it. Users' files hold this field under its name.
    has_column: bool | None = None

    @staticmethod
    def applies(like: Any, y_pred: object, nonlinearity: Callable[..., Any]) -> bool:
        """Tell whether an output lacks the target's shape, but gets it from `nonlinearity`."""
        if not isinstance(y_pred, torch.Tensor):
            return False
        output = probe.describe(y_pred)
        mapped = probe.describe(nonlinearity(y_pred.detach()))
        if like is None:  # A trained model has only its output to go by.
            return not can_align(mapped, output)
        return can_align(like, mapped) and not can_align(like, output)

    def has_inner_axes(self) -> bool:
        return True

    def adapt(self, criterion: object) -> None:
        """Make a single target a vector or a column, whichever the loss pairs row by row."""
        if not has_one_value_per_row(self.like):
            return
        loss = flat_losses(criterion)[0]
        takes_vector = _keeps_rows_apart(loss, self.output, target_shape=())
        takes_column = _keeps_rows_apart(loss, self.output, target_shape=(1,))
        self.has_column = None if takes_vector == takes_column else takes_column

    def adapt_to_metrics(self, given: object) -> None:
        if has_one_value_per_row(self.like):
            metrics.check_for_one_target(given)

    def check(self, y: np.ndarray) -> None:
        self._check_shape(y, subject="y has", advice="Call fit to start anew.")

    def encode(self, x: Any, y: Any) -> Any:
        if y.dtype.kind != "f":
            y = y.astype(float)
        if self.has_column is None:
            return y
        return y.reshape(-1, 1) if self.has_column else y.reshape(-1)

    def metric_argument_scope(
        self, model: keras.Model, *, converted: bool, allow_nan: bool, nonlinearity: Any
    ) -> AbstractContextManager[None]:
        def arguments_for(metric: keras.Metric, y_true: Any, y_pred: Any) -> tuple[Any, ...]:
            if metrics.describe(metric) is None:  # The user's own metric may need the whole output.
                return y_true, y_pred
            mapped = nonlinearity(y_pred)
            y_true = y_true.reshape(len(y_true), -1)
            mapped = mapped.reshape(len(mapped), -1)
            if allow_nan:
                return metrics.without_missing_targets(metric, y_true, mapped)
            return y_true, mapped

        return keras_compat.metric_arguments(model, arguments_for)

    def decode(self, y_pred: np.ndarray) -> np.ndarray:
        self._check_shape(
            y_pred, subject="predict_nonlinearity gives", advice="`forward` gives the whole output."
        )
        return super().decode(y_pred)

    def _check_shape(self, array: np.ndarray, *, subject: str, advice: str) -> None:
        if aligned(array, self.like).shape[1:] != self.like.shape[1:]:
            raise ValueError(
                f"{subject} the shape {shape_text(array)}, but the net was built for "
                f"{shape_text(self.like)}. {advice}"
            )


def _keeps_rows_apart(loss: Any, output: np.ndarray, target_shape: tuple[int, ...]) -> bool:
    """Tell whether a loss runs on a form of target without comparing each row with every other."""
    n_rows = max(output.shape) + 7  # No other axis has this size.
    y_pred = keras.ops.ones((n_rows, *output.shape[1:]))
    y_true = keras.ops.ones((n_rows, *target_shape))
    try:
        with _ShapeRecorder() as recorder, keras.StatelessScope():
            if is_torch_criterion(loss):
                loss(y_pred, y_true)
            else:
                loss(y_true, y_pred)
    except Exception:
        return False

    # Broadcasting the rows against each other makes a tensor with two axes of rows.
    return all(shape.count(n_rows) < 2 for shape in recorder.shapes)


class _ShapeRecorder(torch.overrides.TorchFunctionMode):
    """Notes the shape of each tensor that is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.shapes: set[tuple[int, ...]] = set()

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        if isinstance(result, torch.Tensor):
            self.shapes.add(tuple(result.shape))
        return result
