"""When no callback acts between batches, many steps run in one tight loop, or in a stack."""

import math
from collections.abc import Iterable
from functools import cached_property

import keras
import torch
from skorch.history import History

from .._callbacks import sharing
from .._callbacks.traits import BATCH_HOOKS
from .._data import Batch, Loader
from .._fit.adapter import needs_closure
from .._fit.finite import MOST_BYTES, Savepoint
from .._fit.setup import FitSetup
from .._keras.adapter import KerasAdapter
from .._keras.object_graph import is_library
from .._keras.optimizer import KerasOptimizer
from .._tracing.chunk import Chunk
from .._tracing.graph import Replay
from .._tracing.stacking.schedule import SearchTask
from .._tracing.stacking.stack import Member
from .._utils.devices import download
from .._utils.seeding import CPU, set_torch_state, torch_state
from .._utils.types import Tensors
from .base import RecordLosses

#: The net's methods that a chunk does not call.
LOOP_METHODS = (*BATCH_HOOKS, "notify", "get_train_step_accumulator", "_step_optimizer")
#: Copying and checking this much state takes about as long as a chunk saves on each step.
BYTES_PER_STEP = 2**19


class ChunkRunner:
    """Runs the chunks of one fit: with those of other nets inside `vectorized`, else alone."""

    def __init__(self, setup: FitSetup[KerasAdapter], is_distributed: bool) -> None:
        self.setup, self.adapter, self.is_distributed = setup, setup.adapter, is_distributed
        self._was_stacked = False
        self._unstacked_because = "it had too few steps"

    def outcome(self) -> tuple[str, str | None]:
        if self._was_stacked:
            return "stacked", None
        return "traced", None if SearchTask.current() is None else self._unstacked_because

    def can_take(self, batches: Iterable[Batch], training: bool) -> bool:
        """Tell whether nothing has to happen between two of these batches."""
        if (reason := self._between_batches(batches)) and training:
            self._unstacked_because = reason
        return not reason and not self.adapter.wants_stop(training)

    def _between_batches(self, batches: Iterable[Batch]) -> str | None:
        setup, net, (optimizer, *others) = self.setup, self.setup.net, self.adapter.optimizers()
        for name in setup.hooks.having("acts_per_batch"):
            return f"the callback {name} acts on every batch"
        for name in self.adapter.overridden(LOOP_METHODS):
            return f"{type(net).__name__} overrides {name}"
        if type(batches) is not Loader or batches.batch_size is None:
            return "its batches come from a dataset or a custom iterator"
        if setup.accumulation > 1 or setup.precision.scaler is not None:
            return "it uses gradient accumulation or a GradScaler"
        if self.is_distributed:
            return "it trains on several processes"
        if others or not is_library(optimizer) or needs_closure(optimizer):
            return "its optimizer may need a closure"
        if type(net.history) is not History:
            return f"its history is a {type(net.history).__name__}"
        return "a callback has stopped it" if setup.progress.stopping else None

    def for_training(
        self, replay: Replay, data: Tensors, params: Tensors, has_user_code: bool
    ) -> Chunk:
        """Return a chunk that replays a step on `data`, and applies its gradients to `params`."""
        optimizer = self.setup.net.optimizer_
        fused = optimizer.fused(params) if isinstance(optimizer, KerasOptimizer) else None

        def update(gradients: Tensors) -> None:
            with keras.device(str(self.setup.device)):  # A stack calls from outside the fit.
                if fused is not None:
                    with torch.no_grad():
                        return fused(gradients)
                for param, gradient in zip(params, gradients, strict=True):
                    param.grad = gradient
                self.adapter.step_optimizers(None)
            self.adapter.zero_grad()

        bare = fused if fused is not None and fused.is_bare() else None
        # A bare update counts its steps afterwards, and in a stack it works on copies of its state.
        # So it will not do for a step that reads the optimizer's variables.
        if bare is not None and has_user_code:
            state = {each.value.data_ptr() for each in optimizer.optimizer.variables}
            bare = bare if state.isdisjoint(each.data_ptr() for each in replay.variables) else None
        wants_outputs = bool(self.setup.hooks.having("collects_outputs"))
        return Chunk(replay, data, params, update, bare, [] if wants_outputs else None)

    def for_validation(self, replay: Replay, data: Tensors) -> Chunk:
        wants_outputs = bool(self.setup.hooks.having("collects_valid_outputs"))
        return Chunk(replay, data, [], None, None, [] if wants_outputs else None)

    def train(
        self, chunks: list[Chunk], block: Batch, epoch_length: int, record: RecordLosses
    ) -> bool:
        """Train without checking each step. Return False, with nothing changed, if that fails.

        The batches then go through the ordinary steps, which stop at the very one that is to blame.
        """
        member, device = self._member(chunks), self.setup.device
        tensors = self.adapter.trained_tensors()
        tensors.update((id(each), each) for chunk in chunks for each in chunk.written())
        budget = min(MOST_BYTES, BYTES_PER_STEP * sum(chunk.left for chunk in chunks))
        budget = budget if device == CPU else MOST_BYTES  # A GPU copies faster than it is read.
        if member is None and sum(each.nbytes for each in tensors.values()) > budget:
            return False
        saved = Savepoint(lambda: tensors, self.adapter.optimizers())
        random_state = torch_state(device)
        error: BaseException | None = None
        try:
            self._finish(chunks, member, epoch_length)
        except BaseException as caught:
            error = caught
        is_finite = math.isfinite(sum(sum(c.losses) for c in chunks)) and not saved.is_spoiled()
        if is_finite:
            for chunk in chunks:
                record(chunk.losses, chunk.data[0].shape[1])
        else:
            saved.restore()
            set_torch_state(random_state, device)
            self.adapter.zero_grad()
        # An error that follows from values which are not finite would only hide its cause.
        if error is not None and (is_finite or not isinstance(error, Exception)):
            raise error
        if is_finite:
            self._show_outputs(chunks, block, training=True)
        return is_finite

    def validate(
        self, chunks: list[Chunk], block: Batch, epoch_length: int, record: RecordLosses
    ) -> bool:
        """Like `train`, but there is nothing to undo, so the result is always True."""
        self._finish(chunks, self._member(chunks), epoch_length)
        for chunk in chunks:
            record(chunk.losses, chunk.data[0].shape[1])
        self._show_outputs(chunks, block, training=False)
        return True

    def _member(self, chunks: list[Chunk]) -> Member | None:
        """Return the chunks as a candidate for a stack, or None if they are better off alone."""
        is_validation = chunks[0].update is None
        if SearchTask.current() is None or (is_validation and not self._was_stacked):
            return None
        member, writers = Member(chunks, self.setup.device), self.setup.hooks.having("shares_files")
        clashes = (f"the callback {name} would share its files with other fits" for name in writers)
        if reason := next(clashes, None) or self._why_not_interleaved or member.fallback_reason():
            self._unstacked_because = reason
            return None
        return member

    @cached_property
    def _why_not_interleaved(self) -> str | None:
        return sharing.why_not_interleaved(vars(self.setup.net))

    def _finish(self, chunks: list[Chunk], member: Member | None, epoch_length: int) -> None:
        """Make the steps: as many as possible with like fits of a search, and the rest alone."""
        if member is not None and (fit := SearchTask.current()) is not None:
            data_bytes = epoch_length * sum(each[0].nbytes for each in chunks[0].data)
            fit.offer(member, data_bytes + sum(each.nbytes for each in chunks[0].replay.variables))
            set_torch_state(member.random_state, member.device)
            self._was_stacked |= member.stacked
            self._unstacked_because = member.reason
            if member.error is not None:
                raise member.error
        bar = self.setup.progress.bar
        for chunk in chunks:
            chunk.finish(None if bar is None else bar.tick)

    def _show_outputs(self, chunks: list[Chunk], block: Batch, training: bool) -> None:
        if chunks[0].outputs is None:
            return
        net, trait = self.setup.net, "collects_outputs" if training else "collects_valid_outputs"
        collectors = self.setup.hooks.having(trait).values()
        steps = [(c.replay.program.output_spec, each) for c in chunks for each in c.outputs or ()]
        on_host = iter(download([tensor for _, each in steps for tensor in each]))
        outputs = [output_spec.pack([next(on_host) for _ in each]) for output_spec, each in steps]
        for y_pred, batch in zip(outputs, block.split(chunks[0].data[0].shape[1]), strict=False):
            for callback in collectors:
                callback.on_batch_end(net, batch=batch, training=training, y_pred=y_pred)
