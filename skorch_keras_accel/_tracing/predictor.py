"""From batches to a Keras model's output, by a replay once a net keeps being asked for it."""

import math
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import numpy as np
import torch
from accelerate.utils import convert_to_fp32
from skorch.dataset import Dataset
from torch.utils.data import DataLoader

from .._compat import keras as keras_compat
from .._data import Batch, Loader, leaves
from .._engines.traced import Outputs
from .._fit.precision import Precision
from .._fit.settings import Settings
from .._keras import adapting, probe, rowwise
from .._keras.adapter import KerasAdapter
from .._keras.kernels import using_kernels
from .._utils.modules import scratch_buffers
from .._utils.seeding import brief_turn, seeded
from .tracer import MANY_OPERATORS, MANY_STEPS, Tracer

#: Recording costs about as much as this many eager calls save.
FEWEST_CALLS = 16


def is_one_batch(adapter: KerasAdapter, X: Any) -> bool:
    """Tell whether a loader, which costs as much as a small model, would just pass X on."""
    net = adapter.net
    is_array = type(X) is np.ndarray and X.dtype.kind in "fiu" and X.ndim > 1
    if not (is_array and type(net.batch_size) is int and len(X) <= net.batch_size):
        return False
    has_options = "dataset__" in (names := " ".join(vars(net))) or "iterator_valid__" in names
    is_stock = net.dataset is Dataset and net.iterator_valid is DataLoader
    return is_stock and not has_options and not adapter.overridden(["get_dataset", "get_iterator"])


def outputs(
    adapter: KerasAdapter, batches: Loader, step: Callable[[Batch], Any], may_join: bool
) -> Iterator[Any]:
    """Yield each batch's output. Where rows cannot affect each other, compute many at once."""
    size = batches.batch_size
    is_chosen = "batch_size" in adapter.net.get_params_for("iterator_valid")
    may_join = may_join and not (is_chosen or adapter.overridden(["infer", "evaluation_step"]))
    batches = _in_larger_batches(adapter.model, batches) if may_join else batches
    for output in map(step, batches):
        if size is None or batches.batch_size == size:
            yield output
        else:
            yield from (part[0] for part in Batch(output, None).split(size))


def adapt(adapter: KerasAdapter, batches: Callable[[], Loader]) -> None:
    """If the model is new, adapt its preprocessing layers to some batches."""
    model, state = adapter.model, adapter.model_state
    if state.is_new and (layers := adapting.unadapted(model)):
        if adapter.has_own("call"):
            adapter.set_training(False)
            with seeded(0), adapter.fetching():
                adapting.adapt(model, partial(_call, model), _in_larger_batches(model, batches()))
        else:
            message = f"{layers[0].name} cannot be adapted, as the model has no call. Adapt it."
            warnings.warn(message, stacklevel=2)
    state.is_new = False


def _call(model: keras.Model, batch: Batch) -> object:
    return probe.call(model, batch[0], training=False)


def _in_larger_batches(model: keras.Model, batches: Loader) -> Loader:
    """Join batches, as far as the model's rows cannot affect each other."""
    if (size := batches.batch_size) is not None and len(batches) > 1:
        batches.batch_size = size * max(1, rowwise.most_rows(model) // size)
    return batches


def predict(adapter: KerasAdapter, x: Any, training: bool, in_fit: Precision | None) -> Any:
    """Return the model's output for one batch. `in_fit` is the precision of a running fit."""
    net, model, state = adapter.net, adapter.model, adapter.model_state
    has_own_step = adapter.has_own("predict_step") and not training

    def forward() -> Any:
        scope = _sampling(model) if training else _kernels(adapter)
        with evaluating(adapter, in_fit or Settings(adapter).for_prediction(), training), scope:
            return convert_to_fp32(model.predict_step(x) if has_own_step else net.infer(x))

    is_plain = not (training or has_own_step or model.training or adapter.overridden(["infer"]))
    is_wanted = net.engine != "eager" and not model.run_eagerly and net.unwrap_after_train
    if in_fit or not (is_plain and is_wanted and (device := adapter.state.placed_on)):
        return forward()
    if state.predictor is None or state.predictor.model is not model:
        state.predictor = Predictor(model)
    return state.predictor(forward, x, device)


@contextmanager
def evaluating(adapter: KerasAdapter, precision: Precision, training: bool) -> Iterator[None]:
    """Span a call of the model for a prediction."""
    adapter.set_training(training)
    device = str(precision.device)
    with (
        keras.device(device),
        torch.set_grad_enabled(training),
        precision.autocast(),
        adapter.fetching(),
    ):
        yield


def _kernels(adapter: KerasAdapter) -> AbstractContextManager[None]:
    is_sharded = any(map(keras_compat.source_of, adapter.model.weights))
    is_wanted = adapter.net.engine != "eager" and not is_sharded
    return using_kernels(adapter.model) if is_wanted else nullcontext()


@contextmanager
def _sampling(model: keras.Model) -> Iterator[None]:
    """Let a model run in training mode, and keep only what its next call must follow on."""
    layers = keras_compat.all_layers(model)
    # A scope of the caller's own already keeps all assignments away from the model.
    scope = None if keras_compat.in_stateless_scope() else keras.StatelessScope()
    with brief_turn(), scratch_buffers(layers), scope or nullcontext():
        yield
    states = [each.states for each in layers if isinstance(each, keras.layers.RNN)]
    for variable in [*keras_compat.seed_variables(model), *keras.tree.flatten(states)]:
        if scope and (value := scope.get_current_value(variable)) is not None:
            variable.assign(value)


class Predictor:
    """Replays a model's forward pass once that pays. A replay equals the call bit for bit."""

    def __init__(self, model: keras.Model) -> None:
        self.model, self.calls = model, 0
        self.tracer = Tracer(lambda: [model], most_operators=MANY_OPERATORS)
        self.lock = threading.Lock()

    def __call__(self, forward: Callable[[], Any], x: Any, device: torch.device) -> Any:
        """Return what `forward` does, which calls the model on `x`."""
        self.calls += 1
        if self.calls == MANY_STEPS:  # By now even a large recording pays.
            self.tracer.most_operators, self.tracer.fallback_reason = math.inf, None
        tracer = self.tracer
        worthwhile = (
            self.calls > FEWEST_CALLS and tracer.fallback_reason is None and not _in_scope(device)
        )
        if not worthwhile or not self.lock.acquire(blocking=False):  # Other threads need not wait.
            return forward()
        try:
            tracer.check()
            names = tuple(sorted(x)) if isinstance(x, dict) else type(x).__name__
            kind = "predict", device, names
            if (replay := tracer.settled(kind, leaves(x))) is None:
                found = tracer.run(kind, lambda: _flattened(forward()), x)
                if found is not None and keras_compat.added_losses(self.model):
                    tracer.give_up("a replay would leave `model.losses` behind")
        finally:
            self.lock.release()
        if replay is not None:
            found = replay(*leaves(x)), replay.program.output_spec
        return forward() if found is None else found[1].pack(found[0])


def _in_scope(device: torch.device) -> bool:
    """Tell whether the caller has changed what a call does, in a way that a replay would miss."""
    in_torch_scope = torch.is_autocast_enabled(device.type) or torch.is_inference_mode_enabled()
    return in_torch_scope or keras_compat.in_stateless_scope()


def _flattened(output: Any) -> tuple[list[torch.Tensor], Outputs]:
    return keras.tree.flatten(output), Outputs.of([], output)
