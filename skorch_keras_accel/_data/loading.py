"""Whole-batch loading: rows are gathered and converted many batches at a time."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import accumulate, pairwise, starmap
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike

from .._utils.devices import upload
from .ahead import ahead
from .arrays import leaves, map_arrays
from .datasets import BatchSharder, Block, Rows
from .integers import as_integers

#: Values per block: enough to spread the cost of a conversion, yet little extra memory.
BLOCK_VALUES = 2**19
#: The same for a fit on a GPU, whose host waits for it after each block.
DEVICE_BLOCK_VALUES = 2**24


class Batch(tuple[Any, Any]):
    """`(x, y)` as skorch's callbacks expect it, with y in the user's own labels.

    What the loss needs is kept in attributes: `target` is the encoded y, and `weight` holds the
    sample weights. `measured` tells whether the metrics have seen the batch, since an optimizer's
    closure may run it several times.
    """

    target: Any
    weight: torch.Tensor | None
    measured = False

    def __new__(
        cls, x: object, y: object, target: object = None, weight: torch.Tensor | None = None
    ) -> Self:
        batch = super().__new__(cls, (x, y))
        batch.target, batch.weight = target, weight
        return batch

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def rows(self, start: int, stop: int | None) -> "Batch":
        parts = [*self, self.target, self.weight]
        return Batch(*map_arrays(lambda array: array[start:stop], parts))

    def split(self, size: int) -> Iterator["Batch"]:
        n_rows = len(leaves(self[0])[0])
        if n_rows <= size:
            return iter([self])
        columns = (_split(part, size, n_rows) for part in (*self, self.target, self.weight))
        return map(Batch, *columns)


def _split(data: object, size: int, n_rows: int) -> Iterable[Any]:
    if isinstance(data, torch.Tensor):
        return data.split(size)
    windows = (slice(start, start + size) for start in range(0, n_rows, size))
    return (map_arrays(lambda array, rows=rows: array[rows], data) for rows in windows)


@dataclass(frozen=True)
class Order:
    """The order in which an epoch takes rows, in blocks of whole batches."""

    n_rows: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    batches_per_block: int

    def draw(self) -> torch.Tensor:
        """Return the positions of one epoch's rows."""
        order = torch.randperm(self.n_rows) if self.shuffle else torch.arange(self.n_rows)
        return order[: self.n_rows - self.n_rows % self.batch_size * self.drop_last]

    def cut(self, order: Any) -> list[Any]:
        size = self.batch_size * self.batches_per_block
        return [order[start : start + size] for start in range(0, len(order), size)]


def batches_per_block(data: Rows, batch_size: int, added_width: int, on_device: bool) -> int:
    """`added_width` is how many further values the caller will hold for each row of a block."""
    width = added_width + sum(math.prod(array.shape[1:]) for array in leaves([data.X, data.y]))
    return max(1, (DEVICE_BLOCK_VALUES if on_device else BLOCK_VALUES) // (batch_size * width))


def blocks(data: Rows, rows: np.ndarray | None, order: Order, on_device: bool) -> Iterator[Block]:
    """Return an epoch's blocks of the chosen rows. For a device, a thread gathers the next one."""
    positions = order.draw().numpy()
    parts = order.cut(positions if rows is None else rows[positions])
    return ahead(data.block, parts, 1, 1) if on_device and parts[1:] else map(data.block, parts)


def own_batches(
    data: Rows,
    rows: np.ndarray | None,
    order: Order,
    convert: Callable[..., Batch],
    sharder: BatchSharder,
) -> Iterator[Batch]:
    """Yield this process's rows of each batch. They too are gathered a block at a time."""
    positions, size = order.draw().numpy(), order.batch_size
    chosen = positions if rows is None else rows[positions]
    sharder.check_order(zlib.crc32(chosen.data))
    for block in order.cut(chosen):
        batches = (block[start : start + size] for start in range(0, len(block), size))
        counts, own = zip(*map(sharder.own_rows, batches), strict=True)
        converted = convert(*data.block(np.concatenate(own)))
        ends = pairwise(accumulate(map(len, own), initial=0))
        yield from sharder.counted(counts, starmap(converted.rows, ends))


def joined(outputs: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Join the outputs of consecutive batches into blocks."""
    group: list[torch.Tensor] = []
    size = 0
    for output in outputs:
        if size >= BLOCK_VALUES:
            yield torch.cat(group)
            group, size = [], 0
        group.append(output)
        size += output.numel()
    yield torch.cat(group)


@dataclass(eq=False, repr=False)
class Loader:
    """Yields the batches of one epoch, anew on each iteration.

    `blocks` yields converted blocks, and `count` returns the number of batches. With a
    `batch_size`, each block is cut into batches of that size. Without, it is one batch. `parts`
    yields only this process's rows of the batches.
    """

    blocks: Callable[[], Iterable[Batch]]
    count: Callable[[], int]
    batch_size: int | None = None
    parts: Callable[[BatchSharder], Iterable[Batch]] | None = None

    def sharded(self, sharder: BatchSharder) -> Iterable[Batch]:
        return self if self.parts is None else self.parts(sharder)

    def __iter__(self) -> Iterator[Batch]:
        for block in self.blocks():
            yield from [block] if self.batch_size is None else block.split(self.batch_size)

    def __len__(self) -> int:
        return self.count()


def to_tensor(
    array: np.ndarray, float_dtype: DTypeLike, device: torch.device, as_float: bool = False
) -> torch.Tensor:
    """Convert numbers to a dense tensor. Integers, such as token ids, stay integers."""
    dtype = array.dtype.newbyteorder("=")
    if as_float or dtype.kind not in "iu":
        dtype = np.dtype(float_dtype)
    elif dtype.kind == "u" and dtype.itemsize > 1:  # Few torch operators take these.
        array = as_integers(array, dtype := np.dtype(np.int64), "An array of the data")
    array = np.asarray(array, dtype, "C")
    return upload(torch.from_numpy(array if array.flags.writeable else array.copy()), device)
