"""Keras's callbacks on a Keras net, against what they do in Keras's own `fit`."""

import functools
import pickle

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import assert_same_weights, classification, classifier, distance, mlp
from keras import optimizers
from sklearn.base import clone
from sklearn.model_selection import cross_validate
from skorch import callbacks as sk

X, codes = classification(48)
y = np.array(["a", "b", "c"])[codes]
#: Validation labels that are all wrong, so the validation loss rises as the net learns.
WORSENING = {"X_val": X, "y_val": np.array(["b", "c", "a"])[codes]}


class Recorder(keras.callbacks.Callback):
    def __init__(self):
        super().__init__()
        self.events = []

    def on_train_batch_end(self, batch, logs=None):
        self.events.append(("batch", batch, logs["loss"], logs["accuracy"]))

    def on_test_begin(self, logs=None):
        self.events.append(("test", 0))

    def on_epoch_end(self, epoch, logs=None):
        keys = ("loss", "accuracy", "val_loss", "val_accuracy", "learning_rate")
        mean = self.model.predict(X, verbose=0)[:, 0].mean()
        self.events.append(("epoch", epoch, mean, *(logs[key] for key in keys)))


def test_keras_callbacks_see_what_they_see_in_keras(tmp_path):
    def callbacks(name):
        return [
            keras.callbacks.ReduceLROnPlateau(patience=1, factor=0.5),
            keras.callbacks.EarlyStopping(patience=3),
            keras.callbacks.CSVLogger(tmp_path / f"{name}.csv"),
            keras.callbacks.ModelCheckpoint(tmp_path / f"{name}.keras", save_best_only=True),
            Recorder(),
        ]

    keras.utils.set_random_seed(0)
    model = mlp((6,), 3, norm=True)
    model.compile(
        keras.optimizers.Adam(0.05), "sparse_categorical_crossentropy", metrics=["accuracy"]
    )
    ours, theirs = callbacks("ours"), callbacks("theirs")
    net = classifier(model, callbacks=ours, max_epochs=20, iterator_train__shuffle=False)
    net.fit(X, y, **WORSENING)
    valid = X, (codes + 1) % 3
    model.fit(X, codes, 8, 20, verbose=0, callbacks=theirs, validation_data=valid, shuffle=False)

    assert net.engine_ == "traced"
    assert len(net.history) < 20
    for mine, other in zip(ours[-1].events, theirs[-1].events, strict=True):
        assert mine[:2] == other[:2]
        np.testing.assert_allclose(mine[2:], other[2:], atol=1e-3)
    logs = [pd.read_csv(tmp_path / f"{name}.csv") for name in ("ours", "theirs")]
    assert logs[1].learning_rate.nunique() > 1
    pd.testing.assert_frame_equal(logs[0][logs[1].columns], logs[1], atol=1e-3)
    saved = (keras.saving.load_model(tmp_path / f"{name}.keras") for name in ("ours", "theirs"))
    assert_same_weights(*saved, 1e-3)
    assert pickle.loads(pickle.dumps(net)).score(X, y) == net.score(X, y)


def test_callbacks_start_fresh_in_each_fit_and_fold(tmp_path):
    path = tmp_path / "best.weights.h5"
    saver = keras.callbacks.ModelCheckpoint(
        path, "loss", save_best_only=True, save_weights_only=True
    )
    net = classifier(callbacks=[saver, sk.EarlyStopping("train_loss")], lr=0.1).fit(X, y)
    for worse in (clone(net).set_params(lr=1e-5), net.set_params(lr=1e-5)):
        path.unlink()
        worse.fit(X, y)
        assert path.exists()
    net = classifier(callbacks=[keras.callbacks.History()])
    for fold in cross_validate(net, X, y, cv=2, return_estimator=True)["estimator"]:
        assert fold.callbacks[0].history["loss"] == fold.history[:, "train_loss"]


def test_a_keras_callback_takes_routed_parameters():
    net = classifier(callbacks=[("stop", keras.callbacks.EarlyStopping())], max_epochs=20, lr=0.05)
    lengths = [
        len(clone(net).set_params(callbacks__stop__patience=n).fit(X, y, **WORSENING).history)
        for n in (1, 3)
    ]
    assert lengths[1] == lengths[0] + 2


def test_terminate_on_nan_ends_a_diverging_fit_without_an_error():
    params = {"module__head": None, "optimizer": "sgd", "lr": 1e30, "optimizer__weight_decay": 1.0}
    net = classifier(callbacks=[keras.callbacks.TerminateOnNaN()], **params).fit(X, y)
    assert len(net.history) == 1
    assert np.isnan(net.history[-1, "train_loss"])


def test_swapping_in_keras_ema_weights_changes_validation_only():
    params = {
        "optimizer__use_ema": True,
        "optimizer__ema_momentum": 0.9,
        "lr": 0.05,
        "max_epochs": 3,
    }
    plain = classifier(**params).fit(X, y, X_val=X, y_val=y)
    net = classifier(callbacks=[keras.callbacks.SwapEMAWeights()], **params).fit(
        X, y, X_val=X, y_val=y
    )
    np.testing.assert_allclose(
        net.history[:, "train_loss"], plain.history[:, "train_loss"], atol=1e-5
    )
    assert distance(net, plain) < 1e-5
    assert net.history[-1, "valid_loss"] > plain.history[-1, "valid_loss"]


def test_a_keras_callback_that_needs_keras_own_loop_is_refused(tmp_path):
    with pytest.raises(ValueError, match="BackupAndRestore is not supported"):
        classifier(callbacks=[keras.callbacks.BackupAndRestore(str(tmp_path))]).fit(X, y)


IN_ORDER = {"iterator_train__shuffle": False}


@pytest.mark.parametrize("epochs", [0, 1, 3])
def test_keras_callbacks_see_the_epochs_argument(epochs):
    X, y = classification(40)
    seen = []
    look = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.append(look.params["epochs"])
    )
    net = classifier(callbacks=[look]).fit(X, y, epochs=epochs).partial_fit(X, y, epochs=epochs)
    assert (seen, len(net.history)) == ([epochs, 2 * epochs], 2 * epochs)


HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]


def recorder(name, calls, per_batch, stop_at):
    def note(self, *args, hook, logs=None):
        logs = logs or next((each for each in args if isinstance(each, dict)), {})
        index = [each for each in args if isinstance(each, int)]
        values = {key: float(logs[key]) for key in logs if not key.endswith("acc")}
        calls.append((name, hook, *index, pytest.approx(values, abs=1e-5)))
        if (hook, *index) == stop_at:
            setattr(self.model, "stop_evaluating" if "test" in hook else "stop_training", True)

    hooks = [
        each for each in HOOKS if "batch" not in each or (per_batch and "on_batch" not in each)
    ]
    methods = {hook: functools.partialmethod(note, hook=hook) for hook in hooks}
    return type("Recorder", (keras.callbacks.Callback,), methods)()


@pytest.mark.parametrize(
    ("per_batch", "stop_at"),
    [
        (False, None),
        (True, None),
        (True, ("on_train_batch_end", 2)),
        (True, ("on_test_batch_end", 1)),
    ],
)
def test_keras_callbacks_get_the_calls_of_keras_fit_in_its_order(per_batch, stop_at):
    X, y = classification(40)
    ours, theirs = [], []
    model = mlp((6,), 3)
    model.compile(optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    first, second = (
        [recorder(n, calls, per_batch, stop_at) for n in "ab"] for calls in (ours, theirs)
    )
    classifier(model, callbacks=first, max_epochs=4, **IN_ORDER).fit(
        X, y, X_val=X[:20], y_val=y[:20]
    )
    model.fit(
        X, y, 8, 4, verbose=0, callbacks=second, validation_data=(X[:20], y[:20]), shuffle=False
    )
    assert [(*each[:-1], each[-1].expected) for each in ours] == theirs
