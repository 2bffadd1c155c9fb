"""`StepReplayEngine`: also replays the whole step that an override reaches through `super()`."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial
from typing import Any

import torch

from .._compat import keras as keras_compat
from .._data import Batch, leaves
from .._tracing import conditions
from .._tracing.reachable import Untraceable, find_reachable
from .._tracing.recorder import Step as RecordedStep
from .._tracing.recorder import record
from .._tracing.recording import Recording
from .._utils.types import Params, Step, Tensors
from .base import EngineOutcome
from .forward_replay import ForwardReplayEngine
from .traced import TracedEngine


class StepReplayEngine(ForwardReplayEngine):
    """For a net with a step method of its own, but with our `infer` and `get_loss`.

    Our `train_step_single` and `validation_step` then run none of the net's Python, so they can be
    replayed with their loss, metrics and backward pass. Such a replay leaves only the weights'
    gradients behind. Where the eager step would leave more, just the forward pass is replayed.
    """

    def replay_steps_with(self, traced: TracedEngine) -> None:
        """Take the engine for whole steps. Its tracer may give up while this engine's goes on."""
        self.traced = traced
        self._criterion = self.model.criterion
        #: The form of the first batch of each kind. Batches of other forms are not replayed whole.
        self._forms: dict[Hashable, Hashable] = {}
        self._has_traced_training = False

        traced.tracer.roots = partial(self._checked_roots, traced.tracer.roots)
        traced.tracer.record = self._record

    @property
    def outcome(self) -> EngineOutcome:
        if not self._has_traced_training or self.traced.tracer.fallback_reason is not None:
            return super().outcome
        override = self.plan.engine.override_reason
        return EngineOutcome("traced", f"{override}, which runs around a replay of the step")

    def begin_pass(self) -> None:
        super().begin_pass()
        self.traced.begin_pass()

    def before_batch(self) -> None:
        super().before_batch()
        self.traced.eager.before_batch()

    def train_step(self, batch: Batch, options: Params) -> Step:
        if not torch.is_grad_enabled() or not self._is_replayable(batch, options):
            return super().train_step(batch, options)
        self._has_traced_training = True
        self.traced.tracer.check()
        return self.traced.train_step(batch, options)

    def eval_step(self, batch: Batch, options: Params) -> Step:
        if not self._is_replayable(batch, options):
            return super().eval_step(batch, options)
        self.traced.tracer.check()
        return self.traced.eval_step(batch, options)

    def _is_replayable(self, batch: Batch, options: Params) -> bool:
        if self.traced.tracer.fallback_reason is not None or not self._is_in_step():
            return False
        window = self.progress.window
        # With either of these, the user's code sees the gradients through `user_step`.
        if self.precision.scaler is not None or (window is not None and window.sync is not None):
            return False

        is_same_model = self.model.module is self.module and self.model.criterion is self._criterion
        if not is_same_model or self.methods.has_own_infer_or_loss():
            return False
        if not conditions.are_same_options(options, self.options):
            return False
        if keras_compat.added_losses(self.module):  # A call would clear these.
            return False

        data = [batch[0], batch.target, batch.weight]
        inputs = leaves(data)
        if conditions.why_not_replayable(inputs, self.plan.step.device) is not None:
            return False
        if any(tensor.requires_grad for tensor in inputs):
            return False
        form = conditions.form_of(data, inputs)
        return self._forms.setdefault(batch.weight is None, form) == form

    def _checked_roots(self, roots: Callable[[], Sequence[object]]) -> list[object]:
        """Return the roots of a recording, unless it would compute the wrong set of gradients."""
        # The last root keeps the cache from offering programs that `_record` has not checked.
        all_roots = [*roots(), {"is_called_by_user": True}]

        nodes, _ = find_reachable(all_roots)
        tensors = [node.obj for node in nodes if isinstance(node.obj, torch.Tensor)]
        learning = {id(tensor) for tensor in tensors if tensor.requires_grad}
        if learning != set(map(id, self.traced.eager.params)):
            raise Untraceable("other tensors than the net's trained weights need a gradient")
        return all_roots

    def _record(
        self, step: RecordedStep, inputs: Tensors, *, limit: float
    ) -> tuple[Tensors, Any, Recording]:
        guards = self.traced.tracer.guards
        assert guards is not None
        outputs, spec, recording = record(step, inputs, limit=limit)

        if keras_compat.added_losses(self.module):
            recording.fallback_reason = "a replay would leave `model.losses` behind"
        if conditions.are_any_among(inputs, guards.tensors):
            recording.fallback_reason = "the model is called on one of its own tensors"
        return outputs, spec, recording
