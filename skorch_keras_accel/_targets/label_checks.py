"""Checks a classifier's y: that it is an array of labels, and that the labels are known."""

from collections.abc import Callable
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets

from .._data import exact_limit, from_torch
from .._data.arrays import are_missing, explaining, frame_to_numpy, from_column, unmasked
from .._data.tables.categories import case_may_matter

MISSING_LABELS = (
    "Input y contains NaN or missing labels: some rows are empty or lack a target. Drop those rows "
    "from both X and y."
)
#: So many classes may be the words of a text, among which "The" and "the" do differ.
FEWEST_IN_VOCABULARY = 300


def check_labels(y: Any, ignored: object = None) -> np.ndarray:
    """Return a label for each row or position, or a matrix of indicators or probabilities."""
    if ignored is None and _is_plain_column(y):
        return y

    y = from_torch(_unwrapped(y))
    if isinstance(y, np.ndarray) and y.dtype.kind in "fO" and are_missing(y).any():
        raise ValueError(MISSING_LABELS)
    y = check_array(y, dtype=None, ensure_2d=False, allow_nd=True, input_name="y")
    if y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(y, warn=True)

    if not is_indicator(y):
        with explaining(y, "y"):
            check_classification_targets(counted_labels(y, ignored))

    if ignored is not None and y.dtype != object:
        has_text = y.dtype.kind == "U"
        if isinstance(ignored, str) != has_text:
            raise ValueError(f"ignore_label={ignored!r} cannot occur in a y of the type {y.dtype}.")
    return y


def _is_plain_column(y: Any) -> bool:
    """Tell whether scikit-learn's checks, which take longer than a small step, would just pass y.

    They warn of a y that has more classes than half of its rows.
    """
    if type(y) is not np.ndarray or y.ndim != 1 or y.dtype.kind not in "biuU":
        return False
    return 0 < len(np.unique(y)) <= len(y) // 2


def _unwrapped(y: Any) -> Any:
    """Take the labels out of a container that `check_array` would refuse or misread."""
    y = unmasked(from_column(y))
    if isinstance(y, np.ndarray) and y.dtype.kind == "T":
        return np.array(y.tolist())  # scikit-learn refuses NumPy's `StringDType`.
    if sparse.issparse(y):
        return y.toarray()

    is_series = getattr(y, "ndim", None) == 1 and hasattr(y, "to_numpy")
    if is_series:
        if hasattr(y, "isna") and y.isna().any():
            raise ValueError(MISSING_LABELS)
        return y.to_numpy()  # `check_array` would make floats of nullable integers.

    frame = nw.from_native(y, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        if any(column.null_count() for column in frame.iter_columns()):
            raise ValueError(MISSING_LABELS)
        return frame_to_numpy(frame)

    if isinstance(y, list | tuple):
        with explaining(y, "y"):
            return exact_array(y)
    return y


def check_spellings(classes: np.ndarray) -> None:
    """Raise if several classes seem to be one word, in another letter case or with spaces around.

    They are not merged, since scikit-learn's scorers compare the predictions with y as it is.
    """
    if classes.dtype.kind not in "UO" or len(classes) >= FEWEST_IN_VOCABULARY:
        return
    labels = [label for label in classes.tolist() if isinstance(label, str) and label.strip()]

    alike = _groups(labels, key=str.strip)
    if not alike:
        alike = _groups(labels, key=lambda label: label.strip().casefold())
        respelled = [label for group in alike for label in group]
        # "No" and "no" alone could be codes, but beside "Yes" they are words.
        if not alike or (case_may_matter(respelled) and case_may_matter(labels)):
            return
    raise ValueError(
        f"y has labels that differ only in letter case or in surrounding spaces, such as "
        f"{alike[0][:4]}. If they mean the same, spell them alike, as with "
        "y.str.strip().str.lower(). If they are different classes, number them with "
        "scikit-learn's LabelEncoder, or name all in partial_fit's `classes`."
    )


def _groups(labels: list[str], key: Callable[[str], str]) -> list[list[str]]:
    """Return each group of several labels that have the same key."""
    by_key: dict[str, list[str]] = {}
    for label in labels:
        by_key.setdefault(key(label), []).append(label)
    return [group for group in by_key.values() if len(group) > 1]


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

    became_floats = array.ndim == 1 and array.dtype.kind == "f"
    if not (became_floats and _is_list_of_integers(labels)):
        return array
    if min(labels) < 0:
        raise ValueError(
            f"No integer type holds the labels from {min(labels)} to {max(labels)}. Use text."
        )
    return np.array([int(label) for label in labels], np.uint64)


def _is_list_of_integers(labels: object) -> bool:
    if not isinstance(labels, list | tuple) or not labels:
        return False
    return all(isinstance(label, int | np.integer) for label in labels)


def class_indices(y: np.ndarray, classes: np.ndarray) -> np.ndarray:
    """Return the index of each label in the sorted `classes`, and raise for an unknown label."""
    candidates = classes
    if _would_round(y, classes):
        y = y.astype(object)
        candidates = classes.astype(object)

    try:
        indices = np.minimum(candidates.searchsorted(y), len(candidates) - 1)
        is_unknown = candidates[indices] != y
    except TypeError:  # Numbers cannot be compared with text labels.
        is_unknown = np.ones(y.shape, bool)

    if is_unknown.any():
        raise ValueError(
            f"y has labels that the net was not built for: {np.unique(y[is_unknown]).tolist()}; "
            f"its classes are {classes.tolist()}. Name all in `classes` on the first call "
            "to partial_fit, or call fit to start anew."
        )
    return indices


def _would_round(y: np.ndarray, classes: np.ndarray) -> bool:
    """Tell whether NumPy may compare y with the classes as floats, which cannot hold them."""
    if y.dtype == classes.dtype or y.dtype.kind not in "iuf" or classes.dtype.kind not in "iuf":
        return False
    lowest, highest = classes[[0, -1]].tolist()
    return max(abs(lowest), abs(highest)) >= exact_limit(np.float64)
