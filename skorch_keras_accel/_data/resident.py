"""Keeps arrays that are small enough on the device for a whole fit, and shuffles them there."""

from collections.abc import Callable, Iterator
from functools import cached_property
from operator import itemgetter

import numpy as np
import torch

from .._utils.devices import free_bytes, upload
from .arrays import leaves, map_arrays
from .datasets import Rows, take
from .loading import Batch, Order

#: The share of a device's free memory that one dataset may take. Training needs the rest.
MOST_MEMORY = 1 / 8


class Resident:
    """Some rows of a dataset, which are converted and sent to a device once."""

    def __init__(
        self,
        data: Rows,
        rows: np.ndarray | None,
        order: Order,
        convert: Callable[..., Batch],
        device: torch.device,
    ) -> None:
        self.data = data
        self.rows = np.arange(len(data)) if rows is None else rows
        self.order = order
        self.convert = convert
        self.device = device
        self._first_row = self._converted(self.rows[:1])

    def fits(self) -> bool:
        """Tell whether the device has room for all rows."""
        row_bytes = sum(tensor.nbytes for tensor in leaves(self._first_row))
        return 0 < row_bytes * len(self.rows) <= MOST_MEMORY * free_bytes(self.device)

    def blocks(self) -> Iterator[Batch]:
        """Yield the blocks of one epoch. They are copies, so a step may change them in place."""
        positions = self.order.draw()
        position_blocks = self.order.cut(upload(positions, self.device))
        # The user's own labels stay on the host, so they are taken by their rows in the data.
        row_blocks = self.order.cut(self.rows[positions.numpy()])

        for block_positions, block_rows in zip(position_blocks, row_blocks, strict=True):
            x, target, weight = map_arrays(itemgetter(block_positions), self._tensors)
            yield Batch(x, take(self.data.y, block_rows), target=target, weight=weight)

    @cached_property
    def _tensors(self) -> list[object]:
        """The result of `_converted` for all rows."""
        n_rows = len(self.rows)
        tensors = map_arrays(lambda row: row.new_empty(n_rows, *row.shape[1:]), self._first_row)

        # The tensors are filled block by block, so that the host needs no second copy of the data.
        start = 0
        for rows in self.order.cut(self.rows):
            stop = start + len(rows)
            for whole, part in zip(leaves(tensors), leaves(self._converted(rows)), strict=True):
                whole[start:stop] = part
            start = stop
        return tensors

    def _converted(self, rows: np.ndarray) -> list[object]:
        """Return the features, the encoded targets and the weights of some rows, on the device."""
        batch = self.convert(*self.data.block(rows))
        return [batch[0], batch.target, batch.weight]
