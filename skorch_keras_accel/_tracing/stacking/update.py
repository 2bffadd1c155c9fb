"""The fused updates of many nets, with one kernel call for all that have the same settings."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from itertools import compress, groupby

import torch

from ..._compat.torch import foreach_copy_
from ..._keras.fused import FusedUpdate
from ..._keras.update_rules import Operands
from ..._utils.types import Tensors
from .member import Member, PassResult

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

    `members` are in the order of the rows of `weights`, and all have a fused update.
    """

    def __init__(self, members: Sequence[Member], weights: Tensors) -> None:
        # Each step's gradients are copied here, so that the groups can keep views of their rows.
        self.gradients = [torch.empty_like(stack) for stack in weights]

        self.groups: list[_UpdateGroup] = []
        start = 0
        for _, neighbours in groupby(members, _group_key):
            updates = [member.fused for member in neighbours if member.fused is not None]
            nets = range(start, start + len(updates))
            self.groups.append(_UpdateGroup(nets, updates, weights, self.gradients))
            start = nets.stop

    def of_nets(self, nets: range) -> Callable[[Tensors], None]:
        """Return a function that takes the stacked gradients of some nets, and updates those."""
        buffers = [stack[nets.start : nets.stop] for stack in self.gradients]
        groups_by_key: dict[Hashable, list[_UpdateGroup]] = {}
        for group in self.groups:
            if group.nets.start in nets:
                groups_by_key.setdefault((group.key, group.count), []).append(group)
        kernel_calls = [_kernel_call(groups) for groups in groups_by_key.values()]

        def update(gradients: Tensors) -> None:
            foreach_copy_(buffers, gradients)
            for call in kernel_calls:
                call()

        return update

    def save_state(self, results: list[PassResult]) -> Tensors:
        """Add the optimizers' present state to the first nets' results, and return its stacks."""
        saved = []
        for group in self.groups:
            group_results = results[group.nets.start : group.nets.stop]
            for slot, stacks in enumerate(group.state):
                for index, stack in enumerate(stacks):
                    saved.append(stack.clone())
                    rows = zip(group_results, group.states_of_nets, saved[-1], strict=False)
                    for result, state, value in rows:
                        result.tensors.append(state[slot][index])
                        result.values.append(value)
        return saved


def _group_key(member: Member) -> Hashable:
    assert member.fused is not None
    keys_of_steps = tuple(stackable.key for stackable in member.chunks[0])
    return update_key(member.fused), member.schedule(), keys_of_steps


class _UpdateGroup:
    """Neighbours in a stack that have an equal `update_key`, and make all their steps together.

    Attributes
    ----------
    count
        The number of steps that each of their optimizers has made.
    state
        Stacked copies of the optimizers' state: for each kind of state, a stack for each weight.
    """

    def __init__(
        self, nets: range, updates: list[FusedUpdate], weights: Tensors, gradients: Tensors
    ) -> None:
        first = updates[0]
        assert first.rule is not None
        self.nets = nets
        self.key = update_key(first)
        self.rule = first.rule
        self.rate = first.rate()
        self.count = first.count()

        self.states_of_nets = [update.operands().state for update in updates]
        self.state: list[Tensors] = []
        for slot in range(len(self.rule.slot_names())):
            self.state.append(stack_across_nets([state[slot] for state in self.states_of_nets]))

        weights = [stack[nets.start : nets.stop] for stack in weights]
        decaying = compress(weights, first.decays) if first.optimizer.weight_decay else ()
        self.gradients = _split_for_rounding(stack[nets.start : nets.stop] for stack in gradients)
        self.operands = Operands(
            weights=_split_for_rounding(weights),
            decaying=_split_for_rounding(decaying),
            state=[_split_for_rounding(stacks) for stacks in self.state],
        )


def _kernel_call(groups: list[_UpdateGroup]) -> Callable[[], None]:
    """Return a function that updates groups with equal settings and counts in one call."""
    first = groups[0]
    gradients: Tensors = []
    operands = Operands(weights=[], decaying=[], state=[[] for _ in first.state])
    for group in groups:
        gradients += group.gradients
        operands.weights.extend(group.operands.weights)
        operands.decaying.extend(group.operands.decaying)
        for joined, tensors in zip(operands.state, group.operands.state, strict=True):
            joined += tensors

    def call() -> None:
        for group in groups:
            group.count += 1
        first.rule.apply(operands, gradients, rate=first.rate, count=first.count)

    return call


def stack_across_nets(tensors_of_nets: Sequence[Tensors]) -> Tensors:
    """Turn a list of tensors for each net into one list of stacks."""
    return [torch.stack(tensors) for tensors in zip(*tensors_of_nets, strict=True)]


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
