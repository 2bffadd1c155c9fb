"""The fused updates of many nets, with one kernel call for all that have the same settings.

The kernels get each net's variables as separate tensors. One flat tensor would round differently,
and training at a high learning rate soon turns that into another result.
"""

import copy
from collections.abc import Hashable, Iterable, Sequence

import torch

from .._compat import keras as keras_compat
from .._compat import torch as torch_compat
from .fused import FusedUpdate, Tensors

SETTINGS = ("beta_1", "beta_2", "epsilon", "rho", "momentum", "nesterov", "weight_decay")


def is_joinable(fused: FusedUpdate | None) -> bool:
    """Tell whether an update is nothing but its kernel, at a learning rate that stays."""
    if fused is None:
        return False
    optimizer = fused.optimizer
    clips = optimizer.clipnorm or optimizer.clipvalue or optimizer.global_clipnorm
    constrains = any(variable.constraint is not None for variable in fused.variables)
    return not (clips or constrains or callable(keras_compat.learning_rate_source(optimizer)))


class StackedUpdate:
    """Updates stacked copies of the nets' weights, and copies of their optimizers' state."""

    def __init__(self, members: Sequence[FusedUpdate], weights: Tensors) -> None:
        self.members, self.steps = members, 0
        self.gradients = [torch.empty_like(each) for each in weights]
        self.slots = [
            {name: [each.clone() for each in slot] for name, slot in member.slots.items()}
            for member in members
        ]
        groups: dict[Hashable, list[int]] = {}
        for index, member in enumerate(members):
            settings = [getattr(member.optimizer, name, None) for name in SETTINGS]
            key = member.rate(), member.count(), member.kernel, *member.slots, *settings
            groups.setdefault(key, []).append(index)
        params, gradients = _by_net(weights), _by_net(self.gradients)
        self.groups = []
        for indices in groups.values():
            first, joint = members[indices[0]], copy.copy(members[indices[0]])
            joint.variables = []
            joint.params = _joined(params[i] for i in indices)
            joint.decays = [flag for i in indices for flag in members[i].decays]
            joint.slots = {
                name: _joined(self.slots[i][name] for i in indices) for name in first.slots
            }
            shared = _joined(gradients[i] for i in indices)
            self.groups.append((joint, shared, first.rate(), first.count()))

    def __call__(self, gradients: Tensors) -> None:
        torch_compat.foreach_copy_(self.gradients, gradients)
        self.steps += 1
        for joint, shared, rate, count in self.groups:
            joint.apply(shared, rate, count + self.steps)

    def write_back(self, chosen: Sequence[int]) -> None:
        """Give some of the nets their optimizers' new state."""
        for index in chosen:
            member = self.members[index]
            for name, slot in self.slots[index].items():
                torch_compat.foreach_copy_(member.slots[name], slot)
            member.advance(self.steps)


def _by_net(stacks: Tensors) -> list[Sequence[torch.Tensor]]:
    return list(zip(*(each.unbind() for each in stacks), strict=True))


def _joined(lists: Iterable[Sequence[torch.Tensor]]) -> Tensors:
    return [tensor for tensors in lists for tensor in tensors]
