"""`ForwardReplayEngine`: for a net that overrides a step method, replays only the model's call."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from functools import partial
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat import scopes
from .._data import Batch, leaves
from .._keras.kernels import kernel_substitutes
from .._keras.substitutes import substituted
from .._tracing import conditions
from .._tracing.forward import CallSpec, flatten_call
from .._tracing.tracer import Tracer
from .._utils.types import Params, Step, Tensors
from .base import EngineOutcome
from .eager import EagerEngine


class ForwardReplayEngine(EagerEngine):
    """Runs the user's Python in every step, and replays each call of `infer` within it.

    Nothing is assumed about that Python. So the guards are checked before each call, and the model
    itself is called whenever the arguments or the scope are of a kind that no recording covers.
    """

    def replay_calls_with(self, tracer: Tracer, options: Params) -> None:
        """Take the tracer, whose guards watch the model and the fit's `options` for its `call`."""
        self.tracer = tracer
        self.options = options
        #: Why no call with gradients has been fit for a replay so far, or None once one has.
        self._unreplayed_reason: str | None = "its steps do not call infer"

    @property
    def outcome(self) -> EngineOutcome:
        override = self.plan.engine.override_reason
        reason = self.tracer.fallback_reason or self._unreplayed_reason
        if reason is not None:
            return EngineOutcome("eager", f"{override}, and {reason}")
        return EngineOutcome("traced", f"{override}, which runs around a replay of the model")

    def survey(self) -> None:
        super().survey()
        self._thread = threading.get_ident()
        self._kernels_made_for: list[keras.Layer] = []
        self._follow_layers()

    def _follow_layers(self) -> None:
        """Make the layers' kernels, unless the model still has the layers that it had."""
        layers = keras_compat.all_layers(self.module)
        if layers != self._kernels_made_for:
            self._kernels_made_for = layers
            self._kernels = kernel_substitutes(self.module)

    def after_step(self, batch: Batch, step: Step) -> None:
        super().after_step(batch, step)
        if self.tracer.required_by is not None and self.outcome.name == "eager":
            self.tracer.give_up(str(self.outcome.reason))

    def _using_kernels(self) -> AbstractContextManager[None]:
        # The guards would have to read each layer again if it had a new substitute in each step.
        self._follow_layers()
        return substituted(self._kernels)

    def call_model(self, call: Callable[[], Any], x: Any, options: Params) -> Any:
        tracer = self.tracer
        if tracer.fallback_reason is not None or not self._is_in_step():
            return call()

        inputs = leaves(x)
        reason = self._why_not_replayed(inputs, options)
        if self._unreplayed_reason is not None and torch.is_grad_enabled():
            self._unreplayed_reason = reason
        if reason is not None:
            return call()

        tracer.check()
        kind = self._kind(x, inputs, options)
        replay = tracer.ready_replay(kind, inputs)
        if replay is not None:
            with scopes.without_function_modes():  # The recording has what our own modes did.
                tensors = replay(*inputs)
            return replay.program.output_spec.restore(tensors, keras_compat.all_layers(self.module))

        outputs: list[Any] = []
        result = tracer.run(kind, partial(self._recordable_call, call, inputs, outputs), x)
        if outputs:
            return outputs[0]
        if result is None:
            return call()
        tensors, spec = result
        return spec.restore(tensors, keras_compat.all_layers(self.module))

    def _is_in_step(self) -> bool:
        return self.progress.window is not None and threading.get_ident() == self._thread

    def _recordable_call(
        self, call: Callable[[], Any], inputs: Tensors, outputs: list[Any]
    ) -> tuple[Tensors, CallSpec]:
        """Call the model, and append its output, which the caller needs even if it is refused."""
        outputs.append(call())
        tensors, spec = flatten_call(outputs[0], keras_compat.all_layers(self.module))

        assert self.tracer.guards is not None
        if conditions.are_any_among(inputs, self.tracer.guards.tensors):
            spec = spec._replace(fallback_reason="the model is called on one of its own tensors")
        return tensors, spec

    def _kind(self, x: Any, inputs: Tensors, options: Params) -> Hashable:
        """Return what decides the operators of a call, beside the model and the inputs' shapes."""
        return (
            "forward",
            self.model.training,
            torch.is_grad_enabled(),
            all(kernel.method in vars(kernel.owner) for kernel in self._kernels),
            bool(options),
            conditions.form_of(x, inputs),
            *[tensor.requires_grad for tensor in inputs],
        )

    def _why_not_replayed(self, inputs: list[Any], options: Params) -> str | None:
        """Say what is special about this call, if a recording cannot stand in for it."""
        if self.model.module is not self.module:
            return "its model has been replaced"
        if options and not conditions.are_same_options(options, self.options):
            return "it passes arguments of its own to the model"
        return conditions.why_not_replayable(inputs, self.plan.step.device)
