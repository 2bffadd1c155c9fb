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
from .._utils.types import NestedTensors
from . import metrics
from .values import Regression, Values, aligned, shape_text


@dataclass
class WideRegression(Regression):
    """`predict_nonlinearity` maps the output to the target. The loss gets the whole output.

    `has_column` tells whether the loss needs a single target as `(n, 1)` rather than `(n,)`. It is
    None if the loss gets y as the user gives it.
    """

    has_column: bool | None = None

    @staticmethod
    def applies(like: Any, y_pred: object, nonlinearity: Callable[..., Any]) -> bool:
        """Tell whether an output has not the target's shape, but gets it from `nonlinearity`."""
        if not isinstance(y_pred, torch.Tensor):
            return False
        output, mapped = probe.describe(y_pred), probe.describe(nonlinearity(y_pred.detach()))
        if like is None:  # A trained model has only its output to go by.
            return mapped.shape != output.shape and aligned(mapped, output).shape != output.shape
        fits = [aligned(like, each).shape == each.shape for each in (output, mapped)]
        return fits == [False, True]

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        Values.bind(self, model, x, y_pred)

    def has_inner_axes(self) -> bool:
        return True

    def default_loss(self, dtype: str) -> None:
        return None

    def adapt(self, criterion: object) -> None:
        """Give a single target the form that the loss does not broadcast against all other rows."""
        if self.like.shape[1:] in ((), (1,)):
            loss = flat_losses(criterion)[0]
            sound = [each for each in (False, True) if _is_sound(loss, self.output, each)]
            self.has_column = sound[0] if len(sound) == 1 else None

    def adapt_to_metrics(self, given: object) -> None:
        if self.like.shape[1:] in ((), (1,)):
            metrics.check_for_one_target(given)

    def serving_metrics(
        self, model: keras.Model, *, converted: bool, allow_nan: bool, nonlinearity: Any
    ) -> AbstractContextManager[None]:
        def choose(metric: keras.Metric, y_true: Any, y_pred: Any) -> tuple[Any, ...]:
            if metrics.describe(metric) is None:  # The user's own may need the whole output.
                return y_true, y_pred
            mapped = nonlinearity(y_pred)
            y_true = y_true.reshape(len(y_true), -1)
            mapped = mapped.reshape(len(mapped), -1)
            if allow_nan:
                return metrics.without_missing_targets(metric, y_true, mapped)
            return y_true, mapped

        return keras_compat.metric_arguments(model, choose)

    def check(self, y: np.ndarray) -> None:
        self._check_shape(y, "y has", "Call fit to start anew.")

    def encode(self, x: Any, y: Any) -> Any:
        y = y if y.dtype.kind == "f" else y.astype(float)
        return y if self.has_column is None else y.reshape(-1, *[1] * self.has_column)

    def decode(self, y_pred: np.ndarray) -> np.ndarray:
        self._check_shape(y_pred, "predict_nonlinearity gives", "`forward` gives the whole output.")
        return super().decode(y_pred)

    def _check_shape(self, array: np.ndarray, subject: str, advice: str) -> None:
        if aligned(array, self.like).shape[1:] != self.like.shape[1:]:
            raise ValueError(
                f"{subject} the shape {shape_text(array)}, but the net was built for "
                f"{shape_text(self.like)}. {advice}"
            )


def _is_sound(loss: Any, output: np.ndarray, has_column: bool) -> bool:
    """Tell whether a loss runs on a form of target without comparing each row with every other."""
    count = max(output.shape) + 7  # No other axis has this size.
    y_pred = keras.ops.ones((count, *output.shape[1:]))
    y_true = keras.ops.ones((count, *[1] * has_column))
    try:
        with _Shapes() as shapes, keras.StatelessScope():
            loss(y_pred, y_true) if is_torch_criterion(loss) else loss(y_true, y_pred)
    except Exception:
        return False
    return all(shape.count(count) < 2 for shape in shapes.seen)


class _Shapes(torch.overrides.TorchFunctionMode):
    """Notes the shape of each tensor that is computed."""

    def __init__(self) -> None:
        super().__init__()
        self.seen: set[tuple[int, ...]] = set()

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if isinstance(result := func(*args, **kwargs or {}), torch.Tensor):
            self.seen.add(tuple(result.shape))
        return result
