"""Lets each process load only its share of the data."""

import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import chain
from typing import Any

from torch.utils.data import DataLoader, IterableDataset, default_collate

from .._fit.accumulation import n_rows
from . import local_batches
from .group import Group, pack

#: From the keys of some batches to those batches.
Read = Callable[[Sequence[Any]], Iterable[Any]]
#: The options of a DataLoader that do not choose or arrange rows.
OPTIONS = ("num_workers", "collate_fn", "pin_memory", "timeout", "worker_init_fn")
OPTIONS_OF_WORKERS = ("multiprocessing_context", "prefetch_factor", "persistent_workers")


class BatchSharder:
    """Yields this process's rows of each batch or, where that cannot be done, the whole batch.

    Attributes
    ----------
    counts
        How the batch that was last yielded is shared among the processes, or None if it is whole.
    own_stream
        Returns a scope in which the global generators are this process's own. Loading draws from
        them, since the processes would otherwise fall out of step on the shared ones.
    """

    def __init__(self, group: Group) -> None:
        self.group = group
        self.counts: list[int] | None = None
        self.own_stream: Callable[[], AbstractContextManager[object]] = nullcontext
        self._loaders: dict[DataLoader[Any], DataLoader[Any]] = {}

    def read(self, loader: Any) -> Iterable[Any]:
        """Go through any iterable of batches. Only a plain DataLoader's are known beforehand."""
        is_plain = type(loader) is DataLoader and not isinstance(loader.dataset, IterableDataset)
        if not is_plain or loader.batch_sampler is None or not loader.in_order:
            return loader
        # This draws from the generators exactly as the loader itself would.
        keys = {"batch_sampler": loader.batch_sampler, "generator": loader.generator}
        batches = list(DataLoader(_Keys(), collate_fn=list, **keys))  # type: ignore[arg-type]
        self.check_order(batches)
        if loader.collate_fn is not default_collate:  # It may pad the rows alike, or mix them.
            return self.in_turns(lambda chosen: self._reading(loader, chosen), batches)
        counts, own = zip(*map(self.own_rows, batches), strict=True) if batches else ((), ())
        return self.counted(counts, self._privately(self._reading(loader, own)))

    def own_rows(self, keys: Any) -> tuple[list[int], Any]:
        """Return how a batch with some keys is shared, and the keys of this process's rows."""
        counts = local_batches.counts_of(len(keys), self.group.size)
        return counts, keys[local_batches.span(counts, self.group.rank)]

    def counted(self, counts: Iterable[list[int]], batches: Iterable[Any]) -> Iterator[Any]:
        for self.counts, batch in zip(counts, batches, strict=True):
            yield batch

    def check_order(self, keys: object) -> None:
        self.group.signal(f"an order of rows with the hash {zlib.crc32(repr(keys).encode()):08x}")

    def in_turns(self, read: Read, keys: Sequence[Any]) -> Iterator[Any]:
        """Let each process load one batch in turn, and send the others their rows of it."""
        group = self.group
        own = self._privately(read(keys[group.rank :: group.size]))
        for start in range(0, len(keys), group.size):
            has_turn = start + group.rank < len(keys)
            batch = next(own) if has_turn else None
            messages = self._cut(batch) if has_turn else [pack(None)] * group.size
            found = group.signal("a turn", messages is None, zlib.crc32((messages or [b""])[0]))
            if any(is_refused for is_refused, _ in found):
                yield from read(keys[start:])
                return
            # Equal batches for different keys come from a source that goes by its own state.
            if not start and len(keys) >= group.size > 1 and all(f == found[0] for f in found):
                yield from chain([batch], read(keys[1:]))
                return
            assert messages is not None
            yield from self.counted(*zip(*filter(None, group.deal("rows", messages)), strict=True))

    def _cut(self, batch: Any) -> list[bytes] | None:
        """Return each process's rows of a batch as a message, or None if they cannot be sent."""
        try:
            counts = local_batches.counts_of(n_rows(batch), self.group.size)
            spans = (local_batches.span(counts, rank) for rank in range(self.group.size))
            return [pack([counts, local_batches.rows_of(batch, each)]) for each in spans]
        except (TypeError, ValueError, RuntimeError):
            return None

    def _privately(self, batches: Iterable[Any]) -> Iterator[Any]:
        with self.own_stream():
            remaining = iter(batches)
        while True:
            with self.own_stream():
                if (batch := next(remaining, None)) is None:
                    return
            yield batch

    def _reading(self, loader: DataLoader[Any], batches: Iterable[Any]) -> DataLoader[Any]:
        """Return a loader like another for some batches of keys. Its workers may be persistent."""
        if loader not in self._loaders:
            names = OPTIONS + OPTIONS_OF_WORKERS * bool(loader.num_workers)
            options = {name: getattr(loader, name) for name in names}
            self._loaders[loader] = DataLoader(loader.dataset, batch_sampler=[], **options)
        own: Any = self._loaders[loader]
        own.batch_sampler[:] = batches
        return own


class _Keys:
    """A dataset whose items are their keys."""

    def __getitem__(self, key: object) -> object:
        return key
