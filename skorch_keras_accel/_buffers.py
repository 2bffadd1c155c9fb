"""The buffers of torch modules, such as batch-norm statistics, which a forward pass may change."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager

import torch
from torch.nn.parameter import is_lazy


def buffer_holders(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return those of the modules and their submodules that have buffers of their own."""
    found = dict.fromkeys(each for module in modules for each in module.modules())
    return [each for each in found if next(each.buffers(recurse=False), None) is not None]


def buffers_by_place(holders: Iterable[torch.nn.Module]) -> dict[Hashable, torch.Tensor]:
    """Return each buffer under its module and name, which outlast the tensor if it is replaced."""
    return {
        (holder, name): buffer
        for holder in holders
        for name, buffer in holder.named_buffers(recurse=False)
        if not is_lazy(buffer)
    }


@contextmanager
def scratch_buffers(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Let modules work on copies of their buffers, and give them the originals back afterwards."""
    holders = buffer_holders(modules)
    originals = [(each, *named) for each in holders for named in each.named_buffers(recurse=False)]
    try:
        for holder, name, buffer in originals:
            setattr(holder, name, buffer if is_lazy(buffer) else buffer.clone())
        yield
    finally:
        for holder, name, buffer in originals:
            setattr(holder, name, buffer)
