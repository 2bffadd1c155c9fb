"""`KerasCallback`: lets a Keras callback run in skorch's loop."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from numbers import Real
from pathlib import Path
from typing import Any

import keras
from skorch import NeuralNet
from skorch.callbacks import Callback

from .._compat import keras as keras_compat
from .._fit.running import running_fit
from .._keras import disk_weights
from .._keras.object_graph import is_library
from .._storage.plain import plain_items
from .._utils.files import PathLike, replacing
from .._utils.history import is_bookkeeping, keras_name
from .._utils.modules import replaced
from .._utils.types import Params
from . import keras_snapshots
from .monitors import monitoring
from .traits import EPOCH_HOOKS, OwnCallback, Traits, needs_validation

#: Keras's callbacks that never touch the weights.
WEIGHTLESS = (
    keras.callbacks.CSVLogger,
    keras.callbacks.LearningRateScheduler,
    keras.callbacks.ReduceLROnPlateau,
    keras.callbacks.TerminateOnNaN,
)
BATCH_HOOKS = (
    "on_batch_begin",
    "on_batch_end",
    "on_train_batch_begin",
    "on_train_batch_end",
    "on_test_batch_begin",
    "on_test_batch_end",
)
#: The callbacks that need Keras's own loop, to resume it or to write through TensorFlow, and what
#: to use instead.
UNSUPPORTED = {
    "BackupAndRestore": "skorch_keras_accel.callbacks.ResumeCheckpoint",
    "OrbaxCheckpoint": "ModelCheckpoint",
    "TensorBoard": "skorch.callbacks.TensorBoard",
}
#: The attributes of a Keras callback that every fit sets up again, and that are not stored.
SET_UP_BY_FIT = {
    "params",
    keras_compat.CALLBACK_MODEL,
    "monitor_op",
    "csv_file",
    "writer",
    "append_header",
}


def bridged(callback: object) -> Callback:
    """Return a Keras callback, or its class, as a skorch callback. Return any other as it is."""
    if isinstance(callback, type) and issubclass(callback, keras.callbacks.Callback):
        callback = callback()
    return KerasCallback(callback) if isinstance(callback, keras.callbacks.Callback) else callback


def keras_logs(epoch: Params) -> Params:
    """Return an epoch of skorch's history as Keras's logs: train_loss as loss, and so on."""
    return {
        keras_name(key): value
        for key, value in epoch.items()
        if key not in ("epoch", "dur") and not is_bookkeeping(key)
    }


class KerasCallback(OwnCallback):
    """A skorch callback that forwards its hooks to a Keras callback.

    The Keras callback gets what Keras's own `fit` would give it: zero-based epochs, Keras's log
    keys and the bare model.

    Attributes
    ----------
    callback
        The user's Keras callback.
    per_batch
        Whether the Keras callback has a batch hook of its own.
    epoch, logs
        The index of the current epoch, and the logs of the last finished epoch.
    batch_index, loss_sum, n_rows
        The position in the current training or validation pass, and the totals for its mean loss.
    """

    def __init__(self, callback: keras.callbacks.Callback) -> None:
        self.callback = callback
        self.per_batch = any(_has_own_hook(callback, hook) for hook in BATCH_HOOKS)

    def _traits(self, assumed: Traits) -> Traits:
        callback = self.callback
        runs_user_code = (
            not is_library(callback) or type(callback) is keras.callbacks.LambdaCallback
        )
        has_file = isinstance(callback, keras.callbacks.ModelCheckpoint | keras.callbacks.CSVLogger)
        weight_hooks = EPOCH_HOOKS | {"on_test_end"} if _needs_weights(callback) else frozenset()
        return assumed.leaving_model_alone(
            acts_per_batch=self.per_batch,
            may_change_model=self.per_batch,
            may_change_data=runs_user_code,
            steers_training=type(callback) is not keras.callbacks.EarlyStopping,
            needs_validation=needs_validation(callback),
            needs_weights_in=weight_hooks,
            shares_files=has_file,
            only_writes=has_file,
            is_muted=is_library(callback),
            has_test_hooks=True,
        )

    def get_params(self, deep: bool = True) -> Params:
        attributes = vars(self.callback)
        if is_library(self.callback):
            names = attributes.keys() & _constructor_parameters(self.callback)
        else:
            # A user's class may keep its arguments under any name.
            names = {name for name in attributes if not name.startswith("_") and name != "params"}
        return {name: attributes[name] for name in names}

    def set_params(self, **params: object) -> None:
        for name, value in params.items():
            if not hasattr(self.callback, name):
                raise ValueError(f"{type(self.callback).__name__} has no parameter {name!r}.")
            setattr(self.callback, name, value)

    def initialize(self) -> "KerasCallback":
        """Refuse an unsupported callback, and reset what Keras keeps from an earlier fit."""
        callback = self.callback
        for name, instead in UNSUPPORTED.items():
            if isinstance(callback, getattr(keras.callbacks, name, ())):
                raise ValueError(f"keras.callbacks.{name} is not supported. Use {instead}.")

        # ModelCheckpoint is the one callback that keeps the best score of an earlier fit.
        if isinstance(callback, keras.callbacks.ModelCheckpoint):
            callback.best = vars(callback).setdefault("_first_best", callback.best)

        # Keras chooses `monitor_op` on first use, and then flips the sign of `min_delta` in place.
        if getattr(callback, "monitor_op", None) is not None and is_library(callback):
            callback.min_delta = abs(callback.min_delta)
            callback.monitor_op = None
        return self

    def state_dict(self) -> Params:
        """Return the callback's data attributes, without its constructor's parameters."""
        not_state = SET_UP_BY_FIT | _constructor_parameters(self.callback)
        attributes = vars(self.callback)
        state = {name: value for name, value in attributes.items() if name not in not_state}
        return plain_items(state)

    def load_state_dict(self, state: Params) -> None:
        vars(self.callback).update(state)

    def on_train_begin(self, net: NeuralNet, **kwargs: Any) -> None:
        self.callback.set_model(net.module_)

        fit = running_fit(net)
        planned_epochs = net.max_epochs if fit is None else fit.progress.epochs
        last_epoch = len(net.history) + planned_epochs
        steps = None if fit is None else fit.plan.steps_per_epoch
        self.callback.set_params({"epochs": last_epoch, "steps": steps, "verbose": net.verbose})

        self.logs: Params = {}
        self.callback.on_train_begin({})

    def on_train_end(self, net: NeuralNet, **kwargs: Any) -> None:
        self._log_resumed_epochs(net, finished_epochs=len(net.history))
        with self._without_copying_weights(net):
            self.callback.on_train_end(self.logs)

    def _give_best_weights(self, twin: NeuralNet) -> None:
        callback = self.callback
        if not isinstance(callback, keras.callbacks.EarlyStopping):
            return
        if callback.restore_best_weights and callback.best_weights is not None:
            model = twin.module_
            with disk_weights.writing_like(model):
                keras_snapshots.restore(model, model.set_weights, callback.best_weights)

    def _after_fit(self, net: NeuralNet) -> None:
        """Take the model and open files out of the user's callback, as `clone` would copy them."""
        self.callback.set_model(None)
        if isinstance(self.callback, keras.callbacks.CSVLogger):
            self.callback.on_train_end()  # This closes the logger's file after an error too.
            self.callback.csv_file = None

    def on_epoch_begin(self, net: NeuralNet, **kwargs: Any) -> None:
        self.epoch = len(net.history) - 1
        self._log_resumed_epochs(net, finished_epochs=self.epoch)
        self._begin_pass()
        with self._without_copying_weights(net):
            self.callback.on_epoch_begin(self.epoch, {})

    def on_epoch_end(self, net: NeuralNet, **kwargs: Any) -> None:
        self.logs = keras_logs(net.history[-1])
        with (
            monitoring(self.callback, net, self.logs),
            self._saving_whole_files(),
            self._without_copying_weights(net),
        ):
            given_keys = set(self.logs)
            self.callback.on_epoch_end(self.epoch, self.logs)

        # Keras's History records what a callback adds to the logs, such as learning_rate.
        for key, value in self.logs.items():
            if key not in given_keys and isinstance(value, Real):
                net.history.record(key, float(value))

    def on_test_begin(self) -> None:
        self._begin_pass()
        self.callback.on_test_begin({})

    def on_test_end(self, logs: Params) -> None:
        self.callback.on_test_end(dict(logs))

    def on_batch_begin(self, net: NeuralNet, training: bool = True, **kwargs: Any) -> None:
        if not self.per_batch:
            return
        if training:
            self.callback.on_train_batch_begin(self.batch_index, {})
        else:
            self.callback.on_test_batch_begin(self.batch_index, {})

    def on_batch_end(self, net: NeuralNet, training: bool = True, **kwargs: Any) -> None:
        if not self.per_batch:
            return

        prefix = "train" if training else "valid"
        batch = net.history[-1]["batches"][-1]
        batch_size = batch[prefix + "_batch_size"]
        self.loss_sum += batch[prefix + "_loss"] * batch_size
        self.n_rows += batch_size

        metrics = kwargs.get("logs")
        if not metrics:
            fit = running_fit(net)
            metrics = {} if fit is None else fit.metrics()
        # Keras reports the mean loss of the pass so far, not the loss of this batch.
        logs = {**metrics, "loss": self.loss_sum / self.n_rows}

        with self._saving_whole_files():
            if training:
                self.callback.on_train_batch_end(self.batch_index, logs)
            else:
                self.callback.on_test_batch_end(self.batch_index, logs)
        self.batch_index += 1

    def _begin_pass(self) -> None:
        self.batch_index = 0
        self.loss_sum = 0.0
        self.n_rows = 0.0

    def _log_resumed_epochs(self, net: NeuralNet, finished_epochs: int) -> None:
        """Write the epochs of an earlier run again, since a `CSVLogger` has emptied its file."""
        logger = self.callback
        if not isinstance(logger, keras.callbacks.CSVLogger):
            return
        fit = running_fit(net)
        if fit is None or logger.append or logger.writer is not None:
            return

        first_resumed = finished_epochs - fit.progress.resumed_epochs
        for epoch in range(first_resumed, finished_epochs):
            logs = keras_logs(net.history[epoch])
            columns = logger.keys or logs
            logger.on_epoch_end(epoch, {name: logs[name] for name in columns if name in logs})

    @contextmanager
    def _without_copying_weights(self, net: NeuralNet) -> Iterator[None]:
        """Span a hook, whose `set_weights` must not read a model on disk into memory.

        Nor must `EarlyStopping` do so, or copy frozen weights, when it keeps the best epoch.
        """
        model = net.module_
        with ExitStack() as scopes:
            if _needs_weights(self.callback):
                scopes.enter_context(disk_weights.writing_like(model))
                if type(self.callback) is keras.callbacks.EarlyStopping:
                    scopes.enter_context(keras_snapshots.cheap_snapshots(model))
            yield

    def _saving_whole_files(self) -> AbstractContextManager[None]:
        """Return a block in which a `ModelCheckpoint` replaces its file atomically."""
        if not isinstance(self.callback, keras.callbacks.ModelCheckpoint):
            return nullcontext()
        model = self.callback.model
        return replaced(
            model,
            save=partial(_save_whole, model.save),
            save_weights=partial(_save_whole, model.save_weights),
        )


def _has_own_hook(callback: keras.callbacks.Callback, hook: str) -> bool:
    """Tell whether a hook is overridden: on the instance, as by `LambdaCallback`, or its class."""
    return hook in vars(callback) or not keras_compat.is_default(getattr(callback, hook))


def _needs_weights(callback: keras.callbacks.Callback) -> bool:
    """Tell whether a Keras callback may read, save or replace the weights."""
    if type(callback) is keras.callbacks.EarlyStopping:
        return callback.restore_best_weights
    is_weightless = isinstance(callback, WEIGHTLESS) and is_library(callback)
    return not is_weightless


def _constructor_parameters(callback: keras.callbacks.Callback) -> set[str]:
    return set(inspect.signature(type(callback)).parameters)


def _save_whole(save: Callable[..., None], path: PathLike, *args: object, **kwargs: object) -> None:
    """Call a model's `save` or `save_weights` on a draft, which replaces `path` once complete."""
    if "://" in str(path):  # Keras uploads a remote file only after writing all of it.
        save(path, *args, **kwargs)
        return

    # Keras chooses the format by the end of the name, such as ".weights.h5".
    suffix = "".join(Path(path).suffixes[-2:])
    with replacing(path, suffix=suffix) as draft:
        save(str(draft), *args, **kwargs)
