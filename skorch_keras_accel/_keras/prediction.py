"""How a Keras net predicts, and when it may take a shorter way to the same output.

The plain way is skorch's: a dataset, a loader, and a call of the model for each batch. A small
array can skip the loader, and a model that is called often is replayed (`_tracing/predictor.py`).
`params` are the net's attributes.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from accelerate.utils import convert_to_fp32
from skorch.dataset import Dataset
from torch.utils.data import DataLoader

from .._fit.precision import Precision
from .._tracing import predictor
from .._utils.types import Params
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
        with predictor.predicting(model, precision, training=training, is_reference=is_reference):
            output = model.module.predict_step(x) if uses_predict_step else infer(x)
            return convert_to_fp32(output)

    device = model.placed_on
    if training or uses_predict_step or not may_replay_infer or device is None:
        return compute()
    return predictor.predictor_of(model)(compute, x, device)
