"""Replaces each category code that no training row has had with the code of a trained category.

The weights for an untrained code, such as that of an unseen or a missing value, are still the
random initial ones.
"""

from typing import Any

import numpy as np

from ..arrays import leaves

#: For each categorical column, the code that the model gets in place of each code.
CodeTables = list[list[int]]
#: The search for the most ordinary code looks at this many targets or classes.
MOST_OUTCOMES = 16


def learn(
    codes: np.ndarray, y: Any, n_codes: list[int], earlier: CodeTables | None = None
) -> CodeTables:
    """Return the tables for some training rows. Codes that trained `earlier` stay as they are."""
    outcomes = _as_numbers(y)
    tables = []
    for position, size in enumerate(n_codes):
        column = codes[:, position]
        own_codes = np.arange(size)
        is_trained = np.bincount(column, minlength=size) > 0
        if earlier is not None:
            is_trained |= earlier[position] == own_codes

        stand_in = _most_ordinary(column, outcomes)
        tables.append(np.where(is_trained, own_codes, stand_in).tolist())
    return tables


def apply(codes: np.ndarray, tables: CodeTables) -> np.ndarray:
    """Return the codes that the model gets in place of the given ones."""
    replaced = np.empty(codes.shape, np.int64)
    for position, table in enumerate(tables):
        replaced[:, position] = np.take(table, codes[:, position].astype(np.int64))
    return replaced


def _most_ordinary(codes: np.ndarray, outcomes: np.ndarray) -> int:
    """Return the code whose rows have the most average outcomes, and so say the least."""
    counts = np.bincount(codes)
    present = np.flatnonzero(counts)

    # The mean of few rows is noisy, so a rare code counts as further from the average.
    distance = 1 / counts[present]
    for outcome in outcomes.T:
        means = np.bincount(codes, weights=outcome)[present] / counts[present]
        distance = distance + means**2 / outcomes.shape[1]
    return int(present[distance.argmin()])


def _as_numbers(y: Any) -> np.ndarray:
    """Return targets as columns with a mean of 0 and a variance of 1, a column for each class."""
    if y is None:
        return np.empty((0, 0))

    first = leaves(y)[0]
    columns = first.reshape(len(first), -1)[:, :MOST_OUTCOMES]
    if columns.dtype.kind != "f":
        classes, indices = np.unique(columns[:, 0], return_inverse=True)
        is_count = columns.dtype.kind in "iu" and len(classes) > MOST_OUTCOMES
        if not is_count:
            columns = indices[:, None] == np.arange(min(len(classes), MOST_OUTCOMES))

    present = np.ma.masked_invalid(columns.astype(float))
    standardized = (present - present.mean(axis=0)) / present.std(axis=0)
    return standardized.filled(0)
