"""Integers stay exact from input to output, or the net says that they do not."""

import pickle

from skorch_keras_accel import KerasNet, KerasTransformer

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import QUIET, classification, classifier, mlp, regressor
from hypothesis import given
from hypothesis import strategies as st

X, y = classification(24, classes=2)
FRAMES = {
    "pandas": pd.DataFrame,
    "nullable": lambda columns: pd.DataFrame(columns).convert_dtypes(),
    "arrow": lambda columns: pd.DataFrame(columns).convert_dtypes(dtype_backend="pyarrow"),
    "polars": pl.DataFrame,
    "dict": dict,
}


def echo(dtype="int64"):
    inputs = {"id": keras.Input((1,), dtype=dtype, name="id"), "f": keras.Input((1,), name="f")}
    return keras.Model(inputs, {name: keras.layers.Identity()(x) for name, x in inputs.items()})


def echoed(data, dtype="int64"):
    return KerasNet(echo, module__dtype=dtype).initialize(data).predict(data)["id"].ravel().tolist()


@given(
    ids=st.lists(st.integers(-(2**53) + 1, 2**53 - 1), min_size=2, max_size=2),
    frame=st.sampled_from(sorted(FRAMES)),
    dtype=st.sampled_from(["float32", "float64"]),
)
def test_ids_beside_a_float_column_reach_the_model_unchanged(ids, frame, dtype):
    assert echoed(FRAMES[frame]({"f": np.array([0.5, 1.5], dtype), "id": np.array(ids)})) == ids


def test_ids_in_a_float_array_reach_an_integer_input_unchanged():
    x = keras.Input((1,), dtype="int64")
    model = keras.Model(x, keras.layers.Identity()(x))
    rows = np.array([[100_000_001.0], [3.0]])
    assert KerasNet(model).initialize(rows).predict(rows).tolist() == [[100_000_001], [3]]


@pytest.mark.parametrize(
    ("frame", "ids", "dtype", "message"),
    [
        ("pandas", np.array([2**60 + 1, 0]), "int64", "among floating-point numbers"),
        ("dict", np.array([2**63 + 1, 0], "uint64"), "int64", "takes it as int64"),
        ("dict", np.array([2**31, 0]), "int32", "takes it as int32"),
        ("polars", np.array([-1, 0]), "uint8", "takes it as uint8"),
    ],
)
def test_ids_that_cannot_stay_exact_are_refused(frame, ids, dtype, message):
    with pytest.raises(ValueError, match=rf"X\['id'\].*{message}"):
        echoed(FRAMES[frame]({"id": ids, "f": np.array([0.5, 1.5])}), dtype)
    assert echoed({"id": np.array([2**60 + 1, 0], "uint64"), "f": np.ones(2)}) == [2**60 + 1, 0]


def test_uint64_does_not_wrap_around():
    rows = np.array([[2**63], [1]], "uint64")
    declared = keras.Sequential([keras.Input((1,)), keras.layers.Identity()])
    assert KerasNet(declared).initialize(rows).predict(rows).tolist() == [[2.0**63], [1]]

    class Undeclared(keras.Model):
        def call(self, x):
            return x

    with pytest.raises(ValueError, match="takes it as int64"):
        KerasNet(Undeclared).initialize(rows).predict(rows)


def test_integers_whose_differences_a_float_input_would_blur_are_refused():
    frame = pd.DataFrame({"small": np.arange(24), "id": 10**8 + np.arange(24), "f": X[:, 0]})
    with pytest.raises(ValueError, match="column 'id' of X has values that are too large"):
        regressor().fit(frame, y)


LARGE = [2**62 + 1, 2**62 + 2]
LABELS = {
    "int64": (LARGE, np.array),
    "nullable": (LARGE, lambda labels: pd.Series(labels, dtype="Int64")),
    "nullable array": (LARGE, lambda labels: pd.array(labels, dtype="Int64")),
    "nullable frame": (LARGE, lambda labels: pd.DataFrame({"y": labels}, dtype="Int64")),
    "arrow": (LARGE, lambda labels: pd.Series(labels, dtype="int64[pyarrow]")),
    "polars": (LARGE, pl.Series),
    "uint64": ([2**63 + 1, 2**63 + 2], lambda labels: np.array(labels, "uint64")),
    "list across the sign bit": ([1, 2**63 + 1], list),
}


@pytest.mark.filterwarnings("ignore:A column-vector y")
@pytest.mark.parametrize(("classes", "convert"), LABELS.values(), ids=LABELS)
def test_large_labels_come_back_exactly(classes, convert):
    labels = [classes[index] for index in y]
    expected = classifier().fit(X, y).predict(X)
    net = classifier().partial_fit(X, convert(labels), classes=classes)
    assert net.predict(X).tolist() == [classes[index] for index in expected]
    assert net.classes_.dtype.kind in "iu"


def test_labels_of_another_integer_type_are_matched_exactly():
    labels = np.array(LARGE)[y]
    nets = [
        classifier().fit(X, labels).partial_fit(X, labels.astype(t)) for t in ("int64", "uint64")
    ]
    np.testing.assert_array_equal(*(net.predict_proba(X) for net in nets))
    with pytest.raises(ValueError, match="not built for"):
        nets[0].partial_fit(X, labels.astype("uint64") + np.uint64(1))


def test_a_transformer_tells_large_nullable_labels_apart():
    labels = pd.Series(np.array(LARGE)[y], dtype="Int64")
    found, expected = (KerasTransformer(mlp, **QUIET).fit_transform(X, t) for t in (labels, y))
    np.testing.assert_array_equal(found, expected)


@pytest.mark.parametrize("columns", [range(6), [(0, i) for i in range(6)], np.arange(6) / 2])
def test_columns_whose_names_are_no_text_must_keep_their_order(columns, tmp_path):
    frame = pd.DataFrame(X, columns=columns)
    fitted = classifier().fit(frame, y)
    fitted.save_state(tmp_path / "state")
    for net in (
        fitted,
        pickle.loads(pickle.dumps(fitted)),
        classifier().load_state(tmp_path / "state"),
    ):
        np.testing.assert_array_equal(net.predict_proba(frame), net.predict_proba(X))
        for call in (net.predict, lambda rows, net=net: net.partial_fit(rows, y)):
            with pytest.raises(ValueError, match="same order as they were in fit"):
                call(frame.iloc[:, ::-1])
    assert fitted.fit(X, y).predict(frame.iloc[:, ::-1]).shape == y.shape
