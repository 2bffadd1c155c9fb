"""Bad input: a clear error before any update, and a fitted net left as it was."""

from skorch_keras_accel import KerasClassifier, KerasNet

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import (
    assert_same_weights,
    classification,
    classifier,
    mlp,
    regression,
    regressor,
    torch_net,
    weights,
)
from sklearn.exceptions import NotFittedError
from skorch.callbacks import EarlyStopping

X, y = classification(40)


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


def assert_refused(net, call, message):
    before, expected, epochs = weights(net), net.predict(X), len(net.history)
    with pytest.raises((ValueError, TypeError), match=message):
        call()
    assert_same_weights(net, before)
    np.testing.assert_array_equal(net.predict(X), expected)
    assert len(net.history) == epochs


@pytest.mark.filterwarnings("ignore:X has feature names")
@pytest.mark.parametrize("method", ["fit", "partial_fit"])
@pytest.mark.parametrize(("args", "kwargs", "message"), BAD_DATA.values(), ids=BAD_DATA)
def test_bad_data(args, kwargs, message, method):
    net = classifier().fit(X, y)
    named = dict(zip(["X", "y", "sample_weight"], args, strict=False))
    assert_refused(net, lambda: getattr(net, method)(**named, **kwargs), message)


def with_units(input_shape, units, head="softmax"):
    return mlp(input_shape, units, head=head)


FROM_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
BAD_PARAMS = {
    "width": ({"module": with_units, "module__units": 4}, "4 units, but y has 3 classes"),
    "double softmax": ({"criterion": FROM_LOGITS}, "contradicts the model's softmax"),
    "torch double softmax": ({"criterion": torch.nn.CrossEntropyLoss}, "contradicts"),
    "no softmax": (
        {"criterion": "categorical_crossentropy", "module__head": None},
        "contradicts the model's logits.*from_logits=True",
    ),
    "relu head": ({"criterion": "categorical_crossentropy", "module__head": "relu"}, "contradicts"),
    "no return": ({"module": lambda: None}, "returned None.*return model"),
    "torch module": ({"module": torch.nn.Linear}, "AccelerateMixin"),
    "missing argument": ({"module": with_units}, "set module__units"),
    "instance argument": ({"module": mlp((6,), 3), "module__hidden": 3}, "module__hidden cannot"),
    "misspelt argument": ({"module__hiden": 3}, "Did you mean 'module__hidden'"),
    "misspelt prefix": ({"optimiser__beta_1": 0.5}, "Did you mean 'optimizer__beta_1'"),
    "scikeras prefix": ({"model__hidden": 3}, "Did you mean 'module__hidden'"),
    "optimizer option": ({"optimizer__betta": 0.5}, "betta"),
    "optimizer": ({"optimizer": "adamm"}, "adamm"),
    "criterion": ({"criterion": "msee"}, "msee"),
    "torch function": ({"criterion": torch.nn.functional.nll_loss}, "torch.nn class"),
    "one callback": ({"callbacks": EarlyStopping()}, "callbacks must be a list"),
    "no callback": ({"callbacks": [print]}, "skorch or Keras callbacks"),
    "lr": ({"lr": -1}, "lr must be"),
    "engine": ({"engine": "fast"}, "engine must be"),
    "batch_size": ({"iterator_train__batch_size": 0}, "batch_size must be"),
    "max_epochs": ({"max_epochs": 1.5}, "max_epochs must be"),
    "train_split": ({"train_split": 5}, "train_split must be"),
    "no validation": ({"train_split": None, "callbacks": [EarlyStopping()]}, "EarlyStopping needs"),
    "class_weight": ({"class_weight": {"0": 2}}, r"keys \['0'\]"),
    "no batches": ({"batch_size": 50, "iterator_train__drop_last": True}, "no batches"),
}


@pytest.mark.parametrize(("params", "message"), BAD_PARAMS.values(), ids=BAD_PARAMS)
def test_bad_parameters(params, message):
    net = classifier().fit(X, y).set_params(**params)
    assert_refused(net, lambda: net.fit(X, y), message)
    new = classifier(**params)
    with pytest.raises((ValueError, TypeError), match=message):
        new.fit(X, y)
    with pytest.raises(NotFittedError):
        new.predict(X)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("hidden", "module__hidden"),
        ("max_epoch", "max_epochs"),
        ("epochs", "max_epochs"),
        ("learning_rate", "lr"),
        ("module_hidden", "module__hidden"),
    ],
)
def test_a_misspelt_parameter_gets_its_spelling(given, meant):
    with pytest.raises(ValueError, match=f"'{given}'.*Did you mean '{meant}'"):
        KerasClassifier(mlp, **{given: 3}).fit(X, y)
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        KerasClassifier(mlp).set_params(**{given: 3})


def test_partial_fit_refuses_other_labels_and_shapes():
    net = classifier().fit(X, y)
    assert_refused(net, lambda: net.partial_fit(X, y + 1), r"not built for: \[3\]")
    assert_refused(net, lambda: net.partial_fit(X, y.astype(str)), "not built for")
    assert_refused(net, lambda: net.partial_fit(X, y, classes=[0, 1]), "classes=")
    net = regressor().fit(X, X[:, :2])
    assert_refused(net, lambda: net.partial_fit(X, X[:, 0]), "was built for")


@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_heads_that_cannot_fit_the_target():
    with pytest.raises(ValueError, match="softmax over one unit"):
        classifier(with_units, module__units=1).fit(X, y > 0)
    with pytest.raises(ValueError, match="no label or several"):
        classifier().fit(X, X > 0)
    with pytest.raises(ValueError, match=r"shape \(n, 3\), but the target has shape \(n,\)"):
        regressor(with_units, module__units=3).fit(X, y)


def test_a_learning_rate_far_too_high_is_an_error_and_the_weights_stay_finite():
    net = regressor(optimizer="sgd", lr=1e4, max_epochs=9)
    with pytest.raises(ValueError, match=r"in epoch \d.*learning rate"):
        net.fit(*regression())
    assert all(np.isfinite(each).all() for each in weights(net))


def test_a_fit_that_diverges_does_not_replace_a_fitted_net():
    net = regressor().fit(X, y).set_params(optimizer="sgd", lr=1e4, max_epochs=9)
    assert_refused(net, lambda: net.fit(X, y), "learning rate")


def test_a_last_update_that_overflows_is_an_error():
    X, y = regression()
    with pytest.raises(ValueError, match="weights stopped being finite"):
        regressor(optimizer="sgd", lr=1e37, max_epochs=1, batch_size=-1).fit(X, 1e3 * y)


def test_a_refused_fit_leaves_a_torch_net_as_it_was():
    net = torch_net().fit(X, y)
    assert_refused(net, lambda: net.fit(X, y[1:]), "lengths")
    assert_refused(net, lambda: net.fit(X * np.nan, y), "loss became nan")


def test_a_changed_module_applies_from_the_next_training():
    net = classifier().fit(X, y)
    assert len(net.set_params(**net.get_params()).partial_fit(X, y).history) == 4
    expected = net.predict_proba(X)
    np.testing.assert_array_equal(net.set_params(module__hidden=5).predict_proba(X), expected)
    assert_same_weights(net.partial_fit(X, y), classifier(module__hidden=5).fit(X, y))


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_a_fit_inside_no_grad_still_trains(make):
    with torch.no_grad():
        net = make().fit(X, y)
    assert_same_weights(net, make().fit(X, y))


def test_a_loss_that_cannot_train_is_refused():
    with pytest.raises(ValueError, match="no gradient"):
        classifier(criterion=lambda y, p: keras.ops.cast(y != p.argmax(1), "float32")).fit(X, y)
    regularized = keras.Sequential([keras.layers.Dense(1, kernel_regularizer="l2")])
    with pytest.raises(ValueError, match="Set criterion"):
        KerasNet(regularized).fit(X, y)
