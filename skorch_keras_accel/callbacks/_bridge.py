"""Fits callbacks to a Keras net: Keras's to skorch's loop, and skorch's to a Keras model."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from numbers import Real
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import keras
from skorch import callbacks as skorch_callbacks
from skorch.callbacks import Callback

from .._compat import keras as keras_compat
from .._history import is_bookkeeping
from .._keras.object_graph import is_library
from .._keras.variables import PositionalState
from .._state.files import replacing
from .._state.plain import plain_items
from .ema import EMA
from .plot import LivePlot

BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_grad_computed")
#: They act on every batch, but not on anything that a recorded step assumes.
HARMLESS = (
    EMA,
    skorch_callbacks.EpochScoring,
    skorch_callbacks.GradientNormClipping,
    skorch_callbacks.LRScheduler,
    skorch_callbacks.ProgressBar,
)
#: They work on a model whose weights are sharded.
WEIGHTLESS = (
    *HARMLESS,
    LivePlot,
    *(skorch_callbacks.EpochTimer, skorch_callbacks.PassthroughScoring, skorch_callbacks.PrintLog),
)
KERAS_WEIGHTLESS = (
    *(keras.callbacks.CSVLogger, keras.callbacks.LearningRateScheduler),
    *(keras.callbacks.ReduceLROnPlateau, keras.callbacks.TerminateOnNaN),
)
KERAS_BATCH_HOOKS = [
    f"on_{phase}batch_{edge}" for phase in ("", "train_", "test_") for edge in ("begin", "end")
]
#: They need Keras's own loop: to resume it, or to write through TensorFlow.
UNSUPPORTED = {
    "BackupAndRestore": "skorch's Checkpoint with LoadInitState",
    "OrbaxCheckpoint": "ModelCheckpoint",
    "TensorBoard": "skorch.callbacks.TensorBoard",
}


def implements(callback: Any, hook: str) -> bool:
    return hook in vars(callback) or getattr(type(callback), hook) is not getattr(Callback, hook)


def may_change_model(callback: Any) -> bool:
    """Tell whether a callback might change the model between two batches."""
    return type(callback) not in HARMLESS and acts_per_batch(callback)


def acts_per_batch(callback: Any) -> bool:
    """Tell whether a callback needs its hooks called between two training batches."""
    if isinstance(callback, KerasCallback):
        return callback.per_batch
    if type(callback) is skorch_callbacks.LRScheduler:
        return callback.step_every != "epoch"
    if type(callback) is skorch_callbacks.EpochScoring:  # It only collects.
        return False
    return any(implements(callback, each) for each in BATCH_HOOKS)


def may_need_weights(callback: Any, hook: str) -> bool:
    """Tell whether a callback might read, save or replace weights in a hook of the epoch."""
    if isinstance(callback, KerasCallback):
        inner = callback.callback
        if type(inner) is keras.callbacks.EarlyStopping:
            return inner.restore_best_weights
        return not (isinstance(inner, KERAS_WEIGHTLESS) and is_library(inner))
    if type(callback) is skorch_callbacks.EarlyStopping:
        return callback.load_best
    if type(callback) in (skorch_callbacks.EpochScoring, skorch_callbacks.BatchScoring):
        return not callback.use_caching
    return type(callback) not in WEIGHTLESS and implements(callback, hook)


def keeps_files(callback: Any) -> bool:
    """Tell whether a callback uses a file all through a fit, which its clones would use too."""
    kinds = skorch_callbacks.Checkpoint, keras.callbacks.ModelCheckpoint, keras.callbacks.CSVLogger
    return isinstance(getattr(callback, "callback", callback), kinds)


def collects_outputs(callback: Any) -> bool:
    return type(callback) is skorch_callbacks.EpochScoring and bool(callback.on_train)


def adapted(callback: Any) -> Any:
    """Return the callback as it should be called at the end of an epoch or a fit."""
    if isinstance(callback, skorch_callbacks.EarlyStopping) and callback.load_best:
        return SimpleNamespace(
            on_epoch_end=lambda net, **kwargs: callback.on_epoch_end(_Positional(net), **kwargs),
            on_train_end=lambda net, **kwargs: callback.on_train_end(_Positional(net), **kwargs),
        )
    return callback


class _Positional:
    """A net whose `module_.state_dict()` really holds all weights."""

    def __init__(self, net: Any) -> None:
        self.net, self.module_ = net, PositionalState(net.module_)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.net, name)


def keras_logs(row: dict[str, Any]) -> dict[str, Any]:
    """Rename a row of skorch's history: train_loss to loss, valid_loss to val_loss."""
    return {
        key.removeprefix("train_").replace("valid_", "val_", key.startswith("valid_")): value
        for key, value in row.items()
        if key not in ("epoch", "dur") and not is_bookkeeping(key)
    }


class KerasCallback(Callback):
    """Gives a Keras callback zero-based epochs, Keras's log keys and the bare model."""

    def __init__(self, callback: Any) -> None:
        self.callback = callback
        self.per_batch = any(
            name in vars(callback) or not keras_compat.is_default(getattr(callback, name))
            for name in KERAS_BATCH_HOOKS
        )

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        attributes = vars(self.callback)
        if is_library(self.callback):
            names = attributes.keys() & inspect.signature(type(self.callback)).parameters.keys()
        else:  # A user's class may keep its arguments under any name.
            names = {name for name in attributes if name[0] != "_"} - {"params"}
        return {name: attributes[name] for name in names}

    def set_params(self, **params: Any) -> None:
        for name, value in params.items():
            if not hasattr(self.callback, name):
                raise ValueError(f"{type(self.callback).__name__} has no parameter {name!r}.")
            setattr(self.callback, name, value)

    def initialize(self) -> "KerasCallback":
        for name, instead in UNSUPPORTED.items():
            if isinstance(self.callback, getattr(keras.callbacks, name, ())):
                raise ValueError(f"keras.callbacks.{name} is not supported. Use {instead}.")
        if isinstance(self.callback, keras.callbacks.ModelCheckpoint):
            # The one callback that keeps the best score of an earlier fit.
            self.callback.best = vars(self.callback).setdefault("_first_best", self.callback.best)
        if getattr(self.callback, "monitor_op", None) is not None and is_library(self.callback):
            # Keras chooses these on first use, by changing the sign of `min_delta` in place.
            self.callback.monitor_op, self.callback.min_delta = None, abs(self.callback.min_delta)
        return self

    def state_dict(self) -> dict[str, Any]:
        """Return the callback's data attributes, less its constructor's parameters."""
        settings = {"params", "_model", *inspect.signature(type(self.callback)).parameters}
        settings |= {"monitor_op", "csv_file", "writer", "keys", "append_header"}
        return plain_items({k: v for k, v in vars(self.callback).items() if k not in settings})

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self.callback).update(state)

    def on_train_begin(self, net: Any, **kwargs: Any) -> None:
        self.callback.set_model(net.module_)
        epochs = len(net.history) + net._runtime.epochs
        self.callback.set_params({"epochs": epochs, "steps": None, "verbose": net.verbose})
        self.logs: dict[str, Any] = {}
        self.callback.on_train_begin({})

    def on_train_end(self, net: Any, **kwargs: Any) -> None:
        self.callback.on_train_end(self.logs)

    def release(self) -> None:
        """Keep the model and files out of the user's callback, which `clone` would copy."""
        self.callback.set_model(None)
        if isinstance(self.callback, keras.callbacks.CSVLogger):
            self.callback.on_train_end()  # Closes its file after an error too.
            self.callback.csv_file = None

    def on_epoch_begin(self, net: Any, **kwargs: Any) -> None:
        self.epoch, self.index = len(net.history) - 1, 0
        self.total = self.rows = 0.0
        self.callback.on_epoch_begin(self.epoch, {})

    def on_epoch_end(self, net: Any, **kwargs: Any) -> None:
        self.logs = keras_logs(net.history[-1])
        before = set(self.logs)
        with self._saving_whole_files():
            self.callback.on_epoch_end(self.epoch, self.logs)
        for name in self.logs.keys() - before:  # As Keras's History would, such as learning_rate.
            if isinstance(self.logs[name], Real):
                net.history.record(name, float(self.logs[name]))

    def on_test_begin(self, net: Any) -> None:
        net.module_.stop_evaluating = False
        self.index, self.total, self.rows = 0, 0.0, 0.0
        self.callback.on_test_begin({})

    def on_test_end(self, metrics: dict[str, Any]) -> None:
        loss = {"loss": self.total / self.rows} if self.rows else {}
        self.callback.on_test_end({**metrics, **loss})

    def on_batch_begin(self, net: Any, training: bool = True, **kwargs: Any) -> None:
        if self.per_batch:
            hook = "on_train_batch_begin" if training else "on_test_batch_begin"
            getattr(self.callback, hook)(self.index, {})

    def on_batch_end(self, net: Any, training: bool = True, **kwargs: Any) -> None:
        if training and not self.per_batch:
            return
        prefix, row = "train" if training else "valid", net.history[-1]["batches"][-1]
        self.total += row[prefix + "_loss"] * row[prefix + "_batch_size"]
        self.rows += row[prefix + "_batch_size"]
        if self.per_batch:
            logs = kwargs.get("logs") or net._metric_results()
            hook = "on_train_batch_end" if training else "on_test_batch_end"
            with self._saving_whole_files():  # Keras reports the mean of the epoch so far.
                getattr(self.callback, hook)(self.index, {**logs, "loss": self.total / self.rows})
        self.index += 1

    @contextmanager
    def _saving_whole_files(self) -> Iterator[None]:
        """Have a `ModelCheckpoint` replace its file only once the new one is whole."""
        if not isinstance(self.callback, keras.callbacks.ModelCheckpoint):
            yield
            return
        model, names = self.callback.model, ("save", "save_weights")
        vars(model).update({name: partial(_save_whole, getattr(model, name)) for name in names})
        try:
            yield
        finally:
            for name in names:
                del vars(model)[name]


def _save_whole(save: Callable[..., Any], path: Any, *args: Any, **kwargs: Any) -> None:
    if "://" in str(path):  # Keras uploads such a file once it is written.
        return save(path, *args, **kwargs)
    # Keras chooses the format by the end of the name.
    with replacing(path, suffix="".join(Path(path).suffixes[-2:])) as draft:
        save(str(draft), *args, **kwargs)
