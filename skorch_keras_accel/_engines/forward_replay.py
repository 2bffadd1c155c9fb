"""`ForwardReplayEngine`: for a net that overrides a step method, replays only the model's call."""

import threading
from collections.abc import Callable, Hashable
from contextlib import AbstractContextManager
from dataclasses import dataclass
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


@dataclass(eq=False)
class ForwardReplayEngine(EagerEngine):
    """Runs the user's Python in every step, and replays each call of `infer` within it.

    Nothing is assumed about that Python. So the guards are checked before each call, and the model
    itself is called whenever the arguments or the scope are of a kind that no recording covers.

    Attributes
    ----------
    tracer
        Records and replays the model's call. Its guards watch the model and the `options`.
    options
        The fit's arguments for the model's `call`.
    """

    tracer: Tracer
    options: Params

    def __post_init__(self) -> None:
        super().__post_init__()
        # What has become of the calls with gradients. They alone decide the outcome.
        self._has_used_tracer = False
        self._has_replayed = False
        self._last_refusal: str | None = None

    @property
    def outcome(self) -> EngineOutcome:
        override = self.plan.engine.override_reason
        reason = self.tracer.fallback_reason or self._why_tracer_is_unused()
        if reason is None and not self._has_replayed:
            reason = "no call of the model was repeated often enough to be replayed"
        if reason is not None:
            return EngineOutcome("eager", f"{override}, and {reason}")
        return EngineOutcome("traced", f"{override}; the model's call inside it is replayed")

    def _why_tracer_is_unused(self) -> str | None:
        if self._has_used_tracer:
            return None
        return self._last_refusal or "its steps do not call infer"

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
        if self.tracer.required_by is not None and not self._has_used_tracer:
            self.tracer.give_up(str(self.outcome.reason))

    def _using_kernels(self) -> AbstractContextManager[None]:
        # The guards would have to read each layer again if it had a new substitute in each step.
        self._follow_layers()
        return substituted(self._kernels)

    def call_model(self, call: Callable[[], Any], x: Any, options: Params) -> Any:
        if self.tracer.fallback_reason is not None or not self._is_in_step():
            return call()

        inputs = leaves(x)
        refusal = self._why_not_replayable(inputs, options)
        if refusal is not None:
            if torch.is_grad_enabled():
                self._last_refusal = refusal
            return call()

        self._has_used_tracer |= torch.is_grad_enabled()
        return self._replay_or_record(call, x, inputs, options)

    def _replay_or_record(
        self, call: Callable[[], Any], x: Any, inputs: Tensors, options: Params
    ) -> Any:
        self.tracer.check()
        key = self._recording_key(x, inputs, options)
        replay = self.tracer.ready_replay(key, inputs)
        if replay is not None:
            with scopes.without_function_modes():  # The recording has what our own modes did.
                tensors = replay(*inputs)
            return self._replayed_output(tensors, replay.program.output_spec)

        recordable = _RecordableCall(call, inputs, self.module, self.tracer)
        result = self.tracer.run(key, recordable, x)
        if result is None:  # The tracer has left this call to us.
            return call()
        if recordable.has_run:
            return recordable.output
        tensors, spec = result  # The tracer has found a replay in its cache.
        return self._replayed_output(tensors, spec)

    def _replayed_output(self, tensors: Tensors, spec: CallSpec) -> Any:
        self._has_replayed |= torch.is_grad_enabled()
        return spec.restore(tensors, keras_compat.all_layers(self.module))

    def _is_in_step(self) -> bool:
        return self.progress.window is not None and threading.get_ident() == self._thread

    def _recording_key(self, x: Any, inputs: Tensors, options: Params) -> Hashable:
        """Return what decides the operators of a call, beside the model and the inputs' shapes."""
        return (
            "forward",
            self.model.training,
            torch.is_grad_enabled(),
            all(kernel.method in vars(kernel.owner) for kernel in self._kernels),
            bool(options),
            conditions.nesting_and_devices(x, inputs),
            *[tensor.requires_grad for tensor in inputs],
        )

    def _why_not_replayable(self, inputs: list[Any], options: Params) -> str | None:
        """Say what is special about this call, if a recording cannot stand in for it."""
        if self.model.module is not self.module:
            return "its model has been replaced"
        if options and not conditions.are_same_options(options, self.options):
            return "it passes arguments of its own to the model"
        return conditions.why_not_replayable(inputs, self.plan.step.device)


@dataclass(eq=False)
class _RecordableCall:
    """One call of the model, in the form that a tracer records.

    It keeps the model's own output, which the user's code needs even if the recording is refused.
    """

    call: Callable[[], Any]
    inputs: Tensors
    module: keras.Model
    tracer: Tracer
    has_run: bool = False
    output: Any = None

    def __call__(self) -> tuple[Tensors, CallSpec]:
        self.output = self.call()
        self.has_run = True
        tensors, spec = flatten_call(self.output, keras_compat.all_layers(self.module))

        assert self.tracer.guards is not None
        if conditions.are_any_among(self.inputs, self.tracer.guards.tensors):
            spec = spec._replace(fallback_reason="the model is called on one of its own tensors")
        return tensors, spec
