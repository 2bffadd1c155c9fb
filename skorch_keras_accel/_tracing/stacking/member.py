"""What a net offers for stacking, and what it gets back."""

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ..._compat.torch import foreach_copy_
from ..._keras.fused import FusedUpdate
from ..._utils.seeding import set_torch_state
from ..._utils.types import Tensors
from ..chunk import Chunk
from ..graph import any_share_memory
from .batching import BatchedStep, batched_step

#: On a CPU, operators with more work than this are no slower one net at a time.
MAX_NET_WORK = 32_000
#: The most memory that a stack's tensors may take in one step. A larger group is split.
MAX_STACK_BYTES = 2**28
#: A net with more frozen weights than this trains alone, as a stack would copy them.
MAX_FROZEN_BYTES = 2**24


class PassSteps(NamedTuple):
    """The steps of a training or a validation pass, or of one block of its batches.

    Attributes
    ----------
    chunks
        The steps on the full batches, and then the step on a short one. Either may be missing.
    rows
        The inputs of the steps, with one leading axis of rows.
    """

    chunks: list[Chunk]
    rows: Tensors


class EpochStart(NamedTuple):
    """What is random at the start of one epoch.

    Attributes
    ----------
    order
        The order in which the first pass takes its rows, or None to take them as they are.
    random_state
        The state of the net's torch generator, from which the steps draw.
    """

    order: torch.Tensor | None
    random_state: torch.Tensor


class StackableChunk(NamedTuple):
    """A chunk in the form that a stack runs.

    Attributes
    ----------
    variable_positions, weight_positions
        Where the step's variables and its trained weights are among `Member.tensors`.
    key
        Equal for the chunks of different nets whose steps can run as one.
    """

    chunk: Chunk
    step: BatchedStep
    variable_positions: tuple[int, ...]
    weight_positions: tuple[int, ...]
    key: Hashable


@dataclass(eq=False)
class PassResult:
    """What a stack has computed for one pass of one net. `apply` gives it to the net.

    Attributes
    ----------
    losses, outputs
        For each of `chunks`, the loss and the model's outputs on each batch.
    tensors, values
        The net's tensors that the pass has changed, and their values after it.
    fused
        The update whose steps the optimizer has yet to count, if any.
    """

    chunks: list[Chunk]
    losses: list[list[float]]
    outputs: list[list[Tensors]]
    tensors: Tensors
    values: Tensors
    fused: FusedUpdate | None
    random_state: torch.Tensor

    def apply(self, device: torch.device) -> None:
        """Leave the net and its chunks as if the net had made the steps itself."""
        with torch.no_grad():
            if self.tensors:
                foreach_copy_(self.tensors, self.values)
            if self.fused is not None:
                self.fused.advance(sum(map(len, self.losses)))
        set_torch_state(self.random_state, device)

        for chunk, losses, outputs in zip(self.chunks, self.losses, self.outputs, strict=True):
            chunk.losses = losses
            if chunk.outputs is not None:
                chunk.outputs = outputs


class Member:
    """One net's next steps, offered for stacking with those of similar nets.

    The steps are `passes`: one pass, or the training and then the validation pass. They are
    repeated in each of `n_epochs`. `start_epoch` takes the index of one of those epochs. Each pass
    starts with the `metric_variables` at zero.

    Attributes
    ----------
    tensors
        All the net's tensors that the steps read.
    stackable_chunks
        The chunks of each pass.
    fused
        The update that a stack can make for the net, if there is one.
    has_own_update
        Whether the net's own optimizer makes the updates. A stack then changes the net itself.
    key
        Equal for members that can share a stack.
    results
        The result of each pass that a stack has made, in order. It ends before a training pass that
        has left a value which is not finite.
    was_in_stack
        Whether a stack has taken the member, with or without a result.
    reason
        Why there is no result, if there is none.
    """

    def __init__(
        self,
        passes: Sequence[PassSteps],
        device: torch.device,
        *,
        start_epoch: Callable[[int], EpochStart],
        n_epochs: int = 1,
        metric_variables: Iterable[torch.Tensor] = (),
    ) -> None:
        self.passes = passes
        self.device = device
        self.start_epoch = start_epoch
        self.n_epochs = n_epochs

        self.tensors: Tensors = []
        self._positions_by_id: dict[int, int] = {}
        self.stackable_chunks = [
            [self._stackable(chunk) for chunk in steps.chunks] for steps in passes
        ]
        self.metric_positions = self._positions_of(metric_variables)

        first = self.main.chunk
        self.fused = first.fused if self._has_one_fused_update() else None
        self.has_own_update = first.is_training and self.fused is None
        self.key: Hashable = (
            self.main.key,
            first.settings,
            self.has_own_update,
            self.metric_positions,
            tuple([(tensor.shape, tensor.dtype) for tensor in self.tensors]),
            tuple([_row_layouts(steps.rows) for steps in passes]),
        )

        self.results: list[PassResult] = []
        self.was_in_stack = False
        self.reason = "too few nets with its architecture and batch size were training"

    @property
    def main(self) -> StackableChunk:
        """The very first chunk. It has nearly all of the steps, and so decides how to stack."""
        return self.stackable_chunks[0][0]

    def _stackable(self, chunk: Chunk) -> StackableChunk:
        step = batched_step(chunk.replay.program, self.device)
        variables = self._positions_of(chunk.replay.variables)
        weights = self._positions_of(chunk.params)
        return StackableChunk(chunk, step, variables, weights, key=(step.key, variables, weights))

    def _positions_of(self, tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
        """Return where some tensors are in `self.tensors`, after adding the missing ones."""
        positions = []
        for tensor in tensors:
            if id(tensor) not in self._positions_by_id:
                self._positions_by_id[id(tensor)] = len(self.tensors)
                self.tensors.append(tensor)
            positions.append(self._positions_by_id[id(tensor)])
        return tuple(positions)

    def _has_one_fused_update(self) -> bool:
        """Tell whether all chunks of the first pass update the same weights by kernels only."""
        return all(
            stackable.chunk.fused is not None
            and stackable.weight_positions == self.main.weight_positions
            for stackable in self.stackable_chunks[0]
        )

    def schedule(self) -> tuple[object, ...]:
        """Return how many steps of which size the net makes, as a key to sort by."""
        shapes = [
            tuple([(stackable.chunk.n_steps, stackable.chunk.batch_size) for stackable in chunks])
            for chunks in self.stackable_chunks
        ]
        return self.n_epochs, *shapes

    def fallback_reason(self) -> str | None:
        """Return why this net should train alone, or None if it can stack."""
        for chunks in self.stackable_chunks:
            for stackable in chunks:
                if stackable.step.fallback_reason is not None:
                    return stackable.step.fallback_reason
        if any_share_memory(self.tensors):
            return "two of its tensors share their memory, which their copies in a stack would not"
        frozen_bytes = sum(tensor.nbytes for tensor in self.tensors if not tensor.requires_grad)
        if frozen_bytes > MAX_FROZEN_BYTES:
            return "its frozen weights are too large to copy into a stack"

        step = self.main.step
        has_much_work = self.device.type == "cpu" and step.work > MAX_NET_WORK
        two_nets_fit = 2 * step.n_bytes <= MAX_STACK_BYTES
        if has_much_work or not two_nets_fit:
            return "its operators are so large that a stack would be no faster"
        return None


def _row_layouts(rows: Tensors) -> Hashable:
    return tuple([(tensor.shape[1:], tensor.dtype) for tensor in rows])
