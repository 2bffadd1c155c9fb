"""Decides which of the waiting nets share a stack, and trains those stacks."""

import math
from collections.abc import Hashable, Sequence

import torch

from ..._compat.torch import quiet_vmap_fallback
from .member import MAX_STACK_BYTES, Member
from .stack import Stack

#: On a CPU, a stack whose operators have more work than this in all falls out of the cache.
MAX_STACK_WORK = 300_000
#: Gathering the tensors of a stack pays from this many steps, counted over all of its nets.
MIN_TOTAL_STEPS = 5
#: Nets that make their own updates are copied in each step, so their stack needs this many nets.
MIN_NETS_WITH_OWN_UPDATES = 3


class Stacker:
    """Trains in stacks what it can. A member that gets no result is left to its net.

    Attributes
    ----------
    failures
        The reason for each `Member.key` whose stack has failed. Such a stack is not tried again.
    first_sizes
        The size of each step's first stack. Only that size is compiled, since each would take
        seconds, and a stack shrinks whenever a net stops early.
    """

    def __init__(self) -> None:
        self.failures: dict[Hashable, str] = {}
        self.first_sizes: dict[Hashable, int] = {}

    def train(self, members: Sequence[Member]) -> None:
        """Group the members by their keys, and train each stack that is worth making."""
        groups: dict[Hashable, list[Member]] = {}
        for member in members:
            groups.setdefault(member.key, []).append(member)

        for key, group in groups.items():
            for stacked in _split_into_stacks(group):
                if _is_worth_stacking(stacked) and key not in self.failures:
                    self._train_stack(key, stacked)
            if key in self.failures:
                for member in group:
                    member.reason = self.failures[key]

    def _train_stack(self, key: Hashable, members: list[Member]) -> None:
        for member in members:
            member.was_in_stack = True
        first_size = self.first_sizes.setdefault(members[0].main.step.key, len(members))
        try:
            with torch.no_grad(), quiet_vmap_fallback():
                Stack(members, compiled_size=first_size).train()
        except Exception as error:
            # The nets make these steps again alone, where one with bad data raises by itself.
            first_line = str(error).partition("\n")[0]
            self.failures[key] = f"its step failed in a stack ({first_line})"


def _split_into_stacks(group: list[Member]) -> list[list[Member]]:
    """Deal the members of a group evenly into as few stacks as the limits on a stack allow."""
    step = group[0].main.step
    share_of_a_stack = step.n_bytes / MAX_STACK_BYTES
    if group[0].device.type == "cpu":
        share_of_a_stack = max(share_of_a_stack, step.work / MAX_STACK_WORK)

    n_stacks = math.ceil(len(group) * share_of_a_stack)
    return [group[start::n_stacks] for start in range(n_stacks)]


def _is_worth_stacking(members: list[Member]) -> bool:
    """Tell whether a stack saves more than it takes to gather its tensors."""
    n_nets = len(members)
    if members[0].has_own_update:
        return n_nets >= MIN_NETS_WITH_OWN_UPDATES
    n_steps = min(member.n_epochs * member.main.chunk.n_steps for member in members)
    return n_nets >= 2 and n_nets * n_steps >= MIN_TOTAL_STEPS
