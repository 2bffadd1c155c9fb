"""Datasets: arrays that can be read in blocks, and sources that bring their own batches."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, Protocol

import keras
import numpy as np
import torch
from scipy import sparse
from skorch.dataset import Dataset
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, Subset

from .._storage.contents import restoring_generators
from .._utils.seeding import seeded
from .._utils.types import Arrays
from .ahead import read_batches
from .arrays import count_rows, from_torch, leaves, map_arrays, unmasked
from .extended import Extended

#: Features, targets as the user gave them, and sample weights; the last two may be None.
Block = tuple[Any, Any, Any]


class BatchSharder(Protocol):
    """Lets each of several processes load its share of the data."""

    def read(self, loader: Any) -> Iterable[Any]:
        """Return this process's part of each of a loader's batches."""

    def own_rows(self, keys: Any) -> tuple[list[int], Any]:
        """Return how many rows of a batch each process gets, and the keys of this process's."""

    def counted(self, counts: Iterable[list[int]], batches: Iterable[Any]) -> Iterator[Any]:
        """Yield this process's parts of some batches, given the counts from `own_rows`."""

    def check_order(self, keys: object) -> None:
        """Raise unless all processes pass the same value, which stands for the order of rows."""

    def in_turns(self, read: Callable[..., Iterable[Any]], keys: Sequence[Any]) -> Iterator[Any]:
        """Let the processes take turns to read a whole batch and send the others their rows."""


def take(data: Arrays | None, rows: np.ndarray) -> Any:
    """Copy rows out of arrays, making sparse ones dense."""
    return map_arrays(lambda array: _take(array, rows), data)


def _take(array: np.ndarray | sparse.csr_matrix, rows: np.ndarray) -> np.ndarray:
    # `take` is quicker than indexing, but would first copy all of an array that is not contiguous.
    if type(array) is np.ndarray and array.flags.c_contiguous:
        return array.take(rows, axis=0)
    return array[rows].toarray() if sparse.issparse(array) else array[rows]


class Rows(Dataset):
    """A dataset of validated arrays of equal length, which can be read many rows at a time."""

    def __init__(self, X: Arrays, y: Arrays | None = None, weight: Arrays | None = None) -> None:
        self.X = X
        self.y = y
        self.weight = weight
        self.n_rows = count_rows(X=X, y=y)

    def __len__(self) -> int:
        return self.n_rows

    def block(self, rows: np.ndarray) -> Block:
        """Return copies of the features, the targets and the weights of some rows."""
        return take(self.X, rows), take(self.y, rows), take(self.weight, rows)

    def __getitem__(self, index: int) -> tuple[Any, ...]:
        x, y, weight = self.block(np.array([index]))
        x = map_arrays(_first_row, x)
        y = map_arrays(_first_row, y)
        weight = map_arrays(_first_row, weight)

        if y is None:
            y = torch.zeros(1)  # As in skorch, a placeholder, since None cannot be collated.
        return (x, y) if weight is None else (x, y, weight)


def _first_row(array: np.ndarray) -> Any:
    return str(array[0]) if isinstance(array[0], str) else array[0]


class SplitPart(Subset[Any]):
    """The training or the validation rows that a net's split has taken out of the user's X.

    `is_users_choice` tells whether the user's own splitter chose the rows. Only then can the user
    know them in advance.
    """

    def __init__(self, rows: Subset[Any], is_users_choice: bool) -> None:
        super().__init__(rows.dataset, rows.indices)
        self.is_users_choice = is_users_choice


class Batched(IterableDataset):
    """A source that makes batches itself: a `PyDataset`, a `DataLoader` or any other iterable."""

    def __init__(self, source: keras.utils.PyDataset | Iterable[Any]) -> None:
        self.source = source

    def check_repeatable(self) -> None:
        """Raise if the source can be read only once."""
        source = self.source
        if isinstance(source, Iterator) or iter(source) is iter(source):
            raise TypeError(
                f"X is a {type(source).__name__} that can be read only once, but a net reads its "
                "data several times. Pass a list of the batches, a keras.utils.PyDataset, or an "
                "object whose __iter__ starts anew. To train on a generator, set steps_per_epoch."
            )

    def __iter__(self) -> Iterator[Any]:
        return self.epoch(shuffle=False, is_epoch_of_fit=False)

    def epoch(
        self, shuffle: bool, is_epoch_of_fit: bool, sharder: BatchSharder | None = None
    ) -> Iterator[Any]:
        """Yield the batches of one pass.

        Only an epoch of a fit calls a PyDataset's hooks. Any other pass, as for a prediction, reads
        a `DataLoader` in the order of its rows.
        """
        source = self.source if is_epoch_of_fit else unshuffled(self.source)
        if not isinstance(source, keras.utils.PyDataset):
            yield from source if sharder is None else sharder.read(source)
            return

        n_batches = source.num_batches
        if n_batches is None:
            raise ValueError(
                "An endless PyDataset cannot be read to its end. Give it a `__len__`, or set "
                "steps_per_epoch to train on it."
            )
        yield from pydataset_epoch(
            source, range(n_batches), sharder, shuffle=shuffle, is_epoch_of_fit=is_epoch_of_fit
        )

    def __len__(self) -> int:
        return len(self.source)  # type: ignore[arg-type]


def pydataset_epoch(
    source: keras.utils.PyDataset,
    indices: Sequence[int],
    sharder: BatchSharder | None,
    *,
    shuffle: bool,
    is_epoch_of_fit: bool,
) -> Iterator[Any]:
    """Yield some batches of a `PyDataset`, between its hooks if they are an epoch of a fit."""
    if is_epoch_of_fit:
        source.on_epoch_begin()

    def read_as_arrays(own_indices: Iterable[int]) -> Iterator[Block]:
        return unpack(read_batches(source, own_indices), dataset=None)

    if shuffle:
        indices = [indices[position] for position in torch.randperm(len(indices)).tolist()]
    if sharder is None:
        yield from read_batches(source, indices)
    else:
        yield from sharder.in_turns(read_as_arrays, indices)

    if is_epoch_of_fit:
        source.on_epoch_end()


class Prebatched(Batched):
    """Batches that the net has made itself, so that its iterator's options are applied already."""


class UnlabelledBatches(Batched):
    """Batches whose targets are only placeholders."""


class Items(torch.utils.data.Dataset[Any]):
    """A list of a dataset's items, which is what scikit-learn makes of one that it splits."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items

    def __len__(self) -> int:
        return len(self.items)

    def __getitem__(self, index: int) -> Any:
        return self.items[index]


def unshuffled(source: Any) -> Any:
    """Return a `DataLoader` that has `shuffle=True` without it, and any other source as it is."""
    if type(source) is not DataLoader or type(source.sampler) is not RandomSampler:
        return source
    return loader_like(source, source.dataset, drop_last=False)


def loader_like(loader: DataLoader[Any], dataset: Any, drop_last: bool) -> DataLoader[Any]:
    """Return a loader that reads a dataset in order, with the batches and workers of another."""
    return DataLoader(
        dataset,
        batch_size=loader.batch_size,
        collate_fn=loader.collate_fn,
        drop_last=drop_last,
        num_workers=loader.num_workers,
        worker_init_fn=loader.worker_init_fn,
        multiprocessing_context=loader.multiprocessing_context,
    )


def as_given(dataset: Any) -> Any:
    """Return the user's own object in a dataset that a net has wrapped."""
    source = dataset.source if isinstance(dataset, Batched) else dataset
    return source.dataset if isinstance(source, Extended) else source


def part_of(dataset: Any, rank: int, size: int) -> Any:
    """Return one of `size` consecutive parts of a dataset, or None if it cannot be cut."""
    is_keras = isinstance(dataset, Batched) and isinstance(dataset.source, keras.utils.PyDataset)
    is_stream = isinstance(dataset, IterableDataset) and not is_keras
    if is_stream or not hasattr(dataset, "__len__"):
        return None

    start = len(dataset) * rank // size
    stop = len(dataset) * (rank + 1) // size
    if is_keras:
        return Batched(read_batches(dataset.source, range(start, stop)))
    return Subset(dataset, range(start, stop))


def as_dataset(X: object) -> Any:
    """Return X as a torch dataset if it is any kind of dataset, else None."""
    if isinstance(X, keras.utils.PyDataset | DataLoader):
        return Batched(X)
    if isinstance(X, torch.utils.data.Dataset):
        return X
    if isinstance(X, list | tuple) and len(X) > 0 and _is_labelled_row(X[0]):
        return Items(X)
    if type(X) is np.ndarray or not _has_batches(X):
        return None

    dataset = Batched(X)
    dataset.check_repeatable()
    return dataset


def _has_batches(X: Any) -> bool:
    """Tell an iterable of batches, such as a grain dataset, from an array-like."""
    if isinstance(X, list | tuple):
        return len(X) > 0 and _is_batch(X[0])
    is_array = any(hasattr(type(X), name) for name in ("shape", "__array__", "columns"))
    is_container = isinstance(X, Sequence | Mapping | Set)
    return isinstance(X, Iterable) and not (is_array or is_container)


def _is_labelled_row(item: object) -> bool:
    """Tell whether an item of a list is `(x, y)` or `(x, y, weight)` with a single label."""
    if type(item) is not tuple or len(item) not in (2, 3):
        return False
    has_features = any(getattr(part, "shape", None) for part in leaves(item[0]))
    return has_features and (np.isscalar(item[1]) or getattr(item[1], "shape", None) == ())


def _is_batch(item: object) -> bool:
    """Tell whether an item of a list is `(x, y)` or `(x, y, weight)`, and not a row of X."""
    if type(item) is not tuple or len(item) not in (2, 3):
        return False
    shapes = [getattr(part, "shape", None) for part in leaves(item)]
    if not all(shapes):  # One of the parts is a scalar, or no array.
        return False
    # The parts of a batch differ in shape, which those of a row cannot. No row holds a dict.
    is_batch = isinstance(item[0], dict) or len(set(shapes)) > 1
    if is_batch and len({shape[0] for shape in shapes if shape}) > 1:
        raise ValueError(
            "X is a list of tuples whose parts have different numbers of rows, so they are no "
            "batches. scikit-learn makes such a list of a dataset that it splits. Pass it file "
            "names or row numbers as X instead, and set dataset= to a class that reads them."
        )
    return is_batch


def unwrap_subsets(dataset: Any) -> tuple[Any, np.ndarray | None]:
    """Unwrap nested `Subset`s into the underlying dataset and its chosen rows (None for all)."""
    rows = None
    while type(dataset) in (Subset, SplitPart):
        indices = np.asarray(dataset.indices, dtype=np.intp)
        rows = indices if rows is None else indices[rows]
        dataset = dataset.dataset
    return dataset, rows


def unpack(batches: Iterable[Any], dataset: object) -> Iterator[Block]:
    """Read batches of the form `x`, `(x,)`, `(x, y)` or `(x, y, weight)` as arrays.

    A placeholder for a missing y becomes None again, so no other code takes it for a target.
    """
    has_placeholder = _has_placeholder(dataset)

    for batch in batches:
        items = list(batch) if isinstance(batch, tuple | list) else [batch]
        if len(items) > 3:
            raise ValueError(
                f"The dataset gives {len(items)} values per item. It must give x, (x, y) or "
                "(x, y, sample_weight); put several inputs in a dict."
            )

        items += [None] * (3 - len(items))
        x, y, weight = [_to_arrays(item) for item in items]
        if has_placeholder:
            y = None
        yield x, y, weight


def _has_placeholder(dataset: Any) -> bool:
    """Tell whether a dataset is known to have no y: as skorch's, or by what `Matcher` has found."""
    dataset, _ = unwrap_subsets(dataset)
    if isinstance(dataset, Batched):
        return isinstance(dataset, UnlabelledBatches) or _has_placeholder(dataset.source)
    if isinstance(dataset, DataLoader):
        return _has_placeholder(dataset.dataset) and _collates_placeholder(dataset)
    if isinstance(dataset, Extended):
        return dataset.added.y is None and not dataset.added.keeps_targets
    return isinstance(dataset, Dataset) and getattr(dataset, "y", 0) is None


def _collates_placeholder(loader: DataLoader[Any]) -> bool:
    """Tell whether a loader over a dataset without y gives skorch's zero, and no real target.

    The user's `transform` or `collate_fn` may make targets of x, as for an autoencoder.
    """
    with seeded(0), restoring_generators([loader.dataset]):
        item = loader.dataset[0]
        batch = loader.collate_fn(item if loader.batch_sampler is None else [item])
    targets = leaves(batch[1:2]) if isinstance(batch, tuple | list) else []
    return len(targets) == 1 and np.ravel(from_torch(targets[0])).tolist() == [0]


def _to_arrays(value: object) -> Any:
    # A loader collates text labels into a tuple of strings, which is one array and not several.
    if isinstance(value, list | tuple) and all(np.isscalar(item) for item in value):
        return np.asarray(value)
    return map_arrays(_to_dense_array, value)


def _to_dense_array(value: Any) -> np.ndarray:
    if sparse.issparse(value):
        return value.toarray()
    return np.asarray(unmasked(from_torch(value)))
