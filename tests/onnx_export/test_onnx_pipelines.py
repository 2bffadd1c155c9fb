"""Drawn pipelines of exportable steps, compared with `predict` on rows unlike the example."""

from functools import partial

import numpy as np
import pandas as pd
import pytest
from exporting import assert_right_on
from helpers import classifier, regressor
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn import preprocessing as pre
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.ensemble import ExtraTreesRegressor
from sklearn.feature_selection import SelectKBest
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.pipeline import make_pipeline

# scikit-learn warns of much in such pipelines, such as of bins that are too narrow.
pytestmark = pytest.mark.filterwarnings("ignore")


def table(seed, spread, colours):
    rng = np.random.default_rng(seed)
    frame = pd.DataFrame(
        {
            "size": spread * rng.normal(size=80),
            "price": rng.lognormal(size=80) * spread,
            "count": rng.integers(0, 5 * spread, 80),
            "colour": rng.choice(np.array(colours, object), 80),
            "shop": rng.geometric(0.5 / spread, 80),
        }
    )
    frame.loc[rng.random(80) < 0.15, "size"] = np.nan
    return frame


TRAINING = table(0, spread=1, colours=["red", "red", "red", "blue", "green", np.nan])
NEW = table(1, spread=4, colours=["red", "blue", "green", "RED", "violet", np.nan])
LABELS = np.arange(80) % 3
VALUES = 1 + TRAINING["price"].to_numpy()


def steps(cls, **choices):
    """Draw a step with one of the given values for each option."""
    return st.builds(cls, **{name: st.sampled_from(values) for name, values in choices.items()})


BOTH = [False, True]
imputers = steps(SimpleImputer, strategy=["mean", "median", "constant"], add_indicator=BOTH)
scalers = st.one_of(
    steps(pre.StandardScaler, with_mean=BOTH, with_std=BOTH),
    steps(pre.RobustScaler, with_centering=BOTH, with_scaling=BOTH, unit_variance=BOTH),
    steps(pre.MinMaxScaler, feature_range=[(0, 1), (-3, 2)], clip=BOTH),
    steps(pre.MaxAbsScaler, clip=BOTH),
)
numeric_steps = st.one_of(
    scalers,
    steps(pre.Normalizer, norm=["l1", "l2", "max"]),
    steps(pre.PowerTransformer, standardize=BOTH),
    steps(pre.QuantileTransformer, n_quantiles=[5, 80], output_distribution=["uniform", "normal"]),
    steps(pre.Binarizer, threshold=[0.0, 0.7]),
    steps(
        pre.KBinsDiscretizer,
        n_bins=[2, 7],
        encode=["ordinal", "onehot-dense"],
        strategy=["uniform", "quantile"],
    ),
    steps(pre.PolynomialFeatures, interaction_only=BOTH, include_bias=BOTH),
    steps(pre.FunctionTransformer, func=[np.abs, np.tanh]),
    steps(PCA, n_components=[2], whiten=BOTH),
    steps(TruncatedSVD, n_components=[2], random_state=[0]),
    steps(SelectKBest, k=[2]),
)
encoders = st.one_of(
    steps(
        pre.OneHotEncoder,
        handle_unknown=["ignore", "infrequent_if_exist"],
        drop=[None, "first"],
        min_frequency=[None, 14],
        sparse_output=BOTH,
    ),
    steps(
        partial(pre.OrdinalEncoder, handle_unknown="use_encoded_value"),
        unknown_value=[-1],
        encoded_missing_value=[-2, 50],
        max_categories=[None, 2],
    ),
    steps(pre.TargetEncoder, target_type=["continuous"], smooth=["auto", 3.0]),
)
text_imputers = st.none() | steps(SimpleImputer, strategy=["most_frequent", "constant"])


@st.composite
def preprocessors(draw):
    numbers = make_pipeline(draw(imputers), *draw(st.lists(numeric_steps, max_size=3)))
    return make_column_transformer(
        (numbers, ["size", "price", "count"]),
        (make_pipeline(draw(text_imputers), draw(encoders)), ["colour"]),
        (draw(encoders), ["shop"]),
    )


def assert_right(preprocessor, last, tolerance):
    y = LABELS if hasattr(last, "predict_proba") else VALUES
    pipe = make_pipeline(preprocessor, last).fit(TRAINING, y)
    assert_right_on(pipe, TRAINING.dropna()[:2], NEW, tolerance)


@settings(max_examples=35)
@given(
    preprocessors(),
    st.one_of(
        st.builds(LogisticRegression),
        steps(ExtraTreesRegressor, n_estimators=[3], random_state=[0]),
        st.builds(TransformedTargetRegressor, st.builds(Ridge), transformer=scalers),
    ),
)
def test_a_drawn_pipeline_is_right_on_new_rows(preprocessor, last):
    assert_right(preprocessor, last, tolerance=1e-5)


@settings(max_examples=3)  # torch takes a second or two to export a net.
@given(preprocessors(), st.sampled_from([classifier, regressor]))
def test_a_drawn_pipeline_with_a_net_is_right_on_new_rows(preprocessor, make_net):
    assert_right(preprocessor, make_net(), tolerance=1e-4)
