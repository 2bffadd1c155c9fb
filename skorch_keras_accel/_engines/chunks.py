"""When nothing acts between batches, many replays run in one tight loop, or in a stack."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property

import keras
import torch

from .._compat.torch import memory_id
from .._data import Batch, Loader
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
from .._tracing.stacking.schedule import SearchTask
from .._tracing.stacking.stack import Member
from .._utils.devices import download
from .._utils.seeding import set_torch_state
from .._utils.types import Tensors
from .base import EngineOutcome, RecordLosses

#: Copying and checking this much state takes about as long as a chunk saves on each step.
BYTES_PER_STEP = 2**19


@dataclass(eq=False)
class ChunkRunner:
    """Runs the chunks of one fit: with those of other nets inside `vectorized`, else alone.

    Attributes
    ----------
    why_not_interleaved
        Says how the net's callbacks could change the other fits of a search, if they can. That
        takes long to find out, so it is asked only when a stack is in sight.
    """

    plan: FitPlan
    model: FittedKerasModel
    progress: Progress
    methods: LoopMethods
    why_not_interleaved: Callable[[], str | None]

    def __post_init__(self) -> None:
        self._was_stacked = False
        self._unstacked_reason = "it had too few steps"

    def outcome(self) -> EngineOutcome:
        if self._was_stacked:
            return EngineOutcome("stacked")
        in_search = SearchTask.current() is not None
        return EngineOutcome("traced", self._unstacked_reason if in_search else None)

    def can_take(self, batches: Iterable[Batch], training: bool) -> bool:
        """Tell whether nothing has to happen between two of these batches."""
        reason = self.plan.engine.single_steps_reason
        if reason is None and (type(batches) is not Loader or batches.batch_size is None):
            reason = "its batches come from a dataset or a custom iterator"
        if reason is None and self.progress.stopping:
            reason = "a callback has stopped it"

        if reason is not None and training:
            self._unstacked_reason = reason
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
        member = self._stack_member(chunks)
        changing = self.model.trained_tensors()
        for chunk in chunks:
            changing.update({id(tensor): tensor for tensor in chunk.written()})
        if member is None and not self._is_worth_saving(changing.values(), chunks):
            return False

        is_finite = run_unchecked(
            lambda: self._make_steps(chunks, member, epoch_length),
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
        member = self._stack_member(chunks) if self._was_stacked else None
        self._make_steps(chunks, member, epoch_length)
        _record_losses(chunks, record)
        self._show_outputs(chunks, block, training=False)
        return True

    def _is_worth_saving(self, tensors: Iterable[torch.Tensor], chunks: list[Chunk]) -> bool:
        """Tell whether the chunks save more time than a savepoint of some tensors takes."""
        budget = MOST_BYTES
        if self.plan.step.device.type == "cpu":  # A GPU copies faster than it is read.
            budget = min(budget, BYTES_PER_STEP * sum(chunk.n_steps_left for chunk in chunks))
        return sum(tensor.nbytes for tensor in tensors) <= budget

    def _stack_member(self, chunks: list[Chunk]) -> Member | None:
        """Return the chunks as a candidate for a stack, or None if they are better off alone."""
        if SearchTask.current() is None:
            return None
        member = Member(chunks, self.plan.step.device)
        reason = self._callbacks_reason or member.fallback_reason()
        if reason:
            self._unstacked_reason = reason
            return None
        return member

    @cached_property
    def _callbacks_reason(self) -> str | None:
        """Why the net's callbacks rule out taking turns with other fits, if they do."""
        for name, traits in self.plan.callbacks.items():
            if traits.shares_files:
                return f"the callback {name} would share its files with other fits"
        return self.why_not_interleaved()

    def _make_steps(self, chunks: list[Chunk], member: Member | None, epoch_length: int) -> None:
        """Make as many steps as possible with like fits of a search, and the rest alone."""
        task = SearchTask.current()
        if member is not None and task is not None:
            batch_bytes = sum(tensor[0].nbytes for tensor in chunks[0].data)
            model_bytes = sum(tensor.nbytes for tensor in chunks[0].replay.variables)
            task.offer(member, epoch_length * batch_bytes + model_bytes)

            set_torch_state(member.random_state, member.device)
            self._was_stacked |= member.stacked
            self._unstacked_reason = member.reason
            if member.error is not None:
                raise member.error

        bar = self.progress.bar
        for chunk in chunks:
            chunk.finish(None if bar is None else bar.tick)

    def _show_outputs(self, chunks: list[Chunk], block: Batch, training: bool) -> None:
        """Give each batch's output to the callbacks that collect outputs."""
        if chunks[0].outputs is None:
            return
        steps = [(chunk, tensors) for chunk in chunks for tensors in chunk.outputs or ()]
        on_host = iter(download([tensor for _, tensors in steps for tensor in tensors]))
        batches = block.split(_batch_size(chunks[0]))

        for (chunk, tensors), batch in zip(steps, batches, strict=False):
            y_pred = chunk.replay.program.output_spec.pack([next(on_host) for _ in tensors])
            self.methods.show_outputs(batch, y_pred, training=training)


def _batch_size(chunk: Chunk) -> int:
    return chunk.data[0].shape[1]


def _record_losses(chunks: list[Chunk], record: RecordLosses) -> None:
    for chunk in chunks:
        record(chunk.losses, _batch_size(chunk))
