"""Rows that are unlike an example, but have its form and its dtypes."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse

from .._data import arrays

Change = Callable[[np.ndarray], np.ndarray]

#: How far `nudged` moves a number, as a share of it. This is a few roundings in float32.
NUDGE = 1e-6


def variants(example: Any, rng: np.random.Generator) -> Iterator[tuple[str, Any]]:
    """Yield new rows, each time with the words for how they were made."""
    yield "recombined", _shuffle_each_column(example, rng)
    for factor in (0.1, 3, -1, 30):
        scale = partial(_move_fractional_columns, factor=factor)
        yield f"multiplied by {factor}", _change_numbers(example, scale)
    for offset in (-2, 5):
        shift = partial(_move_fractional_columns, offset=offset)
        yield f"shifted by {offset}", _change_numbers(example, shift)
    # Doubling keeps whole numbers whole, so it applies to their columns too.
    yield "doubled", _change_numbers(example, lambda values: values + values)


def nudged(rows: Any, rng: np.random.Generator, *, whole_floats_too: bool) -> Any:
    """Return rows that differ from the given ones only as if by rounding."""

    def nudge(values: np.ndarray) -> np.ndarray:
        factors = 1 + rng.uniform(-NUDGE, NUDGE, values.shape)
        if whole_floats_too and values.dtype.kind == "f":
            return (values * factors).astype(values.dtype)
        return _move_fractional_columns(values, factor=factors)

    return _change_numbers(rows, nudge)


def _move_fractional_columns(values: np.ndarray, factor: Any = 1, offset: float = 0) -> np.ndarray:
    """Scale and shift the columns that have fractions. Whole numbers may be ids or categories."""
    if values.dtype.kind != "f":
        return values
    has_fractions = (values % 1 > 0).any(axis=0)
    return np.where(has_fractions, values * factor + offset, values).astype(values.dtype)


def _change_numbers(X: Any, change: Change) -> Any:
    def change_column(column: nw.Series[Any]) -> nw.Series[Any]:
        if not (column.dtype.is_float() or column.dtype.is_integer()):
            return column
        values = change(column.to_numpy())
        return nw.new_series(column.name, values, backend=column.implementation)

    def change_array(array: np.ndarray) -> np.ndarray:
        return change(array) if array.dtype.kind in "fiu" else array

    with np.errstate(all="ignore"):
        return _map_parts(X, on_column=change_column, on_array=change_array)


def _shuffle_each_column(X: Any, rng: np.random.Generator) -> Any:
    return _map_parts(
        X,
        on_column=lambda column: column[rng.permutation(len(column))],
        on_array=lambda array: rng.permuted(array, axis=0),
    )


def _map_parts(X: Any, *, on_column: Callable[[Any], Any], on_array: Change) -> Any:
    """Apply one function to each column of a data frame, or another to each array."""
    if hasattr(X, "columns"):
        frame = nw.from_native(X, eager_only=True)
        columns = [on_column(column) for column in frame.iter_columns()]
        return frame.with_columns(columns).to_native()

    named = arrays.named_arrays(X)
    if named is not None:
        return {
            key: _map_parts(part, on_column=on_column, on_array=on_array)
            for key, part in named.items()
        }

    if sparse.issparse(X):
        return type(X)(on_array(X.toarray()))

    array = np.asarray(X)
    if array.dtype.kind == "U":  # NumPy has spelled out any numbers in a list that also has text.
        array = np.asarray(X, object)
    return on_array(array)
