"""Compares two sets of targets, each of which is a list of 2-D arrays, one for each output."""

from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse

from . import arrays

Columns = list[np.ndarray]


def as_columns(targets: Any) -> Columns:
    """Return a 2-D array for each output, or no arrays for ragged targets."""
    named = arrays.named_arrays(targets)
    parts = [targets] if named is None else [named[key] for key in sorted(named)]
    columns = []
    for part in parts:
        values = as_one_array(part)
        if values is None:
            return []
        columns.append(values.reshape(len(values), -1))
    return columns


def as_one_array(y: Any) -> np.ndarray | None:
    """Return y as an array, or None if it is a dict or ragged."""
    if sparse.issparse(y):
        return y.toarray()
    try:
        values = np.asarray(arrays.from_column(arrays.from_torch(y)))
    except ValueError:
        return None
    is_ragged = values.dtype == object and values.size > 0 and np.ndim(values.flat[0]) > 0
    return None if values.ndim == 0 or values.size == 0 or is_ragged else values


def have_same_form(first: Columns, second: Columns) -> bool:
    """Tell whether rows have as many values in both, and either numbers in both or text."""
    return bool(first) and list(map(_form, first)) == list(map(_form, second))


def is_one_value(columns: Columns) -> bool:
    first = columns[0]
    return len(columns) == 1 and first.shape[1] == 1 and bool((first == first[0]).all())


def are_equal(own: Columns, given: Columns) -> bool:
    """Tell whether a dataset's targets are the given ones, which it may have rounded."""
    return have_same_form(own, given) and all(map(_is_equal, own, given))


def are_permuted(own: Columns, given: Columns) -> bool:
    return have_same_form(own, given) and are_equal(_sorted(own), _sorted(given))


def are_reordered(own: Columns, given: Columns, is_sample: bool) -> bool:
    """Tell whether a dataset's targets are the given ones in any order, or a sample of them."""
    if is_sample and have_same_form(own, given):
        return all(map(_is_among, own, given))
    return are_permuted(own, given)


def are_recoded(own: Columns, given: Columns) -> bool:
    """Tell whether both have the same labels, row by row, as one-hot rows, names or numbers."""
    return bool(own) and len(own) == len(given) and all(map(_is_recoded, own, given))


def are_reordered_codes(own: Columns, given: Columns, is_sample: bool) -> bool:
    """Do as `are_reordered` for labels in two codings, of which only the counts can be compared."""
    if not own or len(own) != len(given):
        return False
    for own_column, given_column in zip(own, given, strict=True):
        codes = _codes(own_column, given_column)
        if codes is None:
            return False
        own_counts, given_counts = [sorted(np.bincount(labels)) for labels in codes]
        may_be_sample = is_sample and len(own_counts) <= len(given_counts)
        if own_counts != given_counts and not may_be_sample:
            return False
    return True


def _has_numbers(column: np.ndarray) -> bool:
    return isinstance(column.flat[0], Number | np.bool_)


def _form(column: np.ndarray) -> tuple[int, bool]:
    return column.shape[1], _has_numbers(column)


def _sorted(columns: Columns) -> Columns:
    return [np.sort(column, axis=0) for column in columns]


def _is_equal(own: np.ndarray, given: np.ndarray) -> bool:
    if own.dtype == np.float16 and given.dtype.kind == "f":
        given = given.astype(own.dtype)
    return arrays.are_close(own, given)


def _is_among(sample: np.ndarray, values: np.ndarray) -> bool:
    if sample.dtype.kind == "f":  # The dataset may have rounded y.
        values = values.astype(sample.dtype)
        sample = sample[~np.isnan(sample)]
    return bool(np.isin(sample, values).all())


def _is_recoded(own: np.ndarray, given: np.ndarray) -> bool:
    if len(own) != len(given):
        return False
    if are_equal([own], [given]):  # Only another output may be recoded.
        return True
    codes = _codes(own, given)
    if codes is None:
        return False

    own_codes, given_codes = codes
    if _has_numbers(own) == _has_numbers(given):
        return np.array_equal(own_codes, given_codes)  # Swapped classes are a contradiction.

    # Names may have been numbered in any order, but any two sets of ids would match in that way.
    n_classes = own_codes.max() + 1
    if n_classes == len(own_codes):
        return False
    n_pairs = len(np.unique(given_codes * n_classes + own_codes))
    return n_pairs == n_classes == given_codes.max() + 1


def _codes(own: np.ndarray, given: np.ndarray) -> tuple[np.ndarray, np.ndarray] | None:
    """Number the labels of each in sorted order. Return None unless both hold labels."""
    labels_per_row = min(own.shape[1], given.shape[1])
    own_labels = _labels(own, labels_per_row)
    given_labels = _labels(given, labels_per_row)
    if own_labels is None or given_labels is None:
        return None
    _, own_codes = np.unique(own_labels, return_inverse=True)
    _, given_codes = np.unique(given_labels, return_inverse=True)
    return own_codes, given_codes


def _labels(column: np.ndarray, labels_per_row: int) -> np.ndarray | None:
    """Return names, whole numbers or the classes of one-hot rows; None for any other values."""
    width = column.shape[1]
    if not _has_numbers(column):
        return column.astype(str).ravel() if width == labels_per_row else None

    values = column.astype(float) if column.dtype.kind in "bO" else column
    if width == labels_per_row:
        return values.ravel() if (values == values.round()).all() else None
    if width % labels_per_row != 0:
        return None
    probabilities = values.reshape(len(values) * labels_per_row, -1)
    is_one_hot = np.allclose(probabilities.sum(axis=1), 1, atol=0.01)
    return probabilities.argmax(axis=1) if is_one_hot else None
