"""Bad data gives a clear error before any update, and leaves a fitted net as it was."""

import numpy as np
import pandas as pd
import polars as pl
import pytest
from helpers import classifier, regressor
from refusals import X, assert_refused, y


def with_value(value):
    spoiled = X.astype(float)
    spoiled[-1, 2] = value
    return spoiled


TABLE = {
    **dict(zip("abc", X.T, strict=False)),
    "mass": X[:, 0],
    "island": ["Dream"] * 40,
    "day": np.full(40, np.datetime64("2020-01-01")),
}
BAD_DATA = {
    "nan": ((with_value(np.nan), y), {}, "NaN"),
    "infinity": ((with_value(np.inf), y), {}, "infinity"),
    "beyond float32": ((with_value(1e300), y), {}, "too large for.*float32"),
    "missing": ((pd.DataFrame(with_value(np.nan), dtype="Float64"), y), {}, r"columns \[2\]"),
    "pandas text": ((pd.DataFrame(TABLE), y), {}, r"not numeric: \['island', 'day'\]"),
    "polars text": ((pl.DataFrame(TABLE), y), {}, r"not numeric: \['island', 'day'\]"),
    "no rows": ((X[:0], y[:0]), {}, "0 sample"),
    "lengths": ((X, y[1:]), {}, "X has 40, y has 39"),
    "no y": ((X,), {}, "requires y"),
    "nan label": ((X, np.r_[np.nan, y[1:]]), {}, "NaN"),
    "missing label": ((X, pd.Series([None, *"ab" * 19, "a"])), {}, "missing labels"),
    "continuous labels": ((X, X[:, 0]), {}, "continuous"),
    "negative weight": ((X, y, y - 1), {}, "sample_weight has negative"),
    "nan weight": ((X, y, np.full(40, np.nan)), {}, "sample_weight contains NaN"),
    "weight length": ((X, y, np.ones(3)), {}, "each of the 40 rows"),
    "zero weights": ((X, y, np.zeros(40)), {}, "all zero"),
    "nan in X_val": ((X, y), {"X_val": with_value(np.nan), "y_val": y}, "X_val contains NaN"),
    "width of X_val": ((X, y), {"X_val": X[:, :3], "y_val": y}, "3 features"),
    "unseen y_val": ((X, y), {"X_val": X, "y_val": y + 1}, r"not built for: \[3\]"),
    "y_val alone": ((X, y), {"y_val": y}, "need X_val"),
    "keras argument": ((X, y), {"validation_data": (X, y)}, "Use X_val and y_val"),
    "parameter": ((X, y), {"batch_size": 4}, "Use the parameter batch_size"),
    "groups": ((X, y), {"groups": y}, "groups has no effect"),
}


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(("args", "kwargs", "message"), BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data(args, kwargs, message, method):
    net = classifier().fit(X, y)
    named = dict(zip(["X", "y", "sample_weight"], args, strict=False))
    assert_refused(net, lambda: getattr(net, method)(**named, **kwargs), message)


def test_partial_fit_refuses_other_labels_and_shapes():
    net = classifier().fit(X, y)
    assert_refused(net, lambda: net.partial_fit(X, y + 1), r"not built for: \[3\]")
    assert_refused(net, lambda: net.partial_fit(X, y.astype(str)), "not built for")
    assert_refused(net, lambda: net.partial_fit(X, y, classes=[0, 1]), "classes=")
    net = regressor().fit(X, X[:, :2])
    assert_refused(net, lambda: net.partial_fit(X, X[:, 0]), "was built for")


def test_a_folder_or_a_generator_function_as_x_is_named():
    def batches():
        yield np.ones((4, 6)), np.ones(4)

    with pytest.raises(ValueError, match=r"one string or path.*dataset="):
        regressor().fit("digits/train")
    with pytest.raises(TypeError, match=r"generator function. Call it"):
        regressor(steps_per_epoch=1).fit(batches)
