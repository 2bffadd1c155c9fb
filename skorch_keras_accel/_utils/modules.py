"""Tools for torch modules: their buffers, deep copies, and temporary attributes."""

from collections.abc import Hashable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch.nn.parameter import is_lazy


def buffer_holders(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return those of the modules and their submodules that have buffers of their own."""
    distinct = dict.fromkeys(submodule for module in modules for submodule in module.modules())
    return [module for module in distinct if _has_own_buffers(module)]


def _has_own_buffers(module: torch.nn.Module) -> bool:
    return next(module.buffers(recurse=False), None) is not None


def buffers_by_place(holders: Iterable[torch.nn.Module]) -> dict[Hashable, torch.Tensor]:
    """Return the buffers by module and name. Those keys stay valid if a buffer is replaced."""
    named = _own_buffers(holders)
    return {(holder, name): buffer for holder, name, buffer in named if not is_lazy(buffer)}


def _own_buffers(holders: Iterable[torch.nn.Module]) -> list[tuple[Any, str, torch.Tensor]]:
    buffers = []
    for holder in holders:
        for name, buffer in holder.named_buffers(recurse=False):
            buffers.append((holder, name, buffer))
    return buffers


@contextmanager
def scratch_buffers(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """Let modules work on copies of their buffers, and give them the originals back afterwards."""
    originals = _own_buffers(buffer_holders(modules))
    try:
        for holder, name, buffer in originals:
            setattr(holder, name, buffer if is_lazy(buffer) else buffer.clone())
        yield
    finally:
        for holder, name, buffer in originals:
            setattr(holder, name, buffer)


class ParameterHolder(torch.nn.Module):
    """A module that only holds parameters, for a wrapper that wants them in one module."""

    def __init__(self, params: Iterable[torch.Tensor]) -> None:
        super().__init__()
        self.params = torch.nn.ParameterList(params)

    def forward(self, value: torch.Tensor) -> torch.Tensor:
        return value


@contextmanager
def replaced(owner: object, **values: object) -> Iterator[None]:
    """In a block, give an object other attributes or methods, past its own `__setattr__`."""
    attributes = vars(owner)
    before = {name: attributes[name] for name in values if name in attributes}
    attributes.update(values)
    try:
        yield
    finally:
        for name in values:
            del attributes[name]
        attributes.update(before)


class DetachingCopies(torch.overrides.TorchFunctionMode):
    """Inside this block, `deepcopy` detaches a non-leaf tensor instead of raising an error."""

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **(kwargs or {}))
