"""Pairs predictions with their true targets, also for a dataset that shuffles its rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SequentialSampler

from .._utils.types import AnyDataset, Data
from . import arrays
from .arrays import are_equal, leaves
from .datasets import Batched, Prebatched, as_dataset
from .extended import changing_rows_error
from .reader import FEATURES, TARGETS, Reader, concatenated

Predict = Callable[[Any], Any]


class Scored(NamedTuple):
    """What a score compares, with all rows in the same order. `weight` may be None."""

    truth: Any
    predicted: Any
    weight: Any


def against_own_targets(
    reader: Reader, predict: Predict, dataset: AnyDataset, check_y: Callable[[Any], Any]
) -> Scored:
    """Predict a dataset, and keep the targets and the weights that it gives in the same pass."""
    features = _Features(reader, dataset)
    predicted = predict(Prebatched(features))

    truth = arrays.map_arrays(concatenated, *features.targets)
    if getattr(truth, "shape", None) == (*predicted.shape, 1):
        truth = truth[..., 0]
    truth = check_y(truth)

    weight = arrays.map_arrays(concatenated, *features.weights)
    if weight is not None:
        weight = arrays.check_weights(weight, truth.shape)
    return Scored(truth, predicted, weight)


def against_y(reader: Reader, predict: Predict, X: Data, y: Any, weight: Any) -> Scored:
    """Predict X, and pair it with a checked y. A stream's own targets may tell its order."""
    dataset = as_dataset(X)
    if not isinstance(dataset, IterableDataset):
        return _of_equal_length(y, predict(X), weight, is_dataset=dataset is not None)

    first_block = reader.first_block(dataset)
    if first_block[TARGETS] is None:
        _check_same_order(reader, dataset, first_block[FEATURES])
        return _of_equal_length(y, predict(X), weight, is_dataset=True)

    features = _Features(reader, dataset)
    predicted = predict(Prebatched(features))
    if not features.targets:  # A scoring callback has answered from its cache.
        return Scored(y, predicted, weight)

    own_targets = np.concatenate(features.targets)
    are_placeholders = (own_targets == own_targets.flat[0]).all() and (y != y.flat[0]).any()
    if are_placeholders:  # They tell nothing of the order.
        _check_same_order(reader, dataset, first_block[FEATURES])
    dataset_y = _in_other_order(reader, dataset, own_targets, np.asarray(y))
    if dataset_y is None:
        return _of_equal_length(y, predicted, weight, is_dataset=True)

    if weight is not None:
        raise ValueError(
            "X gives its rows in another order than y, so sample_weight cannot be matched to them. "
            "Turn its shuffling off."
        )
    return Scored(dataset_y, predicted, None)


def _of_equal_length(y: Any, predicted: Any, weight: Any, is_dataset: bool) -> Scored:
    if is_dataset and len(y) != len(predicted):
        raise ValueError(
            f"y has {len(y)} rows, but the dataset has {len(predicted)}. Each needs one row per "
            "sample."
        )
    return Scored(y, predicted, weight)


def _check_same_order(reader: Reader, dataset: AnyDataset, first_features: Any) -> None:
    """Refuse a stream without targets that starts with other rows when it is read again."""
    source: Any = dataset.source if isinstance(dataset, Batched) else None
    is_loader = type(source) is DataLoader and source.batch_size is not None
    if is_loader and type(source.sampler) in (SequentialSampler, RandomSampler):
        return  # It is predicted in the order of its dataset.

    again = reader.first_block(dataset)[FEATURES]
    if not all(map(are_equal, leaves(first_features), leaves(again))):
        raise changing_rows_error("y")


def _in_other_order(
    reader: Reader, dataset: AnyDataset, dataset_y: np.ndarray, y: np.ndarray
) -> np.ndarray | None:
    """Return the targets of a stream's pass if they are y in another order, and else None."""
    if dataset_y.size != len(dataset_y) * y[0].size:
        return None  # The dataset's targets have another shape, so they cannot be y.

    dataset_y = dataset_y.reshape(-1, *y.shape[1:])
    if are_equal(dataset_y, y):
        return None

    is_permuted = are_equal(np.sort(dataset_y, axis=0), np.sort(y, axis=0))
    second_pass_y = reader.column(dataset, TARGETS)
    is_drawn_anew = not are_equal(dataset_y.ravel(), second_pass_y.ravel())
    # If the order is fixed, the dataset's targets are just other ones.
    return dataset_y if is_permuted or is_drawn_anew else None


class _Features:
    """Yields the features of a dataset's batches, and keeps the rest of the latest pass."""

    def __init__(self, reader: Reader, dataset: AnyDataset) -> None:
        self.reader = reader
        self.dataset = dataset
        self.targets: list[Any] = []
        self.weights: list[Any] = []

    def __iter__(self) -> Iterator[tuple[Any]]:
        self.targets = []
        self.weights = []
        for x, y, weight in self.reader.blocks(self.dataset):
            self.targets.append(y)
            self.weights.append(weight)
            yield (x,)
