"""Reading data ahead of the step that needs it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
from torch.utils.data import DataLoader

from .._utils.types import T


def ahead(
    read: Callable[[Any], T], keys: Iterable[Any], *, n_threads: int, max_ahead: int
) -> Iterator[T]:
    """Like `map`, but threads prefetch up to `max_ahead` results while the caller uses one."""
    pool = ThreadPoolExecutor(n_threads)
    pending: deque[Future[T]] = deque()
    try:
        for key in keys:
            pending.append(pool.submit(read, key))
            if len(pending) > max_ahead:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_batches(source: keras.utils.PyDataset, order: Iterable[int]) -> Iterable[Any]:
    """Return a PyDataset's batches in some order, read by the threads or processes it asks for."""
    n_workers = source.workers
    queue_size = source.max_queue_size
    if n_workers > 0 and source.use_multiprocessing:
        return DataLoader(
            source,
            batch_size=None,
            sampler=order,
            collate_fn=_unchanged,
            num_workers=n_workers,
            prefetch_factor=max(1, queue_size // n_workers),
        )
    if n_workers > 1:
        return ahead(source.__getitem__, order, n_threads=n_workers, max_ahead=queue_size)
    return map(source.__getitem__, order)


def _unchanged(batch: T) -> T:
    return batch
