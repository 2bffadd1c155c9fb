"""Reads what the model's layers adapt to from a net's batches."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np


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
