"""Whole-batch loading: rows are gathered and converted many batches at a time."""

import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from itertools import starmap
from typing import Any, Self

import numpy as np
import torch
from numpy.typing import DTypeLike

from .arrays import leaves, map_arrays
from .datasets import Block, Rows
from .integers import as_integers

#: Values per block: enough to spread the cost of a conversion, yet little extra memory.
BLOCK_VALUES = 2**19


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


def blocks(
    data: Rows,
    rows: np.ndarray | None,
    batch_size: int,
    shuffle: bool,
    drop_last: bool,
    added_width: int,
) -> Iterator[Block]:
    """Yield the chosen rows in blocks of whole batches.

    `added_width` is how many further values the caller will hold for each row of a block.
    """
    order = np.arange(len(data)) if rows is None else rows
    if shuffle:
        order = order[torch.randperm(len(order)).numpy()]
    if drop_last:
        order = order[: len(order) - len(order) % batch_size]
    width = added_width + sum(math.prod(array.shape[1:]) for array in leaves([data.X, data.y]))
    size = batch_size * max(1, BLOCK_VALUES // (batch_size * width))
    for start in range(0, len(order), size):
        yield data.block(order[start : start + size])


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

    `read` yields blocks of arrays, `convert` makes a `Batch` of each, and `count` returns the
    number of batches. With a `batch_size`, each block is cut into batches of that size.
    """

    read: Callable[[], Iterable[Block]]
    convert: Callable[..., Batch]
    count: Callable[[], int]
    batch_size: int | None = None

    def __iter__(self) -> Iterator[Batch]:
        for block in self.blocks():
            yield from [block] if self.batch_size is None else block.split(self.batch_size)

    def blocks(self) -> Iterator[Batch]:
        """Yield the converted blocks uncut. With a `batch_size`, each holds many batches."""
        return starmap(self.convert, self.read())

    def __len__(self) -> int:
        return self.count()


def to_tensor(
    array: np.ndarray, float_dtype: DTypeLike, device: torch.device | str, as_float: bool = False
) -> torch.Tensor:
    """Convert numbers to a dense tensor. Integers, such as token ids, stay integers."""
    dtype = array.dtype.newbyteorder("=")
    if as_float or dtype.kind not in "iu":
        dtype = np.dtype(float_dtype)
    elif dtype.kind == "u" and dtype.itemsize > 1:  # Few torch operators take these.
        array = as_integers(array, dtype := np.dtype(np.int64), "An array of the data")
    array = np.asarray(array, dtype, "C")
    return torch.from_numpy(array if array.flags.writeable else array.copy()).to(device)
