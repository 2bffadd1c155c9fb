"""Options that only steer fitting do not prevent an export, and other spellings are understood."""

import numpy as np
import pandas as pd
import pytest
from exporting import assert_right_on, run
from helpers import regression
from sklearn.feature_selection import SelectKBest, f_regression
from sklearn.linear_model import BayesianRidge, RidgeCV, SGDRegressor
from sklearn.neural_network import MLPRegressor
from sklearn.preprocessing import OneHotEncoder
from sklearn.svm import SVR

X, y = regression()
X = X.astype(float)


@pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning")
@pytest.mark.parametrize(
    "model",
    [
        SGDRegressor(early_stopping=True, n_iter_no_change=3, shuffle=False, average=True),
        RidgeCV(store_cv_results=True, gcv_mode="svd"),
        BayesianRidge(alpha_1=1e-3, compute_score=True),
        MLPRegressor(hidden_layer_sizes=4, epsilon=1e-6, beta_1=0.8, max_iter=5),
        SVR(shrinking=False),
    ],
    ids=lambda model: type(model).__name__,
)
def test_an_option_that_only_steers_fitting_is_exported(model):
    assert_right_on(model.fit(X, y), X, 3 * X + 1)


def test_a_category_that_is_a_float_may_be_sent_with_its_decimal_point():
    frame = pd.DataFrame({"size": pd.Categorical([1.0, 2.0, 2.5])})
    encoder = OneHotEncoder(handle_unknown="ignore").fit(frame)
    assert_right_on(encoder, frame, frame)


def test_a_selector_fails_on_nan_in_a_column_that_it_drops():
    selector = SelectKBest(f_regression, k=1).fit(X, y)
    model = assert_right_on(selector, X, 2 * X)
    with pytest.raises(Exception, match="SelectKBest"):
        run(model, {"X": np.where(selector.get_support(), X, np.nan)})
