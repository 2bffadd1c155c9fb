"""`KerasRegressor` predicts in the shape of its targets."""

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from helpers import regression, regressor
from keras import ops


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
