"""Pairs predictions with their true targets, also for a dataset that shuffles its rows."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from .._utils.types import AnyDataset
from . import arrays
from .datasets import Prebatched, unshuffled
from .maker import DatasetMaker, Given
from .names import check_row_count
from .reader import Reader, concatenated

Predict = Callable[[Any], Any]


class Scored(NamedTuple):
    """What a score compares, with all rows in the same order. `weight` may be None."""

    truth: Any
    predicted: Any
    weight: Any


def pair(maker: DatasetMaker, predict: Predict, given: Given, is_cached: bool) -> Scored:
    """Predict X, and return that with the checked targets and the weights of the same rows.

    `is_cached` says that a scoring callback of skorch's answers `predict` with the outputs of an
    epoch. It passes the targets of the same batches as y, and X is not read.
    """
    X, y, weight = given
    if maker.has_features(X) or (is_cached and y is not None):
        arrays.refuse_single_weight(weight, "sample_weight")
        maker.model.inputs.check_frames(y, "y")
        return Scored(maker.check_y(y), predict(X), weight)

    # A loader that shuffles is scored in the order of its dataset, so y can be matched to it.
    dataset = maker.with_targets(Given(unshuffled(X), y, weight))
    scored = _against_own_targets(maker.reader, predict, dataset, maker.check_y)
    if maker.has_names(X):
        check_row_count(len(scored.predicted), arrays.count_given_rows(X))
    return scored


def _against_own_targets(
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
