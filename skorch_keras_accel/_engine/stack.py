"""Trains the runs of several nets as one."""

import warnings
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field

import torch

from .._compat.torch import foreach_copy_
from .._keras.stacked_update import StackedUpdate, is_joinable
from .._random import set_torch_state, torch_state
from .batching import Batched, batched
from .run import Run, Tensors

#: On a CPU, operators with more work than this are no slower one net at a time.
MOST_WORK = 16_000
#: The size of a stack's tensors in one step.
MOST_BYTES = 2**28


@dataclass(eq=False)
class Member:
    """A run that waits for others like it."""

    run: Run
    device: torch.device
    #: Where the net's random stream stands.
    random_state: torch.Tensor = field(init=False)
    #: The batches that it has trained on in a stack, and why there were no more.
    n_stacked: int = 0
    reason: str = "no other net with the same architecture and batch size was training"
    #: What its own optimizer raised.
    error: Exception | None = None

    def __post_init__(self) -> None:
        self.step: Batched = batched(self.run.replay.program, self.device)
        self.random_state = torch_state(self.device)
        run, places = self.run, {id(v): i for i, v in enumerate(self.run.replay.variables)}
        self.places = tuple(places.get(id(param), -1) for param in run.params)
        self.joinable = is_joinable(run.fused) and -1 not in self.places
        self.key: Hashable = self.step.key, self.places, self.joinable

    def obstacle(self) -> str | None:
        """Say why this net is better off alone."""
        if self.run.replay.program.compile_options is not None:
            return "the net has compile=True"
        too_much = self.device.type == "cpu" and self.step.work > MOST_WORK
        if too_much or 2 * self.step.n_bytes > MOST_BYTES:
            return "its operators are so large that a stack would be no faster"
        return None


class Stacker:
    """Stacks what it can, and leaves the rest of each run to its net."""

    def __init__(self) -> None:
        #: Kinds of stack that have failed, with the reason.
        self.failed: dict[Hashable, str] = {}

    def __call__(self, members: Sequence[Member]) -> None:
        groups: dict[Hashable, list[Member]] = {}
        for member in members:
            groups.setdefault(member.key, []).append(member)
        for key, group in groups.items():
            count = -(-len(group) * group[0].step.n_bytes // MOST_BYTES)
            for stack in (group[start::count] for start in range(count)):
                while len(stack) > 1 and key not in self.failed:
                    stack = self._advance(key, stack)
            for member in group if key in self.failed else ():
                member.reason = self.failed[key]

    def _advance(self, key: Hashable, members: list[Member]) -> list[Member]:
        """Train until the first run ends. Return the members that can go on."""
        with torch.no_grad():
            try:
                with warnings.catch_warnings():
                    warnings.filterwarnings("error", "There is a performance drop")
                    stack = _Stack(members)
                    stack.train()
            except (RuntimeError, IndexError, ValueError, UserWarning) as error:
                # The nets are untouched. One whose data are to blame will raise for itself.
                self.failed[key] = f"its step failed in a stack ({str(error).splitlines()[0]})"
                return []
            return [member for member in stack.write_back() if member.run.left]


class _Stack:
    """Copies of the members' tensors, trained for some steps."""

    def __init__(self, members: list[Member]) -> None:
        self.members, self.runs, first = members, [each.run for each in members], members[0]
        self.step, self.n_params = first.step, len(first.places)
        self.variables = _stacked([run.replay.variables for run in self.runs])
        self.changed = {place for place, written in enumerate(self.step.written) if written}
        self.update = None
        if first.joinable:
            weights = [self.variables[place] for place in first.places]
            self.update = StackedUpdate([run.fused for run in self.runs if run.fused], weights)
            self.changed.update(first.places)
        self.constants = _stacked([member.step.constants for member in members])
        self.random_states = [member.random_state for member in members]
        self.losses: Tensors = []
        self.outputs: list[Tensors] = []
        self.gradients: Tensors = []

    def train(self) -> None:
        # Nets that make their own updates are gathered anew for each step.
        count = 1 if self.update is None else min(run.left for run in self.runs)
        pieces = [[each[len(run.losses) :][:count] for each in run.data] for run in self.runs]
        wants_outputs = any(run.outputs is not None for run in self.runs)
        for inputs in zip(*_stacked(pieces, axis=1), strict=True):
            loss, *rest = self.step.function(
                *inputs, *self.variables, *self.constants, *self._noise()
            )
            self.losses.append(loss)
            self.gradients = rest[: self.n_params]
            if wants_outputs:
                self.outputs.append(rest[self.n_params :])
            if self.update is not None:
                self.update(self.gradients)

    def _noise(self) -> Tensors:
        if not self.step.draws:
            return []
        device, drawn = self.members[0].device, []
        before = torch_state(device)
        try:
            for index, member in enumerate(self.members):
                set_torch_state(self.random_states[index], device)
                drawn.append([draw() for draw in member.step.draws])
                self.random_states[index] = torch_state(device)
        finally:
            set_torch_state(before, device)
        return _stacked(drawn)

    def write_back(self) -> list[Member]:
        """Hand over the results, and return who got them. A diverged net starts over alone."""
        losses = torch.stack(self.losses, 1).flatten(1)
        chosen = losses.isfinite().all(1).nonzero().flatten().tolist()
        for place in self.changed if chosen else ():
            rows = self.variables[place].unbind()
            targets = [self.runs[index].replay.variables[place] for index in chosen]
            foreach_copy_(targets, [rows[index] for index in chosen])
        if self.update is not None:
            self.update.write_back(chosen)
        values = losses.tolist()
        for index in chosen:
            member, run = self.members[index], self.runs[index]
            member.random_state = self.random_states[index]
            member.n_stacked += len(self.losses)
            run.losses += values[index]
            if run.outputs is not None:
                run.outputs += [[each[index] for each in step] for step in self.outputs]
            if self.update is None:
                try:
                    run.update([each[index].contiguous() for each in self.gradients])
                except Exception as error:
                    member.error = error
        return [self.members[index] for index in chosen if self.members[index].error is None]


def _stacked(lists: list[Tensors], axis: int = 0) -> Tensors:
    return [torch.stack(tensors, axis) for tensors in zip(*lists, strict=True)]
