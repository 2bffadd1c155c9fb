"""Refuses values that lose their meaning when they reach the model or the loss as float32.

Rounding does no harm to a large amount, such as a price. It does to an id, and to a feature or a
target such as timestamps, whose values differ only in their last digits.
"""

import math
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import keras
import numpy as np
import torch

from .._keras import adapting, probe
from .._targets import BaseRegression, Reconstruction, Targets
from . import exact_limit
from .datasets import Rows
from .inputs import InputSpec

#: float32 holds every integer up to this one.
LIMIT = exact_limit(np.float32)
#: Rounding may move a feature by this share of its column's range.
MOST_ERROR = 1e-3
#: Rounding may move the average target by this share of the standard deviation.
MOST_TARGET_ERROR = 0.02
#: More targets in a row, as in a spectrum or an image, are judged together, since some of them may
#: well be nearly constant.
MOST_SEPARATE_TARGETS = 32
#: Of a larger y, evenly spaced rows with about this many values are judged.
MOST_JUDGED_VALUES = 2**20
#: Values whose relative differences are below this are one value, computed in different ways.
FLOAT64_NOISE = 1e-15
#: The value by which a column is followed through the model. As an integer it is a valid index.
MARKER = 0.4375
#: The names of the torch functions that may treat a value as an integer.
CASTS = {"to", "type", "int", "long"}
REMAINDERS = {"remainder", "fmod", "__mod__"}


def check_ids(spec: InputSpec, model: keras.Model, x: Any) -> None:
    """Raise if rounding changes integers that the model takes for ids."""
    for key, column, values in _rounded_columns(spec, x, skipped=spec.amounts):
        are_integers = (values % 1 == 0).all()
        if not are_integers:
            continue
        if _is_read_as_integer(spec, model, key, column):
            raise ValueError(
                f"{_column_name(key, column)} has integers that are too large for float32, and the "
                "model uses them as ids. Give ids a keras.Input of their own with dtype='int64'."
            )
        spec.amounts.add((key, column))


def check_spread(spec: InputSpec, x: Any, labels: list[Any] | None = None) -> None:
    """Raise if rounding blurs the differences between the training rows of a column.

    `labels` names the columns of the one input of numbers that a table has become.
    """
    for key, column, values in _rounded_columns(spec, x, skipped=set()):
        spread = np.ptp(values)
        error = _rounding_errors(values).max()
        if spread and error > MOST_ERROR * spread:
            name = _column_name(key, column, labels)
            raise ValueError(
                f"{name} has values that are too large for float32, and rounding would blur their "
                "differences. Drop an id, convert timestamps to dates, or subtract an offset."
            )


def check_target_spread(spec: InputSpec, targets: Targets, dataset: object, first_y: Any) -> None:
    """Raise if rounding blurs the differences between the values of a regressor's target.

    A dataset of the user's may be slow to read, so it is judged by `first_y`, its first targets.
    """
    y: Any = dataset.y if isinstance(dataset, Rows) else first_y
    is_regressor = isinstance(targets, BaseRegression) and not isinstance(targets, Reconstruction)
    if not (is_regressor and spec.float_dtype == "float32" and _is_more_precise_than_float32(y)):
        return

    rows = y[:: math.ceil(y.size / MOST_JUDGED_VALUES)]
    n_targets = rows[0].size if rows[0].size <= MOST_SEPARATE_TARGETS else 1
    for column in rows.reshape(-1, n_targets).T:
        values = column[~np.isnan(column)].astype(float)
        if values.size and _is_target_blurred(values):
            raise ValueError(
                f"y has the mean {values.mean():.6g} and the standard deviation "
                f"{values.std():.3g}, so float32 cannot tell its values apart. Subtract the mean, "
                "or wrap the net in TransformedTargetRegressor(net, transformer=StandardScaler())."
            )


def _is_target_blurred(values: np.ndarray) -> bool:
    if _rounding_errors(values).mean() <= MOST_TARGET_ERROR * values.std():
        return False
    return bool(np.ptp(values) > FLOAT64_NOISE * abs(values).max())


def _rounding_errors(values: np.ndarray) -> np.ndarray:
    with np.errstate(over="ignore"):
        return abs(values - values.astype(np.float32))


def _column_name(key: object, column: int, labels: list[Any] | None = None) -> str:
    if labels is not None:
        return f"The column {labels[column]!r} of X"
    return f"Column {column} of X" if key is None else f"Column {column} of X[{key!r}]"


def _rounded_columns(
    spec: InputSpec, x: Any, skipped: set[tuple[Any, int]]
) -> Iterator[tuple[Any, int, np.ndarray]]:
    """Yield the input, the position and the values of each large column that is rounded."""
    if spec.float_dtype != "float32":
        return

    for key, array in spec.by_input(x).items():
        if not (_is_more_precise_than_float32(array) and spec.is_float(key, array)):
            continue
        columns = array[:, None] if array.ndim == 1 else array
        for column in _large_columns(columns):
            if (key, column) in skipped:
                continue
            values = columns[..., column].astype(float)
            values = values[~np.isnan(values)]
            if _rounding_errors(values).any():
                yield key, column, values


def _is_more_precise_than_float32(array: object) -> bool:
    if not isinstance(array, np.ndarray) or array.size == 0:
        return False
    return array.dtype != np.float32 and array.dtype.itemsize >= 4


def _large_columns(array: np.ndarray) -> list[int]:
    """Return the positions along the last axis that have a value beyond `LIMIT`, ignoring NaN."""
    # Most arrays have no such value, and a reduction over all axes shows that quickest.
    if np.fmin.reduce(array, axis=None) >= -LIMIT and np.fmax.reduce(array, axis=None) <= LIMIT:
        return []

    other_axes = tuple(range(array.ndim - 1))
    smallest = np.fmin.reduce(array, axis=other_axes)
    largest = np.fmax.reduce(array, axis=other_axes)
    return np.flatnonzero((smallest < -LIMIT) | (largest > LIMIT)).tolist()


def _is_read_as_integer(spec: InputSpec, model: keras.Model, key: Any, column: int) -> bool:
    """Tell whether the model casts a column to integers, or takes a remainder of it."""
    x = spec.example(model)
    if key is None:
        x = x.float()
        marked = x
    else:
        x[key] = x[key].float()
        marked = x[key]
    columns = marked[:, None] if marked.ndim == 1 else marked
    columns[..., column] = MARKER

    watcher = _MarkerWatcher()
    # The made-up rows may make the model fail, as for an id that it does not know.
    with watcher, adapting.with_placeholder_boundaries(model), suppress(Exception):
        probe.trial(model, x)
    return watcher.has_seen_integer_use


class _MarkerWatcher(torch.overrides.TorchFunctionMode):
    """Notes whether a tensor that holds `MARKER` is treated as integers."""

    has_seen_integer_use = False

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        name = func.__name__
        is_cast = name in CASTS and getattr(result, "dtype", None) in (torch.int32, torch.int64)
        if (is_cast or name in REMAINDERS) and isinstance(args[0], torch.Tensor):
            self.has_seen_integer_use |= bool((args[0] == MARKER).any())
        return result
