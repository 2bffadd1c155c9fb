"""Checks that turn a classifier's y into an array of labels."""

from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._data import from_torch
from .._data.arrays import explaining, frame_to_numpy, from_column, unmasked


def check_labels(y: Any, ignored: object = None) -> np.ndarray:
    """Return a label for each row or position, or a matrix of indicators or probabilities."""
    y = unmasked(from_column(y))
    if (
        isinstance(y, np.ndarray) and y.dtype.kind == "T"
    ):  # scikit-learn refuses NumPy's new strings.
        y = np.array(y.tolist())
    if sparse.issparse(y):
        y = y.toarray()
    elif getattr(y, "ndim", None) == 1 and hasattr(y, "to_numpy"):
        if hasattr(y, "isna") and y.isna().any():
            raise ValueError("Input y contains NaN or missing labels. Drop those rows.")
        y = y.to_numpy()  # `check_array` would make floats of nullable integers.
    elif isinstance(frame := nw.from_native(y, eager_only=True, pass_through=True), nw.DataFrame):
        if any(column.null_count() for column in frame.iter_columns()):
            raise ValueError("Input y contains NaN or missing labels. Drop those rows.")
        y = frame_to_numpy(frame)
    elif isinstance(y, list | tuple):
        with explaining(y, "y"):
            y = exact_array(y)
    y = check_array(from_torch(y), dtype=None, ensure_2d=False, allow_nd=True, input_name="y")
    if y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(y, warn=True)
    if not is_indicator(y):
        with explaining(y, "y"):
            check_classification_targets(counted_labels(y, ignored))
    if (
        ignored is not None
        and y.dtype != object
        and isinstance(ignored, str) != (y.dtype.kind == "U")
    ):
        raise ValueError(f"ignore_label={ignored!r} cannot occur in a y of the type {y.dtype}.")
    return y


def counted_labels(y: np.ndarray, ignored: object) -> np.ndarray:
    """Return the labels other than the ignored one, in one axis."""
    return y.ravel() if ignored is None else y[y != ignored]


def is_indicator(y: np.ndarray) -> bool:
    """Tell whether y has a column for each class, with 0 and 1 or with probabilities."""
    return y.ndim == 2 and y.dtype.kind in "biuf" and bool(((y >= 0) & (y <= 1)).all())


def exact_array(labels: Any) -> np.ndarray:
    """Return labels as an array. NumPy would make floats of integers on both sides of 2**63."""
    array = np.asarray(from_torch(labels))
    if array.dtype.kind == "T":
        return np.array(array.tolist())
    is_list = isinstance(labels, list | tuple) and array.ndim == 1 and array.dtype.kind == "f"
    if not (is_list and labels and all(isinstance(each, int | np.integer) for each in labels)):
        return array
    if min(labels) < 0:
        raise ValueError(
            f"No integer type holds the labels from {min(labels)} to {max(labels)}. Use text."
        )
    return np.array([int(each) for each in labels], np.uint64)
