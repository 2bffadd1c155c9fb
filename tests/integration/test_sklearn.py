"""scikit-learn's estimator checks, and its meta-estimators."""

import pickle

from skorch_keras_accel import KerasClassifier, KerasRegressor, KerasTransformer

import keras
import numpy as np
import pandas as pd
import pytest
import sklearn
from helpers import (
    OLD_KERAS,
    assert_same_weights,
    classification,
    classifier,
    regression,
    regressor,
)
from keras import layers
from sklearn import ensemble
from sklearn.base import clone, is_classifier, is_regressor
from sklearn.calibration import CalibratedClassifierCV
from sklearn.compose import TransformedTargetRegressor
from sklearn.experimental import enable_halving_search_cv  # noqa: F401
from sklearn.inspection import permutation_importance
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.model_selection import (
    GridSearchCV,
    GroupKFold,
    HalvingGridSearchCV,
    RandomizedSearchCV,
    TunedThresholdClassifierCV,
    cross_val_predict,
    cross_validate,
)
from sklearn.multiclass import OneVsRestClassifier
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks, estimator_html_repr
from skorch.callbacks import EarlyStopping
from skorch.dataset import ValidSplit


@pytest.fixture
def float64():
    switch = getattr(keras.config, "set_x64_mode", str)  # Keras 3.15 has no such mode.
    switch("explicit_x64")
    yield
    switch("off")


# Classes, since a function's address in a test id would differ between pytest's workers.
class Linear(keras.Sequential):
    def __init__(self, n_outputs):
        super().__init__([layers.Dense(n_outputs, dtype="float64", kernel_initializer="zeros")])


class Autoencoder(keras.Sequential):
    def __init__(self, input_shape):
        code = layers.Dense(2, dtype="float64", name="code")
        super().__init__([code, layers.Dense(input_shape[-1], dtype="float64")])


CHECKED = {"batch_size": -1, "max_epochs": 60, "lr": 0.1, "verbose": 0, "random_state": 0}
ESTIMATORS = [
    KerasClassifier(Linear, **CHECKED),
    KerasRegressor(Linear, **CHECKED),
    KerasTransformer(Autoencoder, layer="code", **CHECKED),
]
#: Parts of the names of the checks that judge what a net has learned. The rest judge its interface.
LEARNING_CHECKS = ("_train", "_classes", "_one_label", "_equivalence", "class_weight", "multilabel")


@pytest.mark.usefixtures("float64")
@pytest.mark.filterwarnings("ignore::sklearn.exceptions.DataConversionWarning")
@estimator_checks.parametrize_with_checks(ESTIMATORS)
def test_estimator_checks(estimator, check):
    if OLD_KERAS and "check_sample_weight_equivalence" in repr(check):
        pytest.skip("It needs float64 throughout, and misses by 1e-7 on Keras 3.15.")
    if not any(part in check.func.__name__ for part in LEARNING_CHECKS):
        estimator = clone(estimator).set_params(max_epochs=3)
    check(estimator)


@pytest.mark.usefixtures("float64")
@pytest.mark.parametrize("estimator", ESTIMATORS, ids=lambda each: type(each).__name__)
def test_column_names_are_checked(estimator):
    estimator_checks.check_dataframe_column_names_consistency("net", estimator)


@pytest.mark.usefixtures("float64")
@pytest.mark.filterwarnings("ignore:X (has|does not have valid) feature names")
@pytest.mark.parametrize(
    "check",
    [
        estimator_checks.check_transformer_get_feature_names_out,
        estimator_checks.check_transformer_get_feature_names_out_pandas,
        estimator_checks.check_get_feature_names_out_error,
        estimator_checks.check_set_output_transform,
        estimator_checks.check_set_output_transform_pandas,
        estimator_checks.check_set_output_transform_polars,
    ],
)
def test_transformer_output_checks(check):
    check("KerasTransformer", clone(ESTIMATORS[2]).set_params(max_epochs=1))


X, codes = classification(120)
y = np.array(["a", "b", "c"])[codes]
GOOD = {"lr": 0.05, "max_epochs": 4, "batch_size": 16}
RATES = {"lr": [0.0, 0.05]}


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: CalibratedClassifierCV(net, cv=2),
        lambda net: CalibratedClassifierCV(net, cv=2, method="temperature"),
        lambda net: ensemble.StackingClassifier([("net", net)], cv=2),
        lambda net: ensemble.VotingClassifier(
            [("net", net), ("lr", LogisticRegression())], voting="soft"
        ),
        lambda net: ensemble.BaggingClassifier(net, 3, random_state=0),
        lambda net: ensemble.AdaBoostClassifier(net, n_estimators=3, random_state=0),
        OneVsRestClassifier,
        lambda net: RandomizedSearchCV(net, RATES, n_iter=2, cv=2),
        lambda net: HalvingGridSearchCV(net, RATES, cv=2, resource="max_epochs", max_resources=6),
    ],
)
def test_meta_classifiers(wrap):
    meta = pickle.loads(pickle.dumps(wrap(classifier(**GOOD)).fit(X, y)))
    assert meta.score(X, y) > 0.85
    np.testing.assert_allclose(meta.predict_proba(X).sum(1), 1, atol=1e-6)


def test_threshold_tuning():
    tuned = TunedThresholdClassifierCV(classifier(**GOOD), cv=2).fit(X, y == "a")
    assert 0 < tuned.best_threshold_ < 1
    assert tuned.score(X, y == "a") > 0.85


@pytest.mark.parametrize(
    "wrap",
    [
        lambda net: TransformedTargetRegressor(net, transformer=StandardScaler()),
        lambda net: ensemble.StackingRegressor([("net", net)], cv=2),
        lambda net: ensemble.VotingRegressor([("net", net), ("ridge", Ridge())]),
        lambda net: ensemble.BaggingRegressor(net, 2, random_state=0),
        lambda net: ensemble.AdaBoostRegressor(net, n_estimators=2, random_state=0),
    ],
)
def test_meta_regressors(wrap):
    X, y = regression(120)
    assert wrap(regressor(**GOOD)).fit(X, y).score(X, y) > 0.85


def test_permutation_importance_finds_the_informative_columns():
    frame = pd.DataFrame(X, columns=list("abcdef"))
    result = permutation_importance(classifier(**GOOD).fit(frame, y), frame, y, random_state=0)
    assert set(np.argsort(result.importances_mean)[-3:]) == {0, 1, 2}


def test_cross_val_predict_gives_a_column_per_class():
    probabilities = cross_val_predict(classifier(**GOOD), X, y, cv=2, method="predict_proba")
    assert (probabilities.argmax(1) == codes).mean() > 0.8


def test_tags_and_reprs():
    net = classifier(module__hidden=5, class_weight="balanced")
    assert is_classifier(net)
    assert is_regressor(regressor())
    assert not hasattr(regressor(), "predict_proba")
    assert "module__hidden=5" in repr(net)
    assert "warm_start" not in repr(net)
    assert "Not fitted" in estimator_html_repr(net)
    html = estimator_html_repr(make_pipeline(StandardScaler(), net).fit(X, y))
    assert "KerasClassifier" in html
    assert "Not fitted" not in html


class TestRouting:
    weight = np.linspace(0, 2, len(y))

    @pytest.fixture(autouse=True)
    def _enabled(self):
        with sklearn.config_context(enable_metadata_routing=True):
            yield

    def test_sample_weight_reaches_fit_through_a_search(self):
        net = classifier().set_fit_request(sample_weight=True).set_score_request(sample_weight=True)
        search = GridSearchCV(make_pipeline(net), {"kerasclassifier__lr": [0.01]}, cv=2)
        search.fit(X, y, sample_weight=self.weight)
        assert_same_weights(search.best_estimator_[0], classifier(lr=0.01).fit(X, y, self.weight))

    def test_unrequested_metadata_is_an_error(self):
        with pytest.raises(sklearn.exceptions.UnsetMetadataPassedError):
            cross_validate(classifier(), X, y, params={"sample_weight": self.weight})

    def test_validation_data_is_transformed_by_the_pipeline(self):
        net = classifier(callbacks=[EarlyStopping()]).set_fit_request(X_val=True, y_val=True)
        pipe = Pipeline([("scale", StandardScaler()), ("net", net)], transform_input=["X_val"])
        pipe.fit(100 * X[:80], y[:80], X_val=100 * X[80:], y_val=y[80:])
        expected = sklearn.metrics.log_loss(y[80:], pipe.predict_proba(100 * X[80:]))
        assert net.history[-1, "valid_loss"] == pytest.approx(expected, rel=1e-5)

    def test_groups_reach_the_splitter(self):
        net = classifier(train_split=ValidSplit(GroupKFold(2)))
        make_pipeline(net).fit(X, y, groups=np.arange(120) < 100)
        assert sum(net.history[-1, "batches", :, "valid_batch_size"]) == 100
