"""Datasets that give the rows of a user's dataset together with a y or weights from arrays."""

import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import keras
import numpy as np
import torch
from skorch.dataset import Dataset
from torch.utils.data import IterableDataset

from .._utils.types import Arrays
from .arrays import from_torch, leaves, map_arrays


@dataclass(frozen=True, eq=False)
class AddedColumns:
    """The targets and the sample weights that go with the rows of a dataset.

    Attributes
    ----------
    y
        The targets of all rows, or None if only the dataset can tell them.
    weight
        The weights of all rows, or None if the dataset's own are kept, should it have any.
    keeps_targets
        Whether the dataset's own targets are passed on. Then `y` only saves reading them all.
    """

    y: Arrays | None
    weight: Arrays | None
    keeps_targets: bool

    def join(self, item: Any, rows: int | slice) -> Any:
        """Return a dataset's item or batch with the added values of its rows."""
        if self.keeps_targets and self.weight is None:
            return item

        x, *others = _parts(item)
        if self.keeps_targets:
            y = others[0]
        elif self.y is None:
            y = torch.zeros(1)  # As in skorch, a placeholder, since None cannot be collated.
        else:
            y = _copy_rows(self.y, rows)
        weights = others[1:] if self.weight is None else [_copy_rows(self.weight, rows)]
        return x, y, *weights


def _parts(item: Any) -> list[Any]:
    return list(item) if isinstance(item, tuple | list) else [item]


def _copy_rows(data: Arrays | None, rows: int | slice) -> Any:
    def copy(array: np.ndarray) -> Any:
        values = array[rows]
        return values.copy() if isinstance(values, np.ndarray) else values

    return map_arrays(copy, data)


class Extended:
    """The base of datasets that add columns to the user's `dataset`."""

    dataset: Any
    added: AddedColumns


class ExtendedRows(Extended, torch.utils.data.Dataset[Any]):
    """Adds columns to a dataset whose rows have numbers, so that any order can be read."""

    def __init__(self, dataset: Any, added: AddedColumns) -> None:
        self.dataset = dataset
        self.added = added

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: int) -> Any:
        return self.added.join(self.dataset[index], index)


class NamedRows(ExtendedRows, Dataset):
    """Rows that are read by the names in X. skorch's scoring callbacks look for X and y here."""

    def __init__(self, dataset: Any, added: AddedColumns, names: Any) -> None:
        super().__init__(dataset, added)
        self.X = names
        self.y = added.y


class FirstPass:
    """The rows that each item or batch of a stream stood for when the stream was first read.

    Only its position ties a stream's row to y. A checksum of each item shows if a later pass has
    another order. `subject` names the arguments that are matched, for errors.

    Attributes
    ----------
    n_rows
        The number of rows. Reading stops beyond `most_rows`, since the stream may be endless.
    """

    def __init__(
        self, items: Iterable[Any], *, is_batched: bool, most_rows: int, subject: str
    ) -> None:
        self.subject = subject
        self.checksums: list[int] = []
        self.rows: list[int | slice] = []
        self.n_rows = 0

        for item in items:
            start = self.n_rows
            self.n_rows += _features(item)[0].shape[0] if is_batched else 1
            self.rows.append(slice(start, self.n_rows) if is_batched else start)
            self.checksums.append(_checksum(item))
            if self.n_rows > most_rows:
                break

    def rows_of(self, item: Any, position: int | None) -> int | slice:
        """Return the rows of an item, if it is the one that was first found at its position."""
        if item is None or position is None or _checksum(item) != self.checksums[position]:
            raise ValueError(
                f"{self.subject} cannot be matched to a dataset that gives other rows on each "
                "pass, as after shuffling or augmentation. Turn that off, or let the dataset give "
                "(x, y) or (x, y, sample_weight)."
            )
        return self.rows[position]


def _features(item: Any) -> list[Any]:
    return leaves(_parts(item)[0])


def _checksum(item: Any) -> int:
    checksum = 0
    for part in _features(item):
        array = part.toarray() if hasattr(part, "toarray") else np.asarray(from_torch(part))
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


class ExtendedStream(Extended, IterableDataset[Any]):
    """Adds columns to an iterable of rows or of batches."""

    def __init__(self, dataset: Any, added: AddedColumns, first_pass: FirstPass) -> None:
        self.dataset = dataset
        self.added = added
        self.first_pass = first_pass

    def __len__(self) -> int:
        return len(self.first_pass.rows)

    def __iter__(self) -> Iterator[Any]:
        for item, position in zip_longest(self.dataset, range(len(self))):
            yield self.added.join(item, self.first_pass.rows_of(item, position))


class UnlabelledStream(Extended, IterableDataset[Any]):
    """A stream whose targets are only placeholders. Nothing is added, so its order may change."""

    def __init__(self, dataset: Any, added: AddedColumns) -> None:
        self.dataset = dataset
        self.added = added

    def __iter__(self) -> Iterator[Any]:
        return iter(self.dataset)


class ExtendedPyDataset(Extended, keras.utils.PyDataset):
    """Adds columns to a `PyDataset`, whose batches may still be read in any order."""

    def __init__(self, dataset: Any, added: AddedColumns, first_pass: FirstPass) -> None:
        super().__init__(dataset.workers, dataset.use_multiprocessing, dataset.max_queue_size)
        self.dataset = dataset
        self.added = added
        self.first_pass = first_pass

    def __len__(self) -> int:
        return len(self.first_pass.rows)

    def __getitem__(self, index: int) -> Any:
        batch = self.dataset[index]
        return self.added.join(batch, self.first_pass.rows_of(batch, index))

    def on_epoch_begin(self) -> None:
        self.dataset.on_epoch_begin()

    def on_epoch_end(self) -> None:
        self.dataset.on_epoch_end()
