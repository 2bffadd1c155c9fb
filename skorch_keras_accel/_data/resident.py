"""Arrays that fit stay on the device for a whole fit, and are shuffled there."""

from collections.abc import Callable, Iterator
from functools import cached_property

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
        self.data, self.order, self.convert, self.device = data, order, convert, device
        self.rows = np.arange(len(data)) if rows is None else rows
        self._first_row = self._converted(self.rows[:1])

    def fits(self) -> bool:
        row_bytes = sum(each.nbytes for each in leaves(self._first_row))
        return 0 < row_bytes * len(self.rows) <= MOST_MEMORY * free_bytes(self.device)

    def blocks(self) -> Iterator[Batch]:
        """Yield the blocks of one epoch. They are copies, so a step may change them in place."""
        order, cut = self.order.draw(), self.order.cut
        on_device = upload(order, self.device)
        for rows, index in zip(cut(self.rows[order.numpy()]), cut(on_device), strict=True):
            x, target, weight = map_arrays(lambda each, index=index: each[index], self._tensors)
            yield Batch(x, take(self.data.y, rows), target, weight)

    @cached_property
    def _tensors(self) -> list[object]:
        """All rows, filled in block by block so that the host needs no second copy."""
        count, cut = len(self.rows), self.order.cut
        whole = map_arrays(lambda row: row.new_empty(count, *row.shape[1:]), self._first_row)
        for rows, span in zip(cut(self.rows), cut(range(count)), strict=True):
            for target, part in zip(leaves(whole), leaves(self._converted(rows)), strict=True):
                target[span.start : span.stop] = part
        return whole

    def _converted(self, rows: np.ndarray) -> list[object]:
        batch = self.convert(*self.data.block(rows))
        return [batch[0], batch.target, batch.weight]
