"""`to_onnx`, run by onnxruntime and compared with the estimator's own results."""

import json
from functools import partial

from skorch_keras_accel import KerasClassifier, KerasNet, KerasTransformer, to_onnx

import keras
import numpy as np
import onnx
import pandas as pd
import polars as pl
import pytest
import tasks
from exporting import feeds_of, run
from helpers import (
    QUIET,
    assert_same_weights,
    classification,
    classifier,
    mlp,
    regression,
    regressor,
    run_python,
    torch_net,
    weights,
)
from keras import layers
from sklearn.compose import TransformedTargetRegressor, make_column_transformer
from sklearn.exceptions import NotFittedError
from sklearn.impute import SimpleImputer
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline, make_union
from sklearn.preprocessing import (
    FunctionTransformer,
    Normalizer,
    OneHotEncoder,
    QuantileTransformer,
    StandardScaler,
)
from skorch.exceptions import NotInitializedError

X, y = classification(96)
NAMES = np.array(["cat", "ant", "bee"])[y]
VALUES = regression(96)[1]


def assert_agrees(estimator, rows, feeds=None, example=None):
    """Export on four rows, or on `example`, and compare on all."""
    model = to_onnx(estimator, rows[:4] if example is None else example)
    onnx.checker.check_model(model)
    found = run(model, {"X": rows} if feeds is None else feeds)
    if hasattr(estimator, "classes_"):
        assert list(found) == ["label", "probabilities"]
        assert found["label"].tolist() == estimator.predict(rows).tolist()
        np.testing.assert_allclose(found["probabilities"], estimator.predict_proba(rows), atol=1e-5)
    else:
        expected = getattr(estimator, "predict" if hasattr(estimator, "predict") else "transform")
        np.testing.assert_allclose(found["variable"], expected(rows), 1e-5, 1e-5, strict=True)
    return model


def test_a_process_without_torch_or_keras_gives_a_pipelines_results(tmp_path):
    rows = 1000 + X.astype(float)
    pipe = make_pipeline(StandardScaler(), classifier(module__dropout=0.5, module__norm=True))
    before = weights(pipe.fit(rows, NAMES)[-1])
    onnx.save(model := to_onnx(pipe, rows[:1]), tmp_path / "pipe.onnx")
    np.save(tmp_path / "rows.npy", rows)
    code = """
        import json, sys
        sys.modules.update(torch=None, keras=None, sklearn=None)
        import numpy, onnxruntime
        session, X = onnxruntime.InferenceSession(sys.argv[1]), numpy.load(sys.argv[2])
        results = [session.run(["label", "probabilities"], {"X": rows}) for rows in (X[:1], X)]
        print(json.dumps([[each.tolist() for each in result] for result in results]))
    """
    results = json.loads(run_python(code, tmp_path / "pipe.onnx", tmp_path / "rows.npy"))
    for (labels, probabilities), part in zip(results, (rows[:1], rows), strict=True):
        assert labels == pipe.predict(part).tolist()
        np.testing.assert_allclose(probabilities, pipe.predict_proba(part), rtol=0, atol=1e-5)
    assert_same_weights(pipe[-1], before)
    assert b"site-packages" not in model.SerializeToString()


def around(middle, input_shape, n_outputs):
    x = keras.Input(input_shape)
    return keras.Model(x, layers.Dense(n_outputs)(layers.Flatten()(middle(x))))


MIDDLES = {
    "convolution": lambda x: layers.MaxPooling2D()(layers.Conv2D(4, 3, padding="same")(x)),
    "lstm": lambda x: layers.Bidirectional(layers.LSTM(3))(x),
    "gru": lambda x: layers.GRU(3)(x),
    "simple": lambda x: layers.SimpleRNN(3)(x),
    "attention": lambda x: layers.LayerNormalization()(layers.MultiHeadAttention(2, 3)(x, x)),
}


@pytest.mark.parametrize("kind", MIDDLES)
def test_architectures(kind):
    rows = tasks.IMAGES if kind == "convolution" else tasks.IMAGES[:, 0].copy()
    assert_agrees(classifier(partial(around, MIDDLES[kind])).fit(rows, y), rows)


def masked(cls, input_shape, n_outputs):
    both = layers.Bidirectional(cls(3, return_sequences=True))
    steps = layers.Embedding(7, 4, mask_zero=True), both, layers.Dense(n_outputs)
    return keras.Sequential([keras.Input(input_shape, dtype="int32"), *steps])


@pytest.mark.filterwarnings("ignore:.*does not support masking")
@pytest.mark.parametrize("cls", [layers.LSTM, layers.GRU])
def test_padded_sequences(cls):
    net = classifier(partial(masked, cls)).fit(tasks.TOKENS, tasks.TAGS)
    assert_agrees(net, tasks.TOKENS, example=np.ones((1, 5), int))


def test_a_step_that_gives_a_sparse_matrix():
    pipe = make_pipeline(OneHotEncoder(), classifier()).fit(tasks.TOKENS, y)
    assert_agrees(pipe, tasks.TOKENS)


@pytest.mark.parametrize("name", ["tags", "forecast", "gaps", "quantiles"])
def test_tasks(name):
    assert_agrees(tasks.fitted(name), tasks.TASKS[name][1].copy())


def one_unit(input_shape):
    return mlp(input_shape, 1, head=None)


@pytest.mark.parametrize(
    ("build", "labels"),
    [
        (one_unit, y > 0),
        (partial(mlp, head="sigmoid"), (X[:, :3] > 0).astype("int32")),
        (mlp, np.eye(3)[y]),
    ],
    ids=["binary", "multilabel", "one-hot"],
)
def test_kinds_of_labels(build, labels):
    assert_agrees(classifier(build).fit(X, labels), X)


def two_inputs(n_outputs):
    inputs = {"b": keras.Input((1,), dtype="int32", name="b"), "a": keras.Input((6,), name="a")}
    joined = layers.concatenate([layers.Embedding(3, 2)(inputs["b"])[:, 0], inputs["a"]])
    return keras.Model(inputs, layers.Dense(n_outputs)(joined))


def test_several_inputs():
    rows = {"b": y, "a": X}
    assert_agrees(classifier(two_inputs).fit(rows, y), rows, rows, rows)


def two_heads():
    x = keras.Input((6,))
    return keras.Model(x, {"size": layers.Dense(1)(x), "place": layers.Dense(2)(x)})


def test_several_outputs():
    net = KerasNet(two_heads, "mse", **QUIET).fit(X, {"size": X[:, :1], "place": X[:, :2]})
    found = run(to_onnx(net, X), {"X": X})
    for name, expected in net.predict(X).items():
        np.testing.assert_allclose(found[name], expected, atol=1e-5)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_a_raw_table_with_missing_and_unseen_categories(library):
    table = tasks.TABLE if library == "pandas" else tasks.TABLE.astype({"shop": str})
    net = classifier(tasks.embedded).fit(table, NAMES)
    later = table.assign(colour=np.resize(["RED", "violet", None, "blue"], 96))
    example = table[:4] if library == "pandas" else pl.from_pandas(table[:4])
    assert_agrees(net, later, feeds_of(later), example)


def only_codes(input_shape, n_categories, n_outputs):
    inputs = {key: keras.Input(shape, name=key) for key, shape in input_shape.items()}
    found = layers.Flatten()(layers.Embedding(max(n_categories), 2)(inputs["categorical"]))
    return keras.Model(
        inputs, layers.Dense(n_outputs)(layers.concatenate([found, inputs["numeric"]]))
    )


def test_a_raw_table_without_numbers():
    table = tasks.TABLE[["colour"]]
    assert_agrees(classifier(only_codes).fit(table, y), table, feeds_of(table), table)


@pytest.mark.parametrize("output", ["default", "pandas"])
def test_a_column_transformer_with_a_net_in_it(output):
    table = pd.DataFrame({"gaps": tasks.GAPS[:, 0], "name": NAMES, "count": y, "size": X[:, 1]})
    columns = make_column_transformer(
        (make_pipeline(SimpleImputer(), StandardScaler()), ["gaps"]),
        (OneHotEncoder(handle_unknown="ignore", sparse_output=False), ["name"]),
        (KerasTransformer(partial(mlp, head=None), layer="hidden", **QUIET), ["size"]),
        remainder="passthrough",
    )
    pipe = make_pipeline(columns, regressor()).set_output(transform=output)
    assert_agrees(pipe.fit(table, VALUES), table, feeds_of(table))


@pytest.mark.parametrize("imputer", ["passthrough", SimpleImputer(strategy="most_frequent")])
def test_missing_categories_that_the_example_lacks(imputer):
    table = tasks.TABLE
    columns = make_column_transformer(
        (make_pipeline(imputer, OneHotEncoder()), ["colour"]),
        (OneHotEncoder(), ["shop"]),
        (make_pipeline(Normalizer(), StandardScaler()), ["size", "is_new"]),
    )
    pipe = make_pipeline(columns, classifier()).fit(table, y)
    assert_agrees(pipe, table, feeds_of(table), table.dropna())


def test_a_transformer_before_a_classifier_of_scikit_learns():
    union = make_union(KerasTransformer(mlp, layer="hidden", **QUIET), "passthrough")
    assert_agrees(make_pipeline(union, LogisticRegression()).fit(X, NAMES), X)


@pytest.mark.parametrize(
    "how", [{"transformer": StandardScaler()}, {"func": np.log1p, "inverse_func": np.expm1}]
)
def test_a_search_over_a_transformed_target(how):
    search = GridSearchCV(TransformedTargetRegressor(regressor(), **how), {}, cv=2)
    assert_agrees(search.fit(X, 50 + VALUES.astype(float)), X)


def test_a_torch_net():
    assert_agrees(make_pipeline(StandardScaler(), torch_net()).fit(X, y), X)


class Branching(layers.Layer):
    def call(self, x):
        return x if float(x.detach().sum()) > 0 else -x

    def compute_output_shape(self, shape):
        return shape


class Cautious(KerasClassifier):
    def predict_proba(self, X):
        return 0.5 * super().predict_proba(X) + 0.5 / 3


@pytest.mark.parametrize(
    ("estimator", "message"),
    [
        (classifier(partial(around, lambda x: Branching()(x))), "KerasClassifier cannot be export"),
        (
            make_pipeline(FunctionTransformer(np.sin), classifier()),
            "FunctionTransformer .* func=sin",
        ),
        (
            TransformedTargetRegressor(regressor(), transformer=QuantileTransformer(n_quantiles=5)),
            "QuantileTransformer of the target cannot",
        ),
        (Cautious(mlp, **QUIET), "Cautious .* overrides predict_proba"),
    ],
    ids=["branch", "function", "target", "override"],
)
def test_what_would_be_wrong_is_refused(estimator, message):
    with pytest.raises(ValueError, match=message):
        to_onnx(estimator.fit(X, y), X)


def test_a_bad_call_is_refused():
    with pytest.raises((NotFittedError, NotInitializedError)):
        to_onnx(classifier(), X)
    with pytest.raises(ValueError, match="no rows"):
        to_onnx(net := classifier().fit(X, y), X[:0])
    with pytest.raises(ValueError, match="expecting 6 features"):
        to_onnx(net, X[:, :2])
