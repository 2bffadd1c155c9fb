"""`KerasCallback`: lets a Keras callback run in skorch's loop."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import keras
from skorch import NeuralNet
from skorch.callbacks import Callback

from .._compat import keras as keras_compat
from .._fit.context import running_fit
from .._keras.object_graph import is_library
from .._storage.plain import plain_items
from .._utils.files import PathLike, replacing
from .._utils.history import is_bookkeeping, keras_name
from .._utils.types import Params
from .monitors import monitoring
from .traits import EPOCH_HOOKS, OwnCallback, Traits, needs_validation

#: These never touch the weights.
WEIGHTLESS = (
    *(keras.callbacks.CSVLogger, keras.callbacks.LearningRateScheduler),
    *(keras.callbacks.ReduceLROnPlateau, keras.callbacks.TerminateOnNaN),
)
BATCH_HOOKS = [
    f"on_{kind}batch_{edge}" for kind in ("", "train_", "test_") for edge in ("begin", "end")
]
#: These need Keras's own loop: to resume it, or to write through TensorFlow.
UNSUPPORTED = {
    "BackupAndRestore": "skorch's Checkpoint with LoadInitState",
    "OrbaxCheckpoint": "ModelCheckpoint",
    "TensorBoard": "skorch.callbacks.TensorBoard",
}


def bridged(callback: object) -> Callback:
    """Return a Keras callback, or its class, as a skorch callback. Return any other as it is."""
    if isinstance(callback, type) and issubclass(callback, keras.callbacks.Callback):
        callback = callback()
    return KerasCallback(callback) if isinstance(callback, keras.callbacks.Callback) else callback


def keras_logs(row: Params) -> Params:
    """Rename a row of skorch's history: train_loss to loss, valid_loss to val_loss."""
    return {
        keras_name(key): value
        for key, value in row.items()
        if key not in ("epoch", "dur") and not is_bookkeeping(key)
    }


class KerasCallback(OwnCallback):
    """Gives a Keras callback zero-based epochs, Keras's log keys and the bare model."""

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self.callback = callback
        self.per_batch = any(
            name in vars(callback) or not keras_compat.is_default(getattr(callback, name))
            for name in BATCH_HOOKS
        )

    def _traits(self, assumed: Traits) -> Traits:
        inner = self.callback
        needs_weights = not (isinstance(inner, WEIGHTLESS) and is_library(inner))
        if type(inner) is keras.callbacks.EarlyStopping:
            needs_weights = inner.restore_best_weights
        has_file = isinstance(inner, keras.callbacks.ModelCheckpoint | keras.callbacks.CSVLogger)
        return replace(
            assumed.harmless(acts_per_batch=self.per_batch, may_change_model=self.per_batch),
            may_change_data=not is_library(inner) or type(inner) is keras.callbacks.LambdaCallback,
            needs_validation=needs_validation(inner),
            needs_weights_in=EPOCH_HOOKS | {"on_test_end"} if needs_weights else frozenset(),
            shares_files=has_file,
            only_writes=has_file,
            is_muted=is_library(inner),
            has_test_hooks=True,
        )

    def get_params(self, deep: bool = True) -> Params:
        attributes = vars(self.callback)
        if is_library(self.callback):
            names = attributes.keys() & inspect.signature(type(self.callback)).parameters.keys()
        else:  # A user's class may keep its arguments under any name.
            names = {name for name in attributes if name[0] != "_"} - {"params"}
        return {name: attributes[name] for name in names}

    def set_params(self, **params: object) -> None:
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

    def state_dict(self) -> Params:
        """Return the callback's data attributes, less its constructor's parameters."""
        settings = {"params", "_model", *inspect.signature(type(self.callback)).parameters}
        settings |= {"monitor_op", "csv_file", "writer", "append_header"}
        return plain_items({k: v for k, v in vars(self.callback).items() if k not in settings})

    def load_state_dict(self, state: Params) -> None:
        vars(self.callback).update(state)

    def on_train_begin(self, net: NeuralNet, **kwargs: Any) -> None:
        self.callback.set_model(net.module_)
        fit = running_fit(net)
        epochs = len(net.history) + (net.max_epochs if fit is None else fit.progress.epochs)
        self.callback.set_params({"epochs": epochs, "steps": None, "verbose": net.verbose})
        self.logs: Params = {}
        self.callback.on_train_begin({})

    def on_train_end(self, net: NeuralNet, **kwargs: Any) -> None:
        self._log_resumed_epochs(net, finished_epochs=len(net.history))
        self.callback.on_train_end(self.logs)

    def _log_resumed_epochs(self, net: NeuralNet, finished_epochs: int) -> None:
        """Write the epochs of an earlier run again, since a `CSVLogger` has emptied its file."""
        logger, fit = self.callback, running_fit(net)
        if not isinstance(logger, keras.callbacks.CSVLogger) or fit is None:
            return
        if logger.append or logger.writer is not None:
            return
        for index in range(finished_epochs - fit.progress.resumed_epochs, finished_epochs):
            logs = keras_logs(net.history[index])
            columns = logger.keys or logs
            logger.on_epoch_end(index, {name: logs[name] for name in columns if name in logs})

    def _after_fit(self, net: NeuralNet) -> None:
        """Keep the model and files out of the user's callback, which `clone` would copy."""
        self.callback.set_model(None)
        if isinstance(self.callback, keras.callbacks.CSVLogger):
            self.callback.on_train_end()  # Closes its file after an error too.
            self.callback.csv_file = None

    def on_epoch_begin(self, net: NeuralNet, **kwargs: Any) -> None:
        self._log_resumed_epochs(net, finished_epochs=len(net.history) - 1)
        self.epoch, self.index = len(net.history) - 1, 0
        self.total = self.rows = 0.0
        self.callback.on_epoch_begin(self.epoch, {})

    def on_epoch_end(self, net: NeuralNet, **kwargs: Any) -> None:
        self.logs = keras_logs(net.history[-1])
        with monitoring(self.callback, net, self.logs), self._saving_whole_files():
            before = set(self.logs)
            self.callback.on_epoch_end(self.epoch, self.logs)
        for name in self.logs.keys() - before:  # As Keras's History would, such as learning_rate.
            if isinstance(self.logs[name], Real):
                net.history.record(name, float(self.logs[name]))

    def on_test_begin(self) -> None:
        self.index, self.total, self.rows = 0, 0.0, 0.0
        self.callback.on_test_begin({})

    def on_test_end(self, logs: Params) -> None:
        self.callback.on_test_end(dict(logs))

    def on_batch_begin(self, net: NeuralNet, training: bool = True, **kwargs: Any) -> None:
        if self.per_batch:
            hook = "on_train_batch_begin" if training else "on_test_batch_begin"
            getattr(self.callback, hook)(self.index, {})

    def on_batch_end(self, net: NeuralNet, training: bool = True, **kwargs: Any) -> None:
        if not self.per_batch:
            return
        prefix, row = "train" if training else "valid", net.history[-1]["batches"][-1]
        self.total += row[prefix + "_loss"] * row[prefix + "_batch_size"]
        self.rows += row[prefix + "_batch_size"]
        fit = running_fit(net)
        logs = kwargs.get("logs") or ({} if fit is None else fit.metrics())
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


def _save_whole(save: Callable[..., None], path: PathLike, *args: object, **kwargs: object) -> None:
    if "://" in str(path):  # Keras uploads such a file once it is written.
        return save(path, *args, **kwargs)
    # Keras chooses the format by the end of the name.
    with replacing(path, suffix="".join(Path(path).suffixes[-2:])) as draft:
        save(str(draft), *args, **kwargs)
