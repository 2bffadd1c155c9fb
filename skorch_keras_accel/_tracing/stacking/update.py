"""The fused updates of many nets, with one kernel call for all that have the same settings."""

from collections.abc import Callable, Hashable, Sequence
from itertools import compress, groupby

import torch

from ..._compat.torch import foreach_copy_
from ..._keras.fused import FusedUpdate
from ..._keras.update_rules import Operands
from ..._utils.types import Tensors
from .member import Member, PassResult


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
    """Updates copies of the nets' weights, and copies of their optimizers' state.

    A kernel spends time on each tensor that it is given. So the weights are kept in one matrix,
    with a row for each net, and so are the gradients and each kind of state.

    Attributes
    ----------
    weights
        A stack for each weight. These are views of the matrix, for the step to read.
    """

    def __init__(self, members: Sequence[Member]) -> None:
        updates = [member.fused for member in members if member.fused is not None]
        self._shapes = [param.shape for param in updates[0].params]
        weight_matrix = _as_matrix([update.params for update in updates])
        self._gradient_matrix = torch.empty_like(weight_matrix)
        self.weights = _as_stacks(weight_matrix, self._shapes)

        self._groups: list[_UpdateGroup] = []
        start = 0
        for _, neighbours in groupby(members, _group_key):
            nets = slice(start, start + len(list(neighbours)))
            group = _UpdateGroup(
                nets,
                updates[nets],
                weights=weight_matrix[nets],
                gradients=self._gradient_matrix[nets],
            )
            self._groups.append(group)
            start = nets.stop

    def of_nets(self, nets: range) -> Callable[[Tensors], None]:
        """Return a function that takes the stacked gradients of some nets, and updates those."""
        buffers = _as_stacks(self._gradient_matrix[nets.start : nets.stop], self._shapes)
        groups_by_key: dict[Hashable, list[_UpdateGroup]] = {}
        for group in self._groups:
            if group.nets.start in nets:
                groups_by_key.setdefault((group.key, group.count), []).append(group)
        kernel_calls = [_kernel_call(groups) for groups in groups_by_key.values()]

        def update(gradients: Tensors) -> None:
            foreach_copy_(buffers, gradients)
            for call in kernel_calls:
                call()

        return update

    def save_state(self, results: list[PassResult]) -> Tensors:
        """Add the optimizers' present state to the first nets' results, and return those copies."""
        saved = []
        for group in self._groups:
            for slot, matrix in enumerate(group.state):
                saved.append(matrix.clone())
                stacks = _as_stacks(saved[-1], self._shapes)
                for row, result in enumerate(results[group.nets]):
                    result.tensors += group.states_of_nets[row][slot]
                    result.values += [stack[row] for stack in stacks]
        return saved


def _group_key(member: Member) -> Hashable:
    assert member.fused is not None
    keys_of_steps = tuple(stackable.key for stackable in member.stackable_chunks[0])
    return update_key(member.fused), member.schedule(), keys_of_steps


class _UpdateGroup:
    """Neighbours in a stack that have an equal `update_key`, and make all their steps together.

    Attributes
    ----------
    count
        The number of steps that each of their optimizers has made.
    weights, gradients
        Their rows of the stack's matrices.
    decaying
        The parts of `weights` that weight decay applies to.
    state
        A matrix for each kind of state that their optimizers have.
    """

    def __init__(
        self,
        nets: slice,
        updates: list[FusedUpdate],
        *,
        weights: torch.Tensor,
        gradients: torch.Tensor,
    ) -> None:
        first = updates[0]
        assert first.rule is not None
        self.nets = nets
        self.key = update_key(first)
        self.rule = first.rule
        self.rate = first.rate()
        self.count = first.count()

        self.weights = weights
        self.gradients = gradients
        stacks = _as_stacks(weights, [param.shape for param in first.params])
        self.decaying = list(compress(stacks, first.decays))

        self.states_of_nets = [update.operands().state for update in updates]
        self.state = [_as_matrix(slots) for slots in zip(*self.states_of_nets, strict=True)]


def _kernel_call(groups: list[_UpdateGroup]) -> Callable[[], None]:
    """Return a function that updates groups with equal settings and counts in one call."""
    first = groups[0]
    gradients = [group.gradients for group in groups]
    operands = Operands(
        weights=[group.weights for group in groups],
        decaying=[stack for group in groups for stack in group.decaying],
        state=[[group.state[slot] for group in groups] for slot in range(len(first.state))],
    )

    def call() -> None:
        for group in groups:
            group.count += 1
        first.rule.apply(operands, gradients, rate=first.rate, count=first.count)

    return call


def _as_matrix(tensors_of_nets: Sequence[Tensors]) -> torch.Tensor:
    """Return a matrix with a row for each net, which has the values of all its tensors in turn."""
    flat = [tensor.flatten() for tensors in tensors_of_nets for tensor in tensors]
    return torch.cat(flat).view(len(tensors_of_nets), -1)


def _as_stacks(matrix: torch.Tensor, shapes: list[torch.Size]) -> Tensors:
    """Return views of such a matrix: for each of the nets' tensors, one with an axis of nets."""
    columns = matrix.split([shape.numel() for shape in shapes], dim=1)
    return [part.view(len(matrix), *shape) for part, shape in zip(columns, shapes, strict=True)]
