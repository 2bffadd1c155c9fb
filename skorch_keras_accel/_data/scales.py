"""Refuses validation rows that have missed a scaler which the training rows went through.

A net cannot see the pipeline around it, only the numbers. The limits here are wide, so that rows
from a later time or another place pass.
"""

import warnings
from typing import Any

import numpy as np
from scipy import sparse

from .arrays import leaves
from .datasets import take

#: Fewer rows than this say nothing about a scale.
FEWEST_ROWS = 10
#: A sample of about this many values is enough to judge a scale.
MOST_VALUES = 2**20
#: A column is on another scale if the middle half of its validation values is this many times as
#: wide as the whole range of its training values,
MOST_SPREAD = 5
#: or if their median lies this many such ranges away,
MOST_SHIFT = 20
#: or if all of them are this many times as small as the spread of the training values.
MOST_SHRINKING = 100
#: Half of the columns must be on another scale, unless one is this many times beyond a limit.
BEYOND_DOUBT = 50
#: How near to 0 and 1 the mean and the deviation of a sample of standardized rows are.
NEAR = 0.02

ADVICE = {
    "X": "A Pipeline hands X_val on untransformed, unless you enable scikit-learn's metadata "
    "routing and set transform_input=['X_val'].",
    "y": "A TransformedTargetRegressor hands y_val on untransformed, so transform it yourself, or "
    "use train_split.",
}


def check_same_scale(train: object, valid: object, name: str) -> None:
    """Raise if validation arrays are on a wholly other scale. `name` is "X" or "y"."""
    for train_array, valid_array in zip(leaves(train), leaves(valid), strict=False):
        if _is_other_scale(train_array, valid_array):
            raise ValueError(
                f"{name}_val is on a wholly other scale than {name}, so the validation scores "
                f"would mean nothing. {ADVICE[name]} If these rows are as they should be, pass "
                "them as a dataset."
            )


def _is_other_scale(train: Any, valid: Any) -> bool:
    is_numeric = train.dtype.kind in "fiu" and valid.dtype.kind in "fiu"
    if not is_numeric or train.shape[0] < FEWEST_ROWS or 0 in train.shape:
        return False

    train_values = _sample(train)
    valid_values = _sample(valid)
    if train_values.shape[1] != valid_values.shape[1]:
        return False

    with warnings.catch_warnings(action="ignore"):  # A column may be NaN or zero throughout.
        too_large, too_small = _excess(train_values, valid_values)
        if not too_large.size:
            return False
        are_most_beyond_limit = np.median(np.fmax(too_large, too_small)) > 1
        if are_most_beyond_limit or too_large.max() > BEYOND_DOUBT:
            return True

        # Less evidence will do if the training rows look like the output of a scaler.
        if not _is_scaled(train_values):
            return False
        return too_large.max() > 1 or _only_valid_is_round(train_values, valid_values)


def _is_scaled(train: np.ndarray) -> bool:
    """Tell whether most columns have a mean of 0 and a deviation of 1, or reach from 0 to 1."""
    mean = np.nanmean(train, axis=0)
    deviation = np.nanstd(train, axis=0)
    is_standard = (abs(mean) < NEAR) & (abs(deviation - 1) < NEAR)

    is_unit = (np.nanmin(train, axis=0) == 0) & (abs(np.nanmax(train, axis=0) - 1) < 1e-6)
    has_fractions = (train % 1 > 0).any(axis=0)  # A column of 0 and 1 need not have been scaled.
    return bool(np.mean(is_standard | (is_unit & has_fractions)) >= 0.5)


def _only_valid_is_round(train: np.ndarray, valid: np.ndarray) -> bool:
    """Tell whether only the validation values have few digits, as unscaled measurements do."""
    valid = np.unique(valid[np.isfinite(valid) & (valid != 0)])
    train = np.unique(train[np.isfinite(train) & (train != 0)])
    return len(valid) >= FEWEST_ROWS and _round_share(valid) > 0.9 and _round_share(train) < 0.3


def _round_share(values: np.ndarray) -> float:
    """Return the share of values that have at most five significant digits."""
    shifted = values / 10 ** np.floor(np.log10(abs(values))) * 1e4
    return float(np.isclose(shifted, shifted.round(), rtol=2e-7, atol=0).mean())


def _sample(array: Any) -> np.ndarray:
    """Return evenly spaced rows as a table, whose columns are the array's last axis."""
    n_rows = array.shape[0]
    row_size = array.shape[1] if sparse.issparse(array) else array[0].size
    n_sampled = min(n_rows, max(FEWEST_ROWS, MOST_VALUES // row_size))

    rows = take(array, np.linspace(0, n_rows - 1, n_sampled, dtype=int))
    n_columns = array.shape[-1] if array.ndim > 1 else 1
    return rows.reshape(-1, n_columns).astype(float)


def _excess(train: np.ndarray, valid: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return how much too large and how much too small each column is, where 1 is the limit.

    Columns that are constant in most training rows have no scale, and are left out.
    """
    quantile = np.nanquantile if np.isnan(train).any() or np.isnan(valid).any() else np.quantile
    least, lower, median, upper, most = quantile(train, [0, 0.25, 0.5, 0.75, 1], axis=0)
    valid_lower, valid_median, valid_upper = quantile(valid, [0.25, 0.5, 0.75], axis=0)

    spread = (valid_upper - valid_lower) / (most - least)
    shift = abs(valid_median - median) / (most - least)
    too_large = np.maximum(spread / MOST_SPREAD, shift / MOST_SHIFT)

    varies = (valid_upper > valid_lower) & (len(valid) >= FEWEST_ROWS)
    shrinking = np.where(varies, (upper - lower) / np.nanmax(abs(valid), axis=0), 0)
    has_scale = (upper > lower) & ~np.isnan(too_large)
    return too_large[has_scale], shrinking[has_scale] / MOST_SHRINKING
