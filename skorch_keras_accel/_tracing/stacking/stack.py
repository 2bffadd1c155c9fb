"""Trains the chunks of several nets as one."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence

import torch

from ..._compat.torch import foreach_copy_, quiet_vmap_fallback
from ..._utils.seeding import set_torch_state, torch_state
from ..._utils.types import Tensors
from .. import cuda_graph
from ..chunk import Chunk
from .batching import batched
from .update import StackedUpdate, settings, stacked

#: On a CPU, operators with more work than this are no slower one net at a time.
MOST_WORK = 32_000
#: On a CPU, a stack whose operators have more work than this in all falls out of the cache.
MOST_JOINT_WORK = 300_000
#: The most memory that a stack's tensors may take in one step. A larger group is split.
MOST_BYTES = 2**28
#: A stack is made anew for each chunk, and so is its CUDA graph. That needs some steps to pay.
FEWEST_GRAPHED_STEPS = 8


class Member:
    """One net's next chunks, offered for stacking with those of similar nets.

    Attributes
    ----------
    chunks, chunk
        All the chunks, and the one in progress.
    random_state
        The state of the net's torch generator.
    stacked, reason
        Whether the net has been in a stack, and why not if it has not.
    error
        What the net's own optimizer raised, for its fit to raise again.
    positions
        Where each trained weight is among the step's variables, or -1 if it is not.
    shares_update
        Whether the stack can make the update, if any. If not, the net's own optimizer makes it.
    key
        Equal for members that can share a stack.
    """

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self.chunks, self.device = chunks, device
        self.random_state = torch_state(device)
        self.stacked = False
        self.reason = "too few nets with its architecture and batch size were training"
        self.error: Exception | None = None
        self._select(chunks[0])

    def goes_on(self) -> bool:
        """Move to the next chunk if this one is done, and tell whether there is work left."""
        chunk = next((each for each in self.chunks if each.left), None)
        if chunk is not None and chunk is not self.chunk:
            self._select(chunk)
        return chunk is not None and self.error is None

    def _select(self, chunk: Chunk) -> None:
        self.chunk: Chunk = chunk
        self.step = batched(chunk.replay.program, self.device)
        self.positions = chunk.replay.positions(chunk.params)
        is_fused = chunk.fused is not None and -1 not in self.positions
        self.shares_update = is_fused or chunk.update is None
        self.key: Hashable = (
            self.step.key,
            chunk.settings,
            self.positions,
            is_fused,
            self.shares_update,
        )

    def fallback_reason(self) -> str | None:
        """Return why this net should train alone, or None if it can stack."""
        if self.chunk.replay.program.compile_options is not None:
            return "the net has compile=True"
        if self.step.fallback_reason is not None:
            return self.step.fallback_reason
        if self.chunk.replay.shares_memory():
            return "two of its tensors share their memory, which their copies in a stack would not"
        too_much = self.device.type == "cpu" and self.step.work > MOST_WORK
        if too_much or 2 * self.step.n_bytes > MOST_BYTES:
            return "its operators are so large that a stack would be no faster"
        return None


class Stacker:
    """Trains in stacks what it can, and leaves the rest of each chunk to its net.

    Attributes
    ----------
    failed
        The reason for each kind of stack that has failed, which is not tried again.
    """

    def __init__(self) -> None:
        self.failed: dict[Hashable, str] = {}

    def __call__(self, members: Sequence[Member]) -> None:
        while members:
            groups: dict[Hashable, list[Member]] = {}
            for member in members:
                groups.setdefault(member.key, []).append(member)
            members = [each for item in groups.items() for each in self._advance_all(*item)]

    def _advance_all(self, key: Hashable, group: list[Member]) -> Iterator[Member]:
        """Train a group in stacks that are not too large. Yield the members with work left."""
        step, is_cpu = group[0].step, group[0].device.type == "cpu"
        share = max(step.n_bytes / MOST_BYTES, step.work / MOST_JOINT_WORK if is_cpu else 0)
        count = math.ceil(len(group) * share)
        for stack in (group[start::count] for start in range(count)):
            if _is_worth_stacking(stack) and key not in self.failed:
                yield from self._advance(key, stack)
        for member in group if key in self.failed else ():
            member.reason = self.failed[key]

    def _advance(self, key: Hashable, members: list[Member]) -> list[Member]:
        """Train one stack until its shortest chunk ends. Return the members with work left."""
        with torch.no_grad():
            try:
                with quiet_vmap_fallback():
                    stack = _Stack(members)
                    stack.train()
            except Exception as error:
                # Only copies have changed. A net with bad data will raise again when it is alone.
                summary = str(error).partition("\n")[0]
                self.failed[key] = f"its step failed in a stack ({summary})"
                return []
            stack.write_back()
        return [member for member in members if member.goes_on()]


class _Stack:
    """Copies of the members' tensors, trained for some steps."""

    def __init__(self, members: list[Member]) -> None:
        members = sorted(members, key=_by_update())
        self.members, self.chunks, first = members, [each.chunk for each in members], members[0]
        self.step, self.n_params = first.step, len(first.positions)
        self.n_draws = len(first.step.draws)
        self.variables = stacked([chunk.replay.variables for chunk in self.chunks])
        written = self.chunks[0].replay.program.written
        self.changed = {position for position, is_written in enumerate(written) if is_written}
        self.update = None
        if first.shares_update and first.chunk.update is not None:
            weights = [self.variables[position] for position in first.positions]
            self.update = StackedUpdate([each.fused for each in self.chunks if each.fused], weights)
            self.changed.update(first.positions)
        self.constants = stacked([member.step.constants for member in members])
        self.random_states = [member.random_state for member in members]
        self.losses: Tensors = []
        self.outputs: list[Tensors] = []
        self.gradients: Tensors = []

    def train(self) -> None:
        # If the nets make their own updates, the copies are out of date after one step.
        count = min(chunk.left for chunk in self.chunks) if self.members[0].shares_update else 1
        progress = [(chunk.data, len(chunk.losses)) for chunk in self.chunks]
        pieces = [[each[done : done + count] for each in data] for data, done in progress]
        wants_outputs = any(chunk.outputs is not None for chunk in self.chunks)
        device = self.members[0].device
        generator = torch_state(device)
        columns = stacked(pieces, axis=1)
        step: Callable[..., Tensors] = self._step
        is_long, graph = count >= FEWEST_GRAPHED_STEPS, self.chunks[0].replay.program.graph
        if self.update is not None and is_long and cuda_graph.applies(graph, device):
            columns.insert(0, self.update.numbers(count))
            self.update.steps += count
            step = cuda_graph.GraphedStep(self._step_by_formula)
        for inputs in zip(*columns, strict=True):
            loss, *outputs = step(*self._noise(), *inputs)
            self.losses.append(loss)
            if wants_outputs:
                self.outputs.append(outputs)
        if not torch.equal(generator, torch_state(device)):
            set_torch_state(generator, device)
            raise RuntimeError("it draws random numbers that cannot be drawn net by net")

    def _step(self, *given: torch.Tensor) -> Tensors:
        """Make a step on the noise and the inputs, and return the loss and the model's outputs."""
        results = self._differentiate(given[: self.n_draws], given[self.n_draws :])
        if self.update is not None:
            self.update(self.gradients)
        return results

    def _step_by_formula(self, *given: torch.Tensor) -> Tensors:
        """The same for a CUDA graph, with the numbers of the update between noise and inputs."""
        assert self.update is not None
        results = self._differentiate(given[: self.n_draws], given[self.n_draws + 1 :])
        self.update.by_formula(self.gradients, given[self.n_draws])
        return results

    def _differentiate(
        self, noise: Sequence[torch.Tensor], inputs: Sequence[torch.Tensor]
    ) -> Tensors:
        loss, *rest = self.step.function(*inputs, *self.variables, *self.constants, *noise)
        self.gradients = rest[: self.n_params]
        return [loss, *rest[self.n_params :]]

    def _noise(self) -> Tensors:
        """Make one step's random draws, each net's from its own stream, and stack them."""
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
        """Copy the results to the nets. Each net then checks that its own are finite."""
        for position, stack in enumerate(self.variables):
            targets = [chunk.replay.variables[position] for chunk in self.chunks]
            # A kernel may write to a buffer without declaring it, so buffers are compared.
            is_buffer = not targets[0].requires_grad
            if position in self.changed or (is_buffer and _differ(stack, torch.stack(targets))):
                foreach_copy_(targets, stack.unbind())
        if self.update is not None:
            self.update.write_back()
        losses = torch.stack(self.losses, 1).flatten(1).tolist()
        for index, (member, chunk) in enumerate(zip(self.members, self.chunks, strict=True)):
            member.random_state, member.stacked = self.random_states[index], True
            chunk.losses += losses[index]
            if chunk.outputs is not None:
                chunk.outputs += [[each[index] for each in step] for step in self.outputs]
            if chunk.update is not None and not member.shares_update:
                try:
                    chunk.update([each[index].contiguous() for each in self.gradients])
                except Exception as error:
                    member.error = error


def _differ(first: torch.Tensor, second: torch.Tensor) -> bool:
    return not torch.allclose(first, second, rtol=0, atol=0, equal_nan=True)


def _is_worth_stacking(members: list[Member]) -> bool:
    """Tell whether a stack saves more than it takes to gather its tensors."""
    if not members[0].shares_update:
        return len(members) >= 3
    return len(members) >= 2 and len(members) * min(each.chunk.left for each in members) >= 5


def _by_update() -> Callable[[Member], int]:
    """Return a sort key that puts nets with equal update settings next to each other."""
    seen: dict[Hashable, int] = {}
    return lambda m: seen.setdefault(m.chunk.fused and settings(m.chunk.fused), len(seen))
