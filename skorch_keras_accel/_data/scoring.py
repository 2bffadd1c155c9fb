"""Pairs predictions with their true targets, also for a dataset that shuffles its rows."""

import math
from collections.abc import Callable, Iterator, Sized
from typing import Any, NamedTuple

import numpy as np

from .._utils.types import AnyDataset
from . import arrays, order, target_columns
from .datasets import Prebatched, as_dataset, as_given, unshuffled
from .maker import DatasetMaker, Given
from .matching import check_length
from .names import check_row_count
from .reader import TARGETS, Reader, concatenated
from .target_columns import as_columns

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
    arrays.refuse_batch_size(weight, "sample_weight")
    has_names = maker.has_names(X)
    y_is_the_truth = y is not None and (is_cached or not has_names)
    if maker.has_features(X) or y_is_the_truth:
        maker.model.inputs.check_frames(y, "y")
        truth = maker.check_y(y)
        if np.isscalar(weight):
            weight = arrays.check_weights(weight, truth.shape)
        dataset = as_dataset(X)
        if dataset is None or is_cached:
            return Scored(truth, predict(X), weight)
        scored = _against_y(maker, predict, dataset, Given(X, truth, weight))
        if not _predicts_own_coding(maker.reader, dataset, scored):
            return scored

    # A loader that shuffles is scored in the order of its dataset, so weights can be matched to it.
    dataset = maker.with_targets(Given(unshuffled(X), y, weight))
    scored = _against_own_targets(maker.reader, predict, dataset, maker.check_y)
    if has_names:
        check_row_count(len(scored.predicted), arrays.count_given_rows(X))
    return scored


def _against_y(maker: DatasetMaker, predict: Predict, dataset: AnyDataset, given: Given) -> Scored:
    """Predict a dataset for a checked y. Its own targets only show the order of its rows."""
    X, truth, weight = given
    reader = maker.reader

    if order.is_by_index(reader, dataset):
        predicted = predict(X)
    elif reader.first_block(dataset)[TARGETS] is None:
        if not order.is_repeatable(reader, dataset, len(truth)):
            raise _unsure_order()
        predicted = predict(X)
    else:
        is_sized = isinstance(as_given(dataset), Sized)
        features = _Features(reader, dataset, most_rows=math.inf if is_sized else len(truth))
        predicted = predict(Prebatched(features))
        if _is_reordered(features, truth):
            if weight is not None:
                raise ValueError(
                    "X gives its rows in another order than y, so sample_weight cannot be matched "
                    "to them. Turn its shuffling off."
                )
            truth = maker.check_y(concatenated(*features.targets).reshape(-1, *truth.shape[1:]))

    check_length("y", len(truth), len(predicted))
    return Scored(truth, predicted, weight)


def _predicts_own_coding(reader: Reader, dataset: AnyDataset, scored: Scored) -> bool:
    """Tell whether a net has learnt a dataset's coding of the labels, and y is in another one."""
    predicted = as_columns(scored.predicted)
    if target_columns.have_same_form(as_columns(scored.truth), predicted):
        return False
    own = as_columns(reader.first_block(dataset)[TARGETS])
    return target_columns.have_same_form(own, predicted)


def _is_reordered(features: "_Features", y: np.ndarray) -> bool:
    """Tell whether a pass has given y in another order. Raise if the order remains unsure."""
    reader = features.reader
    dataset = features.dataset
    batches = features.targets
    own = _joined_columns(batches)
    given = as_columns(y)
    if target_columns.are_equal(own, given) or target_columns.are_recoded(own, given):
        return False

    is_permuted = target_columns.are_permuted(own, given)
    chooses_order = order.chooses_order(as_given(dataset))
    if is_permuted and chooses_order:
        return True
    if is_permuted and order.has_collate_fn(reader, dataset) and _keep_their_rows(batches, y):
        return True

    if order.is_repeatable(reader, dataset, len(y)):
        if is_permuted or target_columns.are_reordered_codes(own, given, is_sample=False):
            raise _unsure_order()
        if chooses_order and _may_be_rescaled(own, given):
            raise _unsure_order()
        return False  # The second items are something else, such as ids.

    is_among_y = target_columns.are_reordered(own, given, is_sample=True)
    if not is_among_y or target_columns.is_one_value(own):  # A placeholder shows no order.
        raise _unsure_order()
    return True


def _joined_columns(batches: list[Any]) -> target_columns.Columns:
    """Return the second items of some batches, or nothing unless they make one array."""
    are_arrays = all(isinstance(batch, np.ndarray) and batch.ndim > 0 for batch in batches)
    if not are_arrays or len({batch.shape[1:] for batch in batches}) != 1:
        return []
    return as_columns(np.concatenate(batches))


def _may_be_rescaled(own: target_columns.Columns, given: target_columns.Columns) -> bool:
    """Tell whether a dataset's targets may be y on another scale, in another order."""
    if not target_columns.have_same_form(own, given) or target_columns.is_one_value(own):
        return False
    if own[0].dtype.kind != "f":
        return False
    by_y = own[0][np.argsort(given[0][: len(own[0]), 0]), 0]
    return bool((np.diff(by_y) < 0).any())


def _keep_their_rows(batches: list[np.ndarray], y: np.ndarray) -> bool:
    """Tell whether the targets of each batch are its own slice of y, in any order."""
    ends = np.cumsum([len(batch) for batch in batches])
    slices = np.split(y, ends[:-1])
    return all(map(target_columns.are_permuted, map(as_columns, batches), map(as_columns, slices)))


def _unsure_order() -> ValueError:
    return ValueError(
        "y cannot be matched to X, which gives other rows on each pass, or its labels in another "
        "order than y. Turn its shuffling and augmentation off. Leave out y to score by labels "
        "that X gives."
    )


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
    """Yields the features of a dataset's batches, and keeps the rest of the latest pass.

    A pass stops beyond `most_rows`, since the dataset may be endless.
    """

    def __init__(self, reader: Reader, dataset: AnyDataset, most_rows: float = math.inf) -> None:
        self.reader = reader
        self.dataset = dataset
        self.most_rows = most_rows
        self.targets: list[Any] = []
        self.weights: list[Any] = []

    def __iter__(self) -> Iterator[tuple[Any]]:
        self.targets = []
        self.weights = []
        n_read = 0
        for x, y, weight in self.reader.blocks(self.dataset):
            self.targets.append(y)
            self.weights.append(weight)
            yield (x,)
            n_read += len(arrays.leaves(x)[0])
            if n_read > self.most_rows:
                break
