"""What a net's `__getstate__` returns, and the migration of earlier formats.

The net's own attributes keep their names, so a subclass can still add or drop its own. The
package's private records go under "_training" and "_keras", with names that never change.
"""

import inspect
import warnings
from collections.abc import Iterable, Iterator
from types import FunctionType

import torch
from skorch.callbacks import EpochScoring
from skorch.exceptions import DeviceWarning

from .._callbacks.best_checkpoint import CONTENTS
from .._compat import optuna
from .._fit.adapter import ModelAdapter
from .._fit.precision import make_scaler
from .._fit.progress import NetState
from .._fit.settings import Settings
from .._utils.devices import is_present
from .._utils.introspection import package_of
from .._utils.seeding import CPU
from .._utils.types import Params
from . import callbacks, main_module
from .objects import ROOT, Decoder, Encoder
from .versions import PICKLE_VERSION, check_version

#: The parameters that an earlier release did not store, with their defaults.
ADDED_PARAMETERS: Params = {"sync_batchnorm": False, "allow_nan": False, "ignore_label": None}

Substitutes = Iterable[tuple[object, object]]


def attributes_of(adapter: ModelAdapter) -> Params:
    """Return the attributes of a net that are stored under their own names."""
    left_out = (*adapter.RECORDS, "forward_iter")  # A scoring callback caches predictions there.
    return {k: v for k, v in vars(adapter.net).items() if k not in left_out} | {"accelerator": None}


def encode(
    adapter: ModelAdapter, in_fit: bool, stored: Params | None = None, substitutes: Substitutes = ()
) -> Params:
    """Return a net's state as plain data: on the CPU, without accelerator and training data."""
    net, state, stored = adapter.net, adapter.state, stored or attributes_of(adapter)
    scaler = stored.pop("scaler_", None)
    if isinstance(net.device, torch.device) and net.device.type != "cpu":
        stored["device"] = str(net.device)  # Another machine may not even know this type.
    carried = state.callback_states
    stored["_training"] = {
        "seed": state.seed,
        "accelerator": Settings(adapter).defaults(),
        "callbacks": callbacks.schedules(net.callbacks_, carried) if in_fit else carried,
        "scaler": None if scaler is None else scaler.state_dict(),
        # A torch optimizer pickles three attributes and forgets the rest, which LBFGS needs.
        "optimizers": {
            name: {k: v for k, v in vars(each).items() if k != "step" and not k.endswith("_hooks")}
            for name, each in stored.items()
            if isinstance(each, torch.optim.Optimizer)
        },
    }
    encoder = Encoder([(net, ROOT), *_substitutes(adapter), *substitutes])
    return {**encoder(stored), "_format_version": PICKLE_VERSION}


def model_part(stored: Params) -> list[object]:
    """Return the entries of a stored net that its model and its loss are made of."""
    built = stored.get("_keras", {}).get("built") or {}
    return [built.get("module"), built.get("criterion"), stored.get("predict_nonlinearity")]


def decode(stored: Params, net: object) -> tuple[Params, NetState]:
    """Return the attributes of a stored net, and its state. A Keras net has "_keras" among them."""
    check_version(stored["_format_version"], PICKLE_VERSION)
    if stored["_format_version"] == 1:
        attributes = _from_format_1(stored)
    else:
        attributes = Decoder(net, vars(net).pop(main_module.REPLACEMENTS, {}))(stored)
        if isinstance(stored.get("module"), FunctionType):
            attributes["module"] = stored["module"]  # The next fit uses an edited build function.
    taken = {name for cls in type(net).__mro__ for name in _parameters_of(cls)}
    attributes = {k: v for k, v in ADDED_PARAMETERS.items() if k in taken} | attributes
    del attributes["_format_version"]
    for name in (name for name in attributes if name.startswith("callbacks")):
        optuna.mark_copies(attributes[name])
    training = attributes.pop("_training")
    for name, own in training["optimizers"].items():
        attributes[name].__dict__.update(own)
    if training["scaler"] is not None:
        attributes["scaler_"] = make_scaler(CPU, training["scaler"])
    if (device := attributes["device"]) is not None and not is_present(device):
        message = f"The net was stored with device={device!r}, which is absent. It uses the CPU."
        warnings.warn(message, DeviceWarning, stacklevel=2)
        attributes["device"] = "cpu"
    state = NetState(training["seed"], None, training["accelerator"], training["callbacks"])
    return attributes, state


def _parameters_of(cls: type) -> Iterable[str]:
    is_ours = package_of(cls) == __name__.partition(".")[0] and "__init__" in vars(cls)
    return inspect.signature(vars(cls)["__init__"]).parameters if is_ours else ()


def _substitutes(adapter: ModelAdapter) -> Iterator[tuple[object, object]]:
    """Yield objects that must not be stored, each with what to store instead."""
    if (accelerator := adapter.net.accelerator) is not None:
        yield accelerator, None
    for _, callback in getattr(adapter.net, "callbacks_", ()):
        sink = getattr(callback, "sink", None)
        if accelerator is not None and getattr(sink, "__self__", None) is accelerator:
            yield sink, print
        if CONTENTS in vars(callback):
            yield vars(callback)[CONTENTS], None
        if isinstance(callback, EpochScoring):
            yield from ((callback.y_trues_, []), (callback.y_preds_, []))


def _from_format_1(stored: Params) -> Params:
    """Format 1 was the net's `__dict__`, with real objects and the private names of that time."""
    old: Params = {"num_processes": None, **stored}
    old["_training"] = {
        "seed": old.pop("_drawn_seed", None),
        "accelerator": old.pop("_inherited", {}),
        "callbacks": old.pop("_carried", {}),
        "scaler": old.pop("scaler_", None),
        "optimizers": old.pop("_optimizer_attributes"),
    }
    for name in ("_has_trained", "_training_mode"):
        old.pop(name, None)
    if (built := old.pop("_built", None)) is None:
        return old
    inputs = {key: old.pop("_" + key, None) for key in ("like", "column_labels", "input_columns")}
    inputs["float_dtype"] = old.pop("_float_dtype", "float32")
    model = {name.strip("_"): value for name, value in built.items()}
    old.pop("_n_learnable", None)
    defaults = {"initial_numbers": [], "masks_output": False}
    model |= {name: old.pop("_" + name, default) for name, default in defaults.items()}
    keras = {"inputs": inputs, "outdated": list(old.pop("_outdated", ())), "built": built and model}
    return {"distribution": None, **old, "_keras": keras}
