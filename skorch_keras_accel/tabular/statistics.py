"""What the model learns of its columns before training: their scales and their bins.

A row with the weight 2 counts as that row given twice.
"""

from typing import NamedTuple

import numpy as np


class Bins(NamedTuple):
    """The bins of one column. Those that the column has too few values for have the slope 0.

    Attributes
    ----------
    starts
        The lower edge of each bin.
    slopes
        The inverse of each bin's width.
    means
        The share of each bin that the average row has passed.
    """

    starts: np.ndarray
    slopes: np.ndarray
    means: np.ndarray


def mean_and_scale(columns: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean and the standard deviation of each column, without its missing values.

    A column that is constant gets the scale 1.
    """
    present = np.ma.masked_invalid(columns)
    mean = np.ma.average(present, axis=0, weights=weights)
    variance = np.ma.average((present - mean) ** 2, axis=0, weights=weights)

    varies = np.ma.filled(present.max(axis=0) > present.min(axis=0), False)
    scale = np.where(varies, np.sqrt(variance), 1.0)
    return np.ma.filled(mean, 0.0), scale


def bins_of(column: np.ndarray, weights: np.ndarray, *, n_bins: int, fill_value: float) -> Bins:
    """Divide a column into bins that hold equally many of its distinct values.

    Bins with equally many rows would be wasted on a column that is mostly one value. In the means,
    a missing number counts as `fill_value`.
    """
    is_missing = np.isnan(column)
    values = np.unique(column[~is_missing])
    ranks = np.linspace(0, len(values) - 1, min(n_bins + 1, len(values)))
    edges = values[ranks.round().astype(int)]
    starts = edges[:-1]
    # Between two tiny numbers, the true slope would overflow float32.
    slopes = np.minimum(1 / np.diff(edges), np.finfo(np.float32).max)

    filled = np.where(is_missing, fill_value, column)
    means = [
        np.average(np.clip((filled - start) * slope, 0, 1), weights=weights)
        for start, slope in zip(starts, slopes, strict=True)
    ]

    unused = (0, n_bins - len(starts))
    return Bins(np.pad(starts, unused), np.pad(slopes, unused), np.pad(means, unused))
