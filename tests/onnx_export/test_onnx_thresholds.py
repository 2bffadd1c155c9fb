"""Rows that lie on a threshold or between equally near neighbours are right, or are refused."""

from skorch_keras_accel import to_onnx

import numpy as np
import pytest
from exporting import assert_right_on, run
from sklearn.base import clone
from sklearn.compose import ColumnTransformer, make_column_transformer
from sklearn.decomposition import PCA
from sklearn.ensemble import HistGradientBoostingRegressor, VotingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import KNeighborsClassifier, KNeighborsRegressor
from sklearn.pipeline import FeatureUnion, make_pipeline, make_union
from sklearn.preprocessing import (
    Binarizer,
    FunctionTransformer,
    KBinsDiscretizer,
    PolynomialFeatures,
    PowerTransformer,
    StandardScaler,
)
from sklearn.random_projection import GaussianRandomProjection

pytestmark = pytest.mark.filterwarnings("ignore:Bins whose width")

rng = np.random.default_rng(0)
COUNTS = (rng.poisson(4, (200, 6)) + 1) * 1.1
BINS = KBinsDiscretizer(encode="ordinal")
POWER = PowerTransformer()


def on_columns(step, columns=(4, 1, 3, 5)):
    return make_column_transformer((step, list(columns)), remainder="passthrough")


NESTED = {
    "first": make_pipeline(on_columns(POWER), BINS),
    "last": make_pipeline(POWER, on_columns(BINS)),
    "both": make_pipeline(on_columns(POWER), on_columns(BINS, [5, 3, 2, 0])),
    "scaled": make_pipeline(on_columns(POWER), StandardScaler(), BINS),
    "union": make_pipeline(make_union(StandardScaler(), POWER), BINS),
    "weighted": make_pipeline(FeatureUnion([("a", POWER)], transformer_weights={"a": 0.7}), BINS),
}


@pytest.mark.parametrize(("dtype", "output"), [("float64", "default"), ("float32", "pandas")])
@pytest.mark.parametrize("name", NESTED)
def test_frequent_values_keep_their_bins_across_a_union(name, dtype, output):
    rows = COUNTS.astype(dtype)
    pipe = clone(NESTED[name]).set_output(transform=output).fit(rows)
    assert_right_on(pipe, rows[:3], rows, tolerance=1e-5)


@pytest.mark.parametrize(
    "first",
    [
        GaussianRandomProjection(20, random_state=0),
        PolynomialFeatures(3, include_bias=False),
        ColumnTransformer([("a", "passthrough", [0, 1])], transformer_weights={"a": 0.7}),
    ],
    ids=["projection", "polynomial", "weight"],
)
@pytest.mark.filterwarnings("ignore:The number of components")
def test_frequent_values_keep_their_bins_after_any_product(first):
    rows = COUNTS[:, :2].astype("float32")
    pipe = make_pipeline(clone(first), clone(BINS)).fit(rows)
    assert_right_on(pipe, rows[:3], rows, tolerance=0)


@pytest.mark.parametrize("first", [on_columns(POWER, [1]), FunctionTransformer(np.abs)])
def test_an_exact_value_just_below_an_edge_stays_below_it(first):
    tenths = np.arange(11) / 10  # 0.3 is just below the edge 3 * 0.1.
    rows = np.column_stack([tenths, COUNTS[:11, 0]])
    bins = KBinsDiscretizer(10, encode="ordinal", strategy="uniform")
    assert_right_on(make_pipeline(clone(first), bins).fit(rows), rows[:3], rows, tolerance=0)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
def test_a_frequent_value_keeps_its_side_of_a_boosted_trees_threshold(dtype):
    rng = np.random.default_rng(0)
    rows = np.where(rng.random(COUNTS.shape) < 0.3, COUNTS + rng.random(COUNTS.shape), COUNTS)
    rows = rows.astype(dtype)
    booster = HistGradientBoostingRegressor(max_iter=10, max_bins=16, min_samples_leaf=5)
    pipe = make_pipeline(clone(POWER), booster).fit(rows, rows.sum(axis=1))
    assert_right_on(pipe, rows[:3], rows)


def on_a_threshold(n_rows):
    """Return a step and 100 rows, of which some are on a threshold that the graph puts lower."""
    rows = np.linspace(1, 2, 100)[:, None]
    rows[:n_rows] = 1000
    # The graph computes log(1000) / log(10), which is 2.9999999999999996 and not 3.
    step = make_pipeline(FunctionTransformer(np.log10), Binarizer(threshold=np.nextafter(3, 0)))
    return step, rows


def test_the_check_lets_a_few_rows_cross_a_threshold():
    step, rows = on_a_threshold(3)
    found = run(to_onnx(step.fit(rows), rows), {"X": rows})
    assert (found["variable"] != step.transform(rows)).sum() == 3


@pytest.mark.parametrize("last", ["passthrough", VotingClassifier([("a", LogisticRegression())])])
def test_the_check_refuses_many_rows_that_cross_a_threshold(last):
    step, rows = on_a_threshold(70)
    pipe = make_pipeline(step, last).fit(rows, rows[:, 0] > 2)
    with pytest.raises(ValueError, match="70 of 100 rows of X"):
        to_onnx(pipe, rows)


def test_the_check_lets_large_numbers_cancel_in_any_number_of_rows():
    rows = np.random.default_rng(0).normal(3e3, size=(1000, 20)).astype("float32")
    model = PCA(3).fit(rows)
    expected = model.transform(rows)
    found = run(to_onnx(model, rows), {"X": rows})
    assert (abs(found["variable"] - expected) > 1e-4 * abs(expected).max()).sum() > 20


@pytest.mark.parametrize("cls", [KNeighborsClassifier, KNeighborsRegressor])
def test_tied_neighbours_are_refused_whatever_the_example_until_noise_parts_them(cls):
    rng = np.random.default_rng(0)
    rows = COUNTS[:, :2].round()
    labels = rng.integers(3, size=len(rows))
    with pytest.raises(ValueError, match=r"equally near .* Add a little noise"):
        to_onnx(cls().fit(rows, labels), rng.normal(size=(3, 2)))

    model = cls().fit(rows + rng.normal(scale=1e-3, size=rows.shape), labels)
    assert_right_on(model, rows[:3], rows)


def test_the_graph_fails_on_a_tie_only_if_the_targets_differ():
    points = np.array([[0.0], [2.0], [6.0], [14.0]])
    model = KNeighborsRegressor(1).fit(points, [5, 5, 7, 9])
    exported = assert_right_on(model, points[:1], np.array([[1.0], [3.9], [4.1]]))
    with pytest.raises(Exception, match="equally near"):
        run(exported, {"X": np.array([[4.0]])})
