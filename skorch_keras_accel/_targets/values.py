"""Targets that are numbers."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any

import keras
import numpy as np

from .._data.arrays import check_targets, leaves, map_arrays
from .._keras import probe
from . import metrics


class Targets:
    """The interface. Subclasses are dataclasses of plain data, since they are stored."""

    #: Arrays of no rows, shaped like the model's output, where that may be more than a table.
    output: Any = None

    def shapes(self) -> dict[str, Any]:
        """Return what a build function may ask for."""
        raise NotImplementedError

    def bind(self, model: Any, x: Any, y_pred: Any) -> None:
        """Take note of a new model's output on `x`, or refuse it."""
        raise NotImplementedError

    def default_loss(self, dtype: str) -> Any:
        return None

    def adapt(self, criterion: Any) -> None:
        """Prepare to serve a criterion, or refuse it."""

    def adapt_to_metrics(self, given: Any) -> None:
        """Prepare to serve metrics, or refuse them."""

    def for_metrics(self, target: Any, y_pred: Any) -> tuple[Any, Any]:
        return target, y_pred

    def serving_metrics(self, model: Any, converted: bool) -> AbstractContextManager[None]:
        """Within this block, give each compiled metric the arguments that it is defined on.

        `converted` tells whether those of the caller have been through `for_metrics`.
        """
        return nullcontext()

    def keep_on_next_bind(self) -> None:
        """Guess nothing anew from the next model, which is built to take a stored state."""

    def check(self, y: Any) -> None:
        """Refuse targets that the model was not built for."""

    def encode(self, x: Any, y: Any) -> Any:
        """Return the arrays that the loss compares the output with."""
        raise NotImplementedError


@dataclass
class Values(Targets):
    """Numbers for any loss, as Keras takes them: an array, a dict by output name, or none."""

    #: Arrays of no rows, shaped like y.
    like: Any = None
    output: Any = None
    output_names: list[str] | None = None

    def shapes(self) -> dict[str, Any]:
        if self.like is None:
            return {}
        return {"n_outputs": map_arrays(lambda y: y.shape[-1] if y.ndim > 1 else 1, self.like)}

    def bind(self, model: Any, x: Any, y_pred: Any) -> None:
        self.output = probe.describe(y_pred)
        self.output_names = list(getattr(model, "output_names", None) or ())

    def encode(self, x: Any, y: Any) -> Any:
        if y is None:
            return None
        y = map_arrays(lambda each: each if each.dtype.kind in "fiu" else check_targets(each), y)
        if isinstance(y, dict) and not isinstance(self.output, dict):
            names = self.output_names or []
            if set(names) != set(y):
                return y
            y = [y[name] for name in names] if isinstance(self.output, list) else y[names[0]]
        if type(y) is not type(self.output) or len(leaves(y)) != len(leaves(self.output)):
            return y
        if isinstance(y, dict) and y.keys() != self.output.keys():
            return y
        return map_arrays(_aligned, y, self.output)


def _aligned(y: np.ndarray, output: np.ndarray) -> np.ndarray:
    """Match `(n,)` and `(n, 1)`, which a loss would broadcast to `(n, n)`."""
    if output.ndim == y.ndim + 1 and output.shape[-1] == 1:
        return y[..., None]
    return y[..., 0] if y.ndim == output.ndim + 1 and y.shape[-1] == 1 else y


@dataclass
class Regression(Values):
    """One array of numbers, which the model's output has the shape of."""

    def bind(self, model: Any, x: Any, y_pred: Any) -> None:
        super().bind(model, x, y_pred)
        if isinstance(self.output, dict | list):
            raise ValueError(
                "The model has several outputs. Join them with keras.layers.Concatenate, or use "
                "KerasNet with a dict of targets."
            )
        if self.like is None and self.output is not None:
            self.like = self.output[:, 0] if self.output.shape[1:] == (1,) else self.output
        if self.output is not None and _aligned(self.like, self.output).shape != self.output.shape:
            raise ValueError(
                f"The model's output has shape {_shown(self.output)}, but the target has shape "
                f"{_shown(self.like)}. Give the last layer n_outputs units, or use KerasNet for a "
                "loss that compares different shapes."
            )

    def default_loss(self, dtype: str) -> Any:
        return None if self.output is None else keras.losses.MeanSquaredError(dtype=dtype)

    def adapt_to_metrics(self, given: Any) -> None:
        if self.output is not None and self.output.shape[1:] in ((), (1,)):
            metrics.check_for_one_target(given)

    def check(self, y: Any) -> None:
        output = self.output
        if output is not None and _aligned(y, output).shape[1:][-1:] != output.shape[1:][-1:]:
            raise ValueError(
                f"y has shape {_shown(y)}, but the net was built for {_shown(self.like)}. Call "
                "fit to start anew."
            )

    def encode(self, x: Any, y: Any) -> Any:
        target = super().encode(x, y)
        return target if target.dtype.kind == "f" else target.astype(float)

    def decode(self, y_pred: np.ndarray) -> np.ndarray:
        return _aligned(y_pred, self.like)


@dataclass
class Reconstruction(Regression):
    """The input itself."""

    def check(self, y: Any) -> None:
        pass

    def encode(self, x: Any, y: Any) -> Any:
        # A model that trains itself takes x alone, as from Keras's `fit(X)`.
        return None if self.output is None else super().encode(x, x.copy())


def _shown(array: np.ndarray) -> str:
    return str(("n", *array.shape[1:])).replace("'", "")
