"""Decides which of the waiting nets share a stack, and trains those stacks."""

import math
from collections.abc import Hashable, Sequence

import torch

from ..._compat.torch import quiet_vmap_fallback
from .stack import MAX_STACK_BYTES, Member, Stack

#: On a CPU, a stack whose operators have more work than this in all falls out of the cache.
MAX_STACK_WORK = 300_000
#: Gathering the tensors of a stack pays from this many steps, counted over all of its nets.
MIN_TOTAL_STEPS = 5
#: A stack lasts only one step if its nets make their own updates. It then needs this many nets.
MIN_NETS_WITH_OWN_UPDATES = 3


class Stacker:
    """Trains in stacks what it can, and leaves the rest of each chunk to its net.

    Attributes
    ----------
    failures
        The reason for each `Member.key` whose stack has failed. Such a stack is not tried again.
    """

    def __init__(self) -> None:
        self.failures: dict[Hashable, str] = {}

    def train(self, members: Sequence[Member]) -> None:
        """Group and train the members, again and again, until no stack is worth making."""
        while members:
            groups: dict[Hashable, list[Member]] = {}
            for member in members:
                groups.setdefault(member.key, []).append(member)

            unfinished = []
            for key, group in groups.items():
                unfinished += self._train_group(key, group)
            members = unfinished

    def _train_group(self, key: Hashable, group: list[Member]) -> list[Member]:
        """Train members with an equal key. Return those that made steps and have more to make."""
        unfinished = []
        for members in _split_into_stacks(group):
            if _is_worth_stacking(members) and key not in self.failures:
                unfinished += self._train_stack(key, members)

        if key in self.failures:
            for member in group:
                member.reason = self.failures[key]
        return unfinished

    def _train_stack(self, key: Hashable, members: list[Member]) -> list[Member]:
        """Train one stack as far as it goes. Return the members that have more steps to make."""
        with torch.no_grad():
            try:
                with quiet_vmap_fallback():
                    stack = Stack(members)
                    stack.train()
            except Exception as error:
                # Only copies have changed. A net with bad data will raise again when it is alone.
                first_line = str(error).partition("\n")[0]
                self.failures[key] = f"its step failed in a stack ({first_line})"
                return []
            stack.write_back()

        unfinished = []
        for member in members:
            if member.error is None and member.select_unfinished_chunk():
                unfinished.append(member)
        return unfinished


def _split_into_stacks(group: list[Member]) -> list[list[Member]]:
    """Deal the members of a group evenly into as few stacks as the limits on a stack allow."""
    first = group[0]
    share_of_a_stack = first.step.n_bytes / MAX_STACK_BYTES
    if first.device.type == "cpu":
        share_of_a_stack = max(share_of_a_stack, first.step.work / MAX_STACK_WORK)

    n_stacks = math.ceil(len(group) * share_of_a_stack)
    return [group[start::n_stacks] for start in range(n_stacks)]


def _is_worth_stacking(members: list[Member]) -> bool:
    """Tell whether a stack saves more than it takes to gather its tensors."""
    n_nets = len(members)
    if not members[0].shares_update:
        return n_nets >= MIN_NETS_WITH_OWN_UPDATES
    n_steps = min(member.chunk.n_steps_left for member in members)
    return n_nets >= 2 and n_nets * n_steps >= MIN_TOTAL_STEPS
