"""What `to_onnx` refuses by name, what its final check finds, and what that check lets pass."""

from skorch_keras_accel import KerasClassifier, KerasRegressor, KerasTransformer, to_onnx

import keras
import numpy as np
import pytest
import tasks
import torch
from exporting import assert_right_on, run
from helpers import QUIET, TorchMLP, TorchNet, classification, classifier, mlp, regressor, torch_net
from sklearn.compose import TransformedTargetRegressor
from sklearn.decomposition import PCA
from sklearn.ensemble import BaggingRegressor
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.impute import KNNImputer
from sklearn.linear_model import Ridge
from sklearn.model_selection import GridSearchCV
from sklearn.neighbors import KNeighborsRegressor
from sklearn.pipeline import Pipeline, make_pipeline
from sklearn.preprocessing import (
    FunctionTransformer,
    KBinsDiscretizer,
    MaxAbsScaler,
    StandardScaler,
)
from skorch import NeuralNetClassifier
from skorch.dataset import Dataset

X, y = classification()


class CappedScaler(StandardScaler):
    def transform(self, X):
        return np.minimum(super().transform(X), 1e6)


class CappedPipeline(Pipeline):
    def predict(self, X):
        return np.minimum(super().predict(X), 1e6)


class CappedSearch(GridSearchCV):
    def predict(self, X):
        return np.minimum(super().predict(X), 1e6)


def cap(values):
    return np.minimum(values, 1e6)


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (make_pipeline(KNNImputer(), Ridge()), "KNNImputer .* not supported"),
        (BaggingRegressor(Ridge(), 2), "BaggingRegressor .* not supported"),
        (make_pipeline(CappedScaler(), Ridge()), "CappedScaler .* subclass of StandardScaler"),
        (CappedPipeline([("last", Ridge())]), "CappedPipeline .* subclass of Pipeline"),
        (CappedSearch(Ridge(), {}, cv=2), "CappedSearch"),
        (KNeighborsRegressor(p=1), "KNeighborsRegressor .* p=1 .* Use 2"),
        (FunctionTransformer(cap), "FunctionTransformer .* func=cap"),
        (FunctionTransformer(np.abs, kw_args={"dtype": float}), "kw_args"),
        (TransformedTargetRegressor(Ridge(), func=cap, inverse_func=cap), "target .*func=cap"),
        (
            TransformedTargetRegressor(Ridge(), transformer=FunctionTransformer(None, cap)),
            "target .* inverse_func=cap",
        ),
    ],
)
def test_an_unknown_class_or_option_is_refused_by_name(estimator, message):
    with pytest.raises(ValueError, match=message):
        to_onnx(estimator.fit(X, y), X)


@pytest.mark.parametrize(
    "option", [{"analyzer": "char"}, {"token_pattern": r"\w{3}"}, {"preprocessor": str.upper}]
)
def test_an_unknown_way_to_read_text_is_refused_by_name(option):
    documents = ["one cat", "two dogs"]
    with pytest.raises(ValueError, match=f"CountVectorizer .* {next(iter(option))}="):
        to_onnx(CountVectorizer(**option).fit(documents), documents)


def overriding(base, name):
    """Return a subclass whose method changes nothing, so that no comparison could find it."""

    def method(self, X, *args, **kwargs):
        return getattr(base, name)(self, X, *args, **kwargs)

    return type("Custom", (base,), {name: method})


@pytest.mark.parametrize(
    ("base", "name"),
    [
        (KerasClassifier, "predict_proba"),
        (KerasClassifier, "get_iterator"),
        (KerasRegressor, "predict"),
        (KerasRegressor, "forward"),
        (KerasRegressor, "forward_iter"),
        (KerasRegressor, "get_dataset"),
        (KerasTransformer, "transform"),
        (TorchNet, "predict"),
    ],
)
def test_an_override_that_the_graph_would_lack_is_refused_by_name(base, name):
    cls = overriding(base, name)
    if base is TorchNet:
        net = torch_net(cls)
    else:
        net = cls(regressor().module if base is KerasRegressor else mlp, **QUIET)
    with pytest.raises(ValueError, match=f"Custom .* overrides {name},"):
        to_onnx(net.fit(X, y), X)


class OwnDataset(Dataset):
    pass


@pytest.mark.parametrize(
    "option",
    [{"dataset": OwnDataset}, {"iterator_valid__collate_fn": torch.utils.data.default_collate}],
)
def test_own_code_for_loading_is_refused_by_name(option):
    with pytest.raises(ValueError, match=f"its {next(iter(option))}"):
        to_onnx(torch_net(**option).fit(X, y), X)


class Capping(KerasRegressor):
    def infer(self, x, **params):
        return super().infer(x.clamp(-6, 6), **params)


def test_an_overridden_infer_is_in_the_graph():
    assert_right_on(Capping(regressor().module, **QUIET).fit(X, y), X[:3], 20 * X, 1e-5)


class CappedOutsideExport(torch.nn.Linear):
    """Stands for any code that the exporter gets wrong, but only for large inputs."""

    def __init__(self):
        super().__init__(6, 3)

    def forward(self, x):
        return super().forward(x if torch.onnx.is_in_onnx_export() else x.clamp(-10, 10))


def test_the_check_finds_a_difference_that_the_example_does_not_reach():
    assert abs(X).max() < 10
    with pytest.raises(ValueError, match=r"'probabilities' differs .* multiplied by"):
        to_onnx(torch_net(module=CappedOutsideExport).fit(X, y), X)


def test_a_net_of_skorchs_own():
    net = NeuralNetClassifier(
        TorchMLP, criterion=torch.nn.CrossEntropyLoss, max_epochs=1, verbose=0
    )
    assert_right_on(net.fit(X, y), X[:3], 3 * X, 1e-5)


def test_rounding_at_the_edge_of_a_bin_is_no_reason_to_refuse():
    bins = KBinsDiscretizer(30, encode="ordinal", quantile_method="inverted_cdf")
    new = np.random.default_rng(0).normal(size=(50, 6)).astype("float32")
    assert_right_on(make_pipeline(PCA(3), bins).fit(X), X, new, tolerance=0)


def test_a_saturated_net_is_not_refused():
    net = classifier().fit(X, y)
    net.module_.set_weights([100 * weight for weight in net.module_.get_weights()])
    assert_right_on(net, X, 2 * X, 1e-3)


def test_a_net_after_a_scaler_that_clips():
    pipe = make_pipeline(MaxAbsScaler(clip=True), regressor()).fit(X, y)
    model = assert_right_on(pipe, X, 3 * X, 1e-5)
    with pytest.raises(Exception, match="The net got NaN"):
        run(model, {"X": np.full((1, 6), np.nan, "float32")})


def with_a_root(input_shape, n_outputs):
    x = keras.Input(input_shape)
    return keras.Model(x, keras.layers.Dense(n_outputs, "softmax")(keras.ops.sqrt(x)))


def test_the_graph_gives_no_label_for_probabilities_that_are_nan():
    model = to_onnx(classifier(with_a_root).fit(abs(X), y), abs(X))
    with pytest.raises(Exception, match="probabilities are NaN"):
        run(model, {"X": -abs(X)})


def on_token_ids(input_shape, n_outputs):
    ids = keras.Input(input_shape, dtype="int32")
    embedded = keras.layers.Flatten()(keras.layers.Embedding(7, 2)(ids))
    return keras.Model(ids, keras.layers.Dense(n_outputs)(embedded))


def test_token_ids_as_floats_are_exported_and_a_fraction_fails():
    ids = tasks.TOKENS[:64].astype("float32")
    model = assert_right_on(regressor(on_token_ids).fit(ids, y), ids, 6 - ids, 1e-5)
    with pytest.raises(Exception, match="a fraction or NaN"):
        run(model, {"X": ids / 2})
