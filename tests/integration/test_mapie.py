"""MAPIE's intervals and sets around a net cover held-out rows as often as they were asked to."""

from skorch_keras_accel import KerasClassifier, KerasRegressor

import keras
import numpy as np
import pytest
from mapie.classification import SplitConformalClassifier
from mapie.regression import SplitConformalRegressor

TRAIN, CALIBRATE, TEST = slice(500), slice(500, 4500), slice(4500, None)
SETTINGS = {"lr": 0.1, "random_state": 0, "verbose": 0}
# With 4,000 rows on each side, a coverage of 0.9 has a standard deviation of 0.007.
TOLERANCE = 0.025

rng = np.random.default_rng(0)
X = rng.normal(size=(8500, 3)).astype("float32")
y = X @ [1.0, -2.0, 0.5] + rng.normal(size=len(X))


def linear(input_shape, n_outputs):
    return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(n_outputs)])


def test_intervals_cover_held_out_targets():
    net = KerasRegressor(linear, **SETTINGS).fit(X[TRAIN], y[TRAIN])
    conformal = SplitConformalRegressor(net, confidence_level=0.9, prefit=True)
    _, intervals = conformal.conformalize(X[CALIBRATE], y[CALIBRATE]).predict_interval(X[TEST])
    low, high = intervals[:, :, 0].T

    assert np.mean((low <= y[TEST]) & (y[TEST] <= high)) == pytest.approx(0.9, abs=TOLERANCE)
    # The noise is standard normal, so 90% of it lies within 1.645 of zero.
    assert np.mean(high - low) == pytest.approx(2 * 1.645, rel=0.1)


def test_sets_cover_held_out_labels():
    labels = np.array(["low", "middle", "high"])[np.digitize(y, [-1, 1])]
    net = KerasClassifier(linear, **SETTINGS).fit(X[TRAIN], labels[TRAIN])
    conformal = SplitConformalClassifier(net, confidence_level=0.9, prefit=True)
    _, sets = conformal.conformalize(X[CALIBRATE], labels[CALIBRATE]).predict_set(X[TEST])

    is_true_label = labels[TEST, None] == net.classes_
    assert sets[:, :, 0][is_true_label].mean() == pytest.approx(0.9, abs=TOLERANCE)
