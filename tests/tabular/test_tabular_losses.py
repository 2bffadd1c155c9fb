"""The regressor for tables minimizes the loss that it is given, in the unit of the target."""

import keras
import numpy as np
import pytest
from keras import losses, ops
from scipy.optimize import minimize_scalar
from small_tables import table_classifier, table_regressor

X = np.random.default_rng(0).normal(size=(64, 2))
AMOUNTS = 30 * np.exp(X[:, 0])
STILL = {"dropout": 0, "patience": None, "ema_decay": None}


def pinball(y_true, y_pred):
    error = y_true - y_pred
    return ops.mean(ops.maximum(0.8 * error, -0.2 * error), axis=-1)


def root_of_mean(y_true, y_pred):
    return ops.sqrt(ops.mean(ops.square(y_true - y_pred)))


class LogOfSquares(losses.MeanSquaredError):
    def call(self, y_true, y_pred):
        return ops.log1p(super().call(y_true, y_pred))


CRITERIA = [
    *("mse", "MAE", "mape", "msle", "huber", "log_cosh", "poisson", "MeanSquaredLogarithmicError"),
    *(losses.mean_absolute_error, losses.mean_squared_logarithmic_error, losses.huber),
    *(losses.Huber(delta=20.0), losses.LogCosh(), losses.MeanAbsolutePercentageError()),
    *(losses.MeanSquaredError(reduction="sum"), losses.Poisson(reduction="sum"), losses.Dice()),
    *(pinball, root_of_mean, LogOfSquares()),
]


@pytest.fixture(scope="module")
def model():
    return table_regressor(max_epochs=0).fit(X, AMOUNTS).module_


@pytest.mark.parametrize("criterion", CRITERIA)
def test_the_gradient_is_a_multiple_of_that_of_the_members_own_losses(model, criterion):
    model.compile(loss=criterion)
    y = ops.convert_to_tensor(AMOUNTS[:, None], "float32")
    members = y[:, None] * keras.random.uniform((len(y), 3, 1), 0.3, 2.0, seed=0)
    found = members.clone().requires_grad_()
    model.compute_loss(None, y, found).backward()

    expected = members.clone().requires_grad_()
    for member in expected.unbind(dim=1):
        losses.get(criterion)(y, member).mean().backward()
    factor = found.grad.norm() / expected.grad.norm()
    np.testing.assert_allclose(found.grad / factor, expected.grad, rtol=1e-3)


@pytest.mark.parametrize(
    ("criterion", "unit", "errors"),
    [
        ("msle", 1.0, lambda y, guess: (np.log1p(y) - np.log1p(guess)) ** 2),
        ("huber", 1.0, lambda y, guess: np.where(abs(y - guess) < 1, 0.5, abs(y - guess) - 0.5)),
        (pinball, 1e-12, lambda y, guess: np.maximum(0.8 * (y - guess), 0.2 * (guess - y))),
    ],
    ids=["msle", "huber", "pinball"],
)
def test_a_constant_prediction_reaches_the_optimum_of_the_loss(criterion, unit, errors):
    best = minimize_scalar(lambda guess: errors(AMOUNTS, guess).mean(), bounds=(1, 300))
    net = table_regressor(criterion=criterion, engine="traced", max_epochs=50, **STILL)
    net.set_params(batch_size=-1).fit(np.ones_like(X), unit * AMOUNTS)
    guess = net.predict(np.ones_like(X))[0] / unit
    assert errors(AMOUNTS, guess).mean() == pytest.approx(best.fun, rel=0.01)


@pytest.mark.parametrize(
    ("make", "criterion", "y"),
    [
        (table_regressor, losses.MeanSquaredError(reduction="sum"), AMOUNTS),
        (table_regressor, losses.Huber(reduction="sum"), AMOUNTS),
        (table_classifier, losses.SparseCategoricalCrossentropy(reduction="sum"), AMOUNTS > 30),
    ],
)
def test_a_summed_loss_is_the_same_in_training_and_validation(make, criterion, y):
    net = make(criterion=criterion, lr=0.0, max_epochs=1, batch_size=-1, **STILL)
    train_loss, valid_loss = net.fit(X, y, X_val=X, y_val=y).history[
        -1, ("train_loss", "valid_loss")
    ]
    assert train_loss == pytest.approx(valid_loss, rel=1e-5)
