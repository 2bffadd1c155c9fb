"""The fused updates of many nets, with one kernel call for all that have the same settings."""

from collections.abc import Hashable, Iterable, Sequence
from itertools import compress, groupby

import torch

from ..._compat.torch import foreach_copy_
from ..._keras.fused import FusedUpdate
from ..._keras.update_rules import Operands
from ..._utils.types import Tensors

#: The most values that a CPU kernel processes in one SIMD vector.
SIMD_WIDTH = 32


def update_key(update: FusedUpdate) -> Hashable:
    """Return what the updates of several nets must agree on to share a kernel call."""
    assert update.rule is not None
    return (
        type(update.rule),
        update.rule.hyperparameters(),
        update.rate(),
        update.count(),
        update.optimizer.weight_decay,
        tuple(update.decays),
    )


class StackedUpdate:
    """Updates stacked copies of the nets' weights, and copies of their optimizers' state.

    `updates` has the update of each net, in the order of the rows of `weights`. Only neighbours
    with an equal `update_key` share a kernel call.
    """

    def __init__(self, updates: Sequence[FusedUpdate], weights: Tensors) -> None:
        self.n_steps = 0
        # Each step's gradients are copied here, so that the groups can keep views of their rows.
        self.gradients = [torch.empty_like(stack) for stack in weights]

        self.groups: list[_UpdateGroup] = []
        start = 0
        for _, neighbours in groupby(updates, update_key):
            group_updates = list(neighbours)
            end = start + len(group_updates)
            group = _UpdateGroup(
                group_updates,
                weights=[stack[start:end] for stack in weights],
                gradients=[stack[start:end] for stack in self.gradients],
            )
            self.groups.append(group)
            start = end

    def __call__(self, gradients: Tensors) -> None:
        foreach_copy_(self.gradients, gradients)
        self.n_steps += 1
        for group in self.groups:
            group.apply(self.n_steps)

    def write_back(self) -> None:
        """Give the nets' optimizers their new state."""
        for group in self.groups:
            group.write_back(self.n_steps)


class _UpdateGroup:
    """The update of the rows of a stack whose nets have an equal `update_key`.

    Attributes
    ----------
    state
        Stacked copies of the optimizers' state: for each kind of state, a stack for each weight.
    """

    def __init__(self, updates: list[FusedUpdate], *, weights: Tensors, gradients: Tensors) -> None:
        first = updates[0]
        assert first.rule is not None
        self.updates = updates
        self.rule = first.rule
        self.rate = first.rate()
        self.count_before = first.count()

        self.states_of_nets = [update.operands().state for update in updates]
        self.state: list[Tensors] = []
        for slot in range(len(self.rule.slot_names())):
            self.state.append(stack_across_nets([state[slot] for state in self.states_of_nets]))

        decaying = compress(weights, first.decays) if first.optimizer.weight_decay else ()
        self.gradients = _split_for_rounding(gradients)
        self.operands = Operands(
            weights=_split_for_rounding(weights),
            decaying=_split_for_rounding(decaying),
            state=[_split_for_rounding(stacks) for stacks in self.state],
        )

    def apply(self, step: int) -> None:
        """Make an update. `step` is its number since the stack was made, from 1."""
        count = self.count_before + step
        self.rule.apply(self.operands, self.gradients, rate=self.rate, count=count)

    def write_back(self, n_steps: int) -> None:
        for slot, stacks in enumerate(self.state):
            rows_of_stacks = [stack.unbind() for stack in stacks]
            for net, state in enumerate(self.states_of_nets):
                foreach_copy_(state[slot], [rows[net] for rows in rows_of_stacks])
        for update in self.updates:
            update.advance(n_steps)


def stack_across_nets(tensors_of_nets: Sequence[Tensors], axis: int = 0) -> Tensors:
    """Turn a list of tensors for each net into one list of stacks."""
    return [torch.stack(tensors, axis) for tensors in zip(*tensors_of_nets, strict=True)]


def _split_for_rounding(stacks: Iterable[torch.Tensor]) -> Tensors:
    """Split into single nets the stacks that a CPU kernel would round differently as a whole.

    A kernel handles the values after a tensor's last full SIMD vector with other code, which can
    round differently. At a high learning rate, one such bit soon grows into a different result.
    """
    parts: Tensors = []
    for stack in stacks:
        if stack.is_cpu and stack.shape[1:].numel() % SIMD_WIDTH != 0:
            parts.extend(stack.unbind())
        else:
            parts.append(stack)
    return parts
