"""`TracedEngine`: replays a recording of the eager step, for as long as that is safe."""

from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any, NamedTuple

import keras
import torch
from torch.autograd.graph import get_gradient_edge

from .._data import Batch, Loader, leaves
from .._step import n_rows
from .._utils.seeding import share_turn
from .._utils.types import Nested, Params, Step, Tensors
from .base import Engine, RecordLosses
from .chunks import ChunkTrainer
from .eager import EagerEngine, for_callbacks
from .tracing.chunk import Chunk
from .tracing.tracer import Tracer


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

    def __init__(self, eager: EagerEngine, tracer: Tracer, chunks: ChunkTrainer) -> None:
        self.eager, self.tracer, self.chunks, self.setup = eager, tracer, chunks, eager.setup

    @property
    def outcome(self) -> tuple[str, str | None]:
        obstacle = self.tracer.obstacle
        return self.chunks.outcome() if obstacle is None else ("eager", obstacle)

    def begin_pass(self) -> None:
        guards = self.tracer.guards
        if guards is None or guards.change() is not None:
            self.eager.survey()
            self.tracer.check()
        self.eager.reset_metrics()

    def before_batch(self) -> None:
        # The user's code in the model may read anything, even what the loop itself changes.
        if self.eager.is_vigilant or self._has_user_code():
            self.eager.follow_freezing()
            self.tracer.check()

    def train_step(self, batch: Batch, options: Params) -> Step:
        precision, numbers, factors = self.setup.precision, self.eager.factors(), []
        if self.tracer.obstacle is None and (numbers != (1,) or precision.scaler is not None):
            factors = [precision.scale(torch.tensor(n, device=precision.device)) for n in numbers]
        return self._traced(batch, True, factors, options) or self.eager.train_step(batch, options)

    def eval_step(self, batch: Batch, options: Params) -> Step:
        with torch.no_grad():
            return self._traced(batch, False, [], options) or self.eager.eval_step(batch, options)

    def after_step(self, batch: Batch, step: Step) -> None:
        self.eager.after_step(batch, step)

    def metrics(self) -> Params:
        return self.eager.metrics()

    def train_chunks(self, batches: Iterable[Batch], record: RecordLosses) -> Iterable[Batch]:
        if self.tracer.obstacle is not None or not self.chunks.can_take(batches):
            return batches
        assert isinstance(batches, Loader) and batches.batch_size is not None
        return self._train_blocks(batches, batches.batch_size, record)

    def _train_blocks(self, batches: Loader, size: int, record: RecordLosses) -> Iterator[Batch]:
        for block in batches.blocks():
            while True:
                share_turn()
                chunks = list(self._chunks_of(block, size))
                if not chunks:  # The step has yet to be recorded.
                    yield block.rows(0, size)
                elif not self.chunks.train(chunks, block, len(batches), record):
                    yield from block.split(size)
                    break
                if (done := size * (sum(len(each.losses) for each in chunks) or 1)) >= n_rows(
                    block
                ):
                    break
                block = block.rows(done, None)

    def _chunks_of(self, block: Batch, size: int) -> Iterator[Chunk]:
        """Yield the training on a block's full batches and on its short one, as far as recorded."""
        if any(param.grad is not None for param in self.eager.learnable):
            return
        self.setup.adapter.set_training(True)
        inputs = leaves([block[0], block.target, block.weight])
        count = len(inputs[0]) // size
        full = [each[: count * size].view(count, size, *each.shape[1:]) for each in inputs]
        short = [each[None, count * size :] for each in inputs]
        for data in (each for each in (full, short) if each[0].shape[:2].numel()):
            replay = self.tracer.settled(self._kind(block, True, 0), [each[0] for each in data])
            if replay is None:
                return
            params = [self.eager.params[position] for position in replay.program.note.trained]
            yield self.chunks.make(replay, data, params, self._has_user_code())

    def _has_user_code(self) -> bool:
        return self.tracer.guards is not None and self.tracer.guards.has_user_code

    def _kind(self, batch: Batch, training: bool, n_factors: int) -> Hashable:
        """Return what decides the computation of a step, beside the shapes of its inputs."""
        measures = self.eager.has_metrics and not batch.measured
        return training, measures, batch.weight is None, n_factors

    def _traced(self, batch: Batch, training: bool, factors: Tensors, options: Params) -> Any:
        """Return the result of a replayed or recorded step, or None if the step has not run."""
        if self.tracer.obstacle is not None:
            return None
        step = partial(self._recordable_step, batch, training, factors, options)
        data = [batch[0], batch.target, batch.weight, factors]
        self.setup.adapter.set_training(training)
        with self.setup.precision.no_autocast():  # A recording has its casts in it already.
            result = self.tracer.run(self._kind(batch, training, len(factors)), step, data)
        if result is None:
            return None
        batch.measured = True
        (loss, *rest), outputs = result
        for position, gradient in zip(outputs.trained, rest, strict=False):
            param = self.eager.params[position]
            param.grad = gradient if param.grad is None else param.grad.add_(gradient)
        return {"loss": loss, "y_pred": outputs.pack(rest[len(outputs.trained) :])}

    def _recordable_step(
        self, batch: Batch, training: bool, factors: Tensors, options: Params
    ) -> tuple[Tensors, Outputs]:
        """Make the eager step, but return the gradients instead of storing them."""
        loss, y_pred = self.eager.forward(batch, training, options)
        gradients = {}
        if training and self.eager.is_trainable(loss):
            objective = self.eager.objective(loss, *factors)
            # Given tensors, `grad` would hide the Python of a custom backward from the recorder.
            start, *ends = map(get_gradient_edge, (objective, *self.eager.params))
            ones = torch.ones_like(objective)
            found = torch.autograd.grad([start], ends, [ones], allow_unused=True)
            gradients = {position: each for position, each in enumerate(found) if each is not None}
        y_pred = for_callbacks(y_pred)
        outputs = [loss, *gradients.values(), *keras.tree.flatten(y_pred)]
        return outputs, Outputs.of(list(gradients), y_pred)
