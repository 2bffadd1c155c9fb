"""Each exportable step on numbers, compared with scikit-learn on rows unlike the example."""

from skorch_keras_accel import to_onnx
from skorch_keras_accel._onnx import registry
from skorch_keras_accel._onnx.functions import FUNCTIONS

import numpy as np
import pandas as pd
import pytest
from exporting import assert_right_on, run
from scipy import sparse
from sklearn import cluster, ensemble, impute, neighbors, random_projection, svm, tree
from sklearn import decomposition as dec
from sklearn import feature_selection as sel
from sklearn import linear_model as lin
from sklearn import preprocessing as pre
from sklearn.base import clone, is_classifier
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.discriminant_analysis import LinearDiscriminantAnalysis
from sklearn.feature_extraction.text import CountVectorizer, TfidfTransformer, TfidfVectorizer
from sklearn.frozen import FrozenEstimator
from sklearn.model_selection import RandomizedSearchCV
from sklearn.naive_bayes import GaussianNB
from sklearn.neural_network import MLPClassifier, MLPRegressor
from sklearn.pipeline import FeatureUnion, make_pipeline

pytestmark = [
    pytest.mark.filterwarnings("ignore::sklearn.exceptions.ConvergenceWarning"),
    pytest.mark.filterwarnings("ignore::FutureWarning:sklearn"),
]

rng = np.random.default_rng(0)
X = rng.normal(size=(90, 4)) * [1, 2, 0.5, 1] + [0, 3, 0, -1]
VALUES = X @ [1, -0.5, 2, 0] + rng.normal(size=90)
CLASSES = np.digitize(VALUES, [-2.5, 0])
NEW = np.vstack([X, 4 * rng.normal(size=(60, 4)), np.zeros((1, 4))])

TRANSFORMERS = [
    pre.StandardScaler(),
    pre.StandardScaler(with_mean=False, copy=False),
    pre.StandardScaler(with_std=False),
    pre.RobustScaler(quantile_range=(10, 80), unit_variance=True),
    pre.RobustScaler(with_centering=False),
    pre.RobustScaler(with_scaling=False),
    pre.MinMaxScaler(),
    pre.MinMaxScaler((-2, 3), clip=True),
    pre.MaxAbsScaler(),
    pre.MaxAbsScaler(clip=True),
    *(pre.Normalizer(norm) for norm in ("l1", "l2", "max")),
    pre.PowerTransformer(),
    pre.PowerTransformer(standardize=False),
    make_pipeline(pre.FunctionTransformer(np.exp), pre.PowerTransformer("box-cox")),
    pre.QuantileTransformer(n_quantiles=20),
    pre.QuantileTransformer(n_quantiles=90, output_distribution="normal"),
    pre.Binarizer(threshold=0.3),
    pre.KBinsDiscretizer([2, 3, 4, 9], encode="ordinal", strategy="uniform"),
    pre.KBinsDiscretizer(quantile_method="inverted_cdf"),
    pre.KBinsDiscretizer(encode="onehot-dense", strategy="kmeans", dtype=np.float32),
    pre.PolynomialFeatures(3),
    pre.PolynomialFeatures((2, 3), interaction_only=True, include_bias=False),
    dec.PCA(3),
    dec.PCA(0.9, whiten=True),
    dec.IncrementalPCA(2, whiten=True),
    dec.TruncatedSVD(2),
    dec.FastICA(2, random_state=0),
    dec.FastICA(whiten=False, random_state=0),
    random_projection.GaussianRandomProjection(3),
    random_projection.SparseRandomProjection(3),
    make_pipeline(cluster.KMeans(3), "passthrough"),
    make_pipeline(cluster.MiniBatchKMeans(3), "passthrough"),
    sel.VarianceThreshold(0.5),
    sel.SelectKBest(k=2),
    sel.SelectPercentile(percentile=50),
    sel.SelectFpr(),
    sel.SelectFdr(),
    sel.SelectFwe(),
    sel.GenericUnivariateSelect(mode="k_best", param=3),
    sel.SelectFromModel(lin.Ridge()),
    sel.SequentialFeatureSelector(lin.Ridge(), cv=2),
    make_pipeline(sel.RFE(lin.Ridge()), "passthrough"),
    make_pipeline(sel.RFECV(lin.Ridge(), cv=2), "passthrough"),
    FeatureUnion(
        [("a", dec.PCA(1)), ("b", "drop"), ("c", "passthrough")], transformer_weights={"c": 3}
    ),
    make_column_transformer((pre.Normalizer(), slice(1, 3)), remainder=pre.MinMaxScaler()),
]
CLASSIFIERS = [
    lin.LogisticRegression(C=10),
    lin.LogisticRegression(fit_intercept=False, class_weight="balanced"),
    lin.LogisticRegressionCV(Cs=2, cv=2),
    LinearDiscriminantAnalysis(solver="lsqr", shrinkage=0.3),
    GaussianNB(),
    MLPClassifier((5, 4), "tanh", max_iter=20),
    neighbors.KNeighborsClassifier(),
    neighbors.KNeighborsClassifier(3, weights="distance", metric="euclidean"),
    tree.DecisionTreeClassifier(class_weight="balanced"),
    ensemble.RandomForestClassifier(5),
    ensemble.ExtraTreesClassifier(5, max_depth=3),
    ensemble.GradientBoostingClassifier(n_estimators=5),
    ensemble.HistGradientBoostingClassifier(max_iter=5, min_samples_leaf=5),
    ensemble.VotingClassifier(
        [("a", GaussianNB()), ("b", "drop"), ("c", lin.LogisticRegression())],
        voting="soft",
        weights=[1, 5, 2],
    ),
]
REGRESSORS = [
    lin.LinearRegression(positive=True),
    lin.Ridge(3),
    lin.RidgeCV(),
    lin.Lasso(0.1),
    lin.LassoCV(cv=2),
    lin.ElasticNet(0.1, fit_intercept=False),
    lin.ElasticNetCV(cv=2),
    lin.BayesianRidge(),
    lin.HuberRegressor(),
    lin.SGDRegressor(loss="huber"),
    svm.LinearSVR(),
    svm.SVR(),
    svm.SVR(kernel="linear"),
    *(MLPRegressor(activation=name, max_iter=5) for name in ("relu", "logistic", "identity")),
    neighbors.KNeighborsRegressor(weights="distance"),
    tree.DecisionTreeRegressor(),
    ensemble.RandomForestRegressor(5),
    ensemble.ExtraTreesRegressor(5),
    *(
        ensemble.GradientBoostingRegressor(loss=loss, n_estimators=5)
        for loss in ("squared_error", "absolute_error", "huber", "quantile")
    ),
    *(
        ensemble.HistGradientBoostingRegressor(loss=loss, quantile=0.3, max_iter=5)
        for loss in ("squared_error", "absolute_error", "gamma", "poisson", "quantile")
    ),
    ensemble.VotingRegressor([("a", lin.Ridge()), ("b", svm.SVR())]),
    RandomizedSearchCV(lin.Ridge(), {"alpha": [1, 100]}, n_iter=2, cv=2),
    cluster.KMeans(3),
    cluster.MiniBatchKMeans(3),
]


def name_of(step):
    return type(step).__name__


def test_each_class_in_the_tables_is_tested():
    with_inner_steps = [[step, *step.get_params().values()] for step in TRANSFORMERS]
    tested = {type(step) for steps in with_inner_steps for step in steps}
    with_own_tests = {
        *(pre.OneHotEncoder, pre.OrdinalEncoder, pre.TargetEncoder),
        *(impute.SimpleImputer, impute.MissingIndicator),
        *(CountVectorizer, TfidfTransformer, TfidfVectorizer),
    }
    assert registry.TRANSFORMERS.keys() - tested == with_own_tests
    assert registry.PREDICTORS.keys() <= {type(step) for step in CLASSIFIERS + REGRESSORS}


@pytest.mark.filterwarnings("ignore:Ignoring n_components")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("step", TRANSFORMERS, ids=name_of)
def test_a_transformer_is_right_on_new_rows(step, dtype):
    step = clone(step).fit(X.astype(dtype), CLASSES)
    tolerance = 2e-6 if dtype == "float64" else 1e-4
    assert_right_on(step, X[:3].astype(dtype), NEW.astype(dtype), tolerance)


@pytest.mark.parametrize(
    "labels", [CLASSES > 0, np.array(["b", "c", "a"])[CLASSES]], ids=["two", "three"]
)
@pytest.mark.parametrize("step", CLASSIFIERS, ids=name_of)
def test_a_classifier_is_right_on_new_rows(step, labels):
    assert_right_on(clone(step).fit(X, labels), X[:3], NEW)


@pytest.mark.parametrize("step", REGRESSORS, ids=name_of)
def test_a_regressor_is_right_on_new_rows(step):
    assert_right_on(clone(step).fit(X, 20 + VALUES), X[:3], NEW)


@pytest.mark.parametrize(
    "step", [lin.Ridge(), ensemble.RandomForestRegressor(3), neighbors.KNeighborsRegressor()]
)
def test_a_regressor_may_have_several_outputs(step):
    assert_right_on(clone(step).fit(X, X[:, :2] ** 2), X[:3], NEW)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("function", FUNCTIONS, ids=str)
def test_a_known_function_is_right_also_where_it_gives_nan(function):
    assert_right_on(pre.FunctionTransformer(function).fit(X), abs(X[:3]), NEW)


def with_gaps(rows, marker=np.nan):
    return np.where(np.random.default_rng(1).random(rows.shape) < 0.2, marker, rows)


@pytest.mark.parametrize(
    "step",
    [
        pre.MinMaxScaler(clip=True),
        pre.PowerTransformer(),
        pre.QuantileTransformer(n_quantiles=9),
        pre.QuantileTransformer(n_quantiles=9, output_distribution="normal"),
        impute.SimpleImputer(strategy="median", add_indicator=True),
        impute.MissingIndicator(features="all"),
        ensemble.RandomForestClassifier(3),
        ensemble.HistGradientBoostingRegressor(max_iter=5, min_samples_leaf=5),
    ],
    ids=name_of,
)
def test_missing_numbers_that_the_example_lacks(step):
    step = clone(step).fit(with_gaps(X), CLASSES if is_classifier(step) else VALUES)
    assert_right_on(step, X[:3], with_gaps(NEW), 2e-6)


@pytest.mark.filterwarnings("ignore:Skipping features")
@pytest.mark.parametrize("keep", [False, True])
@pytest.mark.parametrize("marker", [np.nan, -99.9])
def test_an_imputer_with_an_empty_column(marker, keep):
    training = with_gaps(X, marker).astype("float32")
    training[:, 0] = X[:, 0]
    training[:, 1] = marker
    step = impute.SimpleImputer(missing_values=marker, add_indicator=True, keep_empty_features=keep)
    assert_right_on(step.fit(training), training[:3], with_gaps(NEW, marker).astype("float32"))


@pytest.mark.parametrize("output", ["uniform", "normal"])
def test_quantiles_of_repeated_values(output):
    step = pre.QuantileTransformer(n_quantiles=30, output_distribution=output).fit(X.round())
    assert_right_on(step, X[:3], np.vstack([NEW, NEW.round()]), 2e-6)


def test_timestamps_fall_into_the_bins_of_the_pipeline():
    seconds = 1.7e9 + np.linspace(0, 3600, 80)[:, None]
    step = pre.KBinsDiscretizer(10, encode="onehot-dense").fit(seconds)
    assert_right_on(step, seconds[:3], seconds, tolerance=0)


@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize(
    "scaler", [pre.StandardScaler, pre.RobustScaler, pre.MinMaxScaler, pre.MaxAbsScaler]
)
def test_a_scaled_value_on_the_edge_of_a_bin_keeps_its_side(scaler, dtype):
    rows = X.astype(dtype)
    bins = pre.KBinsDiscretizer(30, encode="ordinal", quantile_method="inverted_cdf")
    assert_right_on(make_pipeline(scaler(), bins).fit(rows), rows[:3], rows, tolerance=0)


@pytest.mark.filterwarnings("ignore:Bins whose width")
@pytest.mark.parametrize("dtype", ["float64", "float32"])
@pytest.mark.parametrize("first", [pre.PowerTransformer(), pre.FunctionTransformer(np.log1p)])
def test_a_frequent_value_on_the_edge_of_a_bin_keeps_its_side(first, dtype):
    counts = np.random.default_rng(0).poisson(4, (200, 8)).astype(dtype)
    pipe = make_pipeline(clone(first), pre.KBinsDiscretizer(encode="ordinal")).fit(counts)
    assert_right_on(pipe, counts[:3], counts, tolerance=0)


def test_sparse_rows():
    steps = pre.MaxAbsScaler(clip=True), pre.Normalizer(), pre.StandardScaler(with_mean=False)
    training, new = (sparse.csr_array(np.maximum(rows, 0)) for rows in (X, NEW))
    assert_right_on(make_pipeline(*steps, dec.TruncatedSVD(2)).fit(training), training[:3], new)


def test_a_frozen_step():
    pipe = make_pipeline(FrozenEstimator(pre.StandardScaler().fit(NEW)), lin.Ridge())
    assert_right_on(pipe.fit(X, VALUES), X[:3], NEW)


@pytest.mark.parametrize("columns", [[0, 1], slice(0, 2), [True, True, False, False], ["a", "b"]])
def test_a_column_transformer_matches_the_columns_of_a_frame_by_name(columns):
    step = make_column_transformer((pre.StandardScaler(), columns), remainder="passthrough")
    new = pd.DataFrame(NEW, columns=list("abcd"))[list("dbca")]
    assert_right_on(step.fit(pd.DataFrame(X, columns=list("abcd"))), new[:3], new)


def test_a_frame_whose_columns_have_no_names():
    frame = pd.DataFrame(X, index=np.arange(90)[::-1])
    step = make_column_transformer((pre.StandardScaler(), [2, 0])).fit(frame)
    assert_right_on(step, frame[:3], pd.DataFrame(NEW))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    "transformer",
    [
        None,
        pre.StandardScaler(),
        pre.RobustScaler(),
        pre.MinMaxScaler((1, 2), clip=True),
        pre.MaxAbsScaler(clip=True),
        pre.PowerTransformer(),
        pre.PowerTransformer("box-cox", standardize=False),
        pre.FunctionTransformer(np.sqrt, np.square),
        make_pipeline(pre.FunctionTransformer(np.log, np.exp), pre.PowerTransformer()),
    ],
    ids=name_of,
)
def test_a_target_is_transformed_back(transformer):
    y = np.exp(np.column_stack([VALUES, X[:, 0]]) / 4)
    model = TransformedTargetRegressor(lin.Ridge(), transformer=transformer, check_inverse=False)
    assert_right_on(model.fit(X, y), X[:3], NEW)


@pytest.mark.parametrize(
    ("step", "value", "reason"),
    [
        (pre.KBinsDiscretizer(), np.nan, "KBinsDiscretizer got NaN"),
        (pre.Binarizer(), np.nan, "Binarizer got NaN"),
        (pre.MinMaxScaler(clip=True), np.inf, "MinMaxScaler got infinity"),
        (pre.PowerTransformer("box-cox"), 0, "not positive"),
        (impute.MissingIndicator(), np.nan, "had none in fit"),
    ],
)
def test_the_graph_fails_where_the_step_raises(step, value, reason):
    training = abs(X)
    if isinstance(step, impute.MissingIndicator):
        training[0, 1] = np.nan
    step = clone(step).fit(training)
    row = np.array([[value, 1, 1, 1]], float)
    with pytest.raises(ValueError):
        step.transform(row)
    model = to_onnx(step, training)
    with pytest.raises(Exception, match=reason):
        run(model, {"X": row})
