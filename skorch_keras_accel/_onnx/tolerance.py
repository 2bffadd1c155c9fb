"""How far a graph's output may be from the estimator's.

1. A number may be off by `TOLERANCE` times the scale of its row. That scale is the largest size in
   the row, or in the estimator's output for the whole example if that is larger.
2. Where large numbers cancel, or at the edge of a bin, rounding decides the estimator's own result.
   The check measures how far that result moves when the input is changed by several roundings.
   Any row may be off by half of that move, which covers cancellation. A row that is off by up
   to twice the move has crossed a threshold, and only a few rows of the example may do so.
3. A label may differ where the probabilities are so close to a tie that their error decides it.
   A hard vote has no probabilities, so its label may be any that it gives under rule 2's changes.
   Such a row counts as one that has crossed a threshold.
"""

from collections.abc import Sequence

import numpy as np

TOLERANCE = 1e-4
#: The errors that rule 2 allows, as multiples of the estimator's own move.
IN_ANY_ROW = 0.5
ACROSS_A_THRESHOLD = 2


def distances(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """Return the absolute differences. A NaN is equal to a NaN, and far from any number."""
    actual = actual.astype(float)
    expected = expected.astype(float)
    is_same = (actual == expected) | (np.isnan(actual) & np.isnan(expected))
    with np.errstate(invalid="ignore"):
        differences = np.nan_to_num(abs(actual - expected), nan=np.inf)
    return np.where(is_same, 0, differences)


def allowed_by_scale(expected: np.ndarray, *, on_example: np.ndarray) -> np.ndarray:
    """Return the error that rule 1 allows in each row."""
    largest_in_row = _max_of_rows(_finite_sizes(expected))
    largest_on_example = _finite_sizes(on_example).max()
    return TOLERANCE * np.maximum(largest_in_row, largest_on_example)


def moves_by_rounding(expected: np.ndarray, *, when_nudged: Sequence[np.ndarray]) -> np.ndarray:
    """Return how far the estimator's result moves in each row, for rule 2."""
    largest_move = np.zeros(expected.shape)
    for result in when_nudged:
        largest_move = np.maximum(largest_move, distances(result, expected))
    return _max_of_rows(largest_move)


def allowed_crossings(n_rows: int) -> int:
    """Return how many of the example's rows may cross a threshold under rule 2."""
    return max(3, n_rows // 100)


def any_in_rows(flags: np.ndarray) -> np.ndarray:
    """Tell for each row whether any of its flags is set."""
    return _max_of_rows(flags).ravel()


def may_change_label(
    probabilities: np.ndarray, *, errors: np.ndarray, is_indicator: bool
) -> np.ndarray:
    """Tell for each label whether rule 3 allows it to differ.

    `errors` are the graph's, in each of the estimator's `probabilities`. `is_indicator` says that
    the labels have a column of 0 and 1 for each class.
    """
    margin = TOLERANCE + errors.max(axis=-1)
    best_two = np.sort(probabilities)[..., -2:]
    lead = best_two[..., -1] - best_two[..., 0]
    is_tie = lead < 2 * margin  # The best may fall by the margin, and the second may rise by it.
    if not is_indicator:
        return is_tie

    # Such columns come from the likeliest class, or from a threshold on each probability.
    is_at_threshold = abs(probabilities - 0.5) < margin[..., None]
    return is_tie[..., None] | is_at_threshold


def _finite_sizes(values: np.ndarray) -> np.ndarray:
    return np.nan_to_num(abs(values.astype(float)), nan=0, posinf=0)


def _max_of_rows(values: np.ndarray) -> np.ndarray:
    return values.max(axis=tuple(range(1, values.ndim)), keepdims=True)
