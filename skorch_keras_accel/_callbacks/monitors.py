"""Lets a callback monitor a score under Keras's name for it or under skorch's."""

import re
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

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
#: Splits a monitored name into its prefix, its metric and its suffix.
NAME_PARTS = re.compile(r"^(train_|valid_|val_)?(.*?)(_best)?$", re.DOTALL)
SYNONYMS = {"acc": "accuracy", "accuracy": "acc"}


class Monitor(NamedTuple):
    """The name of the score that a callback monitors, and the attribute that holds that name."""

    attribute: str
    name: str


def monitor_of(callback: object) -> Monitor | None:
    """Return what a callback monitors, or None if no score decides what it does."""
    # A Keras ModelCheckpoint that saves every epoch has a monitor, but ignores it.
    if not getattr(callback, "save_best_only", True):
        return None

    for attribute in ("monitor", optuna.MONITOR):
        name = getattr(callback, attribute, None)
        if isinstance(name, str):
            return Monitor(attribute=attribute, name=name)
    return None


def monitoring(
    callback: Callback, net: NeuralNet, logs: Params | None = None
) -> AbstractContextManager[None]:
    """Return a block for a callback's `on_epoch_end`, in which the callback finds its score.

    Inside the block, a skorch callback's monitor is spelt as in the net's history. For a Keras
    callback, pass the `logs` that it will get, and its monitor is spelt as in those.
    """
    monitor = monitor_of(callback)
    if monitor is None or _ignores_monitor(callback):
        return nullcontext()
    return _respelt(callback, monitor, net, logs)


def _ignores_monitor(callback: Callback) -> bool:
    """Tell whether a callback is an `LRScheduler` that has a monitor but never reads it."""
    if not isinstance(callback, LRScheduler):
        return False
    reduces_on_plateau = isinstance(callback.lr_scheduler_, ReduceLROnPlateau)
    return not (reduces_on_plateau and callback.step_every == "epoch")


@contextmanager
def _respelt(
    callback: Any, monitor: Monitor, net: NeuralNet, logs: Params | None
) -> Iterator[None]:
    is_keras = logs is not None
    epoch = net.history[-1]
    key = _history_key(monitor.name, epoch)
    if key is not None and logs is not None:
        # The name of a checkpoint's file may use the user's spelling too.
        logs.setdefault(monitor.name, epoch[key])

    attributes = {}
    if package_of(type(callback).on_epoch_end) in LIBRARIES:
        if key is None:
            raise _unknown_monitor_error(callback, monitor.name, epoch, is_keras=is_keras)
        attributes[monitor.attribute] = keras_name(key) if is_keras else key

        # Keras's mode="auto" knows the direction of Keras's own metrics only.
        if getattr(callback, "mode", None) == "auto":
            scorer = _scorer_of(key, net)
            if scorer is not None:
                attributes["mode"] = "max" if should_rise(scorer) else "min"

    with replaced(callback, **attributes), optuna.reporting(callback):
        yield


def _history_key(name: str, keys: Collection[str]) -> str | None:
    """Return the key of an epoch that a name stands for, such as valid_acc for val_accuracy."""
    if name in keys:
        return name

    prefix, metric, suffix = NAME_PARTS.findall(name)[0]
    skorch_prefix = "valid_" if prefix.startswith("val") else "train_"
    for spelling in (metric, SYNONYMS.get(metric, metric)):
        key = skorch_prefix + spelling + suffix
        if key in keys:
            return key
    return None


def _scorer_of(key: str, net: NeuralNet) -> ScoringBase | None:
    """Return the scoring callback that records a key in the history, if there is one."""
    for _, callback in net.callbacks_:
        if isinstance(callback, ScoringBase) and callback.name_ == key:
            return callback
    return None


def _unknown_monitor_error(
    callback: Callback, name: str, epoch: Params, *, is_keras: bool
) -> ValueError:
    keys = [key for key in epoch if key not in ("epoch", "dur")]
    if is_keras:
        choices = [keras_name(key) for key in keys if not is_bookkeeping(key)]
    else:
        choices = [key for key in keys if key.endswith("_best") or not is_bookkeeping(key)]
    return ValueError(
        f"{type(callback).__name__} monitors {name!r}, but the epoch has only {sorted(choices)}. "
        "Monitor one of those, or add the score to `metrics` or as an EpochScoring before it."
    )
