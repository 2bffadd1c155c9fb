"""Trains the chunks of several nets as one."""

from collections.abc import Hashable, Sequence

import torch

from ..._compat.torch import foreach_copy_
from ..._utils.seeding import set_torch_state, torch_state
from ..._utils.types import Tensors
from ..chunk import Chunk
from .batching import batched_step
from .update import StackedUpdate, stack_across_nets, update_key

#: On a CPU, operators with more work than this are no slower one net at a time.
MAX_NET_WORK = 32_000
#: The most memory that a stack's tensors may take in one step. A larger group is split.
MAX_STACK_BYTES = 2**28
#: A net with more frozen weights than this trains alone, as a stack would copy them for each chunk.
MAX_FROZEN_BYTES = 2**24


class Member:
    """One net's next chunks, offered for stacking with those of similar nets.

    Attributes
    ----------
    chunks
        All the chunks, in the order in which they are to run.
    chunk
        The chunk in progress. `step`, `positions`, `shares_update` and `key` describe it.
    random_state
        The state of the net's torch generator.
    stacked
        Whether the net has been in a stack.
    reason
        Why the net has not been in a stack, if it has not.
    error
        What the net's own optimizer raised, for its fit to raise again.
    step
        The recorded step, in the form that a stack runs.
    positions
        Where each trained weight is among the step's variables, or -1 if it is not among them.
    shares_update
        Whether the stack can make the update, if any. If not, the net's own optimizer makes it.
    key
        Equal for members that can share a stack.
    """

    def __init__(self, chunks: Sequence[Chunk], device: torch.device) -> None:
        self.chunks = chunks
        self.device = device
        self.random_state = torch_state(device)
        self.stacked = False
        self.reason = "too few nets with its architecture and batch size were training"
        self.error: Exception | None = None
        self._select(chunks[0])

    def select_unfinished_chunk(self) -> bool:
        """Make the first unfinished chunk the one in progress. Return False if there is none."""
        for chunk in self.chunks:
            if chunk.n_steps_left:
                if chunk is not self.chunk:
                    self._select(chunk)
                return True
        return False

    def _select(self, chunk: Chunk) -> None:
        self.chunk: Chunk = chunk
        self.step = batched_step(chunk.replay.program, self.device)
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
        if self._frozen_bytes() > MAX_FROZEN_BYTES:
            return "its frozen weights are too large to copy into a stack"

        has_much_work = self.device.type == "cpu" and self.step.work > MAX_NET_WORK
        two_nets_fit = 2 * self.step.n_bytes <= MAX_STACK_BYTES
        if has_much_work or not two_nets_fit:
            return "its operators are so large that a stack would be no faster"
        return None

    def _frozen_bytes(self) -> int:
        """Return the size of the tensors that the step reads, and that do not train."""
        return sum(
            variable.nbytes
            for variable in self.chunk.replay.variables
            if not variable.requires_grad
        )


class Stack:
    """Copies of the tensors of members with an equal key, each with a first axis of nets.

    `train` changes only the copies, so the nets are as they were until `write_back`.

    Attributes
    ----------
    changed_positions
        The positions of the variables that the step or the update is known to change.
    update
        The update of the copies. It is None in validation, and if the nets make their own updates.
    losses, outputs
        The stacked loss of each step, and the models' outputs if any net wants them.
    gradients
        The stacked gradients of the last step.
    """

    def __init__(self, members: list[Member]) -> None:
        self.members = _with_equal_updates_adjacent(members)
        self.chunks = [member.chunk for member in self.members]

        first = self.members[0]
        self.device = first.device
        self.step = first.step
        self.shares_update = first.shares_update
        self.n_weights = len(first.positions)

        self.variables = stack_across_nets([chunk.replay.variables for chunk in self.chunks])
        self.constants = stack_across_nets([member.step.constants for member in self.members])
        self.random_states = [member.random_state for member in self.members]
        written = first.chunk.replay.program.written
        self.changed_positions = {index for index, is_written in enumerate(written) if is_written}

        self.update: StackedUpdate | None = None
        if self.shares_update and first.chunk.update is not None:
            updates = [chunk.fused for chunk in self.chunks if chunk.fused is not None]
            weights = [self.variables[position] for position in first.positions]
            self.update = StackedUpdate(updates, weights)
            self.changed_positions.update(first.positions)

        self.losses: Tensors = []
        self.outputs: list[Tensors] = []
        self.gradients: Tensors = []

    def train(self) -> None:
        """Make as many steps as all the nets can make together."""
        wants_outputs = any(chunk.outputs is not None for chunk in self.chunks)
        generator_before = torch_state(self.device)

        for inputs in zip(*self._stacked_data(), strict=True):
            noise = self._draw_noise()
            loss, *results = self.step.function(*inputs, *self.variables, *self.constants, *noise)
            self.gradients = results[: self.n_weights]
            if self.update is not None:
                self.update(self.gradients)
            self.losses.append(loss)
            if wants_outputs:
                self.outputs.append(results[self.n_weights :])

        if not torch.equal(generator_before, torch_state(self.device)):
            set_torch_state(generator_before, self.device)
            raise RuntimeError("it draws random numbers that cannot be drawn net by net")

    def _stacked_data(self) -> Tensors:
        """Return the step's inputs, each with an axis of batches and then one of nets."""
        # If the nets make their own updates, the copies are out of date after one step.
        n_steps = min(chunk.n_steps_left for chunk in self.chunks) if self.shares_update else 1

        data_of_nets = []
        for chunk in self.chunks:
            n_done = len(chunk.losses)
            data_of_nets.append([tensor[n_done : n_done + n_steps] for tensor in chunk.data])
        return stack_across_nets(data_of_nets, axis=1)

    def _draw_noise(self) -> Tensors:
        """Make one step's random draws, each net's from its own stream, and stack them."""
        if not self.step.draws:
            return []

        noise_of_nets = []
        generator_before = torch_state(self.device)
        try:
            for net, member in enumerate(self.members):
                set_torch_state(self.random_states[net], self.device)
                noise_of_nets.append([draw() for draw in member.step.draws])
                self.random_states[net] = torch_state(self.device)
        finally:
            set_torch_state(generator_before, self.device)
        return stack_across_nets(noise_of_nets)

    def write_back(self) -> None:
        """Copy the results to the nets. Each net then checks that its own are finite."""
        self._write_back_variables()
        if self.update is not None:
            self.update.write_back()

        losses_of_nets = torch.stack(self.losses, dim=1).flatten(1).tolist()
        for net, member in enumerate(self.members):
            member.random_state = self.random_states[net]
            member.stacked = True

            chunk = member.chunk
            chunk.losses += losses_of_nets[net]
            if chunk.outputs is not None:
                for step_outputs in self.outputs:
                    chunk.outputs.append([output[net] for output in step_outputs])

            if chunk.update is not None and not self.shares_update:
                try:
                    chunk.update([gradient[net].contiguous() for gradient in self.gradients])
                except Exception as error:
                    member.error = error

    def _write_back_variables(self) -> None:
        for position, copies in enumerate(self.variables):
            originals = [chunk.replay.variables[position] for chunk in self.chunks]
            if position in self.changed_positions or _is_changed_buffer(copies, originals):
                foreach_copy_(originals, copies.unbind())


def _is_changed_buffer(copies: torch.Tensor, originals: Tensors) -> bool:
    """Compare a buffer with its copies, since a kernel may write to one without declaring it."""
    if originals[0].requires_grad:
        return False
    return not torch.allclose(copies, torch.stack(originals), rtol=0, atol=0, equal_nan=True)


def _with_equal_updates_adjacent(members: list[Member]) -> list[Member]:
    """Reorder members so that the nets which can share a kernel call are next to each other."""
    groups: dict[Hashable, list[Member]] = {}
    for member in members:
        fused = member.chunk.fused
        key = None if fused is None else update_key(fused)
        groups.setdefault(key, []).append(member)
    return [member for group in groups.values() for member in group]
