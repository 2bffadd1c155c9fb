"""Copies of a net's tensors, to go back to if a step leaves one of them not finite."""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import torch

from ._compat.torch import foreach_norm, tree_leaves, tree_map_only

#: Returns tensors by name. It is asked again after a step, which may have replaced or added some.
Finder = Callable[[], Mapping[Hashable, torch.Tensor]]


class Savepoint:
    """The values of some tensors, and the state of some torch optimizers, at one moment."""

    def __init__(
        self,
        find: Finder,
        optimizers: Sequence[torch.optim.Optimizer] = (),
        device: torch.device | None = None,
    ) -> None:
        def copy(tensor: torch.Tensor) -> torch.Tensor:
            return tensor.detach().to(device=device, copy=True)

        self._find = find
        self.values = {name: copy(local_part(each)) for name, each in find().items()}
        self._states = [
            (each, tree_map_only(torch.Tensor, torch.clone, dict(each.state)))
            for each in optimizers
            if type(each.state) is not dict  # A Keras optimizer keeps none here.
        ]

    def is_spoiled(self, counts_new: bool = True) -> bool:
        """Tell whether a value that was finite, or that did not exist yet, is now not finite."""
        now = {name: local_part(each) for name, each in self._find().items()}
        slots = [each for optimizer, _ in self._states for each in state_tensors(optimizer)]
        if math.isfinite(total_norm([*now.values(), *slots])):
            return False
        for name, tensor in now.items():  # A mask, for one, may have been infinite all along.
            before = self.values.get(name)
            if before is None or before.shape != tensor.shape:
                if counts_new and not tensor.isfinite().all():
                    return True
            elif (before.isfinite().to(tensor.device) & ~tensor.isfinite()).any():
                return True
        return not all(each.isfinite().all() for each in slots)

    def restore(self) -> None:
        """Put the values back. A tensor that is new gets zeros where it is not finite."""
        for name, tensor in self._find().items():
            target, before = local_part(tensor).detach(), self.values.get(name)
            if before is not None and before.shape == target.shape:
                target.copy_(before)
            elif target.is_floating_point():
                target.nan_to_num_(0.0, 0.0, 0.0)
        for optimizer, state in self._states:
            optimizer.state.clear()
            optimizer.state.update(state)


def local_part(tensor: Any) -> torch.Tensor:
    """Return the dense values that this process has of a tensor, which may be sharded or sparse."""
    if hasattr(tensor, "to_local"):
        return tensor.detach().to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def state_tensors(optimizer: torch.optim.Optimizer) -> list[torch.Tensor]:
    """Return what a torch optimizer keeps for its parameters, less counters and other numbers."""
    found = tree_leaves(list(optimizer.state.values()))
    return [local_part(each) for each in found if isinstance(each, torch.Tensor) and each.ndim]


def total_norm(tensors: Iterable[torch.Tensor]) -> float:
    """Return the sum of the tensors' norms, reading back one number from each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point() or tensor.is_complex():
            by_device.setdefault(tensor.device, []).append(tensor)
    with torch.no_grad():
        return sum(torch.stack(foreach_norm(each)).sum().item() for each in by_device.values())
