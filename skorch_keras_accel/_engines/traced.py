"""`TracedEngine`: replays a recording of the eager step, for as long as that is safe."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial

import keras
import torch
from torch.autograd.graph import get_gradient_edge

from .._data import Batch, Loader, leaves
from .._data.loading import Order
from .._fit.accumulation import GradientSync, n_rows
from .._keras import losses
from .._tracing.chunk import Chunk
from .._tracing.output_spec import OutputSpec
from .._tracing.stacking.member import PassSteps
from .._tracing.tracer import Tracer
from .._utils.seeding import share_rng_lock
from .._utils.types import Params, Step, Tensors
from .base import Engine, EngineOutcome, RecordLosses
from .chunks import ChunkRunner, step_inputs
from .eager import EagerEngine, for_callbacks
from .epochs_ahead import EpochsAhead


class TracedEngine(Engine):
    """Hands each step to the tracer, and to the eager engine whenever the tracer declines it."""

    def __init__(self, eager: EagerEngine, tracer: Tracer, chunks: ChunkRunner) -> None:
        self.eager = eager
        self.tracer = tracer
        self.chunks = chunks
        self.ahead = EpochsAhead(eager.plan, eager.progress, chunks.stacks)

    @property
    def outcome(self) -> EngineOutcome:
        if self.tracer.fallback_reason is not None:
            return EngineOutcome("eager", self.tracer.fallback_reason)
        return self.chunks.stacks.outcome()

    def begin_pass(self) -> None:
        # Passes are made ahead only if no callback can change the model. But the user's code in
        # the model may read anything, such as the length of the history.
        may_have_changed = not self.ahead.has_ready_passes or self._has_user_code()
        guards = self.tracer.guards
        if may_have_changed and (guards is None or guards.change() is not None):
            self.ahead.forget()
            self.eager.survey()
            self.tracer.check()
        self.eager.reset_metrics()

    def watch_batch(self, batch: object) -> None:
        self.eager.watch_batch(batch)

    def follow_edits(self, batch: object) -> None:
        self.eager.follow_edits(batch)

    def before_batch(self) -> None:
        # The user's code in the model may read anything, even what the loop itself changes.
        if self.eager.plan.engine.recheck_each_batch or self._has_user_code():
            self.eager.follow_freezing()
            self.tracer.check()

    def _has_user_code(self) -> bool:
        return self.tracer.guards is not None and self.tracer.guards.has_user_code

    def after_step(self, batch: Batch, step: Step) -> None:
        self.eager.after_step(batch, step)

    def metrics(self) -> Params:
        return self.eager.metrics()

    # Single steps

    def train_step(self, batch: Batch, options: Params) -> Step:
        step = None
        if self._may_trace():
            step = self._traced_step(batch, options, self._factor_tensors(), training=True)
        return step or self.eager.train_step(batch, options)

    def eval_step(self, batch: Batch, options: Params) -> Step:
        step = None
        if self._may_trace():
            with torch.no_grad():
                step = self._traced_step(batch, options, [], training=False)
        return step or self.eager.eval_step(batch, options)

    def _may_trace(self) -> bool:
        window = self.eager.progress.window
        return self.tracer.fallback_reason is None and not (window and window.needs_python)

    def _needs_added_loss(self) -> bool:
        window = self.eager.progress.window
        return window is not None and window.needs_added_loss

    def _factor_tensors(self) -> Tensors:
        """Return the scaled factors of the loss as tensors, so that they are a replay's inputs."""
        precision = self.eager.precision
        factors = self.eager.loss_factors()
        if factors == [1] and precision.scaler is None:
            return []
        tensors = [torch.full((), factor, device=precision.device) for factor in factors]
        return [precision.scale(tensor) for tensor in tensors]

    def _kind(self, batch: Batch, training: bool, n_factors: int) -> Hashable:
        """Return what decides the computation of a step, beside the shapes of its inputs."""
        updates_metrics = self.eager.has_metrics and not batch.measured
        return training, updates_metrics, batch.weight is None, n_factors, self._needs_added_loss()

    def _traced_step(
        self, batch: Batch, options: Params, factors: Tensors, training: bool
    ) -> Step | None:
        """Return the result of a replayed or recorded step, or None if the step has not run."""
        self.eager.methods.set_training(training)
        kind = self._kind(batch, training, len(factors))
        data = [batch[0], batch.target, batch.weight, factors]
        window = self.eager.progress.window
        sync = None if window is None else window.sync
        gradients = _GradientAdder(self.eager, sync)
        replay = None if sync is None else self.tracer.ready_replay(kind, leaves(data))

        with self.eager.precision.no_autocast():  # A recording has its casts in it already.
            if replay is None:
                step = partial(self._recordable_step, batch, options, factors, training)
                result = self.tracer.run(kind, step, data)
                if result is None:
                    return None
                outputs, spec = result
            else:
                # Each gradient is sent to the other processes while the rest are computed.
                spec = replay.program.output_spec
                outputs = replay(*leaves(data), report=partial(gradients.add, spec))

        if window is not None and window.needs_added_loss:
            *outputs, window.added_loss = outputs
        batch.measured = True
        for index, output in enumerate(outputs):
            gradients.add(spec, index, output)
        return {"loss": outputs[0], "y_pred": spec.pack(outputs[1 + len(spec.trained) :])}

    def _recordable_step(
        self, batch: Batch, options: Params, factors: Tensors, training: bool
    ) -> tuple[Tensors, OutputSpec]:
        """Make the eager step, but return the gradients instead of storing them."""
        gradients = {}
        with self.eager.stepping():
            loss, y_pred = self.eager.forward(batch, options, training=training)
            if training and self.eager.is_trainable(loss):
                gradients = self._gradients(self.eager.objective(loss, factors))

        y_pred = for_callbacks(y_pred)
        outputs = [loss, *gradients.values(), *keras.tree.flatten(y_pred)]
        if self._needs_added_loss():
            outputs.append(losses.added_loss(self.eager.module))
        return outputs, OutputSpec.of(list(gradients), y_pred)

    def _gradients(self, objective: torch.Tensor) -> dict[int, torch.Tensor]:
        """Return the gradient of each trained weight that has one, by the weight's position."""
        # Given tensors, `grad` would hide the Python of a custom backward from the recorder.
        start = get_gradient_edge(objective)
        ends = [get_gradient_edge(param) for param in self.eager.params]
        found = torch.autograd.grad([start], ends, [torch.ones_like(objective)], allow_unused=True)
        return {
            position: gradient for position, gradient in enumerate(found) if gradient is not None
        }

    # Chunks

    def runs_chunks(self, batches: Iterable[Batch], training: bool) -> bool:
        self.ahead.before_pass(batches, training)
        if self.tracer.fallback_reason is None and self.chunks.can_take(batches, training):
            return True
        self.ahead.forget()
        return False

    def run_chunks(
        self, batches: Iterable[Batch], training: bool, record: RecordLosses
    ) -> Iterator[Batch]:
        assert isinstance(batches, Loader) and batches.batch_size is not None
        if training and self._may_request_epochs():
            self.ahead.request(batches, self._steps_of_pass, self._metric_totals)
        ready = self.ahead.take()
        if ready is not None:
            self.eager.methods.set_training(training)
            self.chunks.accept(ready.result, ready.rows, record, training=training)
            return

        size = batches.batch_size
        run = self.chunks.train if training else self.chunks.validate

        for block in batches.blocks():
            while True:
                share_rng_lock()
                chunks = self._chunks_of(block, size, training)
                if not chunks:  # The step has yet to be recorded, which the loop's step does.
                    yield block.rows(0, size)
                    n_done = 1
                elif run(chunks, block, len(batches), record):
                    n_done = sum(len(chunk.losses) for chunk in chunks)
                else:
                    yield from block.split(size)
                    break

                if n_done * size >= n_rows(block):
                    break
                block = block.rows(n_done * size, None)

    def _may_request_epochs(self) -> bool:
        if self.ahead.has_ready_passes or not self.chunks.was_update_stacked:
            return False
        # A stack resets metrics to zero between passes, but a metric of the user's may not.
        return not (self.eager.has_metrics and self._has_user_code())

    def _metric_totals(self) -> Tensors:
        return self.eager.model.metric_totals() if self.eager.has_metrics else []

    def _steps_of_pass(self, rows: Batch, order: Order, training: bool) -> PassSteps | None:
        """Return the steps of a whole pass, or None if any of them has yet to be recorded."""
        n_taken = order.n_taken
        chunks = self._chunks_of(rows.rows(0, n_taken), order.batch_size, training)
        n_recorded = sum(chunk.n_steps * chunk.batch_size for chunk in chunks)
        return PassSteps(chunks, step_inputs(rows)) if 0 < n_taken == n_recorded else None

    def _chunks_of(self, block: Batch, size: int, training: bool) -> list[Chunk]:
        """Return the steps on a block's full batches and on its short one, as far as recorded."""
        # A chunk's update would ignore a gradient that something else has left.
        if training and any(param.grad is not None for param in self.eager.learnable):
            return []
        self.eager.methods.set_training(training)
        kind = self._kind(block, training, n_factors=0)

        chunks = []
        for data in _as_batches(step_inputs(block), size):
            replay = self.tracer.ready_replay(kind, [tensor[0] for tensor in data])
            if replay is None:
                break
            if training:
                positions = replay.program.output_spec.trained
                params = [self.eager.params[position] for position in positions]
                chunks.append(self.chunks.for_training(replay, data, params, self._has_user_code()))
            else:
                chunks.append(self.chunks.for_validation(replay, data))
        return chunks


class _GradientAdder:
    """Adds the gradients among a replay's outputs to the weights' `.grad`, each only once."""

    def __init__(self, eager: EagerEngine, sync: GradientSync | None) -> None:
        self.eager = eager
        self.sync = sync
        self.added: set[int] = set()

    def add(self, spec: OutputSpec, index: int, output: torch.Tensor) -> None:
        """Take the output with some index. The first is the loss, and the gradients follow it."""
        if not 1 <= index <= len(spec.trained) or index in self.added:
            return
        self.added.add(index)
        param = self.eager.params[spec.trained[index - 1]]
        param.grad = output if param.grad is None else param.grad.add_(output)
        if self.sync is not None:
            self.sync.ready(param)


def _as_batches(tensors: Tensors, size: int) -> list[Tensors]:
    """Give tensors a leading axis of batches: once for the full batches, once for a short one."""
    n_full, n_left = divmod(len(tensors[0]), size)
    end = n_full * size
    groups = []
    if n_full:
        groups.append([tensor[:end].view(n_full, size, *tensor.shape[1:]) for tensor in tensors])
    if n_left:
        groups.append([tensor[None, end:] for tensor in tensors])
    return groups
