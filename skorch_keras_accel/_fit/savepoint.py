"""`Savepoint`: a copy of some tensors, to check them against and to go back to."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import torch
from torch.optim import Optimizer

from .._compat.torch import tree_leaves, tree_map_only
from .._utils.tensors import local_part, total_norm

#: Returns tensors by name. It is called again after a step, which may have replaced or added some.
Finder = Callable[[], Mapping[Hashable, torch.Tensor]]


class Savepoint:
    """A copy of some tensors, and of the state of some torch optimizers, that can be restored.

    The copies of the tensors go to `device`, or else stay on the devices of their originals.
    """

    def __init__(
        self, find: Finder, optimizers: Sequence[Optimizer] = (), device: torch.device | None = None
    ) -> None:
        self._find = find
        self.values = {
            name: local_part(tensor).detach().to(device=device, copy=True)
            for name, tensor in find().items()
        }

        self._optimizer_states = []
        for optimizer in optimizers:
            # The `state` of a Keras optimizer is a plain dict, and holds nothing.
            if type(optimizer.state) is not dict:
                state = tree_map_only(torch.Tensor, torch.clone, dict(optimizer.state))
                self._optimizer_states.append((optimizer, state))

    def is_spoiled(self, *, counts_new: bool = True) -> bool:
        """Tell whether a value that was finite is no longer.

        With `counts_new`, a tensor that has been added or reshaped since must be finite too.
        """
        tensors = {name: local_part(tensor) for name, tensor in self._find().items()}
        optimizer_tensors = []
        for optimizer, _ in self._optimizer_states:
            optimizer_tensors += state_tensors(optimizer)

        if math.isfinite(total_norm([*tensors.values(), *optimizer_tensors])):
            return False

        # A norm that is not finite proves nothing, since some values may never have been finite.
        for name, tensor in tensors.items():
            saved = self.values.get(name)
            if saved is not None and saved.shape == tensor.shape:
                if has_diverged(before=saved, after=tensor):
                    return True
            elif counts_new and not tensor.isfinite().all():
                return True
        return not all(tensor.isfinite().all() for tensor in optimizer_tensors)

    def restore(self) -> None:
        """Put the values back. A tensor that is new gets zeros where it is not finite."""
        for name, tensor in self._find().items():
            target = local_part(tensor).detach()
            saved = self.values.get(name)
            if saved is not None and saved.shape == target.shape:
                target.copy_(saved)
            elif target.is_floating_point():
                target.nan_to_num_(nan=0.0, posinf=0.0, neginf=0.0)

        for optimizer, state in self._optimizer_states:
            optimizer.state.clear()
            optimizer.state.update(state)


def has_diverged(*, before: torch.Tensor, after: torch.Tensor) -> bool:
    """Tell whether a value that was finite is no longer. A mask may always have been infinite."""
    was_finite = before.isfinite().to(after.device)
    return bool((was_finite & ~after.isfinite()).any())


def state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the tensors in a torch optimizer's state, without scalars such as step counters."""
    leaves = tree_leaves(list(optimizer.state.values()))
    return [local_part(leaf) for leaf in leaves if isinstance(leaf, torch.Tensor) and leaf.ndim > 0]
