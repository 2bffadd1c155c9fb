"""Compares the targets that a dataset gives with a y that the user has passed beside it."""

import math
from enum import Enum, auto
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset, Subset

from .._storage.contents import restoring_generators
from .._utils.types import AnyDataset
from . import arrays
from .arrays import are_close, leaves, map_arrays
from .datasets import Block, as_given
from .order import chooses_order
from .reader import TARGETS, Reader, concatenated
from .target_columns import (
    are_equal,
    are_permuted,
    are_recoded,
    are_reordered,
    are_reordered_codes,
    as_columns,
    as_one_array,
    have_same_form,
    is_one_value,
)

#: How many rows are read to see whether a dataset yields the y that it was made with.
N_COMPARED_ROWS = 32


class Relation(Enum):
    """What a dataset's targets are, compared with y."""

    #: They are y, row by row, if perhaps as one-hot rows, names or numbers where y is not.
    EQUAL = auto()
    #: They are y or a sample of it, from a dataset that chooses its own order.
    REORDERED = auto()
    #: They are one number for all rows, as a dataset that is written for skorch gives without a y.
    PLACEHOLDERS = auto()
    #: The dataset computes its targets from y, as by loading mask files or by augmenting y.
    DERIVED = auto()
    #: They contradict y.
    DIFFERENT = auto()


def compare(
    reader: Reader, dataset: AnyDataset, first_block: Block, y: Any, is_made_of_y: bool
) -> Relation:
    """Read a dataset's targets, and tell how they relate to y.

    `is_made_of_y` says that the net's `dataset` has been called with y. Such a dataset may not
    recode y, since predictions will be compared with y.
    """
    n_rows = arrays.count_given_rows(y)
    given = as_columns(y)
    first_targets = as_columns(first_block[TARGETS])
    is_stream = isinstance(dataset, IterableDataset)
    # Labels in the form of y must equal y. With y + 1, a score would be wrong without an error.
    may_recode = not is_made_of_y and not have_same_form(first_targets, given)

    # The fit must draw the same from a dataset's generators, whether or not y is passed.
    with restoring_generators([as_given(dataset)]):
        if not have_same_form(first_targets, given):
            if are_constant(reader, dataset, n_rows):
                return Relation.PLACEHOLDERS
            if is_made_of_y:
                return Relation.DERIVED
            if not given or len(first_targets) != len(given):
                return Relation.DIFFERENT

        first_pass = _read_targets(reader, dataset, n_rows)
        n_read = len(first_pass[0])
        # A stream may drop its last batch.
        expected = [column[:n_read] for column in given] if is_stream else given
        if are_equal(first_pass, expected):
            return Relation.EQUAL
        if is_one_value(first_pass):
            return Relation.PLACEHOLDERS
        if may_recode and are_recoded(first_pass, expected):
            return Relation.EQUAL

        second_pass = _read_targets(reader, dataset, n_rows)

    passes_have_other_rows = not are_permuted(first_pass, second_pass)
    passes_differ = not are_equal(first_pass, second_pass)
    may_reorder = is_made_of_y or passes_differ or chooses_order(as_given(dataset))
    if is_stream and may_reorder:
        is_sample = passes_have_other_rows or n_read != n_rows
        if are_reordered(first_pass, given, is_sample=is_sample):
            return Relation.REORDERED
        if may_recode and are_reordered_codes(first_pass, given, is_sample=is_sample):
            return Relation.REORDERED
    return Relation.DERIVED if is_made_of_y and passes_have_other_rows else Relation.DIFFERENT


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
    values = as_one_array(y)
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
        return as_columns(reader.column(dataset, TARGETS))

    batches = []
    n_read = 0
    for _, targets, _ in reader.blocks(dataset):
        batches.append(targets)
        n_read += len(leaves(targets)[0])
        if n_read > n_rows:
            break
    return as_columns(map_arrays(concatenated, *batches))
