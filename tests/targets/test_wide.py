"""A regressor whose head is wider than its target, and targets or features that are missing."""

from skorch_keras_accel import KerasNet, KerasRegressor

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import QUIET, assert_same_weights, classifier, linear_mlp, regressor
from sklearn.metrics import mean_absolute_error, r2_score
from sklearn.utils import get_tags
from tasks import GAPS, VALUES, X, filling, masked_error, median, pinball, quantiles, three, y

WHOLE = {"optimizer": "sgd", "lr": 0.1, "batch_size": -1}


def by_keras(model, loss, X, y):
    model.compile(keras.optimizers.SGD(0.1), loss)
    model.fit(X, y, len(X), 2, 0)
    return model


def by_vectors(y_true, y_pred):
    return torch.nn.functional.gaussian_nll_loss(
        y_pred[:, 1], y_true, y_pred[:, 0].exp(), reduction="none"
    )


def by_columns(y_true, y_pred):
    return ((y_pred[:, 1:2] - y_true) ** 2 / y_pred[:, :1].exp() + y_pred[:, :1]).mean(-1)


@pytest.mark.parametrize("shape", [(96,), (96, 1)], ids=str)
@pytest.mark.parametrize("loss", [pinball, by_columns, by_vectors])
def test_a_wide_head_trains_as_in_keras_with_the_form_of_y_that_its_loss_needs(loss, shape):
    model = three((6,))
    net = KerasRegressor(model, loss, predict_nonlinearity=median, metrics=["mae"], **QUIET | WHOLE)
    net.fit(X / 4, VALUES.reshape(shape))
    by_keras(model, loss, X / 4, VALUES if loss is by_vectors else VALUES[:, None])
    assert_same_weights(net, model, 1e-5)
    output = model.predict(X, verbose=0)
    np.testing.assert_allclose(net.forward(X), output, atol=1e-4)
    np.testing.assert_allclose(net.predict(X), output[:, 1].reshape(shape), atol=1e-4)
    assert net.score(X, VALUES) == pytest.approx(r2_score(VALUES, output[:, 1]), abs=1e-4)
    error = mean_absolute_error(VALUES, output[:, 1])
    assert net.evaluate(X, VALUES)["mae"] == pytest.approx(error, abs=1e-4)


@pytest.mark.parametrize(
    "change",
    [{"criterion": None}, {"predict_nonlinearity": torch.exp}],
    ids=["no loss", "same width"],
)
def test_a_wide_head_needs_a_loss_and_a_mapping(change):
    with pytest.raises(ValueError, match="set criterion and a predict_nonlinearity"):
        quantiles(**change).fit(X, VALUES)


def test_a_wide_head_does_not_predict_without_its_mapping():
    with pytest.raises(ValueError, match="`forward` gives the whole output"):
        quantiles().fit(X, VALUES).set_params(predict_nonlinearity=None).predict(X)


def test_missing_targets_reach_the_loss_and_are_left_out_of_the_score():
    model = linear_mlp((6,), 2)
    net = regressor(model, criterion=masked_error, allow_nan=True, **WHOLE).fit(X, GAPS)
    assert_same_weights(net, by_keras(model, masked_error, X, GAPS), 1e-5)
    columns = zip(GAPS.T, net.predict(X).T, ~np.isnan(GAPS.T), strict=True)
    expected = np.mean([r2_score(truth[seen], found[seen]) for truth, found, seen in columns])
    assert net.score(X, GAPS) == pytest.approx(expected)


FORMS = {
    "nullable": lambda: pd.DataFrame(GAPS).astype("Float64"),
    "polars": lambda: pl.DataFrame(GAPS.astype(float), ["a", "b"], nan_to_null=True),
    "lists": lambda: np.where(np.isnan(GAPS), None, GAPS).tolist(),
}


@pytest.mark.parametrize("form", FORMS)
def test_missing_features_reach_the_model_however_they_are_marked(form):
    net = classifier(filling, allow_nan=True).fit(FORMS[form](), y)
    assert_same_weights(net, classifier(filling, allow_nan=True).fit(GAPS, y), 1e-6)
    np.testing.assert_allclose(net.module_.get_weights()[0], np.nanmean(GAPS, 0), 1e-5)
    with pytest.raises(ValueError, match=r"contains NaN.*allow_nan=True"):
        classifier(filling).fit(FORMS[form](), y)


def test_allow_nan_is_off_by_default_and_lets_nothing_else_through():
    assert [get_tags(classifier(allow_nan=b)).input_tags.allow_nan for b in (False, True)] == [
        False,
        True,
    ]
    with pytest.raises(ValueError, match=r"y contains NaN.*allow_nan=True"):
        KerasNet(linear_mlp, masked_error).fit(X, GAPS)
    with pytest.raises(ValueError, match="must itself leave out or replace each NaN"):
        regressor(allow_nan=True).fit(X, GAPS)
    with pytest.raises(ValueError, match="infinity"):
        regressor(allow_nan=True).fit(abs(X) * np.inf, VALUES)
