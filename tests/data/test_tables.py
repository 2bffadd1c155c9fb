"""A build function that names `n_categories` gets a raw table as numbers and codes."""

import numpy as np
import polars as pl
import pytest
from helpers import assert_same_weights, classifier
from hypothesis import given
from hypothesis import strategies as st
from sklearn.preprocessing import OrdinalEncoder
from skorch.callbacks import BatchScoring
from tasks import TABLE, embedded, y


def fit(table, **params):
    return classifier(embedded, **params).fit(table, y)


@pytest.fixture(scope="module")
def net():
    return fit(TABLE)


def test_the_result_is_that_of_scikit_learns_encoder(net):
    text = TABLE[["colour", "shop"]].astype(object).fillna(np.nan)
    codes = OrdinalEncoder(encoded_missing_value=-1).fit_transform(text).astype(int) + 1
    encoded = {"numeric": TABLE[["size", "is_new"]].to_numpy(float), "categorical": codes}
    by_hand = fit(encoded, module__n_categories=[4, 3])
    np.testing.assert_array_equal(net.predict_proba(TABLE), by_hand.predict_proba(encoded))


def with_colour(colour):
    return TABLE.head(3).assign(colour=colour)


def test_unseen_and_missing_categories_predict_alike(net):
    found = [net.predict_proba(with_colour(name)) for name in ("pink", None, np.nan, " ", "red")]
    for proba in found[1:-1]:
        np.testing.assert_array_equal(proba, found[0])
    assert not np.allclose(found[0], found[-1])
    np.testing.assert_array_equal(net.predict_proba(with_colour(" RED")), found[-1])


DTYPES = {
    "size": ["float64", "Float32", object, "float32[pyarrow]"],
    "colour": [object, "string", "category", "string[pyarrow]"],
    "is_new": [object, "boolean", "int8"],
    "shop": [str, "category"],
}


@given(st.fixed_dictionaries({k: st.sampled_from(v) for k, v in DTYPES.items()}))
def test_other_dtypes_give_the_same_prediction(net, dtypes):
    np.testing.assert_array_equal(net.predict_proba(TABLE.astype(dtypes)), net.predict_proba(TABLE))


def test_pandas_and_polars_agree(net):
    table = pl.from_pandas(TABLE.astype({"shop": str})).cast({"colour": pl.Categorical})
    assert_same_weights(fit(table), net)
    np.testing.assert_array_equal(net.predict_proba(table), net.predict_proba(TABLE))


@pytest.mark.parametrize("columns", [["size"], ["colour"]], ids=str)
def test_a_table_may_have_only_one_kind_of_column(columns):
    scoring = [BatchScoring("accuracy", name="score")]
    net = fit(TABLE[columns], lr=0.1, max_epochs=5, callbacks=scoring)
    assert net.score(TABLE[columns], y) > 0.5


BAD = {
    "mixed": [1.5, "?"] * 48,
    "lists": [[1]] * 96,
    "gaps": [1.0, None] * 48,
    "infinite": np.inf,
}


@pytest.mark.parametrize("name", BAD)
def test_a_column_that_cannot_be_used_is_named(name):
    with pytest.raises(ValueError, match="'odd'"):
        fit(TABLE.assign(odd=BAD[name]))


def test_other_mistakes_are_named(net):
    with pytest.raises(ValueError, match="several columns named 'size'"):
        fit(TABLE[["size", "colour", "size"]])
    with pytest.warns(UserWarning, match="'odd' has categories that differ only in case"):
        fit(TABLE.assign(odd=["Aa", "aa"] * 48))
    with pytest.raises(ValueError, match="'size' of X has text"):
        net.predict(TABLE.assign(size="large"))
    with pytest.raises(ValueError, match="same order"):
        net.predict(TABLE.iloc[:, ::-1])
    with pytest.raises(TypeError, match="must be a data frame"):
        net.predict(np.zeros((3, 4)))
    with pytest.raises(TypeError, match="'n_categories', which is for a data frame"):
        fit(np.zeros((96, 4)))


def test_a_build_function_may_have_its_own_use_for_the_name():
    def build(input_shape, n_outputs, n_categories=5):
        assert (input_shape, n_categories) == ((1,), 5)
        return classifier().module(input_shape, n_outputs)

    assert classifier(build).fit(TABLE[["size"]], y).n_features_in_ == 1
