"""`Reader`: reads the rows of any dataset as arrays, in the batches that a net asks for."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from itertools import chain, islice, starmap
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from .._utils.checks import check_count
from .._utils.devices import CPU
from .._utils.seeding import with_own_generator
from .._utils.types import AnyDataset, Arrays, Params
from . import arrays, datasets, loading, samplers, streams
from .arrays import leaves, map_arrays
from .datasets import Batched, BatchSharder, Block, Prebatched, Rows
from .extended import ExtendedRows
from .loading import Batch, Loader
from .resident import Resident
from .streams import FirstBatches

#: The positions of X, y and the sample weights in a block.
FEATURES = 0
TARGETS = 1
WEIGHTS = 2

#: The options of `iterator_train` and `iterator_valid` that need no real `DataLoader`.
FAST_OPTIONS = {"iterator", "batch_size", "shuffle", "drop_last"}
#: The options that reorder or leave out rows, which a prediction must not do.
SAMPLING_OPTIONS = ("shuffle", "drop_last", "sampler")

#: Makes a batch of tensors from arrays of features, targets and sample weights.
Convert = Callable[[Any, Any, Any], Batch]


class Purpose(Enum):
    """What rows are read for. `PREDICT` reads all rows in order, whatever the options say."""

    TRAIN = auto()
    VALID = auto()
    PREDICT = auto()


@dataclass
class Reader:
    """Reads a dataset's rows as arrays, in the batches that a net's parameters ask for.

    Attributes
    ----------
    loader_options
        Takes "iterator_train" or "iterator_valid". It returns a dict with that parameter's class
        under "iterator", and the arguments for the class.
    allow_nan
        Whether X may have missing values.
    in_group
        Whether other processes take part in a running fit.
    peers
        A group of processes that all make the same calls, and so can share the reading; or None.
    steps_per_epoch
        The net's parameter.
    """

    loader_options: Callable[[str], Params]
    allow_nan: bool
    in_group: bool
    peers: Any
    steps_per_epoch: int | None = None

    def rows_to_inspect(self, train: AnyDataset) -> AnyDataset:
        """Return the training rows, or only their start if they may be endless."""
        if self.steps_per_epoch is None:
            return train
        batch_size = self.loader_options("iterator_train")["batch_size"]
        return streams.rows_to_inspect(train, self.steps_per_epoch, batch_size)

    def blocks(self, dataset: AnyDataset) -> Iterator[Block]:
        """Yield all batches of a dataset as arrays, in the order of a prediction."""
        read_epoch = self._epoch_reader(dataset, Purpose.PREDICT)
        return read_epoch()

    def first_block(self, dataset: AnyDataset) -> Block:
        """Return the features, targets and sample weights of the first row or batch."""
        if isinstance(dataset, Rows):
            return dataset.block(np.arange(1))
        return first_of(self.blocks(dataset))

    def column(self, dataset: AnyDataset, index: int) -> Any:
        """Return all `FEATURES`, `TARGETS` or `WEIGHTS` of a dataset; None if it has none."""
        underlying, rows = datasets.unwrap_subsets(dataset)
        if isinstance(underlying, Rows):
            column = (underlying.X, underlying.y, underlying.weight)[index]
            return column if rows is None else datasets.take(column, rows)
        if isinstance(underlying, ExtendedRows):
            column = (None, underlying.added.y, underlying.added.weight)[index]
            if column is not None:
                return column if rows is None else datasets.take(column, rows)

        if self.first_block(dataset)[index] is None:
            return None
        return map_arrays(concatenated, *self._column_by_batch(dataset, index))

    def _column_by_batch(self, dataset: AnyDataset, index: int) -> list[Any]:
        """Return one column of every batch. Peers read a part each, if the dataset can be cut."""
        own_part = None
        if self.peers is not None:
            own_part = datasets.part_of(dataset, rank=self.peers.rank, size=self.peers.size)
        if own_part is None:
            return [block[index] for block in self.blocks(dataset)]

        own_batches = [block[index] for block in self.blocks(own_part)]
        batches_by_rank = self.peers.all_gather_object("a column of the data", own_batches)
        return list(chain.from_iterable(batches_by_rank))

    def loader(
        self,
        dataset: Any,
        purpose: Purpose,
        convert: Convert,
        *,
        output_width: int = 0,
        device: torch.device = CPU,
        is_constant: bool = False,
    ) -> Loader:
        """Return the batches that `convert` makes of features, targets and sample weights.

        Parameters
        ----------
        output_width
            The number of values in a row of the model's output, and so of an encoded target.
        device
            Where a fit trains on the batches.
        is_constant
            Whether the data are known not to change, so that they may stay on the device.
        """
        underlying, rows = datasets.unwrap_subsets(dataset)
        options = self._options(dataset, purpose)
        batch_size = options["batch_size"]
        drop_last = options.get("drop_last", False)
        count = partial(_count_batches, dataset, batch_size=batch_size, drop_last=drop_last)

        is_plain = options["iterator"] is DataLoader and options.keys() <= FAST_OPTIONS
        if not (is_plain and isinstance(underlying, Rows)):
            return self._iterator_loader(dataset, purpose, convert, count)

        # The rows are in arrays, so many batches can be gathered and converted at once.
        on_device = device != CPU
        batches_per_block = loading.batches_per_block(
            underlying, batch_size=batch_size, added_width=output_width, on_device=on_device
        )
        if self.steps_per_epoch is not None and purpose is Purpose.TRAIN and not is_constant:
            # Rows that are gathered ahead would miss a callback's edit at the end of the epoch.
            batches_per_block = 1
            on_device = False
        order = loading.Order(
            n_rows=len(dataset),
            batch_size=batch_size,
            shuffle=options.get("shuffle", False),
            drop_last=drop_last,
            batches_per_block=batches_per_block,
        )
        in_memory = (
            loading.InMemoryRows(underlying, rows, order, convert) if order.is_one_block else None
        )
        if on_device and is_constant and len(dataset) > 0:
            resident = Resident(underlying, rows, order, convert, device)
            if resident.fits():
                return Loader(
                    blocks=resident.blocks, count=count, batch_size=batch_size, in_memory=in_memory
                )

        def converted_blocks() -> Iterator[Batch]:
            return starmap(convert, loading.blocks(underlying, rows, order, on_device=on_device))

        own_batches = partial(loading.own_batches, underlying, rows, order, convert)
        return Loader(
            blocks=converted_blocks,
            count=count,
            batch_size=batch_size,
            parts=own_batches,
            in_memory=in_memory,
        )

    def _iterator_loader(
        self, dataset: AnyDataset, purpose: Purpose, convert: Convert, count: Callable[[], int]
    ) -> Loader:
        """Return a loader that checks and converts the batches of an iterator, one at a time."""
        read_epoch = self._epoch_reader(dataset, purpose)

        def check_and_convert(x: Arrays, y: Arrays | None, weight: Arrays | None) -> Batch:
            for array in leaves(x):
                arrays.check_finite(array, "X", self.allow_nan)
            return convert(x, y, weight)

        def batches(sharder: BatchSharder | None = None) -> Iterator[Batch]:
            return starmap(check_and_convert, read_epoch(sharder))

        return Loader(blocks=batches, count=count, parts=batches)

    def _options(self, dataset: Any, purpose: Purpose) -> Params:
        """Return the iterator's class under "iterator", and its arguments for this dataset."""
        if isinstance(dataset, FirstBatches):
            dataset = dataset.dataset
        name = "iterator_train" if purpose is Purpose.TRAIN else "iterator_valid"
        options = self.loader_options(name)
        if options["batch_size"] == -1:
            options["batch_size"] = 1 if isinstance(dataset, Batched) else max(1, len(dataset))
        check_count(name + "__batch_size", options["batch_size"], 1)

        if purpose is Purpose.PREDICT:
            return {key: value for key, value in options.items() if key not in SAMPLING_OPTIONS}
        if purpose is Purpose.TRAIN and _can_shuffle(dataset, options):
            options.setdefault("shuffle", True)
        return samplers.for_part(options, dataset)

    def _epoch_reader(
        self, dataset: AnyDataset, purpose: Purpose
    ) -> Callable[..., Iterator[Block]]:
        """Return a function that yields the batches of one epoch as arrays.

        If the function is given a `BatchSharder`, it yields only this process's rows.
        """
        if isinstance(dataset, FirstBatches):
            read_all = self._epoch_reader(dataset.dataset, purpose)
            return lambda sharder=None: islice(read_all(), dataset.n_batches)

        options = self._options(dataset, purpose)
        iterator = options.pop("iterator")
        if isinstance(dataset, Batched):
            return _batched_epoch_reader(dataset, purpose, options)

        loader = iterator(dataset, **options)
        if purpose is not Purpose.TRAIN:
            loader = with_own_generator(loader, in_group=self.in_group)

        def read_epoch(sharder: BatchSharder | None = None) -> Iterator[Block]:
            batches = loader if sharder is None else sharder.read(loader)
            return _own_blocks(batches, dataset, source=loader)

        return read_epoch


def first_of(blocks: Iterator[Block]) -> Block:
    """Take the first of a dataset's batches."""
    block = next(blocks, None)
    if block is None:
        raise ValueError("The dataset has no rows.")
    return block


def _batched_epoch_reader(
    dataset: Batched, purpose: Purpose, options: Params
) -> Callable[..., Iterator[Block]]:
    """Do as `Reader._epoch_reader`, for a dataset that makes its own batches."""
    unused = options.keys() - {"batch_size", "shuffle"}
    if unused and not isinstance(dataset, Prebatched):
        raise ValueError(
            f"The iterator option {unused.pop()!r} cannot be applied to a PyDataset or a "
            "DataLoader, which makes its own batches."
        )

    def read_epoch(sharder: BatchSharder | None = None) -> Iterator[Block]:
        batches = dataset.epoch(
            shuffle=options.get("shuffle", False),
            is_epoch_of_fit=purpose is not Purpose.PREDICT,
            sharder=sharder,
        )
        return _own_blocks(batches, dataset, source=dataset.source)

    return read_epoch


def _own_blocks(batches: Iterable[Any], dataset: AnyDataset, source: object) -> Iterator[Block]:
    """Return the batches of a source as arrays that share no memory with the user's.

    A callback may change a batch in place, and a source may fill the same arrays again.
    """
    blocks = datasets.unpack(batches, dataset)
    makes_new_arrays = type(source) is DataLoader and source.collate_fn is default_collate
    return blocks if makes_new_arrays else starmap(_copied, blocks)


def _copied(x: Arrays, y: Arrays | None, weight: Arrays | None) -> Block:
    return map_arrays(np.copy, x), map_arrays(np.copy, y), map_arrays(np.copy, weight)


def _can_shuffle(dataset: AnyDataset, options: Params) -> bool:
    """Tell whether the iterator is sure to accept `shuffle=True` beside its other options."""
    iterator = options["iterator"]
    is_data_loader = isinstance(iterator, type) and issubclass(iterator, DataLoader)
    is_stream = isinstance(dataset, IterableDataset) and not isinstance(dataset, Batched)
    return is_data_loader and not is_stream and "sampler" not in options


def _count_batches(dataset: Any, batch_size: int, drop_last: bool) -> int:
    if isinstance(dataset, Batched):
        return len(dataset)
    n_batches = len(dataset) / batch_size
    return math.floor(n_batches) if drop_last else math.ceil(n_batches)


def concatenated(*batches: np.ndarray) -> np.ndarray:
    """Join the labels or the weights of several batches."""
    row_shapes = {batch.shape[1:] for batch in batches}
    if len(row_shapes) > 1:
        raise ValueError(
            "The labels or weights in the dataset's batches have different lengths. Pad all "
            "batches to one length."
        )
    return np.concatenate(batches)
