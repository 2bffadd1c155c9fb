"""Loads batches from arrays without a `DataLoader`, which would fetch them row by row.

Rows are gathered and converted to tensors in blocks. A block is several consecutive batches.
"""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from operator import itemgetter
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
#: A fit on a GPU has larger blocks, because the host waits for the GPU after each block.
DEVICE_BLOCK_VALUES = 2**24


class Batch(tuple[Any, Any]):
    """`(x, y)` as skorch's callbacks expect it, with y in the user's own labels.

    What the loss needs is kept in attributes: `target` is the encoded y, and `weight` holds the
    sample weights. `measured` tells whether the metrics have seen the batch, since an optimizer's
    closure may run it several times.

    `replacements` are the batches that an override has passed on in this one's step so far. After
    the step, `rows_of_output` is set if the output that it has returned belongs to other rows.
    `before_edits` is a copy, from which `edits.py` tells what the user's code has changed in place.
    """

    target: Any
    weight: torch.Tensor | None
    measured = False
    replacements: tuple["Replacement", ...] = ()
    rows_of_output: "Batch | None" = None
    before_edits: "Batch | None" = None

    def __new__(
        cls, x: object, y: object, target: object = None, weight: torch.Tensor | None = None
    ) -> Self:
        batch = super().__new__(cls, (x, y))
        batch.target = target
        batch.weight = weight
        return batch

    def __getnewargs__(self) -> tuple[Any, ...]:
        return tuple(self)

    def add_replacement(self, rows: "Batch") -> "Replacement":
        """Note that some rows are computed in this batch's step."""
        replacement = Replacement(rows[0], rows[1], rows.target, rows.weight)
        self.replacements += (replacement,)
        return replacement

    def rows(self, start: int, stop: int | None) -> "Batch":
        """Return a batch of views of some consecutive rows."""
        x, y, target, weight = map_arrays(
            lambda array: array[start:stop], [self[0], self[1], self.target, self.weight]
        )
        part = Batch(x, y, target, weight)
        if self.before_edits is not None:
            part.before_edits = self.before_edits.rows(start, stop)
        return part

    def split(self, size: int) -> Iterator["Batch"]:
        """Cut a block into batches of `size` rows. The last one may have fewer."""
        x, y = self
        n_rows = len(leaves(x)[0])
        if n_rows <= size:
            return iter([self])

        xs = _split(x, size, n_rows)
        ys = _split(y, size, n_rows)
        targets = _split(self.target, size, n_rows)
        weights = _split(self.weight, size, n_rows)
        return map(Batch, xs, ys, targets, weights)


class Replacement(Batch):
    """A batch that an override has passed to `super()` in place of the loop's.

    `y_pred` is what the override got back. `output` is the model's own output, with its mask.
    """

    measured = True  # The metrics wait to see which output the override returns.
    y_pred: Any = None
    output: Any = None


def _split(data: object, size: int, n_rows: int) -> Iterable[Any]:
    if isinstance(data, torch.Tensor):
        return data.split(size)
    slices = (slice(start, start + size) for start in range(0, n_rows, size))
    return (map_arrays(itemgetter(rows), data) for rows in slices)


def _cut(rows: Any, size: int) -> list[Any]:
    return [rows[start : start + size] for start in range(0, len(rows), size)]


@dataclass(frozen=True)
class Order:
    """The order in which an epoch takes rows, in blocks of whole batches."""

    n_rows: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    batches_per_block: int

    @property
    def n_taken(self) -> int:
        """The number of rows that an epoch takes."""
        n_dropped = self.n_rows % self.batch_size if self.drop_last else 0
        return self.n_rows - n_dropped

    @property
    def is_one_block(self) -> bool:
        return 0 < self.n_rows <= self.batch_size * self.batches_per_block

    def draw(self, generator: torch.Generator | None = None) -> torch.Tensor:
        """Return the positions of one epoch's rows."""
        if not self.shuffle:
            return torch.arange(self.n_taken)
        return torch.randperm(self.n_rows, generator=generator)[: self.n_taken]

    def cut(self, order: Any) -> list[Any]:
        """Cut a sequence of rows into blocks."""
        return _cut(order, self.batch_size * self.batches_per_block)


def batches_per_block(data: Rows, batch_size: int, added_width: int, on_device: bool) -> int:
    """Return how many batches make up a block.

    `added_width` is how many further values the caller will hold for each row of a block.
    """
    data_width = sum(math.prod(array.shape[1:]) for array in leaves([data.X, data.y]))
    batch_values = batch_size * (data_width + added_width)
    block_values = DEVICE_BLOCK_VALUES if on_device else BLOCK_VALUES
    return max(1, block_values // batch_values)


def _epoch_rows(rows: np.ndarray | None, order: Order) -> np.ndarray:
    """Return the chosen rows, or all if `rows` is None, in the order of a new epoch."""
    positions = order.draw().numpy()
    return positions if rows is None else rows[positions]


def blocks(data: Rows, rows: np.ndarray | None, order: Order, on_device: bool) -> Iterator[Block]:
    """Return an epoch's blocks of the chosen rows. For a device, a thread gathers the next one."""
    row_blocks = order.cut(_epoch_rows(rows, order))
    if on_device and len(row_blocks) > 1:
        return ahead(data.block, row_blocks, n_threads=1, max_ahead=1)
    return map(data.block, row_blocks)


def own_batches(
    data: Rows,
    rows: np.ndarray | None,
    order: Order,
    convert: Callable[..., Batch],
    sharder: BatchSharder,
) -> Iterator[Batch]:
    """Yield this process's rows of each batch. They too are gathered a block at a time."""
    epoch_rows = _epoch_rows(rows, order)
    sharder.check_order(zlib.crc32(epoch_rows.data))

    for block_rows in order.cut(epoch_rows):
        counts_by_batch = []
        own_rows_by_batch = []
        for batch_rows in _cut(block_rows, order.batch_size):
            counts, own_rows = sharder.own_rows(batch_rows)
            counts_by_batch.append(counts)
            own_rows_by_batch.append(own_rows)

        block = convert(*data.block(np.concatenate(own_rows_by_batch)))
        sizes = [len(own_rows) for own_rows in own_rows_by_batch]
        yield from sharder.counted(counts_by_batch, _batches_of_sizes(block, sizes))


def _batches_of_sizes(block: Batch, sizes: list[int]) -> Iterator[Batch]:
    start = 0
    for size in sizes:
        yield block.rows(start, start + size)
        start += size


def joined(outputs: Iterable[torch.Tensor]) -> Iterator[torch.Tensor]:
    """Join the outputs of consecutive batches into blocks."""
    group: list[torch.Tensor] = []
    n_values = 0
    for output in outputs:
        if n_values >= BLOCK_VALUES:
            yield torch.cat(group)
            group = []
            n_values = 0
        group.append(output)
        n_values += output.numel()
    yield torch.cat(group)


@dataclass(frozen=True, eq=False, repr=False)
class InMemoryRows:
    """The rows of a small dataset, and the order in which an epoch takes them."""

    data: Rows
    rows: np.ndarray | None
    order: Order
    convert: Callable[..., Batch]

    def read(self) -> Batch:
        """Return all the rows as one batch, unshuffled."""
        rows = np.arange(len(self.data)) if self.rows is None else self.rows
        return self.convert(*self.data.block(rows))


@dataclass(eq=False, repr=False)
class Loader:
    """Yields the batches of one epoch, anew on each iteration.

    Attributes
    ----------
    blocks
        Yields the converted blocks of an epoch.
    count
        Returns the number of batches.
    batch_size
        The size of the batches that each block is cut into. With None, a block is one batch.
    parts
        Yields only this process's rows of the batches.
    in_memory
        The rows, if they are in arrays and an epoch is one block.
    """

    blocks: Callable[[], Iterable[Batch]]
    count: Callable[[], int]
    batch_size: int | None = None
    parts: Callable[[BatchSharder], Iterable[Batch]] | None = None
    in_memory: InMemoryRows | None = None

    def sharded(self, sharder: BatchSharder) -> Iterable[Batch]:
        """Return this process's rows of the batches, or whole batches if there is no `parts`."""
        return self if self.parts is None else self.parts(sharder)

    def __iter__(self) -> Iterator[Batch]:
        for block in self.blocks():
            if self.batch_size is None:
                yield block
            else:
                yield from block.split(self.batch_size)

    def __len__(self) -> int:
        return self.count()


def to_tensor(
    array: np.ndarray, float_dtype: DTypeLike, device: torch.device, as_float: bool = False
) -> torch.Tensor:
    """Convert numbers to a dense tensor. Integers, such as token ids, stay integers."""
    dtype = array.dtype.newbyteorder("=")  # Torch takes only the machine's own byte order.
    if as_float or dtype.kind not in "iu":
        dtype = np.dtype(float_dtype)
    elif dtype.kind == "u" and dtype.itemsize > 1:
        # Few torch operators take unsigned integers that are wider than a byte.
        dtype = np.dtype(np.int64)
        array = as_integers(array, dtype, "An array of the data")

    array = np.asarray(array, dtype, order="C")
    if not array.flags.writeable:  # Torch has no read-only tensors.
        array = array.copy()
    return upload(torch.from_numpy(array), device)
