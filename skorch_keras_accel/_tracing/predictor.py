"""From batches to a Keras model's output, by a replay once a net keeps being asked for it."""

import math
import threading
from collections.abc import Callable, Hashable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._data import Batch, Loader, leaves
from .._fit.precision import Precision
from .._keras import rowwise
from .._keras.kernels import using_kernels, using_lora_kernels
from .._keras.model import FittedKerasModel
from .._utils.modules import scratch_buffers
from .._utils.seeding import rng_lock
from .._utils.types import Tensors
from .output_spec import OutputSpec
from .tracer import MANY_OPERATORS, MANY_STEPS, Tracer

#: Recording costs about as much as this many eager calls save.
FEWEST_CALLS = 16


def joined_outputs(
    module: keras.Model, batches: Loader, step: Callable[[Batch], Any]
) -> Iterator[Any]:
    """Yield each batch's output. Where rows cannot affect each other, compute many at once."""
    size = batches.batch_size
    batches = rowwise.in_larger_batches(module, batches)
    for batch in batches:
        output = step(batch)
        if size is None or batches.batch_size == size:
            yield output
        else:
            for part in Batch(output, None).split(size):
                yield part[0]


@contextmanager
def evaluating(model: FittedKerasModel, precision: Precision, training: bool) -> Iterator[None]:
    """Span a call of the Keras model for a prediction."""
    with (
        keras.device(str(precision.device)),
        torch.set_grad_enabled(training),
        precision.autocast(),
        model.fetching(),
    ):
        yield


@contextmanager
def predicting(
    model: FittedKerasModel, precision: Precision, *, training: bool, is_reference: bool
) -> Iterator[None]:
    """Like `evaluating`, with our kernels. In training mode, the model is left as it was."""
    module = model.module
    with evaluating(model, precision, training), ExitStack() as scopes:
        if training:
            scopes.enter_context(_sampling(module))
        elif not is_reference:
            kernels = using_lora_kernels if _is_sharded(module) else using_kernels
            scopes.enter_context(kernels(module))
        yield


def _is_sharded(module: keras.Model) -> bool:
    return any(keras_compat.source_of(weight) for weight in module.weights)


@contextmanager
def _sampling(module: keras.Model) -> Iterator[None]:
    """Let a model run in training mode, and keep only what its next call must follow on."""
    layers = keras_compat.all_layers(module)
    if keras_compat.in_stateless_scope():
        # The caller's own scope already keeps all assignments away from the model.
        with rng_lock(), scratch_buffers(layers):
            yield
        return

    with rng_lock(), scratch_buffers(layers), keras.StatelessScope() as scope:
        yield
    rnn_states = [layer.states for layer in layers if isinstance(layer, keras.layers.RNN)]
    for variable in [*keras_compat.seed_variables(module), *keras.tree.flatten(rnn_states)]:
        value = scope.get_current_value(variable)
        if value is not None:
            variable.assign(value)


def predictor_of(model: FittedKerasModel) -> "Predictor":
    if model.predictor is None or model.predictor.module is not model.module:
        model.predictor = Predictor(model.module)
    return model.predictor


class Predictor:
    """Replays a model's forward pass once that pays. A replay equals the call bit for bit."""

    def __init__(self, module: keras.Model) -> None:
        self.module = module
        self.n_calls = 0
        self.tracer = Tracer(lambda: [module], most_operators=MANY_OPERATORS)
        self.lock = threading.Lock()

    def __call__(self, forward: Callable[[], Any], x: Any, device: torch.device) -> Any:
        """Return what `forward` does, which calls the model on `x`."""
        tracer = self.tracer
        self._count_call()
        may_replay = self.n_calls > FEWEST_CALLS and tracer.fallback_reason is None
        if not may_replay or _in_callers_scope(device):
            return forward()
        if not self.lock.acquire(blocking=False):  # Other threads need not wait.
            return forward()

        kind = _kind_of_call(x, device)
        result = None
        try:
            tracer.check()
            replay = tracer.ready_replay(kind, leaves(x))
            if replay is None:
                result = tracer.run(kind, lambda: _flattened(forward()), x)
                if result is not None and keras_compat.added_losses(self.module):
                    tracer.give_up("a replay would leave `model.losses` behind")
        finally:
            self.lock.release()

        if replay is not None:
            return replay.program.output_spec.pack(replay(*leaves(x)))
        if result is None:
            return forward()
        outputs, spec = result
        return spec.pack(outputs)

    def may_have_replay_of(self, module: keras.Model) -> bool:
        return module is self.module and self.tracer.guards is not None

    def replay_if_ready(self, x: torch.Tensor, device: torch.device) -> Any:
        """Return the model's output for `x` if a replay can compute it now, and else None."""
        if _in_callers_scope(device) or not self.lock.acquire(blocking=False):
            return None
        try:
            self.tracer.check()
            replay = self.tracer.ready_replay(_kind_of_call(x, device), [x])
        finally:
            self.lock.release()

        if replay is None:
            return None
        self._count_call()
        return replay.program.output_spec.pack(replay(x))

    def _count_call(self) -> None:
        self.n_calls += 1
        if self.n_calls == MANY_STEPS:  # By now even a large recording pays.
            self.tracer.most_operators = math.inf
            self.tracer.fallback_reason = None


def _kind_of_call(x: Any, device: torch.device) -> Hashable:
    input_names = tuple(sorted(x)) if isinstance(x, dict) else type(x).__name__
    return "predict", device, input_names


def _in_callers_scope(device: torch.device) -> bool:
    """Tell whether the caller has changed what a call does, in a way that a replay would miss."""
    in_torch_scope = torch.is_autocast_enabled(device.type) or torch.is_inference_mode_enabled()
    return in_torch_scope or keras_compat.in_stateless_scope()


def _flattened(output: Any) -> tuple[Tensors, OutputSpec]:
    return keras.tree.flatten(output), OutputSpec.of([], output)
