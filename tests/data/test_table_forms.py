"""A raw table may be an array or messy, and `categories_` tells what was learnt of it."""

from decimal import Decimal

from skorch_keras_accel._data import tables

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from helpers import assert_same_weights, classifier
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils import estimator_checks, estimator_html_repr
from sklearn.utils.validation import check_is_fitted
from tasks import TABLE, X, embedded, y

PLAIN = TABLE.astype({"shop": str}).replace({"shop": {"10": "010", "20": "020"}})
COLOURS = ["blue", "green", "red"]


def either(input_shape, n_outputs, n_categories=()):
    if isinstance(input_shape, dict):
        return embedded(input_shape, n_categories, n_outputs)
    return classifier().module(input_shape, n_outputs)


def fit(table, **params):
    return classifier(either, **params).fit(table, y)


@pytest.fixture(scope="module")
def net():
    return fit(PLAIN)


# categories_


def test_categories_are_in_the_order_of_their_codes(net):
    assert net.categories_ == {"colour": COLOURS, "shop": ["010", "020"]}
    codes = net.get_dataset(PLAIN.dropna()).X["categorical"][:, 0]
    assert [COLOURS[code - 1] for code in codes] == PLAIN.dropna().colour.tolist()

    net.categories_["colour"].clear()
    assert net.categories_["colour"] == COLOURS


def test_only_a_net_that_was_fitted_on_a_table_has_categories(net):
    assert fit(TABLE[["size"]]).categories_ == {}
    for other in (clone(net), fit(X), classifier().fit(TABLE[["size"]], y)):
        assert not hasattr(other, "categories_")
        assert estimator_html_repr(other)
    assert "categories_" not in net.get_params()
    with pytest.raises(NotFittedError):
        check_is_fitted(clone(net))


def test_columns_may_have_integer_labels(net):
    table = PLAIN.set_axis([7, 5, 3, 1], axis=1)
    numbered = fit(table)
    assert list(numbered.categories_) == [5, 1]
    np.testing.assert_array_equal(numbered.predict_proba(table), net.predict_proba(PLAIN))


# Arrays


ARRAYS = {
    "objects": PLAIN.to_numpy(),
    "nullable": PLAIN.convert_dtypes().to_numpy(),
    "lists": PLAIN.to_numpy().tolist(),
    "tuples": list(PLAIN.itertuples(index=False)),
    "strings": PLAIN.astype({"is_new": int, "size": float}).to_numpy().astype(str),
}


@pytest.mark.parametrize("form", ARRAYS)
def test_rows_with_text_give_the_result_of_their_frame(net, form):
    rows = ARRAYS[form]
    by_position = fit(rows)
    assert by_position.categories_ == {1: COLOURS, 3: ["010", "020"]}
    assert_same_weights(by_position, net)
    np.testing.assert_allclose(by_position.predict_proba(rows[:1]), net.predict_proba(PLAIN[:1]))
    by_position.partial_fit(rows, y)


def test_an_array_is_checked_like_any_other(net):
    with pytest.warns(UserWarning, match="does not have valid feature names"):
        np.testing.assert_array_equal(net.predict(PLAIN.to_numpy()), net.predict(PLAIN))
    with pytest.raises(ValueError, match=r"has 3 features, but .* is expecting 4"):
        fit(PLAIN.to_numpy()).predict(PLAIN.to_numpy()[:, :3])


def test_an_array_of_other_objects_fails_as_scikit_learn_expects():
    estimator_checks.check_dtype_object("net", classifier(either))


VALUES = [1.0, None, 0.0]
NUMERIC = [
    pd.DataFrame({"a": [True, None, False]}),
    pd.DataFrame({"a": [True, np.nan, False]}),
    pd.DataFrame({"a": [True, None, False]}, dtype="boolean"),
    pd.DataFrame({0: VALUES}, dtype="Int8"),
    pd.DataFrame({"a": [Decimal(1), None, Decimal(0)]}),
    pl.DataFrame({"a": [True, None, False]}),
    pl.DataFrame({"a": [Decimal(1), None, Decimal(0)]}),
    pl.DataFrame({"a": [1.0, np.nan, 0.0]}),
    pa.table({"a": [Decimal(1), None, Decimal(0)]}),
    np.array([[1], [pd.NA], [False]], object),
]


@pytest.mark.parametrize("table", NUMERIC)
def test_numbers_with_gaps_need_no_text_beside_them(table):
    expected = np.array([VALUES], float).T
    net = classifier(either, allow_nan="X").initialize(table, [0, 1, 1])
    np.testing.assert_array_equal(net.get_dataset(table).X, expected)
    raw = tables.encode(table, tables.learn(table), "X", allow_nan=True)
    np.testing.assert_array_equal(raw["numeric"], expected)


def test_a_numeric_column_may_come_without_values_but_not_with_text():
    net = classifier(either, allow_nan="X").initialize(pl.DataFrame({"a": [1, 2]}), [0, 1])
    assert np.isnan(net.get_dataset(pl.DataFrame({"a": [None]}, {"a": pl.String})).X).all()
    with pytest.raises(ValueError, match=r"'a' of X has text, such as '\?', but had numbers"):
        net.predict(pl.DataFrame({"a": ["1", "?"]}))


# Messy data


@pytest.mark.parametrize("blank", [np.nan, None, " ", pd.NaT])
def test_an_empty_column_is_left_out_whatever_it_holds_later(net, blank):
    with_blank = fit(PLAIN.assign(note=blank))
    assert_same_weights(with_blank, net)
    for later in ("text", np.inf, pd.Timestamp("2020-01-01"), [[1]] * 96):
        found = with_blank.predict_proba(PLAIN.assign(note=later))
        np.testing.assert_array_equal(found, net.predict_proba(PLAIN))


def test_a_table_of_empty_columns_is_refused():
    with pytest.raises(ValueError, match="no columns with values"):
        fit(pd.DataFrame({"a": [None] * 96}))


def test_words_in_other_cases_are_one_category(net):
    messy = PLAIN.copy()
    messy.loc[::5, "colour"] = messy.colour[::5].str.upper()
    messy.loc[::7, "colour"] = " " + messy.colour[::7].str.title()
    cleaned = fit(messy)
    assert cleaned.categories_ == net.categories_
    assert_same_weights(cleaned, net)


@pytest.mark.parametrize(
    "values",
    [["a", "A"], ["AA", "aa"], ["AaBb", "aabb"], pd.Categorical(["Red", "red"])],
    ids=str,
)
def test_codes_in_other_cases_stay_apart_with_a_warning(values):
    with pytest.warns(UserWarning, match="'odd' has categories that differ only in case"):
        assert tables.learn(pd.DataFrame({"odd": values})) == [sorted(values)]


def test_names_in_another_case_are_explained(net):
    with pytest.raises(ValueError, match=r"'SIZE', which was 'size' in fit.*letter case"):
        net.predict(PLAIN.rename(columns=str.upper))


@pytest.mark.parametrize("columns", [["size"], ["colour", "when", "size"]], ids=str)
def test_a_column_that_rounding_would_blur_is_named(columns):
    table = PLAIN.assign(when=pd.Timestamp("2020-01-01"))[columns]
    with pytest.raises(ValueError, match="'stamp' of X has values that are too large"):
        fit(table.assign(stamp=1_700_000_000 + np.arange(96)))
