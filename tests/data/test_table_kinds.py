"""A column of categories that later comes as another kind never turns into missing values."""

from skorch_keras_accel._data import tables

import pandas as pd
import pytest

DAYS = pd.date_range("2020-01-01", periods=2)


def codes(in_fit, later):
    encodings = tables.learn(pd.DataFrame({"odd": in_fit}))
    encoded = tables.encode(pd.DataFrame({"odd": later}), encodings, "X", allow_nan=True)
    return encoded["categorical"].ravel().tolist()


@pytest.mark.parametrize(
    ("in_fit", "later", "message"),
    [
        (["yes", "no"], [True], "booleans, such as 'True', which match none"),
        (["yes", "no"], [True, None], "booleans"),
        (["yes", "no"], pd.Categorical([True, False]), "booleans"),
        (["yes", "no"], [1, 0], "numbers"),
        (pd.Categorical(DAYS.astype(str)), pd.Categorical(DAYS), "dates, such as"),
        (pd.Categorical(DAYS), DAYS, "dates, but had text or a categorical dtype in fit"),
    ],
)
def test_another_kind_is_refused(in_fit, later, message):
    with pytest.raises(ValueError, match=f"'odd' of X has {message}"):
        codes(in_fit, later)


@pytest.mark.parametrize(
    ("in_fit", "later", "expected"),
    [
        (["yes", "no"], ["maybe"], [0]),
        (["yes", "no"], [7], [0]),
        (["yes", "no"], [None], [0]),
        (["TRUE", "FALSE"], [True, False], [2, 1]),
        (pd.Categorical([True]), [False], [0]),
        (pd.Categorical([1, 2]), [3, 4.5], [0, 0]),
        (pd.Categorical(DAYS), pd.Categorical(DAYS.shift(9)), [0, 0]),
    ],
)
def test_unseen_values_of_the_same_kind_are_accepted(in_fit, later, expected):
    assert codes(in_fit, later) == expected
