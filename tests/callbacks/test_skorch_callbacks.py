"""skorch's callbacks on a Keras net."""

import skorch_keras_accel  # noqa: F401

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import On, assert_same_weights, classification, classifier, weights
from keras import layers
from sklearn.metrics import accuracy_score, f1_score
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


@pytest.mark.parametrize(
    ("of_net", "of_scorer", "predicts"),
    [("auto", True, False), ("auto", False, True), (False, True, True), (True, False, False)],
)
def test_the_plan_knows_whether_a_scorer_runs_the_model(of_net, of_scorer, predicts):
    """A sharded fit gathers the weights only for a scorer that does."""
    found = []

    class Looks(sk.Callback):
        def on_train_end(self, net, **kwargs):
            found.append(net._running_fit.plan.needs_weights_in("on_epoch_end"))

    scorer = sk.EpochScoring("f1_macro", on_train=True, use_caching=of_scorer)
    classifier(callbacks=[scorer, Looks()], use_caching=of_net, max_epochs=1).fit(X, y)
    assert found == [predicts]
