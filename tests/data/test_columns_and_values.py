"""What `fit` has learnt of its data checks every later X, y and validation set."""

import io
import pickle

from skorch_keras_accel import KerasRegressor

import keras
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from against_keras import CLASSES, X, around, y
from helpers import classifier, regressor
from keras import layers, ops
from sklearn.base import clone
from tasks import embedded

FRAME = pd.DataFrame(X, columns=["age", "height", "weight"])
GROUP = np.arange(80) % 3


def copies(net, tmp_path):
    net.save_state(tmp_path / "state")
    return [net, pickle.loads(pickle.dumps(net)), clone(net).load_state(tmp_path / "state")]


def joined(input_shape):
    inputs = {name: keras.Input(shape, name=name) for name, shape in input_shape.items()}
    return keras.Model(inputs, layers.Dense(1)(layers.concatenate(list(inputs.values()))))


def test_a_frame_in_a_dict_is_matched_by_its_column_names(tmp_path):
    given, turned = {"table": FRAME, "other": X}, {"table": FRAME.iloc[:, ::-1], "other": X}
    for net in copies(regressor(joined).fit(given, y), tmp_path):
        np.testing.assert_array_equal(net.predict(given), net.predict({"table": X, "other": X}))
        with pytest.raises(ValueError, match=r"X\['table'\] must be in the same order"):
            net.predict(turned)
        with pytest.raises(ValueError, match=r"X_val\['table'\] must be in the same order"):
            net.fit(given, y, X_val=turned, y_val=y)


@pytest.mark.parametrize("make", [regressor, classifier])
def test_targets_are_matched_by_their_column_names(make, tmp_path):
    targets = pd.DataFrame({"low": (y < 1.5) * 1.0, "high": (y >= 1.5) * 1.0})
    turned = targets[["high", "low"]]
    for net in copies(make().fit(X, targets), tmp_path):
        for method in (net.partial_fit, net.score, net.evaluate):
            with pytest.raises(ValueError, match="y must be in the same order"):
                method(X, turned)
        with pytest.raises(ValueError, match="y_val must be in the same order"):
            net.fit(X, targets, X_val=X, y_val=turned)


def test_other_integer_column_names_are_refused():
    years = pd.DataFrame(X, columns=[2019, 2020, 2021])
    with pytest.raises(ValueError, match=r"New: \['2018'\]. Missing: \['2019'\]"):
        regressor().fit(years, y).predict(years.set_axis([2021, 2020, 2018], axis=1))


def test_the_masked_values_of_a_masked_array_are_missing():
    net = regressor().fit(X, y)
    np.testing.assert_array_equal(net.predict(np.ma.masked_array(X)), net.predict(X))
    for call in (
        lambda: net.predict(np.ma.masked_greater(X, 0.9)),
        lambda: net.fit(X, np.ma.masked_greater(y, 2)),
        lambda: net.fit(X, y, sample_weight=np.ma.masked_greater(y, 2)),
        lambda: classifier().fit(X, np.ma.masked_equal(CLASSES, 1)),
    ):
        with pytest.raises(ValueError, match="NaN"):
            call()


def test_polars_int128_columns_train_like_int64_ones():
    counts = np.random.default_rng(0).integers(0, 9, (80, 2))
    expected = classifier().fit(counts, CLASSES).predict_proba(counts)
    wide, labels = pl.DataFrame(counts).cast(pl.Int128), pl.Series(CLASSES).cast(pl.Int128)
    np.testing.assert_array_equal(classifier().fit(wide, labels).predict_proba(wide), expected)


@pytest.mark.parametrize(
    "convert", [lambda labels: labels.astype(np.dtypes.StringDType()), pa.chunked_array, pl.Series]
)
def test_text_labels_of_other_types_train_like_numpys(convert):
    labels = np.where(y > 1.5, "high", "low")
    given = convert([labels] if convert is pa.chunked_array else labels)
    net, expected = classifier().fit(X, given), classifier().fit(X, labels)
    assert net.predict(X).tolist() == expected.predict(X).tolist()
    assert net.score(X, given) == expected.score(X, labels)


# Large integers

IDS = 2**24 + 1 + 1000 * np.arange(80).reshape(-1, 1)


def by_parity():
    return [layers.Lambda(lambda v: ops.cast(ops.cast(v, "int64") % 2, "float32"))]


@pytest.mark.parametrize("convert", [np.asarray, pd.DataFrame, lambda ids: ids.astype(float)])
def test_ids_that_a_float_input_would_round_are_refused(convert):
    net = regressor(around(by_parity))
    with pytest.raises(ValueError, match="too large for float32, and the model uses them as ids"):
        net.fit(convert(IDS), y)
    with pytest.raises(ValueError, match="too large for float32"):
        net.fit(convert(IDS % 1000), y).predict(convert(IDS[:1]))


def test_large_amounts_train_as_they_do_as_floats():
    net = regressor(around(lambda: [layers.Normalization()]))
    expected = clone(net).fit(IDS.astype("float32"), y).predict(IDS.astype("float32"))
    np.testing.assert_array_equal(net.fit(IDS, y).predict(IDS), expected)


# Raw tables


def table_net(**params):
    return regressor(embedded, **{"lr": 0.05, "batch_size": 16, **params})


def test_a_pyarrow_table_trains_like_a_pandas_frame():
    frame = pd.DataFrame({"size": X[:, 0], "colour": ["red", "blue"] * 40})
    expected = table_net().fit(frame, y).predict(frame)
    net = table_net().fit(pa.table(frame), y)
    np.testing.assert_array_equal(net.predict(pa.table(frame)), expected)


def test_a_categorical_that_arrow_backs_trains_like_text():
    frame = pd.DataFrame({"size": X[:, 0], "colour": ["red", "blue"] * 40})
    backed = pa.table(frame.astype({"colour": "category"})).to_pandas(types_mapper=pd.ArrowDtype)
    expected = table_net().fit(frame, y).predict(frame)
    np.testing.assert_array_equal(table_net().fit(backed, y).predict(backed), expected)


def test_codes_with_leading_zeros_are_known_when_a_file_gives_them_as_numbers():
    frame = pd.DataFrame({"size": X[:, 0], "postcode": np.array(["02134", "1.50", "K1A"])[GROUP]})
    net, some = table_net().fit(frame, 3.0 * GROUP), frame[GROUP < 2]
    read = pd.read_csv(io.StringIO(some.to_csv(index=False)))
    np.testing.assert_allclose(net.predict(read), net.predict(some), atol=1e-5)

    net.fit(frame.replace("K1A", "2134"), y)
    with pytest.raises(ValueError, match=r"'postcode' had text in fit.*2134 may be any of"):
        net.predict(read)


@pytest.mark.parametrize("library", ["pandas", "polars"])
def test_declared_categories_of_later_chunks_are_learnt_by_partial_fit(library):
    frame = pd.DataFrame({"size": X[:, 0], "shop": pd.Categorical.from_codes(GROUP, list("abc"))})
    first, target = frame[GROUP == 0], 3.0 * GROUP
    if library == "polars":
        schema = {"shop": pl.Enum(list("abc"))}
        first, frame = (pl.from_pandas(rows.astype({"shop": str})) for rows in (first, frame))
        first, frame = first.cast(schema), frame.cast(schema)
    net = table_net().partial_fit(first, target[GROUP == 0]).partial_fit(frame, target, epochs=40)
    np.testing.assert_allclose(net.predict(frame), target, atol=0.5)


def test_partial_fit_refuses_a_category_that_has_no_code():
    frame = pd.DataFrame({"size": X[:, 0], "shop": np.array(list("abc"))[GROUP]})
    net = table_net().fit(frame[GROUP == 0], y[GROUP == 0])
    with pytest.raises(ValueError, match=r"'shop' has categories .* \['b', 'c'\]"):
        net.partial_fit(frame, y)


def test_a_code_that_no_row_has_trained_predicts_as_the_most_average_category(tmp_path):
    zones = pd.Categorical(np.array(list("abc"))[GROUP], list("abcd"))
    frame = pd.DataFrame({"size": X[:, 0], "zone": zones})
    fitted = table_net(max_epochs=30).fit(frame, np.array([9.0, 11, 10])[GROUP])
    new = pd.DataFrame({"size": 0.5, "zone": ["c", "d", "new", None]})
    for net in copies(fitted, tmp_path):
        found = net.predict(new)
        np.testing.assert_allclose(found, found[0])
        np.testing.assert_allclose(found, 10, atol=0.3)


def test_a_text_column_of_timestamps_is_named():
    stamps = pd.date_range("2020-01-01", periods=80, freq="37min").astype(str)
    frame = pd.DataFrame({"size": X[:, 0], "pickup": stamps})
    with pytest.raises(ValueError, match="'pickup' of X has dates that are still text"):
        table_net().fit(frame, y)
    assert isinstance(table_net().fit(frame.astype({"pickup": "category"}), y), KerasRegressor)
