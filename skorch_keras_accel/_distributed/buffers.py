"""Keeps buffers, such as batch-norm statistics, equal in all processes."""

from collections.abc import Sequence
from itertools import compress

import torch

from .._utils.devices import download
from .group import Group

#: Buffers up to this size are checked for changes after every step, larger ones once per epoch.
SMALL = 2**16


class Buffers:
    """The buffers of a model, for the length of one pass."""

    def __init__(self, tensors: Sequence[torch.Tensor], group: Group) -> None:
        self.watched, self.group = [each.detach() for each in tensors if not each.is_sparse], group
        self.before: list[torch.Tensor] = []

    def remember(self) -> None:
        """Copy the buffers before a step."""
        self.before = [each.clone() for each in self.watched]

    def changes(self) -> list[int]:
        """Tell for each buffer whether it has changed since `remember`."""
        pairs = zip(self.watched, self.before, strict=True)
        return [int(each) for each in download([(now != old).any() for now, old in pairs])]

    def settle(self, changed: Sequence[int], weight: float) -> None:
        """Set each buffer that any process has changed to the weighted mean of all.

        Integer buffers, such as counters, take the first process's value. Large buffers that no
        process has changed are not watched any longer.
        """
        chosen = list(compress(self.watched, changed))
        floats = [each for each in chosen if each.is_floating_point()]
        if floats:
            flat = torch.cat([each.flatten().double() for each in download(floats)])
            total = self.group.summed("the buffers", flat * weight if weight else flat.zero_())
            for buffer, mean in zip(floats, total.split([b.numel() for b in floats]), strict=True):
                buffer.copy_(mean.view(buffer.shape).to(buffer.dtype))
        self.group.broadcast(each for each in chosen if not each.is_floating_point())
        pairs = zip(self.watched, changed, strict=True)
        self.watched = [each for each, has_changed in pairs if has_changed or each.numel() <= SMALL]
