"""Undoes what code has done to torch modules.

A constructor may change a module that it is given, as `backbone.fc = Linear(...)` does. Calling it
a second time must not change the model that is being trained.
"""

from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch


def is_ordinary(value: Any) -> bool:
    """Tell whether a value is a dense tensor with plain values of its own."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter) or value.layout is not torch.strided:
        return False
    return not (value.is_meta or value.is_quantized) and value.numel() > 0


@contextmanager
def preserved(modules: Iterable[torch.nn.Module]) -> Iterator[None]:
    """After a block, give modules their attributes, submodules and weights back."""
    layers = {layer for module in modules for layer in module.modules()}
    tensors = set()
    with ExitStack() as undo:
        for layer in layers:
            tensors |= {*layer.parameters(recurse=False), *layer.buffers(recurse=False)}
            # torch keeps submodules, weights and hooks in dicts among the attributes.
            for entries in [vars(layer), *vars(layer).values()]:
                if isinstance(entries, dict):
                    undo.callback(_restore_entries, entries, dict(entries))

        for tensor in filter(is_ordinary, tensors):
            values = tensor.detach().to("cpu", copy=True)
            undo.callback(_restore_tensor, tensor, tensor.data, values, tensor.requires_grad)
        yield


def _restore_entries(entries: dict[Any, Any], saved: dict[Any, Any]) -> None:
    # A dict that is unchanged is left alone, since it may be of a class that refuses changes.
    has_same_keys = list(entries) == list(saved)
    if not has_same_keys or any(entries[key] is not saved[key] for key in saved):
        entries.clear()
        entries.update(saved)


def _restore_tensor(
    tensor: torch.Tensor, memory: torch.Tensor, values: torch.Tensor, requires_grad: bool
) -> None:
    if not torch.equal(memory.cpu(), values):  # The memory may be mapped for reading alone.
        memory.copy_(values)
    tensor.data = memory
    if tensor.is_leaf:
        tensor.requires_grad_(requires_grad)
