"""What a net's `__getstate__` returns, and the migration of earlier formats.

The net's own attributes keep their names, so a subclass can still add or drop its own. The
package's private records go under "_training" and "_keras", with names that never change.
"""

import warnings
from collections.abc import Iterable, Iterator
from types import FunctionType

import torch
from skorch import NeuralNet
from skorch.callbacks import EpochScoring
from skorch.exceptions import DeviceWarning

from .._callbacks.best_checkpoint import CONTENTS
from .._callbacks.states import schedules
from .._compat import optuna, sklearn_callbacks
from .._fit.model import FittedModel
from .._fit.precision import make_scaler
from .._utils.devices import CPU, is_present
from .._utils.types import Params
from . import main_module
from .objects import ROOT, Decoder, Encoder
from .parameters import added_parameters
from .versions import PICKLE_VERSION, check_version

#: Attributes that a net has only while one of its calls is running, or only in a worker. A scoring
#: callback caches predictions in `forward_iter`.
TRANSIENT = (
    "_running_fit",
    "_worker_link",
    "_reading_peers",
    "_undo_loading",
    "forward_iter",
    "_sklearn_tasks",
    *sklearn_callbacks.FIT_ATTRIBUTES,
)

Replacements = Iterable[tuple[object, object]]


def attributes_of(net: NeuralNet) -> Params:
    """Return the attributes of a net that are stored under their own names."""
    left_out = ("_fitted_model", sklearn_callbacks.CALLBACKS, *TRANSIENT)
    attributes = {name: value for name, value in vars(net).items() if name not in left_out}
    return attributes | {"accelerator": None}


def encode(
    net: NeuralNet,
    attributes: Params,
    model: FittedModel,
    *,
    accelerator_defaults: Params,
    in_fit: bool,
    replacements: Replacements = (),
) -> Params:
    """Return a net's attributes as plain data: on the CPU, without accelerator and training data.

    `replacements` are further objects that must not be stored, each with what to store instead.
    """
    stored = dict(attributes)
    scaler = stored.pop("scaler_", None)
    if isinstance(net.device, torch.device) and net.device.type != "cpu":
        stored["device"] = str(net.device)  # Another machine may not even know this type.

    # In a fit, scikit-learn's callbacks are tied to it, and some may be a meta-estimator's.
    of_sklearn = sklearn_callbacks.callbacks_in(vars(net))
    if of_sklearn and "_sklearn_tasks" not in vars(net):
        stored["_sklearn_callbacks"] = of_sklearn

    callback_states = model.callback_states
    if in_fit:
        callback_states = schedules(net.callbacks_, callback_states)
    stored["_training"] = {
        "seed": model.seed,
        "accelerator": accelerator_defaults,
        "callbacks": callback_states,
        "scaler": None if scaler is None else scaler.state_dict(),
        "optimizers": {
            name: _optimizer_attributes(value)
            for name, value in stored.items()
            if isinstance(value, torch.optim.Optimizer)
        },
    }
    encoder = Encoder([(net, ROOT), *_replacements(net), *replacements])
    return {**encoder(stored), "_format_version": PICKLE_VERSION}


def _optimizer_attributes(optimizer: torch.optim.Optimizer) -> Params:
    """Return all of an optimizer's data. torch pickles three attributes, too few for LBFGS."""
    return {
        name: value
        for name, value in vars(optimizer).items()
        if name != "step" and not name.endswith("_hooks")
    }


def model_part(stored: Params) -> list[object]:
    """Return the entries of a stored net that its model and its loss are made of."""
    built = stored.get("_keras", {}).get("built") or {}
    return [built.get("module"), built.get("criterion"), stored.get("predict_nonlinearity")]


def decode(stored: Params, net: NeuralNet, model: FittedModel) -> Params:
    """Return the attributes of a stored net, and fill in the fields of its new `model`.

    A Keras net has "_keras" among the attributes.
    """
    check_version(stored["_format_version"])
    if stored["_format_version"] == 1:
        attributes = _from_format_1(stored)
    else:
        attributes = Decoder(net, vars(net).pop(main_module.REPLACEMENTS, {}))(stored)
        if isinstance(stored.get("module"), FunctionType):
            attributes["module"] = stored["module"]  # The next fit uses an edited build function.
    del attributes["_format_version"]
    attributes = added_parameters(type(net)) | attributes

    for name, value in attributes.items():
        if name.startswith("callbacks"):
            optuna.mark_copies(value)

    if "_sklearn_callbacks" in attributes:
        net.set_callbacks(*attributes.pop("_sklearn_callbacks"))

    training = attributes.pop("_training")
    model.seed = training["seed"]
    model.accelerator_defaults = training["accelerator"]
    model.callback_states = training["callbacks"]
    for name, optimizer_attributes in training["optimizers"].items():
        attributes[name].__dict__.update(optimizer_attributes)
    if training["scaler"] is not None:
        attributes["scaler_"] = make_scaler(CPU, training["scaler"])

    device = attributes["device"]
    if device is not None and not is_present(device):
        message = f"The net was stored with device={device!r}, which is absent. It uses the CPU."
        warnings.warn(message, DeviceWarning, stacklevel=2)
        attributes["device"] = "cpu"
    return attributes


def _replacements(net: NeuralNet) -> Iterator[tuple[object, object]]:
    """Yield objects that must not be stored, each with what to store instead."""
    accelerator = net.accelerator
    if accelerator is not None:
        yield accelerator, None
    for _, callback in getattr(net, "callbacks_", ()):
        sink = getattr(callback, "sink", None)
        if accelerator is not None and getattr(sink, "__self__", None) is accelerator:
            yield sink, print
        if CONTENTS in vars(callback):
            yield vars(callback)[CONTENTS], None
        if isinstance(callback, EpochScoring):
            yield callback.y_trues_, []
            yield callback.y_preds_, []


def _from_format_1(stored: Params) -> Params:
    """Format 1 was the net's `__dict__`, with real objects and the private names of that time."""
    old = dict(stored)
    old["_training"] = {
        "seed": old.pop("_drawn_seed", None),
        "accelerator": old.pop("_inherited", {}),
        "callbacks": old.pop("_carried", {}),
        "scaler": old.pop("scaler_", None),
        "optimizers": old.pop("_optimizer_attributes"),
    }
    for name in ("_has_trained", "_training_mode", "_n_learnable"):
        old.pop(name, None)

    old_built = old.pop("_built", None)
    if old_built is None:  # The net trains a torch module.
        return old

    built = {name.strip("_"): value for name, value in old_built.items()}
    built["initial_numbers"] = old.pop("_initial_numbers", [])
    built["masks_output"] = old.pop("_masks_output", False)
    old["_keras"] = {
        "inputs": {
            "like": old.pop("_like", None),
            "column_labels": old.pop("_column_labels", None),
            "input_columns": old.pop("_input_columns", None),
            "float_dtype": old.pop("_float_dtype", "float32"),
        },
        "outdated": list(old.pop("_outdated", ())),
        "built": built if old_built else {},
    }
    return old
