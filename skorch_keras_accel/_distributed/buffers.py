"""Keeps buffers, such as batch-norm statistics, equal in all processes."""

from collections.abc import Sequence

import torch

from .._utils.devices import download
from .._utils.types import Tensors
from .group import Group

#: A buffer with up to this many values is checked after every step. A larger one is checked after
#: the first step of each pass, and then only for as long as the steps change it.
SMALL_BUFFER = 2**16


class Buffers:
    """Finds the buffers that a step has changed, and averages them. It serves for one pass."""

    def __init__(self, tensors: Sequence[torch.Tensor], group: Group) -> None:
        self.group = group
        self._watched = [tensor.detach() for tensor in tensors if not tensor.is_sparse]
        self._before_step: Tensors = []

    def remember(self) -> None:
        """Copy the buffers before a step."""
        self._before_step = [buffer.clone() for buffer in self._watched]

    def changes(self) -> list[int]:
        """Return 1 for each buffer that has changed since `remember`, and 0 for any other."""
        pairs = zip(self._watched, self._before_step, strict=True)
        flags = [(buffer != before).any() for buffer, before in pairs]
        return [int(flag) for flag in download(flags)]

    def average_changed(self, changed: Sequence[int], weight: float) -> None:
        """Set each buffer that any process has changed to the weighted mean over the processes.

        Integer buffers, such as counters, take the first process's value. Large buffers that no
        process has changed are not watched any longer.
        """
        floats = []
        integers = []
        still_watched = []
        for buffer, has_changed in zip(self._watched, changed, strict=True):
            if has_changed and buffer.is_floating_point():
                floats.append(buffer)
            elif has_changed:
                integers.append(buffer)
            if has_changed or buffer.numel() <= SMALL_BUFFER:
                still_watched.append(buffer)

        if floats:
            self._average(floats, weight)
        self.group.broadcast(integers)
        self._watched = still_watched

    def _average(self, buffers: Tensors, weight: float) -> None:
        flat = torch.cat([buffer.flatten().double() for buffer in download(buffers)])
        # A process of no weight must add zeros, even if its values are not finite.
        weighted = flat * weight if weight else flat.zero_()
        flat_mean = self.group.all_sum("the buffers", weighted)

        means = flat_mean.split([buffer.numel() for buffer in buffers])
        for buffer, mean in zip(buffers, means, strict=True):
            buffer.copy_(mean.view(buffer.shape).to(buffer.dtype))
