"""`KerasRegressor` predicts in the shape of its targets."""

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import regression, regressor
from keras import ops
from sklearn.compose import TransformedTargetRegressor
from sklearn.preprocessing import StandardScaler


class Mse(keras.Loss):
    def call(self, y_true, y_pred):
        return ops.square(y_true - y_pred)


@pytest.mark.parametrize("criterion", [None, Mse(), torch.nn.MSELoss])
def test_regression_targets_keep_their_shape(criterion):
    X, y = regression(120)
    y = (y * 3).round().astype(int)
    params = {"criterion": criterion, "lr": 0.05, "max_epochs": 20}
    flat, column = (regressor(**params).fit(X, each) for each in (y, y[:, None]))
    assert flat.predict(X).shape == (120,)
    np.testing.assert_array_equal(flat.predict(X)[:, None], column.predict(X))
    assert flat.score(X, y) > 0.95
    several = pd.DataFrame({"a": y, "b": -y})
    assert regressor(**params).fit(X, several).score(X, several) > 0.95


X, y = regression(60)
y = y.astype(float)


@pytest.mark.parametrize(
    "targets",
    [1e9 + y, 1e5 + y / 1e3, (10**10 + 9 * y).astype(int), np.column_stack([y, 1e9 + y])],
    ids=["large", "fine", "integers", "one of two"],
)
def test_targets_that_float32_would_blur_are_refused(targets):
    with pytest.raises(ValueError, match="float32 cannot tell its values apart"):
        regressor().fit(X, targets)
    TransformedTargetRegressor(regressor(), transformer=StandardScaler()).fit(X, targets)


def test_blurred_targets_are_found_in_a_dataset_and_among_missing_ones():
    dataset = torch.utils.data.TensorDataset(torch.tensor(X), torch.tensor(1e9 + y))
    with pytest.raises(ValueError, match="cannot tell its values apart"):
        regressor().fit(dataset)
    with pytest.raises(ValueError, match="cannot tell its values apart"):
        regressor(allow_nan=True).fit(X, np.r_[np.nan, 1e9 + y[1:]])


@pytest.mark.parametrize(
    "targets",
    [1e9 * y, np.resize([0.3, 0.1 + 0.2], len(y)), np.exp(-((np.arange(50) - y[:, None]) ** 2))],
    ids=["large", "constant", "spectrum"],
)
def test_rounding_that_loses_nothing_is_accepted(targets):
    assert regressor(max_epochs=1).fit(X, targets).predict(X).shape == targets.shape
