"""Lets each process load only its share of the data.

A key is what a dataset is indexed with, such as the number of a row.
"""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, default_collate

from .._fit.accumulation import n_rows
from .._utils.endless import has_endless_sampler
from . import local_batches
from .array_rows import ArrayRows, array_rows
from .group import Group, pack

#: From the keys of some batches to those batches.
Read = Callable[[Sequence[Any]], Iterable[Any]]

#: The options of a DataLoader that do not choose or arrange rows.
LOADER_OPTIONS = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn")
#: Further such options, which a DataLoader accepts only if it has worker processes.
WORKER_OPTIONS = ("multiprocessing_context", "prefetch_factor", "persistent_workers")


class BatchSharder:
    """Yields this process's rows of each batch or, where that cannot be done, the whole batch.

    Attributes
    ----------
    has_fixed_epochs
        Whether the net has `steps_per_epoch`, so that a sampler need not end.
    counts
        How many rows each process has of the batch that was last yielded. The reader calls
        `forget_batch` after each batch, so this is None if the next batch is whole.
    whole_y
        The y of all processes' rows of that batch, if it is known without a message.
    own_stream
        Returns a scope in which the global generators are this process's own. Loading draws from
        those, because the processes would otherwise fall out of step on the shared generators.
    """

    def __init__(self, group: Group, has_fixed_epochs: bool) -> None:
        self.group = group
        self.has_fixed_epochs = has_fixed_epochs
        self.counts: list[int] | None = None
        self.whole_y: torch.Tensor | None = None
        self.own_stream: Callable[[], AbstractContextManager[object]] = nullcontext
        #: The loader that reads chosen batches, for each loader of the user's.
        self._local_loaders: dict[DataLoader[Any], DataLoader[Any]] = {}

    def forget_batch(self) -> None:
        self.counts = None
        self.whole_y = None

    def share(self, batches: Any) -> Iterable[Any]:
        """Return this process's part of an epoch. Our own loaders know best how to load that."""
        return batches.sharded(self) if hasattr(batches, "sharded") else self.read(batches)

    def read(self, loader: Any) -> Iterable[Any]:
        """Return the batches of any iterable. Only those of a plain DataLoader can be shared."""
        if not _has_known_batches(loader):
            return loader
        if self.has_fixed_epochs and has_endless_sampler(loader):  # Its keys cannot be listed.
            return loader
        keys_of_batches = _draw_keys(loader)
        self.check_order(keys_of_batches)

        if loader.collate_fn is not default_collate:
            # The function may pad the rows alike or mix them, so it must get whole batches.
            return self.in_turns(partial(self._local_loader, loader), keys_of_batches)

        counts_of_batches = []
        own_keys_of_batches = []
        for keys in keys_of_batches:
            counts, own_keys = self.own_rows(keys)
            counts_of_batches.append(counts)
            own_keys_of_batches.append(own_keys)

        arrays = array_rows(loader, keys_of_batches)
        if arrays is None:
            batches = self._with_own_stream(self._local_loader(loader, own_keys_of_batches))
        else:
            batches = self._from_arrays(
                arrays, keys_of_batches, own_keys=own_keys_of_batches, pin_memory=loader.pin_memory
            )
        return self.counted(counts_of_batches, batches)

    def own_rows(self, keys: Any) -> tuple[list[int], Any]:
        """Return how many of a batch's rows each process takes, and the keys of this one's."""
        counts = local_batches.counts_of(len(keys), self.group.size)
        return counts, keys[local_batches.span(counts, self.group.rank)]

    def counted(self, counts: Iterable[list[int]], batches: Iterable[Any]) -> Iterator[Any]:
        """Yield this process's parts of some batches, and set `self.counts` for each."""
        for counts_of_batch, batch in zip(counts, batches, strict=True):
            self.counts = counts_of_batch
            yield batch

    def check_order(self, keys: object) -> None:
        """Raise unless all processes are about to read the same keys in the same order."""
        order_hash = zlib.crc32(repr(keys).encode())
        self.group.signal(f"an order of rows with the hash {order_hash:08x}")

    def in_turns(self, read: Read, keys: Sequence[Any]) -> Iterator[Any]:
        """Let each process load one batch in turn, and send the other processes their rows of it.

        `keys` has one item for each batch. If turns prove impossible, every process loads all of
        the remaining batches whole.
        """
        rank = self.group.rank
        size = self.group.size
        own_batches = self._with_own_stream(read(keys[rank::size]))

        for start in range(0, len(keys), size):
            if start + rank < len(keys):
                batch = next(own_batches)
                messages = self._pack_for_each_process(batch)
            else:  # The last round has fewer batches than there are processes.
                batch = None
                messages = [pack(None)] * size

            cannot_send = messages is None
            batch_hash = 0 if messages is None else zlib.crc32(messages[0])
            signals = self.group.signal("a turn", cannot_send, batch_hash)
            if messages is None or any(has_failed for has_failed, _ in signals):
                yield from read(keys[start:])
                return

            # Equal batches for different keys come from a source that goes by its own state.
            is_full_first_round = start == 0 and 1 < size <= len(keys)
            if is_full_first_round and all(signal == signals[0] for signal in signals):
                yield batch
                yield from read(keys[1:])
                return

            for received in self.group.all_to_all("rows", messages):
                if received is not None:
                    self.counts, rows = received
                    yield rows

    def _pack_for_each_process(self, batch: Any) -> list[bytes] | None:
        """Return each process's rows of a batch as a message, or None if they cannot be sent."""
        messages = []
        try:
            counts = local_batches.counts_of(n_rows(batch), self.group.size)
            for rank in range(self.group.size):
                rows = local_batches.rows_of(batch, local_batches.span(counts, rank))
                messages.append(pack([counts, rows]))
        except (TypeError, ValueError, RuntimeError):
            return None
        return messages

    def _from_arrays(
        self, arrays: ArrayRows, keys: list[Any], *, own_keys: list[Any], pin_memory: bool
    ) -> Iterator[Any]:
        """Yield this process's rows, and set `whole_y`. Both lists have an item for each batch."""
        dataset: Any = arrays
        loader = DataLoader(dataset, sampler=own_keys, batch_size=None, pin_memory=pin_memory)
        with self.own_stream():  # A loader draws a seed as it starts. Indexing draws nothing.
            batches = iter(loader)

        for keys_of_batch, batch in zip(keys, batches, strict=True):
            self.whole_y = arrays.targets(keys_of_batch)
            yield batch

    def _with_own_stream(self, batches: Iterable[Any]) -> Iterator[Any]:
        """Load each batch under `own_stream`, but yield it outside that scope."""
        with self.own_stream():
            iterator = iter(batches)
        while True:
            with self.own_stream():
                batch = next(iterator, None)
            if batch is None:
                return
            yield batch

    def _local_loader(
        self, loader: DataLoader[Any], keys_of_batches: Iterable[Any]
    ) -> DataLoader[Any]:
        """Return a loader like the user's that reads the given batches.

        It is the same object in every epoch, because its worker processes may be persistent.
        """
        if loader not in self._local_loaders:
            names = LOADER_OPTIONS + WORKER_OPTIONS if loader.num_workers else LOADER_OPTIONS
            options = {name: getattr(loader, name) for name in names}
            self._local_loaders[loader] = DataLoader(loader.dataset, batch_sampler=[], **options)

        local_loader: Any = self._local_loaders[loader]
        local_loader.batch_sampler[:] = keys_of_batches
        return local_loader


def _has_known_batches(loader: Any) -> bool:
    """Tell whether a loader's batch sampler alone decides which rows come, and in what order."""
    if type(loader) is not DataLoader or isinstance(loader.dataset, IterableDataset):
        return False
    return loader.batch_sampler is not None and loader.in_order


def _draw_keys(loader: DataLoader[Any]) -> list[list[Any]]:
    """Return the keys of each batch. This draws from the generators as the loader itself would."""
    dataset: Any = _KeyDataset()
    key_loader = DataLoader(
        dataset, batch_sampler=loader.batch_sampler, generator=loader.generator, collate_fn=list
    )
    return list(key_loader)


class _KeyDataset:
    """A dataset whose items are their keys."""

    def __getitem__(self, key: object) -> object:
        return key
