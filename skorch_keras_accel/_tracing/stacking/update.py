"""The fused updates of many nets, with one kernel call for all that have the same settings."""

import copy
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, groupby
from typing import Any

import torch

from ..._compat import torch as torch_compat
from ..._keras import formulas
from ..._keras.fused import FusedUpdate
from ..._utils.devices import upload
from ..._utils.types import Tensors

SETTINGS = ("beta_1", "beta_2", "epsilon", "rho", "momentum", "nesterov", "weight_decay")
#: The most values that a CPU kernel processes in one SIMD vector.
VECTOR = 32


def settings(fused: Any) -> Hashable:
    """Return what nets must agree on to share a kernel call."""
    numbers = (getattr(fused.optimizer, name, None) for name in SETTINGS)
    return fused.rate(), fused.count(), fused.kernel, *fused.slots, *fused.decays, *numbers


class StackedUpdate:
    """Updates stacked copies of the nets' weights, and copies of their optimizers' state.

    Attributes
    ----------
    calls
        For each group of nets with equal settings: an update that works on the group's rows of the
        stacks, its gradients, its learning rate, and the number of updates made before.
    states
        For each net, the copies of its optimizer's state, by name.
    """

    def __init__(self, members: Sequence[FusedUpdate], weights: Tensors) -> None:
        self.members, self.steps = members, 0
        self.gradients = [torch.empty_like(each) for each in weights]
        self.calls: list[tuple[FusedUpdate, Tensors, float, int]] = []
        self.states: list[dict[str, Tensors]] = []
        for _, neighbours in groupby(members, settings):
            group = list(neighbours)
            first, rows = group[0], slice(len(self.states), len(self.states) + len(group))
            slots = {name: stacked([each.slots[name] for each in group]) for name in first.slots}
            joint = copy.copy(first)
            joint.variables, joint.params = [], _operands(each[rows] for each in weights)
            joint.slots = {name: _operands(slot) for name, slot in slots.items()}
            pairs = zip(first.decays, weights, strict=True)
            joint.decays = [decays for decays, each in pairs for _ in _operands([each[rows]])]
            gradients = _operands(each[rows] for each in self.gradients)
            self.calls.append((joint, gradients, first.rate(), first.count()))
            views = {name: [each.unbind() for each in slot] for name, slot in slots.items()}
            for row in range(len(group)):
                self.states.append({name: [each[row] for each in views[name]] for name in slots})

    def __call__(self, gradients: Tensors) -> None:
        torch_compat.foreach_copy_(self.gradients, gradients)
        self.steps += 1
        for joint, operands, rate, count in self.calls:
            joint.apply(operands, rate, count + self.steps)

    def numbers(self, count: int) -> torch.Tensor:
        """Return the numbers for the next steps of `by_formula`, by step, number and call."""
        columns = []
        for joint, _, rate, done in self.calls:
            steps = range(done + self.steps + 1, done + self.steps + count + 1)
            columns.append([formulas.numbers(joint.optimizer, rate, step) for step in steps])
        like = self.gradients[0]
        table = torch.tensor(columns, dtype=like.dtype).permute(1, 2, 0)
        return upload(table.contiguous(), like.device)

    def by_formula(self, gradients: Tensors, numbers: torch.Tensor) -> None:
        """Update with kernels whose arguments are all tensors, as a CUDA graph needs them.

        The caller adds to `steps`, since a graph does not run this code again.
        """
        torch_compat.foreach_copy_(self.gradients, gradients)
        for (joint, operands, _, _), own in zip(self.calls, numbers.unbind(1), strict=True):
            formula = formulas.formula_for(joint.optimizer)
            state = [joint.slots[name] for name in formula.slots]
            columns = joint.decays, joint.params, operands, *state
            for decays, weight, gradient, *slots in zip(*columns, strict=True):
                if decays and joint.optimizer.weight_decay:
                    formulas.decay(weight, own)
                formula.function(weight, gradient, own, *slots)

    def write_back(self) -> None:
        """Give the nets their optimizers' new state."""
        for member, state in zip(self.members, self.states, strict=True):
            for name, slot in state.items():
                torch_compat.foreach_copy_(member.slots[name], slot)
            member.advance(self.steps)


def stacked(lists: Sequence[Tensors], axis: int = 0) -> Tensors:
    """Turn a list of tensors for each net into one list of stacks."""
    return [torch.stack(tensors, axis) for tensors in zip(*lists, strict=True)]


def _operands(stacks: Iterable[torch.Tensor]) -> Tensors:
    """Split into single nets the stacks that a CPU kernel would round differently as a whole.

    A kernel handles the values after a tensor's last full SIMD vector with other code, which can
    round differently. At a high learning rate, one such bit soon grows into a different result.
    """
    parts = (s.unbind() if s.is_cpu and s.shape[1:].numel() % VECTOR else [s] for s in stacks)
    return list(chain.from_iterable(parts))
