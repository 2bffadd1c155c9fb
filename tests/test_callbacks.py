"""skorch's callbacks and Keras's, on a Keras net."""

import pickle

import skorch_keras_accel  # noqa: F401

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import (
    On,
    assert_same_weights,
    classification,
    classifier,
    distance,
    mlp,
    weights,
)
from keras import layers
from sklearn.base import clone
from sklearn.metrics import accuracy_score, f1_score
from sklearn.model_selection import cross_validate
from skorch import callbacks as sk
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.utils.tensorboard import SummaryWriter

X, codes = classification(48)
y = np.array(["a", "b", "c"])[codes]
#: Validation labels that are all wrong, so the validation loss rises as the net learns.
WORSENING = {"X_val": X, "y_val": np.array(["b", "c", "a"])[codes]}


class Twins(keras.Model):
    """Equal layer names hide weights from torch's `state_dict`."""

    def __init__(self, n_outputs):
        super().__init__()
        self.stack = [layers.Dense(6, name="twin") for _ in range(11)]
        self.norm, self.head = layers.BatchNormalization(), layers.Dense(n_outputs)

    def call(self, x):
        for layer in self.stack:
            x = x + 0.1 * layer(x)
        return self.head(self.norm(x))


@pytest.mark.parametrize("caching", [True, False])
def test_scoring_with_text_labels_and_a_frame(caching):
    frame = pd.DataFrame(X, columns=list("uvwxyz"))
    callbacks = [
        sk.EpochScoring("f1_macro", name="f1", use_caching=caching),
        sk.BatchScoring("accuracy", name="batch_acc", use_caching=caching),
        sk.EpochScoring("neg_log_loss", name="ll", use_caching=caching),
    ]
    net = classifier(callbacks=callbacks, max_epochs=4).fit(
        frame, y, X_val=frame[:20], y_val=y[:20]
    )
    predicted, row = net.predict(frame[:20]), net.history[-1]
    assert row["f1"] == pytest.approx(f1_score(y[:20], predicted, average="macro"))
    assert row["batch_acc"] == row["valid_acc"] == pytest.approx(accuracy_score(y[:20], predicted))
    assert row["ll"] == pytest.approx(-row["valid_loss"], rel=1e-5)
    assert net.engine_ == "traced"
    split = classifier(callbacks=callbacks).fit(frame, y).history[-1]
    assert split["ll"] == pytest.approx(-split["valid_loss"], rel=1e-5)


@pytest.mark.parametrize(
    "stopper",
    [
        sk.EarlyStopping(patience=2, load_best=True),
        keras.callbacks.EarlyStopping(patience=2, restore_best_weights=True),
    ],
)
def test_early_stopping_restores_the_best_weights(stopper):
    params = {"module": Twins, "lr": 0.05, "metrics": ["accuracy"]}
    net = classifier(callbacks=[stopper], max_epochs=20, **params).fit(X, y, **WORSENING)
    best = int(np.argmin(net.history[:, "valid_loss"])) + 1
    assert (len(net.history), net.engine_) == (best + 2, "traced")
    assert_same_weights(net, classifier(max_epochs=best, **params).fit(X, y), 1e-6)


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adam])
def test_checkpoint_and_load_init_state_resume_a_run(tmp_path, optimizer):
    params = {"module": Twins, "optimizer": optimizer}
    first = classifier(callbacks=[sk.Checkpoint(monitor=None, dirname=tmp_path)], **params).fit(
        X, y
    )
    assert len(list(tmp_path.iterdir())) == 4
    resumed = classifier(callbacks=[sk.LoadInitState(first.callbacks[0])], **params).fit(X, y)
    assert len(resumed.history) == 4
    assert_same_weights(resumed, classifier(max_epochs=4, **params).fit(X, y))


@pytest.mark.parametrize("safetensors", [False, True])
def test_load_params_into_a_second_net(tmp_path, safetensors):
    net = classifier(Twins).fit(X, y)
    net.save_params(f_params=tmp_path / "p", use_safetensors=safetensors)
    second = classifier(Twins(3), random_state=1).initialize(X, y)
    second.load_params(f_params=tmp_path / "p", use_safetensors=safetensors)
    np.testing.assert_array_equal(second.predict_proba(X), net.predict_proba(X))
    assert second.device is None

    other = classifier().fit(X, y)
    before = weights(other)
    with pytest.raises(ValueError, match="does not fit this model"):
        other.load_params(f_params=tmp_path / "p", use_safetensors=safetensors)
    assert_same_weights(other, before)


def test_the_three_ways_to_schedule_agree():
    def halving(epoch, rate):
        return rate / 2 if epoch else rate

    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 6, 0.5, staircase=True)
    expected = classifier(lr=schedule, max_epochs=3).fit(X, y)
    for callback in (
        sk.LRScheduler("StepLR", step_size=1, gamma=0.5),
        keras.callbacks.LearningRateScheduler(halving),
    ):
        net = classifier(lr=0.1, max_epochs=3, callbacks=[callback]).fit(X, y)
        assert_same_weights(net, expected, 1e-6)


def test_one_cycle_moves_rate_and_momentum_as_in_torch():
    def fit(**params):
        cycle = sk.LRScheduler(
            torch.optim.lr_scheduler.OneCycleLR, max_lr=0.05, total_steps=12, step_every="batch"
        )
        return classifier(callbacks=[cycle], **params).fit(X, y)

    ours = fit(optimizer="adam", optimizer__epsilon=1e-12)
    assert_same_weights(ours, fit(optimizer=torch.optim.Adam, optimizer__eps=1e-12), 1e-5)


def test_a_scheduler_and_a_keras_schedule_are_refused_together():
    schedule = keras.optimizers.schedules.CosineDecay(0.1, 10)
    with pytest.raises(ValueError, match="follows a Keras schedule"):
        classifier(lr=schedule, callbacks=[sk.LRScheduler("StepLR", step_size=1)]).fit(X, y)


def test_a_scheduler_is_not_left_driving_a_replaced_optimizer():
    replace = On("on_epoch_end", lambda net, **_: net.set_params(optimizer="sgd"))
    with pytest.raises(ValueError, match="drives the old one"):
        classifier(callbacks=[sk.LRScheduler("StepLR", step_size=1), replace]).fit(X, y)


def test_clipping_equals_that_of_keras():
    net = classifier(
        optimizer="sgd", lr=0.5, callbacks=[sk.GradientNormClipping(0.1)], max_epochs=4
    )
    expected = classifier(optimizer="sgd", lr=0.5, optimizer__global_clipnorm=0.1, max_epochs=4)
    assert_same_weights(net.fit(X, y), expected.fit(X, y), 1e-5)


def test_freezer_and_initializer_find_default_names_in_every_fit():
    def build(n_outputs):
        return keras.Sequential([keras.Input((6,)), layers.Dense(4), layers.Dense(n_outputs)])

    callbacks = [sk.Initializer("dense/kernel", torch.nn.init.ones_), sk.Freezer("dense/*")]
    for _ in range(2):
        kernel, bias, _, trained = weights(classifier(build, callbacks=callbacks).fit(X, y))
        assert (kernel == 1).all()
        assert not bias.any()
        assert trained.all()


def test_progress_bar(capsys):
    totals = []
    bar = sk.ProgressBar()
    count = On("on_epoch_end", lambda *_, **__: totals.append((bar.pbar_.n, bar.pbar_.total)))
    classifier(callbacks=[count, bar], train_split=0.25).fit(X, y)
    assert totals == [(7, 7)] * 2


def test_tensorboard(tmp_path):
    net = classifier(callbacks=[sk.TensorBoard(SummaryWriter(tmp_path))], metrics=["acc"]).fit(X, y)
    events = EventAccumulator(str(tmp_path)).Reload()
    for key in ("train_loss", "train_acc"):
        logged = [event.value for event in events.Scalars(f"Loss/{key}")]
        np.testing.assert_allclose(logged, net.history[:, key], rtol=1e-6)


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
