"""The layers and the loss of the model for tables, against NumPy."""

from skorch_keras_accel.tabular.columns import BIN_DAMPING, NumberEmbedding
from skorch_keras_accel.tabular.members import SharedDropout
from skorch_keras_accel.tabular.statistics import bins_of, mean_and_scale

import keras
import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn.metrics import log_loss
from small_tables import rides, table_classifier, table_regressor

TABLE, FARES = rides()
NUMBERS = st.one_of(st.just(np.nan), st.sampled_from([0.0, 1.0]), st.floats(-1e6, 1e6, width=32))
WEIGHTED_ROWS = st.lists(st.tuples(NUMBERS, st.integers(1, 4)), min_size=1, max_size=30)


@given(WEIGHTED_ROWS)
def test_a_weight_counts_as_repeated_rows(rows):
    column, weights = map(np.array, zip(*rows, strict=True))
    repeated = np.repeat(column, weights)
    present = repeated[~np.isnan(repeated)]

    (mean,), (scale,) = mean_and_scale(column[:, None], weights)
    assert mean == pytest.approx(present.mean() if len(present) else 0, abs=1e-6)
    assert scale == pytest.approx(present.std() if len(set(present)) > 1 else 1)

    bins = bins_of(column, weights, n_bins=5, fill_value=mean)
    expected = bins_of(repeated, np.ones(len(repeated)), n_bins=5, fill_value=mean)
    np.testing.assert_allclose(bins, expected)
    assert np.count_nonzero(bins.slopes) == np.clip(len(set(present)) - 1, 0, 5)


def test_a_column_of_mostly_one_value_gets_all_its_bins():
    column = np.r_[np.zeros(1000), np.arange(1, 9)]
    bins = bins_of(column, np.ones(len(column)), n_bins=4, fill_value=0)
    assert bins.starts.tolist() == [0, 2, 4, 6]
    assert bins.slopes.tolist() == [0.5] * 4


def test_the_bins_interpolate_linearly():
    edges = np.array([-3.0, 0.0, 1.0, 50.0])
    layer = NumberEmbedding(size=1, n_bins=5)
    layer.build((None, 1))
    layer.adapt(edges[:, None], np.ones(4))
    layer.linear.assign([[0.0]])
    layer.per_bin.assign(np.reshape([2.0, -1.0, 4.0, 7.0, 7.0], (1, 5, 1)))

    numbers = np.array([-3, -100, -1, 0.25, 1, 20, 1e9], np.float32)
    found = layer(numbers[:, None]).detach().numpy().ravel()
    expected = BIN_DAMPING * np.interp(numbers, edges, [0, 2, 1, 5])
    np.testing.assert_allclose(found - found[0], expected, atol=1e-6)


def test_dropout_gives_each_row_a_mask_that_all_members_share():
    dropped = SharedDropout(0.25)(torch.ones(3, 100, 100), training=True).numpy()
    assert (dropped == dropped[0]).all()
    assert (dropped[0, 0] != dropped[0, 1]).any()
    assert (dropped == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert dropped.mean() == pytest.approx(1, abs=0.03)


STILL = {"dropout": 0, "patience": None, "ema_decay": None}
WEIGHTS = np.linspace(0, 2, len(TABLE))


def loss_and_members(net, y):
    """Train a net, and return its training loss and its members' predictions at the end."""
    net.fit(TABLE, y, WEIGHTS).set_params(lr=0.0).partial_fit(TABLE, y, None, WEIGHTS, epochs=1)
    members = net.forward(TABLE, training=True).detach().numpy()
    assert members.std(axis=1).mean() > 0.01
    return net.history[-1, "train_loss"], members


def test_a_regressor_trains_each_member_and_predicts_their_mean():
    net = table_regressor(**STILL)
    loss, members = loss_and_members(net, FARES)
    errors = ((members[..., 0] - FARES[:, None]) ** 2).mean(axis=1)
    variance = np.cov(FARES, aweights=WEIGHTS, ddof=0)
    assert loss == pytest.approx(np.average(errors, weights=WEIGHTS) / variance, rel=1e-4)
    np.testing.assert_allclose(net.predict(TABLE), members.mean(axis=(1, 2)), atol=1e-5)


def test_a_classifier_trains_each_member_and_predicts_their_mean():
    net = table_classifier(**STILL)
    loss, members = loss_and_members(net, FARES > 1)
    losses = [
        log_loss(FARES > 1, member, sample_weight=WEIGHTS) for member in members.swapaxes(0, 1)
    ]
    assert loss == pytest.approx(np.mean(losses), rel=1e-4)
    np.testing.assert_allclose(net.predict_proba(TABLE), members.mean(axis=1), atol=1e-6)


def test_the_scales_come_from_the_training_rows_alone():
    X = TABLE[["distance", "tip"]].to_numpy()
    rows = np.arange(len(X))
    net = table_regressor(max_epochs=1).fit(X[:150], FARES[:150], X_val=X[150:], y_val=FARES[150:])
    learnt = net.module_.get_layer("numbers").mean.numpy()
    np.testing.assert_allclose(learnt, np.nanmean(X[rows < 150], axis=0), rtol=1e-5)

    net.partial_fit(X[150:], FARES[150:])
    assert net.module_.get_layer("target_scale").mean.numpy() == pytest.approx(FARES[:150].mean())


def test_keras_saves_loads_and_trains_the_model(tmp_path):
    X = TABLE[["distance", "tip"]].to_numpy()
    net = table_regressor().fit(X, 1000 * FARES)
    net.module_.save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    np.testing.assert_allclose(model.predict(X, verbose=0)[:, 0], net.predict(X), atol=0.01)

    losses = model.fit(X, 1000 * FARES, epochs=5, verbose=0).history["loss"]
    assert losses[-1] < losses[0] < 1
