"""An X that only names its rows, as file names do, and the net's `dataset` that reads them."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from numbers import Number
from os import PathLike
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from sklearn.utils import _safe_indexing  # It is public, despite the underscore.
from skorch.dataset import Dataset
from skorch.helper import SliceDict
from torch.utils.data import IterableDataset, Subset

from .._storage.contents import restoring_generators
from .._utils.seeding import seeded
from .._utils.types import AnyDataset, Params
from .arrays import count_given_rows, from_column, from_torch, leaves, named_arrays
from .datasets import Block, Prebatched, as_dataset, as_given
from .reader import Reader

#: How many values of a column or a row are searched for a name.
N_LOOKED_AT = 8
#: How many rows of an indexed dataset show whether it keeps the order of the names.
N_ROTATED = 4


def are_names(X: Any, takes_raw_tables: bool) -> bool:
    """Tell whether X holds file names or row ids, and not features.

    It does if it is one column, or has text or paths. But a model that `takes_raw_tables` has its
    own use for the text in a table.
    """
    is_column = any(isinstance(row, str | bytes | PathLike | Number) for row in _first_rows(X))
    return is_column or (not takes_raw_tables and _has_name(X))


def _has_name(data: Any) -> bool:
    if isinstance(data, str | bytes | PathLike):
        return True

    named = named_arrays(data)
    if named is not None:
        return any(_has_name(part) for part in named.values())
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        columns = [column for column in frame.iter_columns() if not column.dtype.is_numeric()]
        return any(_has_name(column.head(N_LOOKED_AT).to_list()) for column in columns)

    is_numeric = isinstance(data, np.ndarray) and data.dtype.kind in "biuf"
    return not is_numeric and any(_has_name(row) for row in _first_rows(data))


def _first_rows(data: Any) -> list[Any]:
    data = from_column(data)
    if isinstance(data, list | tuple | range) or getattr(data, "ndim", None) == 1:
        return list(islice(from_torch(data), N_LOOKED_AT))
    return list(data[:N_LOOKED_AT]) if isinstance(data, np.ndarray) and data.ndim else []


@dataclass
class OpenedNames:
    """Names, the y that goes with them, and the dataset that `open` has made of the two."""

    names: Any
    y: Any
    open: Callable[[Any, Any], AnyDataset]

    def __post_init__(self) -> None:
        self.dataset: Any = self.open(self.names, self.y)
        self.n_rows = count_given_rows(self.names)

    def for_prediction(self, reader: Reader) -> AnyDataset:
        """Return a dataset that is sure to give one row for each name, in their order."""
        is_stream = isinstance(self.dataset, IterableDataset)
        if not is_stream:
            check_row_count(len(self.dataset), self.n_rows)
        self.check_order(reader, "predictions")
        return (
            Prebatched(_Counted(reader, self.dataset, self.n_rows)) if is_stream else self.dataset
        )

    def check_order(self, reader: Reader, subject: str) -> None:
        """Raise unless the rows come in the order of the names. `subject` is what relies on that.

        The dataset is opened again with its first names rotated, which must rotate its first rows.
        """
        if self.n_rows < 2:
            return
        with restoring_generators([as_given(self.dataset)]):
            rows = _first_features(reader, self.dataset)[: self.n_rows]
            if not isinstance(self.dataset, IterableDataset):
                # Two reads of one index differ by augmentation, which hides the order.
                again = _first_features(reader, self.dataset)[: self.n_rows]
                if not _are_same_rows(rows, again):
                    return

        order = np.arange(self.n_rows)
        order[: len(rows)] = np.roll(order[: len(rows)], -1)
        with seeded(0):
            rotated = self.open(_reordered(self.names, order), _reordered(self.y, order))
        rotated_rows = _first_features(reader, rotated)[: self.n_rows]
        if not _are_same_rows(rotated_rows, rows[1:] + rows[:1]):
            raise ValueError(
                f"dataset does not give the same rows in the order of the names, so {subject} "
                "cannot be matched to them. Let it neither shuffle, sort nor augment whole batches "
                "here. The net shuffles the training rows or batches itself."
            )


def check_row_count(n_rows: int, n_names: int) -> None:
    if n_rows != n_names:
        found = "more" if n_rows > n_names else n_rows  # A stream is not read to its end.
        raise ValueError(
            f"X has {n_names} names, but dataset gives {found} rows. It must give one for each "
            "name, also in a last, smaller batch."
        )


@dataclass
class _Counted:
    """Yields the batches of a stream, and raises unless they have `n_rows` in all."""

    reader: Reader
    dataset: AnyDataset
    n_rows: int

    def __iter__(self) -> Iterator[Block]:
        n_read = 0
        for block in self.reader.blocks(self.dataset):
            n_read += len(leaves(block)[0])
            if n_read > self.n_rows:
                break
            yield block
        check_row_count(n_read, self.n_rows)


def _first_features(reader: Reader, dataset: Any) -> list[list[np.ndarray]]:
    """Return the arrays of each of a dataset's first rows, read with the same random numbers."""
    if isinstance(dataset, IterableDataset):
        sources: list[Any] = [dataset]
    else:
        sources = [Subset(dataset, [row]) for row in range(min(len(dataset), N_ROTATED))]

    rows: list[list[np.ndarray]] = []
    for source in sources:
        with seeded(0):
            # One batch is best, since its rows may be padded alike. But a rotation takes two rows.
            for x, _, _ in reader.blocks(source):
                rows += map(list, zip(*leaves(x), strict=False))
                if len(rows) >= 2:
                    break
    return rows


def _are_same_rows(first: list[list[np.ndarray]], second: list[list[np.ndarray]]) -> bool:
    return len(first) == len(second) and all(map(_are_alike, leaves(first), leaves(second)))


def _are_alike(first: Any, second: Any) -> bool:
    if np.shape(first) != np.shape(second) or np.asarray(first).dtype.kind != "f":
        return np.array_equal(first, second)
    # A dataset that standardizes its rows may round differently in another order.
    return np.allclose(first, second, rtol=1e-4, atol=1e-6, equal_nan=True)


def _reordered(data: Any, order: np.ndarray) -> Any:
    if isinstance(data, SliceDict):
        return data[order]
    if isinstance(data, dict):
        return {key: _reordered(part, order) for key, part in data.items()}
    if data is None:
        return None
    reordered = _safe_indexing(data, order)
    # A dataset may look rows up by a frame's default index, which must then count from 0 again.
    has_default_index = hasattr(data, "reset_index") and np.array_equal(data.index, np.sort(order))
    return reordered.reset_index(drop=True) if has_default_index else reordered


def open_names(
    make_dataset: Callable[..., Any], options: Params, X: Any, y: Any, suffix: str
) -> AnyDataset:
    """Return the dataset that reads the rows in X. Errors add `suffix` to arguments' names."""
    if isinstance(X, str | bytes | PathLike):
        raise ValueError(f"X{suffix} is one name. Pass a list with a name for each row.")
    n_names = count_given_rows(X)
    if y is not None and count_given_rows(y) != n_names:
        raise ValueError(
            f"X{suffix} has {n_names} rows, but y{suffix} has {count_given_rows(y)}. Each needs "
            "one row per sample."
        )

    if isinstance(make_dataset, type) and issubclass(make_dataset, Dataset):
        # skorch would take each string of a list for a column, and a series for a frame.
        X = _column_as_array(X)
        y = _column_as_array(y)
    elif not hasattr(X, "columns"):  # A frame's index may hold ids, by which y is looked up too.
        X = _renumbered(X)
        y = _renumbered(y)

    made = make_dataset(X, y, **options)
    dataset = as_dataset(made)
    if dataset is None:
        raise TypeError(
            f"dataset must return a torch Dataset or a keras.utils.PyDataset, but has returned a "
            f"{type(made).__name__}. Subclass one of them."
        )
    return dataset


def _column_as_array(data: Any) -> Any:
    is_column = isinstance(data, list | tuple) or getattr(data, "ndim", None) == 1
    return np.asarray(from_torch(data)) if is_column else from_column(data)


def _renumbered(data: Any) -> Any:
    """Let `series[i]` be the row at position i, which it is not after a split or a shuffle."""
    is_series = hasattr(data, "reset_index") and data.ndim == 1
    return data.reset_index(drop=True) if is_series else data


def yields_strings(dataset: Any) -> bool:
    """Tell whether a dataset gives strings, and so has not read anything by them."""
    item = next(iter(dataset), None) if isinstance(dataset, IterableDataset) else dataset[0]
    features = item[0] if isinstance(item, tuple | list) else item
    return any(isinstance(value, str) for value in leaves(features))
