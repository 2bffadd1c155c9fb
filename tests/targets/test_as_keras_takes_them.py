"""Targets and weights in the forms that Keras's own fit takes give Keras's result."""

from skorch_keras_accel import KerasClassifier, KerasNet, KerasRegressor

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
from against_keras import CLASSES, IN_ORDER, X, by_keras, dense, output, softmax, y
from helpers import assert_same_weights, classifier
from keras import layers, ops
from sklearn.metrics import r2_score

LOSSES = {"total": "mse", "first": "mae"}
TARGETS = {"total": y[:, None], "first": X[:, :1]}
WEIGHTS = {"total": X[:, 1] / X[:, 1].mean(), "first": X[:, 2] / X[:, 2].mean()}


def two_heads(as_list=False):
    x = keras.Input((3,))
    hidden = dense(4, "tanh")(x)
    heads = {name: dense(1, name=name)(hidden) for name in LOSSES}
    model = keras.Model(x, [heads["first"], heads["total"]] if as_list else heads)
    model.compile(loss=LOSSES)
    return model


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_each_head_takes_its_own_sample_weights(as_list, engine):
    expected = by_keras(two_heads(), LOSSES, X, TARGETS, sample_weight=WEIGHTS)
    net = KerasNet(two_heads, module__as_list=as_list, engine=engine, **IN_ORDER)
    unscaled = {"first": 3 * WEIGHTS["first"], "total": 7 * WEIGHTS["total"]}
    assert_same_weights(net.fit(X, TARGETS, sample_weight=unscaled), expected, atol=1e-5)


def test_a_head_without_weights_has_ones_and_an_unknown_head_is_named():
    weights = {"total": WEIGHTS["total"], "first": np.ones(80, "float32")}
    expected = by_keras(two_heads(), LOSSES, X, TARGETS, sample_weight=weights)
    net = KerasNet(two_heads, **IN_ORDER).fit(X, TARGETS, sample_weight={"total": weights["total"]})
    assert_same_weights(net, expected, atol=1e-5)
    with pytest.raises(ValueError, match="outputs are named"):
        net.fit(X, TARGETS, sample_weight={"sum": weights["total"]})


@pytest.mark.parametrize("as_list", [False, True])
@pytest.mark.parametrize("frame", [pd.DataFrame, pl.DataFrame])
def test_the_columns_of_a_frame_are_the_targets_of_named_heads(frame, as_list):
    net = KerasNet(two_heads, module__as_list=as_list, **IN_ORDER)
    net.fit(X, frame({"first": X[:, 0], "total": y}))
    assert_same_weights(net, by_keras(two_heads(), LOSSES, X, TARGETS), atol=1e-5)


def test_class_weight_applies_to_one_hot_labels():
    one_hot, weights = np.eye(3, dtype="float32")[CLASSES], np.array([4.0, 1.0, 0.5])
    by_class = dict(enumerate((weights / weights[CLASSES].mean()).tolist()))
    expected = by_keras(softmax(), "categorical_crossentropy", X, one_hot, class_weight=by_class)
    net = KerasClassifier(softmax, class_weight=by_class, **IN_ORDER).fit(X, one_hot)
    assert_same_weights(net, expected, atol=1e-5)


def test_soft_labels_cannot_be_balanced():
    soft = X / X.sum(1, keepdims=True)
    net = KerasClassifier(softmax, class_weight="balanced", **IN_ORDER)
    with pytest.raises(ValueError, match=r"'balanced' .* y has probabilities"):
        net.fit(X, soft)
    net.fit(X, np.eye(3)[soft.argmax(1)])


def test_a_classifier_trains_and_scores_on_soft_labels():
    soft = X / X.sum(1, keepdims=True)
    expected = output(by_keras(softmax(), "categorical_crossentropy", X, soft), X)
    net = KerasClassifier(softmax, **IN_ORDER).fit(X, soft, X_val=X, y_val=soft)
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-5)
    accuracy = np.mean(expected.argmax(1) == soft.argmax(1))
    assert net.score(X, soft) == net.history[-1, "valid_acc"] == accuracy
    with pytest.raises(ValueError, match="y has probabilities"):
        net.set_params(criterion="sparse_categorical_crossentropy").fit(X, soft)


def test_a_mixture_of_softmaxes_is_taken_for_probabilities():
    def build():
        x = keras.Input((3,))
        experts = layers.Softmax()(layers.Reshape((2, 3))(dense(6)(x)))
        return keras.Model(x, layers.Dot(1)([dense(2, "softmax")(x), experts]))

    expected = by_keras(build(), "sparse_categorical_crossentropy", X, CLASSES)
    net = KerasClassifier(build, **IN_ORDER).fit(X, CLASSES)
    np.testing.assert_allclose(net.predict_proba(X), output(expected, X), atol=1e-5)


def test_a_mixture_of_sigmoids_is_not_taken_for_logits():
    def build():
        x = keras.Input((3,))
        return keras.Model(x, layers.Dot(1)([dense(2, "softmax")(x), dense(2, "sigmoid")(x)]))

    labels = (y > 1.5).astype(int)
    expected = by_keras(build(), "binary_crossentropy", X, labels)
    net = KerasClassifier(build, **IN_ORDER).fit(X, labels)
    np.testing.assert_allclose(net.predict_proba(X)[:, 1:], output(expected, X), atol=1e-5)


def test_an_output_of_nan_is_not_predicted_as_the_first_class():
    net = classifier(allow_nan=True).fit(X, CLASSES)
    with pytest.raises(ValueError, match="output is NaN"):
        net.predict(np.array([[np.nan, 1, 1]]))


def masked_error(true, predicted):
    return ops.mean(ops.where(ops.isnan(true), 0, predicted - ops.nan_to_num(true)) ** 2, axis=-1)


def with_gaps(width, metrics):
    def build():
        return keras.Sequential([keras.Input((3,)), dense(width)])

    gaps = np.where(np.random.default_rng(1).random((80, width)) < 0.2, np.nan, X[:, :width])
    return KerasRegressor(build, masked_error, allow_nan=True, metrics=metrics, **IN_ORDER), gaps


@pytest.mark.parametrize("width", [1, 2])
def test_metrics_leave_out_missing_targets(width):
    net, gaps = with_gaps(width, ["mae", keras.metrics.RootMeanSquaredError(name="rmse")])
    errors = net.fit(X, gaps, X_val=X, y_val=gaps).predict(X) - gaps
    expected = [np.nanmean(abs(errors)), np.nanmean(errors**2) ** 0.5]
    found = net.evaluate(X, gaps)
    np.testing.assert_allclose([found["mae"], found["rmse"]], expected, rtol=1e-4)
    np.testing.assert_allclose(net.history[-1, "valid_mae"], expected[0], rtol=1e-4)


def test_r2_leaves_out_the_gaps_of_one_target_and_is_refused_for_several():
    net, gaps = with_gaps(1, [keras.metrics.R2Score()])
    present = ~np.isnan(gaps[:, 0])
    expected = r2_score(gaps[present], net.fit(X, gaps).predict(X[present]))
    np.testing.assert_allclose(net.evaluate(X, gaps)["r2_score"], expected, rtol=1e-3)
    net, gaps = with_gaps(2, [keras.metrics.R2Score()])
    with pytest.raises(ValueError, match="R2Score cannot leave out"):
        net.fit(X, gaps)


def test_a_loss_object_serves_as_a_metric_while_no_target_is_missing():
    net, gaps = with_gaps(1, [keras.losses.MeanAbsoluteError(name="error")])
    expected = abs(net.fit(X, y).predict(X) - y).mean()
    np.testing.assert_allclose(net.evaluate(X, y)["error"], expected, rtol=1e-4)
    with pytest.raises(ValueError, match="cannot leave out"):
        net.fit(X, gaps)


def test_the_loss_of_each_head_is_reported_from_the_first_pass_on():
    found = KerasNet(two_heads).initialize(X, TARGETS).evaluate(X, TARGETS)
    assert found == pytest.approx(
        two_heads().evaluate(X, TARGETS, verbose=0, return_dict=True, batch_size=80)
    )
