"""Which rows validate and which train, and that each meets its own target."""

from skorch_keras_accel import KerasRegressor

import keras
import numpy as np
import pytest
import sklearn
import torch
from against_keras import CLASSES, IN_ORDER, X, by_keras, linear, output, y
from helpers import On, assert_same_weights, classifier, linear_mlp, regressor
from sklearn.compose import TransformedTargetRegressor
from sklearn.datasets import load_breast_cancer, load_iris, load_wine
from sklearn.model_selection import train_test_split
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import MinMaxScaler, StandardScaler
from skorch.callbacks import EarlyStopping
from torch.utils.data import DataLoader, SubsetRandomSampler, TensorDataset, WeightedRandomSampler


@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])
@pytest.mark.parametrize("raw", [X * 100 + 500, X * 100 - 50, X + 1000, X / 1000])
def test_validation_rows_that_missed_the_pipeline_are_refused(scaler, raw):
    pipe = Pipeline([("scale", scaler()), ("net", regressor())], transform_input=None)
    with pytest.raises(ValueError, match=r"X_val is on a wholly other scale.*transform_input"):
        pipe.fit(raw[:60], y[:60], net__X_val=raw[60:], net__y_val=y[60:])

    with sklearn.config_context(enable_metadata_routing=True):
        pipe["net"].set_fit_request(X_val=True, y_val=True)
        pipe.set_params(transform_input=["X_val"])
        pipe.fit(raw[:60], y[:60], X_val=raw[60:], y_val=y[60:])
    error = np.mean((pipe.predict(raw[60:]) - y[60:]) ** 2)
    np.testing.assert_allclose(pipe["net"].history[-1, "valid_loss"], error, rtol=1e-4)


def test_validation_targets_that_missed_their_transformer_are_refused():
    prices = 5000 + 1000 * y
    model = TransformedTargetRegressor(regressor(), transformer=StandardScaler())
    with pytest.raises(ValueError, match="y_val is on a wholly other scale"):
        model.fit(X[:60], prices[:60], X_val=X[60:], y_val=prices[60:])


@pytest.mark.parametrize("later", [X[60:] + 5, X[60:] * 3, X[60:61], 0 * X[60:]])
def test_validation_rows_from_a_later_time_are_accepted(later):
    net = regressor().fit(X[:60], y[:60], X_val=later, y_val=later.sum(1))
    error = np.mean((net.predict(later) - later.sum(1)) ** 2)
    np.testing.assert_allclose(net.history[-1, "valid_loss"], error, rtol=1e-4)


class OwnScore(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        logs["val_own_loss"] = float(abs(output(self.model, X / 2)[:, 0] - y / 2).mean())


class Gap(keras.callbacks.Callback):
    def on_epoch_end(self, epoch, logs=None):
        name = "loss"
        logs["val_gap"] = logs[f"val_{name}"] - logs[name]


def watching(callback, name):
    return [callback(), keras.callbacks.EarlyStopping(name, patience=5, mode="min")]


def test_monitoring_a_score_that_a_callback_logs_holds_out_no_rows():
    net = KerasRegressor(linear, callbacks=watching(OwnScore, "val_own_loss"), **IN_ORDER)
    expected = by_keras(linear(), "mse", X, y, callbacks=watching(OwnScore, "val_own_loss"))
    assert_same_weights(net.fit(X, y), expected, atol=1e-5)


@pytest.mark.parametrize(("callback", "name"), [(Gap, "val_gap"), (OwnScore, "val_mae")])
def test_a_score_that_comes_from_validation_rows_still_gets_them(callback, name):
    net = regressor(callbacks=watching(callback, name), metrics=["mae"]).fit(X, y)
    assert sum(net.history[-1, "batches", :, "valid_batch_size"]) == 16


ROWS = np.arange(80, dtype="float32")
ODD_ROWS = {
    "weighted": WeightedRandomSampler(ROWS % 2, 64),
    "subset": SubsetRandomSampler(range(1, 80, 2)),
    "as many draws as training rows": SubsetRandomSampler([*range(1, 80, 2), *range(1, 48, 2)]),
}


@pytest.mark.parametrize("sampler", ODD_ROWS.values(), ids=ODD_ROWS)
@pytest.mark.parametrize("split", ["auto", 0.25])
def test_a_sampler_over_all_rows_draws_the_right_ones_beside_a_split(sampler, split):
    seen = {True: set(), False: set()}
    note = On("on_batch_begin", lambda net, batch, training: seen[training].update(batch[1]))
    callbacks = [note, EarlyStopping()]
    regressor(iterator_train__sampler=sampler, callbacks=callbacks, train_split=split).fit(X, ROWS)
    assert seen[True]
    assert seen[False]
    assert seen[True] <= set(ROWS[1::2]) - seen[False]


@pytest.mark.parametrize("order", [{"shuffle": True}, {"sampler": SubsetRandomSampler(range(80))}])
@pytest.mark.parametrize(("make", "targets"), [(classifier, CLASSES), (regressor, y)])
def test_score_pairs_the_rows_of_a_shuffling_loader_with_their_own_targets(make, targets, order):
    net = make(lr=0.1).fit(X, targets)
    loader = DataLoader(TensorDataset(torch.tensor(X), torch.tensor(targets)), 32, **order)
    np.testing.assert_allclose(net.score(loader, targets), net.score(X, targets), rtol=1e-5)


def test_a_shuffling_loader_is_predicted_in_the_order_of_its_rows():
    net = regressor().fit(X, y)
    loader = DataLoader(TensorDataset(torch.tensor(X)), 32, shuffle=True, drop_last=True)
    np.testing.assert_allclose(net.predict(loader), net.predict(X), atol=1e-6)


@pytest.mark.parametrize("n_rows", [2, 80])
def test_predict_uses_an_overridden_get_iterator(n_rows):
    class Doubling(KerasRegressor):
        def get_iterator(self, dataset, training=False):
            return [(2 * x, target) for x, target in super().get_iterator(dataset, training)]

    net = Doubling(linear_mlp, max_epochs=1, verbose=0).fit(X, y)
    expected = output(net.module_, 2 * X[:n_rows])[:, 0]
    np.testing.assert_allclose(net.predict(X[:n_rows]), expected, atol=1e-6)


@pytest.mark.parametrize("scaler", [StandardScaler, MinMaxScaler])
@pytest.mark.parametrize("load", [load_breast_cancer, load_wine, load_iris])
def test_real_tables_that_missed_their_scaler_are_refused_and_scaled_ones_pass(load, scaler):
    rows, other_rows, labels, other_labels = train_test_split(
        *load(return_X_y=True), random_state=0
    )
    fitted = scaler().fit(rows)
    net, scaled = classifier(max_epochs=0), fitted.transform(rows)
    with pytest.raises(ValueError, match="wholly other scale"):
        net.fit(scaled, labels, X_val=other_rows, y_val=other_labels)
    assert net.fit(scaled, labels, X_val=fitted.transform(other_rows), y_val=other_labels) is net
    assert net.fit(rows, labels, X_val=other_rows, y_val=other_labels) is net


def test_score_pairs_rows_that_are_drawn_with_replacement():
    net = regressor(lr=0.05, max_epochs=20).fit(X, y)
    dataset = TensorDataset(torch.tensor(X), torch.tensor(y))
    loader = DataLoader(dataset, 32, sampler=WeightedRandomSampler(np.ones(80), 80))
    assert net.score(loader, y) > 0.9
