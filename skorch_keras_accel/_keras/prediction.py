"""How a Keras net predicts, and when it may take a shorter way to the same output.

The plain way is skorch's: a dataset, a loader, and a call of the model for each batch. A small
array can skip the loader, and a model that is called often is replayed (`_tracing/predictor.py`).
`params` are the net's attributes.
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import numpy as np
import torch
from accelerate.utils import convert_to_fp32
from skorch.dataset import Dataset
from torch.utils.data import DataLoader

from .._compat import keras as keras_compat
from .._data import Batch, Loader
from .._fit.precision import Precision
from .._tracing import predictor
from .._utils.modules import scratch_buffers
from .._utils.seeding import rng_lock
from .._utils.types import Params
from . import rowwise
from .kernels import using_kernels, using_lora_kernels
from .model import FittedKerasModel

#: `forward` may bypass these methods of the net if none of them is overridden.
METHODS = ("forward_iter", "get_dataset", "get_iterator", "evaluation_step", "infer")


def is_one_batch(params: Params, X: Any) -> bool:
    """Tell whether a loader, which costs as much as a small model, would just pass X on."""
    is_array = type(X) is np.ndarray and X.dtype.kind in "fiu" and X.ndim > 1
    batch_size = params["batch_size"]
    if not (is_array and type(batch_size) is int and len(X) <= batch_size):
        return False

    names = " ".join(params)  # One search of this text is quicker than a loop.
    has_options = "dataset__" in names or "iterator_valid__" in names
    is_stock = params["dataset"] is Dataset and params["iterator_valid"] is DataLoader
    return is_stock and not has_options


def check_keeps_rows(loader_options: Params, net_name: str) -> None:
    """Refuse options with which a subclass's `get_iterator` would not give each row in order."""
    for name in ("shuffle", "drop_last", "sampler"):
        if loader_options.get(name):
            raise ValueError(
                f"{net_name} predicts through its own get_iterator, so "
                f"iterator_valid__{name} would reorder or drop rows. Remove it."
            )


def may_replay(params: Params, model: FittedKerasModel) -> bool:
    """Tell whether a prediction outside a fit is a plain call of the model, fit to be recorded."""
    module = model.module
    if not params["unwrap_after_train"] or module.training:
        return False
    return params["engine"] != "eager" and not module.run_eagerly


def may_have_replay(params: Params, model: FittedKerasModel, X: Any) -> bool:
    """Tell whether an earlier prediction may have left a replay that can take X as it is."""
    if model.predictor is None or not model.predictor.may_have_replay_of(model.module):
        return False
    if not (is_one_batch(params, X) and may_replay(params, model)):
        return False
    return not model.has_own("predict_step")


def batch_output(
    model: FittedKerasModel,
    x: Any,
    *,
    infer: Callable[[Any], Any],
    set_training: Callable[[bool], None],
    get_precision: Callable[[], Precision],
    training: bool,
    is_reference: bool,
    may_replay_infer: bool,
) -> Any:
    """Return the output for one batch, from the model's own `predict_step` if it has one."""
    uses_predict_step = not training and model.has_own("predict_step")

    def compute() -> Any:
        precision = get_precision()
        set_training(training)
        with predicting(model, precision, training=training, is_reference=is_reference):
            output = model.module.predict_step(x) if uses_predict_step else infer(x)
            return convert_to_fp32(output)

    device = model.placed_on
    if training or uses_predict_step or not may_replay_infer or device is None:
        return compute()
    return predictor.predictor_of(model)(compute, x, device)


def joined_outputs(
    module: keras.Model, batches: Loader, step: Callable[[Batch], Any]
) -> Iterator[Any]:
    """Yield each batch's output. Where rows cannot affect each other, compute many at once."""
    size = batches.batch_size
    rowwise.enlarge_batches(module, batches)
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
