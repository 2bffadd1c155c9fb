"""The name that a callback monitors, in Keras's spelling or in skorch's."""

import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from skorch import NeuralNet
from skorch.callbacks import Callback, LRScheduler
from skorch.callbacks.scoring import ScoringBase
from torch.optim.lr_scheduler import ReduceLROnPlateau

from .._compat import optuna
from .._utils.history import is_bookkeeping, keras_name
from .._utils.introspection import package_of
from .._utils.modules import replaced
from .._utils.types import Params
from .directions import should_rise

#: The callbacks of these packages are known to look up their monitor as it is spelt.
LIBRARIES = ("keras", "skorch", "optuna", "optuna_integration")
NAME = re.compile(r"^(train_|valid_|val_)?(.*?)(_best)?$", re.DOTALL)
SYNONYMS = {"acc": "accuracy", "accuracy": "acc"}


def monitor_of(callback: object) -> tuple[str, str] | None:
    """Return the attribute that holds the name which a callback monitors, and that name."""
    for attribute in ("monitor", optuna.MONITOR):
        if isinstance(name := getattr(callback, attribute, None), str):
            return (attribute, name) if getattr(callback, "save_best_only", True) else None
    return None


def in_history(name: str, keys: Collection[str]) -> str | None:
    """Return the key of an epoch that a name stands for, such as valid_acc for val_accuracy."""
    prefix, metric, suffix = NAME.findall(name)[0]
    prefix = "valid_" if prefix.startswith("val") else "train_"
    spellings = [prefix + each + suffix for each in (metric, SYNONYMS.get(metric, metric))]
    return next((each for each in (name, *spellings) if each in keys), None)


def monitoring(
    callback: Callback, net: NeuralNet, logs: Params | None = None
) -> AbstractContextManager[None]:
    """Span a callback's `on_epoch_end`, in which its monitor is spelt as in the history.

    A Keras callback is given with its `logs`, and gets their spelling.
    """
    monitor = monitor_of(callback)
    if isinstance(callback, LRScheduler):  # Any other schedule has a monitor that it never reads.
        is_read = isinstance(callback.lr_scheduler_, ReduceLROnPlateau)
        monitor = monitor if is_read and callback.step_every == "epoch" else None
    return nullcontext() if monitor is None else _respelt(callback, *monitor, net, logs)


@contextmanager
def _respelt(
    callback: Any, attribute: str, name: str, net: NeuralNet, logs: Params | None
) -> Iterator[None]:
    row, changes = net.history[-1], {}
    key = in_history(name, row)
    if key is not None and logs is not None:
        logs.setdefault(name, row[key])  # The name of a checkpoint's file may have it too.
    if package_of(type(callback).on_epoch_end) in LIBRARIES:
        if key is None:
            raise _unknown(callback, name, row, logs is not None)
        changes[attribute] = key if logs is None else keras_name(key)
        changes |= _direction(callback, key, net)
    with replaced(callback, **changes), optuna.reporting(callback):
        yield


def _direction(callback: Callback, key: str, net: NeuralNet) -> Params:
    """Return the `mode` of a Keras callback, which knows the direction of Keras's metrics only."""
    if getattr(callback, "mode", None) != "auto":
        return {}
    for _, scorer in net.callbacks_:
        if isinstance(scorer, ScoringBase) and scorer.name_ == key:
            return {"mode": "max" if should_rise(scorer) else "min"}
    return {}


def _unknown(callback: Callback, name: str, row: Params, is_keras: bool) -> ValueError:
    keys = [key for key in row if key.endswith("_best") or not is_bookkeeping(key)]
    keys = [key for key in keys if key not in ("epoch", "dur")]
    names = [keras_name(key) for key in keys if not is_bookkeeping(key)] if is_keras else keys
    return ValueError(
        f"{type(callback).__name__} monitors {name!r}, but the epoch has only {sorted(names)}. "
        "Monitor one of those, or add the score to `metrics` or as an EpochScoring before it."
    )
