"""Contracts of the private API that `_callbacks` and a net's clone rely on."""

from skorch_keras_accel._compat import sklearn_callbacks
from skorch_keras_accel._compat.keras import CALLBACK_MODEL
from skorch_keras_accel._compat.sklearn import CLONED_ATTRIBUTES
from skorch_keras_accel._compat.torch import LAST_RATES

import keras
import sklearn
import torch
from sklearn.base import clone
from sklearn.preprocessing import StandardScaler
from sklearn_callbacks import Recorder
from skorch import NeuralNetRegressor
from skorch.callbacks import Checkpoint, EpochScoring


def test_callbacks_are_set_up_and_torn_down():
    recorder = Recorder()
    scaler = StandardScaler().set_callbacks(recorder)
    assert sklearn_callbacks.set_up(scaler, max_subtasks=3).max_subtasks == 3
    sklearn_callbacks.tear_down(scaler)
    assert recorder.events == ["setup", "teardown"]


def test_what_a_clone_takes_over():
    with sklearn.config_context(enable_metadata_routing=True):
        scaler = StandardScaler().set_fit_request(sample_weight=True).set_output(transform="pandas")
    assert vars(clone(scaler)).keys() - scaler.get_params().keys() == CLONED_ATTRIBUTES


def test_where_a_keras_callback_keeps_its_model():
    callback = keras.callbacks.Callback()
    model = keras.Sequential()
    callback.set_model(model)
    assert vars(callback)[CALLBACK_MODEL] is model


def test_where_a_scheduler_keeps_its_last_rates():
    optimizer = torch.optim.SGD([torch.ones(1, requires_grad=True)], lr=0.5)
    assert torch.optim.lr_scheduler.StepLR(optimizer, 1).state_dict()[LAST_RATES] == [0.5]


class Scores(EpochScoring):
    def _scoring(self, net, X_test, y_test):
        return 7.0


class Redirects(Checkpoint):
    def _format_target(self, net, f, idx):
        return f"{self.dirname}/draft" if f is self.f_pickle else None


def test_the_private_methods_of_skorchs_callbacks_that_stand_ins_override(tmp_path):
    only_pickle = Redirects(
        dirname=str(tmp_path),
        monitor=None,
        f_pickle="net.pkl",
        f_params=None,
        f_optimizer=None,
        f_criterion=None,
        f_history=None,
    )
    callbacks = [Scores("r2", name="score", on_train=True), only_pickle]
    net = NeuralNetRegressor(torch.nn.Linear(1, 1), max_epochs=1, train_split=None, verbose=0)
    net.set_params(callbacks=callbacks).fit(torch.ones(2, 1), torch.ones(2, 1))
    assert net.history[-1, "score"] == 7.0
    assert (tmp_path / "draft").exists()
