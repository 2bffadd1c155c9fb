"""Reads what the model's layers adapt to from a net's batches."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np

#: Rounding may move the average target by this share of the standard deviation.
LARGEST_ROUNDING_ERROR = 0.02


class TrainingRows(NamedTuple):
    """The numeric columns, the targets as a matrix, and the sample weights of some rows."""

    numbers: np.ndarray
    y: np.ndarray
    weights: np.ndarray


def read_rows(batches: Iterable[Any]) -> TrainingRows:
    """Join the batches from `get_iterator`. Rows with the weight 0 are left out."""
    numbers = []
    targets = []
    weights = []
    for batch in batches:
        x, y = batch
        numeric = x["numeric"] if isinstance(x, dict) else x
        numbers.append(numeric.cpu().double().numpy())
        targets.append(y.reshape(len(y), -1))
        weights.append(np.ones(len(y)) if batch.weight is None else batch.weight.cpu().numpy())

    all_weights = np.concatenate(weights).astype(float)
    has_weight = all_weights > 0
    return TrainingRows(
        np.concatenate(numbers)[has_weight],
        np.concatenate(targets)[has_weight],
        all_weights[has_weight],
    )


def check_resolution(targets: np.ndarray, dtype: str) -> None:
    """Refuse targets whose differences are lost when the model predicts them in this dtype."""
    with np.errstate(over="ignore"):
        rounding_errors = abs(targets.astype(dtype) - targets)
    spread = targets.std(axis=0)
    is_blurred = rounding_errors.mean(axis=0) > LARGEST_ROUNDING_ERROR * spread
    varies = np.ptp(targets, axis=0) > 0
    if (is_blurred & varies).any():
        column = np.argmax(is_blurred & varies)
        raise ValueError(
            f"y has the mean {targets[:, column].mean():.6g} and the standard deviation "
            f"{spread[column]:.3g}, so {dtype} cannot tell its values apart. Subtract the mean, or "
            "wrap the net in TransformedTargetRegressor(net, transformer=StandardScaler())."
        )
