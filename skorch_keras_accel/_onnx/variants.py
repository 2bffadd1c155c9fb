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
    yield "recombined", _recombined(example, rng)
    for factor in (0.1, 3, -1, 30):
        yield f"multiplied by {factor}", _changed(example, partial(_moved, factor=factor))
    for offset in (-2, 5):
        yield f"shifted by {offset}", _changed(example, partial(_moved, offset=offset))
    yield "doubled", _changed(example, lambda values: values + values)


def nudged(rows: Any, rng: np.random.Generator, whole_floats_too: bool) -> Any:
    """Return rows that differ from the given ones only as if by rounding."""

    def nudge(values: np.ndarray) -> np.ndarray:
        factors = 1 + rng.uniform(-NUDGE, NUDGE, values.shape)
        if whole_floats_too and values.dtype.kind == "f":
            return (values * factors).astype(values.dtype)
        return _moved(values, factor=factors)

    return _changed(rows, nudge)


def _moved(values: np.ndarray, factor: Any = 1, offset: float = 0) -> np.ndarray:
    """Scale and shift the columns that have fractions. Others may hold ids or categories."""
    if values.dtype.kind != "f":
        return values
    has_fractions = (values % 1 > 0).any(axis=0)
    return np.where(has_fractions, values * factor + offset, values).astype(values.dtype)


def _changed(X: Any, change: Change) -> Any:
    """Apply a change to the numbers in X."""

    def change_column(column: nw.Series[Any]) -> nw.Series[Any]:
        if not (column.dtype.is_float() or column.dtype.is_integer()):
            return column
        values = change(column.to_numpy())
        return nw.new_series(column.name, values, backend=column.implementation)

    def change_array(array: np.ndarray) -> np.ndarray:
        return change(array) if array.dtype.kind in "fiu" else array

    with np.errstate(all="ignore"):
        return _mapped(X, change_column, change_array)


def _recombined(X: Any, rng: np.random.Generator) -> Any:
    """Shuffle each column on its own."""
    return _mapped(
        X,
        on_column=lambda column: column[rng.permutation(len(column))],
        on_array=lambda array: rng.permuted(array, axis=0),
    )


def _mapped(X: Any, on_column: Callable[[Any], Any], on_array: Change) -> Any:
    if hasattr(X, "columns"):
        frame = nw.from_native(X, eager_only=True)
        return frame.with_columns(map(on_column, frame.iter_columns())).to_native()
    named = arrays.named_arrays(X)
    if named is not None:
        return {key: _mapped(part, on_column, on_array) for key, part in named.items()}
    if sparse.issparse(X):
        return type(X)(on_array(X.toarray()))
    array = np.asarray(X)
    is_text = array.dtype.kind == "U"  # NumPy would spell out the numbers in a list with text.
    return on_array(np.asarray(X, object) if is_text else array)
