"""`Matcher`: matches the y and the sample weights of a call to the rows of a dataset."""

import math
from collections.abc import Callable, Iterator, Sized
from dataclasses import dataclass
from itertools import chain
from typing import Any

import keras
import numpy as np
from torch.utils.data import (
    DataLoader,
    IterableDataset,
    SequentialSampler,
    Subset,
    default_collate,
    default_convert,
)

from .._utils.types import AnyDataset, Arrays
from . import arrays
from .arrays import leaves, map_arrays
from .datasets import Batched, Block, loader_like
from .extended import (
    ExtendedPyDataset,
    ExtendedRows,
    ExtendedStream,
    Extras,
    FirstPass,
    NamedRows,
)
from .reader import FEATURES, TARGETS, WEIGHTS, Reader, first_of

#: How many rows are read to see whether a dataset hands on the y that it was made with.
N_COMPARED_ROWS = 32
OWN_TARGETS_ADVICE = "let the dataset give (x, y) or (x, y, sample_weight)"


@dataclass
class Matcher:
    """Gives a dataset the targets and the weights that the user has passed beside it.

    Attributes
    ----------
    check_y
        Returns y as checked arrays. It raises for None if the net needs targets.
    suffix
        What errors add to the names of arguments, such as "_val".
    """

    reader: Reader
    check_y: Callable[[Any], Any]
    suffix: str = ""

    def match(self, dataset: AnyDataset, y: Any, weight: Any) -> AnyDataset:
        """Return a dataset that gives all there is of a row. Its own targets win over y."""
        first_block, has_targets = self._look_into(dataset, y)
        self._refuse_strings(first_block)
        targets = None if has_targets else self.check_y(y)
        return self._extend(dataset, first_block, targets, weight, keeps_targets=has_targets)

    def match_names(self, dataset: AnyDataset, names: Any, y: Any, weight: Any) -> AnyDataset:
        """Do as `match` for a dataset made of names and y, and let y tell its targets if it can."""
        if y is None:
            self.check_y(None)  # The dataset would give a placeholder, which looks like a target.
        if y is None or not self._hands_on(dataset, y):
            return self.match(dataset, y, weight)

        first_block = self.reader.first_block(dataset)
        self._refuse_strings(first_block)
        extras = self._extras(first_block, self.check_y(y), weight, keeps_targets=True)
        return NamedRows(dataset, extras, names)

    def weighted(self, dataset: AnyDataset, weight: Any) -> AnyDataset:
        """Return a dataset with sample weights."""
        first_block = self.reader.first_block(dataset)
        has_targets = first_block[TARGETS] is not None
        return self._extend(dataset, first_block, None, weight, keeps_targets=has_targets)

    # What a dataset gives

    def _look_into(self, dataset: AnyDataset, y: Any) -> tuple[Block, bool]:
        """Return a dataset's first batch, and whether it has targets and not just placeholders."""
        blocks = self.reader.blocks(dataset)
        first_block = first_of(blocks)
        has_targets = first_block[TARGETS] is not None
        if has_targets and y is not None:
            has_targets = not _are_placeholders(chain([first_block], blocks), y)
        return first_block, has_targets

    def _refuse_strings(self, block: Block) -> None:
        if any(array.dtype.kind in "US" for array in leaves(block[FEATURES])):
            raise ValueError(
                f"The dataset X{self.suffix} gives strings, but a model takes numbers. Tokenize "
                "them in the dataset. A keras-hub task that has a preprocessor takes a list of "
                "strings."
            )

    def _hands_on(self, dataset: Any, y: Any) -> bool:
        """Tell from a few rows whether a dataset's targets are y, and not something made of y."""
        values = _as_one_array(y)
        if values is None or isinstance(dataset, IterableDataset) or len(dataset) != len(values):
            return False

        rows = np.arange(len(values))
        if values.ndim == 1:  # One row of each label shows most.
            row_by_label = {label: row for row, label in enumerate(values.tolist())}
            rows = np.array(list(row_by_label.values()))
        step = math.ceil(len(rows) / N_COMPARED_ROWS)
        rows = rows[::step]

        given = [block[TARGETS] for block in self.reader.blocks(Subset(dataset, rows.tolist()))]
        if not all(isinstance(batch, np.ndarray) for batch in given):
            return False
        has_shape_of_y = all(batch.shape[1:] == values.shape[1:] for batch in given)
        return has_shape_of_y and arrays.are_equal(np.concatenate(given), values[rows])

    # Adding to a dataset

    def _extend(
        self, dataset: Any, first_block: Block, y: Arrays | None, weight: Any, keeps_targets: bool
    ) -> AnyDataset:
        """Return a dataset with checked targets and with weights, either of which may be None."""
        if y is None and weight is None:
            return dataset
        subject = ("sample_weight" if y is None else "y") + self.suffix
        n_given = arrays.count_given_rows(weight if y is None else y)
        self._refuse_collate_options(subject)

        source: Any = dataset.source if isinstance(dataset, Batched) else dataset
        if isinstance(source, DataLoader):
            _check_loader(source, subject)

        indexed = _indexed_rows(dataset)
        if indexed is not None:
            _check_length(subject, n_given, len(indexed))
            rows = ExtendedRows(indexed, self._extras(first_block, y, weight, keeps_targets))
            if indexed is dataset:
                return rows
            return Batched(loader_like(source, rows, drop_last=source.drop_last))

        is_batched = isinstance(dataset, Batched)
        first_pass = FirstPass(dataset, is_batched=is_batched, most_rows=n_given, subject=subject)
        _check_length(subject, n_given, first_pass.n_rows)
        extras = self._extras(first_block, y, weight, keeps_targets)
        if isinstance(source, keras.utils.PyDataset):
            return Batched(ExtendedPyDataset(source, extras, first_pass))
        stream = ExtendedStream(source, extras, first_pass)
        return Batched(stream) if is_batched else stream

    def _extras(
        self, first_block: Block, y: Arrays | None, weight: Any, keeps_targets: bool
    ) -> Extras:
        """Check the weights against the shape of the rows."""
        if weight is None:
            return Extras(y, None, keeps_targets)

        name = "sample_weight" + self.suffix
        self._refuse_collate_options(name)
        if first_block[WEIGHTS] is not None:
            raise ValueError(f"The dataset gives weights of its own. Leave out {name}.")

        n_rows = arrays.count_given_rows(weight if y is None else y)

        def shaped_like_all_rows(array: np.ndarray) -> np.ndarray:
            return np.broadcast_to(0, (n_rows, *array.shape[1:]))

        x_like = map_arrays(shaped_like_all_rows, first_block[FEATURES])
        y_like = map_arrays(shaped_like_all_rows, first_block[TARGETS]) if keeps_targets else y
        return Extras(y, arrays.check_sample_weights(weight, y_like, x_like, name), keeps_targets)

    def _refuse_collate_options(self, subject: str) -> None:
        for name in ("iterator_train", "iterator_valid"):
            if self.reader.loader_options(name).get("collate_fn") is not None:
                raise ValueError(
                    f"{subject} cannot be added to the dataset's items, since {name}__collate_fn "
                    f"expects them as they are. Leave it out, and {OWN_TARGETS_ADVICE}."
                )


def _as_one_array(y: Any) -> np.ndarray | None:
    """Return y as an array, or None if it is a dict, a sparse matrix or ragged."""
    try:
        values = np.asarray(arrays.from_column(arrays.from_torch(y)))
    except ValueError:
        return None
    is_ragged = values.dtype == object and values.size > 0 and np.ndim(values.flat[0]) > 0
    return None if values.ndim == 0 or values.size == 0 or is_ragged else values


def _are_placeholders(blocks: Iterator[Block], y: Any) -> bool:
    """Tell whether a dataset gives one number as the target of all rows, although y has others.

    Datasets that are written for skorch do that if they have no y.
    """
    n_rows = 0
    placeholder = None
    for _, targets, _ in blocks:
        if not isinstance(targets, np.ndarray) or targets.size != len(targets):
            return False
        placeholder = targets.flat[0] if placeholder is None else placeholder
        if (targets != placeholder).any():
            return False
        n_rows += len(targets)
        if n_rows >= arrays.count_given_rows(y):  # The dataset may be endless.
            break

    values = _as_one_array(y)
    return values is None or not arrays.are_equal(values, np.full(values.shape, placeholder))


def _indexed_rows(dataset: Any) -> Any:
    """Return the dataset whose rows are read by their numbers, or None for a stream."""
    source = dataset.source if isinstance(dataset, Batched) else None
    if type(source) is DataLoader and source.batch_size is not None:
        dataset = source.dataset
    is_indexed = isinstance(dataset, Sized) and not isinstance(dataset, IterableDataset)
    return dataset if is_indexed else None


def _check_loader(loader: DataLoader[Any], subject: str) -> None:
    """Refuse a loader that need not give the rows in the order of its dataset."""
    has_batch_sampler = loader.batch_size is None and loader.batch_sampler is not None
    is_stream = isinstance(loader.dataset, IterableDataset)
    if not is_stream and (has_batch_sampler or type(loader.sampler) is not SequentialSampler):
        raise ValueError(
            f"{subject} cannot be matched to a DataLoader that shuffles or has a sampler. Pass "
            f"the loader's dataset instead, or {OWN_TARGETS_ADVICE}."
        )
    if loader.collate_fn not in (default_collate, default_convert):
        raise ValueError(
            f"{subject} cannot be matched to a DataLoader whose collate_fn may reorder rows. "
            f"Leave it out, and {OWN_TARGETS_ADVICE}."
        )


def _check_length(subject: str, n_given: int, n_rows: int) -> None:
    if n_given != n_rows:
        found = "more" if n_rows > n_given else n_rows  # A stream is not read to its end.
        raise ValueError(
            f"{subject} has {n_given} rows, but the dataset has {found}. Each needs one row per "
            "sample."
        )
