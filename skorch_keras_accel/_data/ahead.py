"""Reading data ahead of the step that needs it."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any

import keras
from torch.utils.data import DataLoader

from .._utils.types import T


def ahead(read: Callable[[Any], T], keys: Iterable[Any], threads: int, most: int) -> Iterator[T]:
    """Like `map`, but threads work on up to `most` further results while the caller uses one."""
    pool, pending = ThreadPoolExecutor(threads), deque[Future[T]]()
    try:
        for key in keys:
            pending.append(pool.submit(read, key))
            if len(pending) > most:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


def read_batches(source: keras.utils.PyDataset, order: Iterable[int]) -> Iterable[Any]:
    """Return a PyDataset's batches in some order, read by the threads or processes it asks for."""
    workers, most = source.workers, source.max_queue_size
    if workers > 0 and source.use_multiprocessing:
        options = {"num_workers": workers, "prefetch_factor": max(1, most // workers)}
        return DataLoader(source, None, sampler=order, collate_fn=_unchanged, **options)
    if workers > 1:
        return ahead(source.__getitem__, order, workers, most)
    return map(source.__getitem__, order)


def _unchanged(batch: T) -> T:
    return batch
