"""Compares the targets that a dataset gives with a y that the user has passed beside it."""

import math
from enum import Enum, auto
from numbers import Number
from typing import Any

import numpy as np
from scipy import sparse
from torch.utils.data import DataLoader, IterableDataset, SequentialSampler, Subset

from .._storage.contents import restoring_generators
from .._utils.epoch_hooks import has_epoch_hooks
from .._utils.types import AnyDataset
from . import arrays
from .arrays import are_close, leaves, map_arrays
from .datasets import as_given, unshuffled
from .reader import TARGETS, Reader, concatenated

#: How many rows are read to see whether a dataset yields the y that it was made with.
N_COMPARED_ROWS = 32


class Relation(Enum):
    """What a dataset's targets are, compared with y."""

    #: They are y, row by row.
    EQUAL = auto()
    #: They are y or a sample of it, from a dataset that chooses its own order.
    REORDERED = auto()
    #: They are one number for all rows, as a dataset that is written for skorch gives without a y.
    PLACEHOLDERS = auto()
    #: A dataset that was made with y reads them by it, or augments y at random.
    DERIVED = auto()
    #: They contradict y.
    DIFFERENT = auto()


def compare(reader: Reader, dataset: AnyDataset, y: Any, is_made_of_y: bool) -> Relation:
    """Read a dataset's targets, and tell how they relate to y.

    `is_made_of_y` says that the net's `dataset` has been called with y.
    """
    # The fit must draw the same from a dataset's generators, whether or not y is passed.
    with restoring_generators([as_given(dataset)]):
        n_rows = arrays.count_given_rows(y)
        given = _columns(y)
        first_targets = _columns(reader.first_block(dataset)[TARGETS])
        if not _have_same_form(first_targets, given):
            if are_constant(reader, dataset, n_rows):
                return Relation.PLACEHOLDERS
            return Relation.DERIVED if is_made_of_y else Relation.DIFFERENT

        own = _read_targets(reader, dataset, n_rows)
        is_stream = isinstance(dataset, IterableDataset)
        n_own = len(own[0])
        if n_own == n_rows or (is_stream and n_own < n_rows):  # A stream may drop its last batch.
            start_of_y = [column[:n_own] for column in given]
            if _are_equal(own, start_of_y):
                return Relation.EQUAL
        if len(own) == 1 and own[0].shape[1] == 1 and (own[0] == own[0][0]).all():
            return Relation.PLACEHOLDERS

        again = _read_targets(reader, dataset, n_rows)

    is_drawn_anew = not _are_equal(_sorted(own), _sorted(again))
    may_reorder = is_made_of_y or _chooses_order(as_given(dataset)) or not _are_equal(own, again)
    if is_stream and may_reorder:
        is_sample = (is_drawn_anew or n_own != n_rows) and all(map(_is_among, own, given))
        if is_sample or _are_equal(_sorted(own), _sorted(given)):
            return Relation.REORDERED
    return Relation.DERIVED if is_made_of_y and is_drawn_anew else Relation.DIFFERENT


def are_constant(reader: Reader, dataset: AnyDataset, n_rows: int) -> bool:
    """Tell whether a dataset gives one number as the target of its first `n_rows` rows."""
    n_read = 0
    constant = None
    for _, targets, _ in reader.blocks(dataset):
        if not isinstance(targets, np.ndarray) or targets.size != len(targets):
            return False
        constant = targets.flat[0] if constant is None else constant
        if (targets != constant).any():
            return False
        n_read += len(targets)
        if n_read >= n_rows:  # The dataset may be endless.
            break
    return True


def yields_y_unchanged(reader: Reader, dataset: Any, y: Any) -> bool:
    """Tell from a few rows whether an indexed dataset's targets are the y that it was made with."""
    values = _as_one_array(y)
    if values is None or isinstance(dataset, IterableDataset) or len(dataset) != len(values):
        return False

    rows = np.arange(len(values))
    if values.ndim == 1:  # One row of each label shows most.
        row_by_label = {label: row for row, label in enumerate(values.tolist())}
        rows = np.array(list(row_by_label.values()))
    step = math.ceil(len(rows) / N_COMPARED_ROWS)
    rows = rows[::step]
    if values.ndim == 1:  # With few labels, a shuffled dataset could match those rows by chance.
        rows = np.union1d(rows, np.linspace(0, len(values) - 1, N_COMPARED_ROWS, dtype=int))

    given = [block[TARGETS] for block in reader.blocks(Subset(dataset, rows.tolist()))]
    if not all(isinstance(batch, np.ndarray) for batch in given):
        return False
    has_shape_of_y = all(batch.shape[1:] == values.shape[1:] for batch in given)
    return has_shape_of_y and are_close(np.concatenate(given), values[rows])


def _read_targets(reader: Reader, dataset: AnyDataset, n_rows: int) -> list[np.ndarray]:
    """Return the targets of one pass. A stream may be endless, so it is left beyond `n_rows`."""
    if not isinstance(dataset, IterableDataset):
        return _columns(reader.column(dataset, TARGETS))

    batches = []
    n_read = 0
    for _, targets, _ in reader.blocks(dataset):
        batches.append(targets)
        n_read += len(leaves(targets)[0])
        if n_read > n_rows:
            break
    return _columns(map_arrays(concatenated, *batches))


def _chooses_order(source: Any) -> bool:
    """Tell whether a source has a sampler, or hooks in which it may shuffle between epochs."""
    if isinstance(source, DataLoader) and not isinstance(source.dataset, IterableDataset):
        loader = unshuffled(source)
        has_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
        return has_batch_sampler or type(loader.sampler) is not SequentialSampler
    return has_epoch_hooks(source)


# Targets as a list of 2-D arrays, one for each output


def _columns(targets: Any) -> list[np.ndarray]:
    """Return no arrays for ragged targets."""
    named = arrays.named_arrays(targets)
    parts = [targets] if named is None else [named[key] for key in sorted(named)]
    columns = []
    for part in parts:
        values = _as_one_array(part)
        if values is None:
            return []
        columns.append(values.reshape(len(values), -1))
    return columns


def _as_one_array(y: Any) -> np.ndarray | None:
    """Return y as an array, or None if it is a dict or ragged."""
    if sparse.issparse(y):
        return y.toarray()
    try:
        values = np.asarray(arrays.from_column(arrays.from_torch(y)))
    except ValueError:
        return None
    is_ragged = values.dtype == object and values.size > 0 and np.ndim(values.flat[0]) > 0
    return None if values.ndim == 0 or values.size == 0 or is_ragged else values


def _have_same_form(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    """Tell whether rows have as many values in both, and either numbers in both or text."""
    return bool(first) and list(map(_form, first)) == list(map(_form, second))


def _form(column: np.ndarray) -> tuple[int, bool]:
    return column.shape[1], isinstance(column.flat[0], Number | np.bool_)


def _are_equal(first: list[np.ndarray], second: list[np.ndarray]) -> bool:
    return all(map(are_close, first, second))


def _sorted(columns: list[np.ndarray]) -> list[np.ndarray]:
    return [np.sort(column, axis=0) for column in columns]


def _is_among(sample: np.ndarray, values: np.ndarray) -> bool:
    if sample.dtype.kind == "f":  # The dataset may have rounded y.
        values = values.astype(sample.dtype)
        sample = sample[~np.isnan(sample)]
    return bool(np.isin(sample, values).all())
