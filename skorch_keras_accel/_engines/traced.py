"""`TracedEngine`: replays a recording of the eager step, for as long as that is safe."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import torch
from torch.autograd.graph import get_gradient_edge

from .._data import Batch, Loader, leaves
from .._fit.accumulation import n_rows
from .._tracing.chunk import Chunk
from .._tracing.tracer import Tracer
from .._utils.seeding import share_turn
from .._utils.types import Nested, Params, Step, Tensors
from .base import Engine, RecordLosses
from .chunks import ChunkRunner
from .eager import EagerEngine, for_callbacks


class Outputs(NamedTuple):
    """Describes what a recorded step returns after its loss: gradients, then the model's output.

    Attributes
    ----------
    trained
        The position among the trained weights that each gradient is for.
    structure
        The nesting of the model's output, or None if it is one tensor.
    """

    trained: list[int]
    structure: object

    @classmethod
    def of(cls, trained: list[int], y_pred: Nested[torch.Tensor]) -> "Outputs":
        nested = keras.tree.is_nested(y_pred)
        return cls(trained, keras.tree.map_structure(lambda _: 0, y_pred) if nested else None)

    def pack(self, tensors: Tensors) -> Any:
        if self.structure is None:
            return tensors[0]
        return keras.tree.pack_sequence_as(self.structure, tensors)


class TracedEngine(Engine):
    """Hands each step to the tracer, and to the eager engine whenever the tracer declines it."""

    def __init__(self, eager: EagerEngine, tracer: Tracer, chunks: ChunkRunner) -> None:
        self.eager, self.tracer, self.chunks, self.setup = eager, tracer, chunks, eager.setup

    @property
    def outcome(self) -> tuple[str, str | None]:
        fallback_reason = self.tracer.fallback_reason
        return self.chunks.outcome() if fallback_reason is None else ("eager", fallback_reason)

    def begin_pass(self) -> None:
        guards = self.tracer.guards
        if guards is None or guards.change() is not None:
            self.eager.survey()
            self.tracer.check()
        self.eager.reset_metrics()

    def before_batch(self) -> None:
        # The user's code in the model may read anything, even what the loop itself changes.
        if self.eager.recheck_each_batch or self._has_user_code():
            self.eager.follow_freezing()
            self.tracer.check()

    def train_step(self, batch: Batch, options: Params) -> Step:
        precision, numbers, factors = self.setup.precision, self.eager.factors(), []
        if self.tracer.fallback_reason is None and (
            numbers != (1,) or precision.scaler is not None
        ):
            factors = [precision.scale(torch.full((), n, device=precision.device)) for n in numbers]
        return self._traced(batch, True, factors, options) or self.eager.train_step(batch, options)

    def eval_step(self, batch: Batch, options: Params) -> Step:
        with torch.no_grad():
            return self._traced(batch, False, [], options) or self.eager.eval_step(batch, options)

    def after_step(self, batch: Batch, step: Step) -> None:
        self.eager.after_step(batch, step)

    def metrics(self) -> Params:
        return self.eager.metrics()

    def run_chunks(
        self, batches: Iterable[Batch], training: bool, record: RecordLosses
    ) -> Iterable[Batch]:
        if self.tracer.fallback_reason is not None or not self.chunks.can_take(batches, training):
            return batches
        assert isinstance(batches, Loader)
        return self._run_blocks(batches, training, record)

    def _run_blocks(self, batches: Loader, training: bool, record: RecordLosses) -> Iterator[Batch]:
        size, run = batches.batch_size, self.chunks.train if training else self.chunks.validate
        assert size is not None
        for block in batches.blocks():
            while True:
                share_turn()
                chunks = list(self._chunks_of(block, size, training))
                if not chunks:  # The step has yet to be recorded.
                    yield block.rows(0, size)
                elif not run(chunks, block, len(batches), record):
                    yield from block.split(size)
                    break
                done = sum(len(each.losses) for each in chunks) or 1
                if done * size >= n_rows(block):
                    break
                block = block.rows(done * size, None)

    def _chunks_of(self, block: Batch, size: int, training: bool) -> Iterator[Chunk]:
        """Yield the steps on a block's full batches and on its short one, as far as recorded."""
        if training and any(param.grad is not None for param in self.eager.learnable):
            return
        self.setup.adapter.set_training(training)
        inputs, kind = (
            leaves([block[0], block.target, block.weight]),
            self._kind(block, training, 0),
        )
        count = len(inputs[0]) // size
        full = [each[: count * size].view(count, size, *each.shape[1:]) for each in inputs]
        short = [each[None, count * size :] for each in inputs]
        for data in (each for each in (full, short) if each[0].shape[:2].numel()):
            if (replay := self.tracer.settled(kind, [each[0] for each in data])) is None:
                return
            if training:
                params = [
                    self.eager.params[position] for position in replay.program.output_spec.trained
                ]
                yield self.chunks.for_training(replay, data, params, self._has_user_code())
            else:
                yield self.chunks.for_validation(replay, data)

    def _has_user_code(self) -> bool:
        return self.tracer.guards is not None and self.tracer.guards.has_user_code

    def _kind(self, batch: Batch, training: bool, n_factors: int) -> Hashable:
        """Return what decides the computation of a step, beside the shapes of its inputs."""
        measures = self.eager.has_metrics and not batch.measured
        return training, measures, batch.weight is None, n_factors

    def _traced(self, batch: Batch, training: bool, factors: Tensors, options: Params) -> Any:
        """Return the result of a replayed or recorded step, or None if the step has not run."""
        if self.tracer.fallback_reason is not None:
            return None
        step = partial(self._recordable_step, batch, training, factors, options)
        data = [batch[0], batch.target, batch.weight, factors]
        self.setup.adapter.set_training(training)
        kind, window = self._kind(batch, training, len(factors)), self.setup.progress.window
        sync, added = None if window is None else window.sync, set[int]()
        replay = None if sync is None else self.tracer.settled(kind, leaves(data))

        def add(trained: list[int], index: int, gradient: torch.Tensor) -> None:
            """Add the step's output with some index to a `.grad`, if it is a gradient."""
            if 0 < index <= len(trained) and index not in added:
                added.add(index)
                param = self.eager.params[trained[index - 1]]
                param.grad = gradient if param.grad is None else param.grad.add_(gradient)
                if sync is not None:
                    sync.ready(param)

        with self.setup.precision.no_autocast():  # A recording has its casts in it already.
            if replay is None:
                result = self.tracer.run(kind, step, data)
            else:  # Each gradient is sent to the other processes while the rest are computed.
                output_spec = replay.program.output_spec
                result = (
                    replay(*leaves(data), report=partial(add, output_spec.trained)),
                    output_spec,
                )
        if result is None:
            return None
        batch.measured = True
        (loss, *rest), outputs = result
        for index, gradient in enumerate(rest, 1):
            add(outputs.trained, index, gradient)
        return {"loss": loss, "y_pred": outputs.pack(rest[len(outputs.trained) :])}

    def _recordable_step(
        self, batch: Batch, training: bool, factors: Tensors, options: Params
    ) -> tuple[Tensors, Outputs]:
        """Make the eager step, but return the gradients instead of storing them."""
        with self.eager.stepping():
            loss, y_pred = self.eager.forward(batch, training, options)
            is_trained = training and self.eager.is_trainable(loss)
            gradients = self._gradients(self.eager.objective(loss, *factors)) if is_trained else {}
        y_pred = for_callbacks(y_pred)
        outputs = [loss, *gradients.values(), *keras.tree.flatten(y_pred)]
        return outputs, Outputs.of(list(gradients), y_pred)

    def _gradients(self, objective: torch.Tensor) -> dict[int, torch.Tensor]:
        """Return the gradient of each trained weight that has one, by the weight's position."""
        # Given tensors, `grad` would hide the Python of a custom backward from the recorder.
        start, *ends = map(get_gradient_edge, (objective, *self.eager.params))
        found = torch.autograd.grad([start], ends, [torch.ones_like(objective)], allow_unused=True)
        return {position: each for position, each in enumerate(found) if each is not None}
