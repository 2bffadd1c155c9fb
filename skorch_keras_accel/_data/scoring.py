"""Pairs predictions with their true targets, also for a dataset that shuffles its rows."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from .._utils.types import Data
from . import Batched, as_dataset
from .reader import TARGETS, Reader


def truth_and_prediction(
    reader: Reader, predict: Callable[[Any], Any], X: Data, y: Any, has_weights: bool
) -> tuple[Any, Any]:
    """Return the targets and the predictions to score, with their rows in the same order."""
    dataset = as_dataset(X)
    if not isinstance(dataset, Batched) or reader.first_block(dataset)[TARGETS] is None:
        return y, predict(X)

    features = _Features(reader, dataset)
    predicted = predict(Batched(features))
    dataset_y = np.concatenate(features.targets)
    given_y = np.asarray(y)
    if dataset_y.size != len(dataset_y) * given_y[0].size:
        return y, predicted  # The dataset's targets have another shape, so they cannot be y.

    dataset_y = dataset_y.reshape(-1, *given_y.shape[1:])
    if _are_equal(dataset_y, given_y):
        return y, predicted

    is_permuted = _are_equal(np.sort(dataset_y, axis=0), np.sort(given_y, axis=0))
    second_pass_y = reader.column(dataset, TARGETS)
    is_drawn_anew = not _are_equal(dataset_y.ravel(), second_pass_y.ravel())
    if not (is_permuted or is_drawn_anew):
        return y, predicted  # The order is fixed, so the dataset's targets are just other ones.

    if has_weights:
        raise ValueError(
            "X gives its rows in another order than y, so sample_weight cannot be matched to them. "
            "Turn its shuffling off."
        )
    return dataset_y, predicted


def _are_equal(first: np.ndarray, second: np.ndarray) -> bool:
    if first.shape != second.shape:
        return False
    if first.dtype.kind == second.dtype.kind == "f":  # A dataset may hold less precise targets.
        return np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
    return np.array_equal(first, second)


class _Features:
    """Yields the features of a dataset's batches, and keeps the targets of the latest pass."""

    def __init__(self, reader: Reader, dataset: Batched) -> None:
        self.reader = reader
        self.dataset = dataset
        self.targets: list[np.ndarray] = []

    def __iter__(self) -> Iterator[tuple[Any]]:
        self.targets = []
        for x, y, _ in self.reader.blocks(self.dataset):
            self.targets.append(y)
            yield (x,)
