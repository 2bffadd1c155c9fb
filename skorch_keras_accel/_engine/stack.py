"""Trains the runs of several nets as one."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

from .._compat.torch import foreach_copy_, quiet_vmap_fallback
from .._keras.stacked_update import StackedUpdate, settings, stacked
from .._random import set_torch_state, torch_state
from .batching import batched
from .run import Run, Tensors

#: On a CPU, operators with more work than this are no slower one net at a time.
MOST_WORK = 32_000
#: The size of a stack's tensors in one step.
MOST_BYTES = 2**28


class Member:
    """The next runs of one net, which wait for others like them."""

    def __init__(self, runs: Sequence[Run], device: torch.device) -> None:
        self.runs, self.device = runs, device
        #: Where the net's random stream stands.
        self.random_state = torch_state(device)
        #: Whether it has been in a stack, or else why not.
        self.stacked = False
        self.reason = "too few nets with its architecture and batch size were training"
        #: What its own optimizer raised.
        self.error: Exception | None = None
        self._turn_to(runs[0])

    def goes_on(self) -> bool:
        """Turn to the next run if this one is done, and tell whether there is work left."""
        run = next((each for each in self.runs if each.left), None)
        if run is not None and run is not self.run:
            self._turn_to(run)
        return run is not None and self.error is None

    def _turn_to(self, run: Run) -> None:
        self.run: Run = run
        self.step = batched(run.replay.program, self.device)
        places = {id(variable): place for place, variable in enumerate(run.replay.variables)}
        self.places = tuple(places.get(id(param), -1) for param in run.params)
        self.joinable = run.fused is not None and -1 not in self.places
        self.key: Hashable = self.step.key, self.places, self.joinable

    def obstacle(self) -> str | None:
        """Say why this net is better off alone."""
        if self.run.replay.program.compile_options is not None:
            return "the net has compile=True"
        if self.step.obstacle is not None:
            return self.step.obstacle
        variables = self.run.replay.variables
        if len({each.untyped_storage().data_ptr() for each in variables}) < len(variables):
            return "two of its tensors share their memory, which their copies in a stack would not"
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
        while members:
            groups: dict[Hashable, list[Member]] = {}
            for member in members:
                groups.setdefault(member.key, []).append(member)
            members = [each for item in groups.items() for each in self._advance_all(*item)]

    def _advance_all(self, key: Hashable, group: list[Member]) -> Iterator[Member]:
        count = math.ceil(len(group) * group[0].step.n_bytes / MOST_BYTES)
        for stack in (group[start::count] for start in range(count)):
            if _pays(stack) and key not in self.failed:
                yield from self._advance(key, stack)
        for member in group if key in self.failed else ():
            member.reason = self.failed[key]

    def _advance(self, key: Hashable, members: list[Member]) -> list[Member]:
        """Train until the first run ends. Return the members that can go on."""
        with torch.no_grad():
            try:
                with quiet_vmap_fallback():
                    stack = _Stack(members)
                    stack.train()
            except Exception as error:
                # The nets are untouched. One whose data are to blame will raise for itself.
                summary = str(error).partition("\n")[0]
                self.failed[key] = f"its step failed in a stack ({summary})"
                return []
            stack.write_back()
        return [member for member in members if member.goes_on()]


class _Stack:
    """Copies of the members' tensors, trained for some steps."""

    def __init__(self, members: list[Member]) -> None:
        members = sorted(members, key=_by_update())
        self.members, self.runs, first = members, [each.run for each in members], members[0]
        self.step, self.n_params = first.step, len(first.places)
        self.variables = stacked([run.replay.variables for run in self.runs])
        written = self.runs[0].replay.program.written
        self.changed = {place for place, is_written in enumerate(written) if is_written}
        self.update = None
        if first.joinable:
            weights = [self.variables[place] for place in first.places]
            self.update = StackedUpdate([run.fused for run in self.runs if run.fused], weights)
            self.changed.update(first.places)
        self.constants = stacked([member.step.constants for member in members])
        self.random_states = [member.random_state for member in members]
        self.losses: Tensors = []
        self.outputs: list[Tensors] = []
        self.gradients: Tensors = []

    def train(self) -> None:
        # Nets that make their own updates are gathered anew for each step.
        count = 1 if self.update is None else min(run.left for run in self.runs)
        pieces = [[each[len(run.losses) :][:count] for each in run.data] for run in self.runs]
        wants_outputs = any(run.outputs is not None for run in self.runs)
        device = self.members[0].device
        generator = torch_state(device)
        for inputs in zip(*stacked(pieces, axis=1), strict=True):
            loss, *rest = self.step.function(
                *inputs, *self.variables, *self.constants, *self._noise()
            )
            self.losses.append(loss)
            self.gradients = rest[: self.n_params]
            if wants_outputs:
                self.outputs.append(rest[self.n_params :])
            if self.update is not None:
                self.update(self.gradients)
        if not torch.equal(generator, torch_state(device)):
            set_torch_state(generator, device)
            raise RuntimeError("it draws random numbers that cannot be drawn net by net")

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
        return stacked(drawn)

    def write_back(self) -> None:
        """Hand each net its results. It checks for itself that they are finite."""
        for place, stack in enumerate(self.variables):
            targets = [run.replay.variables[place] for run in self.runs]
            # A kernel may write to a buffer without declaring it, so buffers are compared.
            is_buffer = not targets[0].requires_grad
            if place in self.changed or (is_buffer and _differ(stack, torch.stack(targets))):
                foreach_copy_(targets, stack.unbind())
        if self.update is not None:
            self.update.write_back()
        losses = torch.stack(self.losses, 1).flatten(1).tolist()
        for index, (member, run) in enumerate(zip(self.members, self.runs, strict=True)):
            member.random_state, member.stacked = self.random_states[index], True
            run.losses += losses[index]
            if run.outputs is not None:
                run.outputs += [[each[index] for each in step] for step in self.outputs]
            if self.update is None:
                try:
                    run.update([each[index].contiguous() for each in self.gradients])
                except Exception as error:
                    member.error = error


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _pays(members: list[Member]) -> bool:
    """Tell whether a stack saves more than it takes to gather its tensors."""
    if not members[0].joinable:
        return len(members) >= 3
    return len(members) >= 2 and len(members) * min(each.run.left for each in members) >= 5


def _by_update() -> Callable[[Member], int]:
    """Return a sort key that makes neighbours of nets whose updates are alike."""
    ranks: dict[Hashable, int] = {}
    return lambda each: ranks.setdefault(each.joinable and settings(each.run.fused), len(ranks))
