"""When nothing acts between batches, many replays run in one tight loop, or in a stack."""

from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass

import keras
import torch

from .._compat.torch import memory_id
from .._data import Batch, Loader, leaves
from .._fit.finite import MOST_BYTES
from .._fit.methods import LoopMethods
from .._fit.plan import FitPlan
from .._fit.progress import Progress
from .._fit.savepoint import Savepoint
from .._fit.unchecked import run_unchecked
from .._keras.fused import FusedUpdate
from .._keras.model import FittedKerasModel
from .._keras.optimizer import KerasOptimizer
from .._tracing.chunk import Chunk
from .._tracing.graph import Replay
from .._tracing.stacking.member import EpochStart, Member, PassResult, PassSteps
from .._utils.devices import download
from .._utils.seeding import torch_state
from .._utils.types import Tensors
from .base import RecordLosses
from .stacked import StackRequests

#: Copying and checking this much state takes about as long as a chunk saves on each step.
BYTES_PER_STEP = 2**19


@dataclass(eq=False)
class ChunkRunner:
    """Runs the chunks of one fit: with those of other nets inside `vectorized`, else alone.

    Attributes
    ----------
    why_not_interleaved
        See `StackRequests`.
    was_update_stacked
        Whether a stack has made the latest training steps, with their updates.
    """

    plan: FitPlan
    model: FittedKerasModel
    progress: Progress
    methods: LoopMethods
    why_not_interleaved: Callable[[], str | None]

    def __post_init__(self) -> None:
        self.stacks = StackRequests(self.plan, self.why_not_interleaved)
        self.was_update_stacked = False

    def can_take(self, batches: Iterable[Batch], training: bool) -> bool:
        """Tell whether nothing has to happen between two of these batches."""
        reason = self.plan.why_single_steps(training)
        if reason is None and (type(batches) is not Loader or batches.batch_size is None):
            reason = "its batches come from a dataset or a custom iterator"
        if reason is None and self.progress.stopping:
            reason = "a callback has stopped it"

        if reason is not None and training:
            self.stacks.unstacked_reason = reason
        return reason is None and not self.model.wants_stop(training)

    # Making chunks

    def for_training(
        self, replay: Replay, data: Tensors, params: Tensors, has_user_code: bool
    ) -> Chunk:
        """Return a chunk that replays a step on `data`, and applies its gradients to `params`."""
        optimizer = self.model.optimizer
        fused = optimizer.fused(params) if isinstance(optimizer, KerasOptimizer) else None

        def update(gradients: Tensors) -> None:
            # A stack calls this from outside the fit, and so from outside its device's scope.
            with keras.device(str(self.plan.step.device)):
                if fused is not None:
                    with torch.no_grad():
                        fused(gradients)
                    return
                for param, gradient in zip(params, gradients, strict=True):
                    param.grad = gradient
                self.methods.step_optimizers(None)
            self.methods.zero_grad()

        return Chunk(
            replay=replay,
            data=data,
            params=params,
            update=update,
            fused=self._bare_update(fused, replay, has_user_code),
            outputs=[] if self.plan.collects_outputs(training=True) else None,
            settings=self.plan.step,
        )

    def _bare_update(
        self, fused: FusedUpdate | None, replay: Replay, has_user_code: bool
    ) -> FusedUpdate | None:
        """Return a fused update if a chunk or a stack may apply its kernel directly."""
        if fused is None or not fused.is_kernels_only():
            return None
        # A bare update counts its steps afterwards, and in a stack it works on copies of its state.
        # So it will not do for a step that reads the optimizer's variables.
        if has_user_code:
            slots = self.model.optimizer.optimizer.variables
            addresses = {memory_id(slot.value) for slot in slots}
            if any(memory_id(tensor) in addresses for tensor in replay.variables):
                return None
        return fused

    def for_validation(self, replay: Replay, data: Tensors) -> Chunk:
        return Chunk(
            replay=replay,
            data=data,
            params=[],
            update=None,
            fused=None,
            outputs=[] if self.plan.collects_outputs(training=False) else None,
            settings=self.plan.step,
        )

    # Running chunks

    def train(
        self, chunks: list[Chunk], block: Batch, epoch_length: int, record: RecordLosses
    ) -> bool:
        """Train without checking each step. Return False, with nothing changed, if that fails."""
        result = self._train_in_stack(chunks, block, epoch_length)
        self.was_update_stacked = result is not None and result.fused is not None
        if result is not None:
            self.accept(result, block, record, training=True)
            return True

        changing = self._changing_tensors(chunks)
        if not self._is_worth_saving(changing.values(), chunks):
            return False
        is_finite = run_unchecked(
            lambda: self._run_alone(chunks),
            read_losses=lambda: [sum(chunk.losses) for chunk in chunks],
            keep=lambda: _record_losses(chunks, record),
            undo=self.methods.zero_grad,
            savepoint=Savepoint(lambda: changing, self.model.optimizers()),
            device=self.plan.step.device,
        )
        if is_finite:
            self._show_outputs(chunks, block, training=True)
        return is_finite

    def validate(
        self, chunks: list[Chunk], block: Batch, epoch_length: int, record: RecordLosses
    ) -> bool:
        """Like `train`, but there is nothing to undo, so the result is always True."""
        member = self._stack_member(chunks, block) if self.stacks.was_stacked else None
        results = [] if member is None else self.stacks.offer(member, epoch_length)
        if results:
            self.accept(results[0], block, record, training=False)
            return True

        self._run_alone(chunks)
        _record_losses(chunks, record)
        self._show_outputs(chunks, block, training=False)
        return True

    def accept(
        self, result: PassResult, block: Batch, record: RecordLosses, *, training: bool
    ) -> None:
        """Apply a stack's result for a block to the net, and record its losses and outputs."""
        result.apply(self.plan.step.device)
        _record_losses(result.chunks, record)
        self._show_outputs(result.chunks, block, training=training)

    def _changing_tensors(self, chunks: list[Chunk]) -> dict[Hashable, torch.Tensor]:
        changing = self.model.trained_tensors()
        for chunk in chunks:
            changing.update({id(tensor): tensor for tensor in chunk.written()})
        return changing

    def _is_worth_saving(self, tensors: Iterable[torch.Tensor], chunks: list[Chunk]) -> bool:
        """Tell whether the chunks save more time than a savepoint of some tensors takes."""
        budget = MOST_BYTES
        if self.plan.step.device.type == "cpu":  # A GPU copies faster than it is read.
            budget = min(budget, BYTES_PER_STEP * sum(chunk.n_steps for chunk in chunks))
        return sum(tensor.nbytes for tensor in tensors) <= budget

    def _run_alone(self, chunks: list[Chunk]) -> None:
        bar = self.progress.bar
        for chunk in chunks:
            chunk.run(None if bar is None else bar.tick)

    def _stack_member(self, chunks: list[Chunk], block: Batch) -> Member | None:
        """Return the chunks as a candidate for a stack, or None if they are better off alone."""
        if not self.stacks.is_in_search:
            return None
        device = self.plan.step.device
        start = EpochStart(order=None, random_state=torch_state(device))
        member = Member(
            [PassSteps(chunks, step_inputs(block))], device, start_epoch=lambda _: start
        )
        return member if self.stacks.may_offer(member) else None

    def _train_in_stack(
        self, chunks: list[Chunk], block: Batch, epoch_length: int
    ) -> PassResult | None:
        """Return a stack's result for the chunks. Without one, the net is as it was before."""
        member = self._stack_member(chunks, block)
        if member is None:
            return None
        if not member.has_own_update:
            results = self.stacks.offer(member, epoch_length)
            return results[0] if results else None

        # The net's own optimizer changes the net in each step, whatever comes of the stack.
        changing = self._changing_tensors(chunks)
        savepoint = Savepoint(lambda: changing, self.model.optimizers())
        results = self.stacks.offer(member, epoch_length)
        if results and not savepoint.is_spoiled():
            return results[0]
        if member.was_in_stack:
            savepoint.restore()
            self.methods.zero_grad()
        return None

    def _show_outputs(self, chunks: list[Chunk], block: Batch, training: bool) -> None:
        """Give each batch's output to the callbacks that collect outputs."""
        if chunks[0].outputs is None:
            return
        spec = chunks[0].replay.program.output_spec
        steps = [tensors for chunk in chunks for tensors in chunk.outputs or ()]
        n_rows = sum(len(chunk.losses) * chunk.batch_size for chunk in chunks)
        if self.plan.may_join_outputs and _have_rows(chunks):
            joined = download([torch.cat(parts) for parts in zip(*steps, strict=True)])
            self.methods.show_outputs(block.rows(0, n_rows), spec.pack(joined), training=training)
            return

        on_host = iter(download([tensor for tensors in steps for tensor in tensors]))
        for tensors, batch in zip(steps, block.split(chunks[0].batch_size), strict=False):
            y_pred = spec.pack([next(on_host) for _ in tensors])
            self.methods.show_outputs(batch, y_pred, training=training)


def _have_rows(chunks: list[Chunk]) -> bool:
    """Tell whether each output of the model has one row, of one shape, for each row of a batch."""
    row_shapes = set()
    for chunk in chunks:
        if not chunk.outputs:
            return False
        outputs = chunk.outputs[0]
        if any(output.shape[:1] != (chunk.batch_size,) for output in outputs):
            return False
        row_shapes.add(tuple([output.shape[1:] for output in outputs]))
    return len(row_shapes) == 1


def step_inputs(block: Batch) -> Tensors:
    """Return the tensors of some rows that a recorded step takes."""
    return leaves([block[0], block.target, block.weight])


def _record_losses(chunks: list[Chunk], record: RecordLosses) -> None:
    for chunk in chunks:
        record(chunk.losses, chunk.batch_size)
