"""Iterables of batches, frames of inputs, splitters, and data that need another form."""

import keras
import numpy as np
import pandas as pd
import pytest
from helpers import On, assert_same_weights, classification, classifier, regressor
from keras import layers
from sklearn.model_selection import GroupKFold, TimeSeriesSplit

X, y = classification()
BATCHES = [(X[start : start + 8], y[start : start + 8]) for start in range(0, 64, 8)]


class Again:
    def __iter__(self):
        yield from BATCHES


@pytest.mark.parametrize("source", [Again(), BATCHES], ids=["object", "list"])
def test_any_iterable_of_batches_trains_like_its_arrays(source):
    net = classifier().fit(source)
    assert_same_weights(net, classifier(iterator_train__shuffle=False).fit(X, y), 1e-6)
    np.testing.assert_array_equal(net.predict(source), net.predict(X))


def test_a_grain_dataset_of_keras_trains_like_its_windows():
    def build(input_shape, n_outputs):
        return keras.Sequential(
            [keras.Input(input_shape), layers.Flatten(), layers.Dense(n_outputs)]
        )

    if "format" not in keras.utils.timeseries_dataset_from_array.__code__.co_varnames:
        pytest.skip("this Keras makes such datasets with TensorFlow only")
    windows = keras.utils.timeseries_dataset_from_array(
        X[:-1], X[4:, 0], 4, batch_size=8, format="grain"
    )
    arrays = np.stack([X[start : start + 4] for start in range(60)]), X[4:, 0]
    expected = regressor(build, iterator_train__shuffle=False).fit(*arrays)
    assert_same_weights(regressor(build).fit(windows), expected, 1e-6)


def test_a_build_function_may_take_the_columns_of_a_frame_as_its_inputs():
    def build_joined(input_shape, n_outputs):
        inputs = {name: keras.Input(shape, name=name) for name, shape in input_shape.items()}
        joined = layers.concatenate(list(inputs.values()))
        return keras.Model(inputs, layers.Dense(n_outputs)(joined))

    frame = pd.DataFrame(X, columns=list("fedcba"))
    net, named = classifier(build_joined).fit(frame, y), {k: frame[k].to_numpy() for k in frame}
    np.testing.assert_allclose(
        net.predict_proba(frame), classifier(build_joined).fit(named, y).predict_proba(named)
    )
    with pytest.raises(AttributeError, match="no_such_layer"):
        classifier(lambda input_shape: layers.no_such_layer).fit(frame, y)


def test_a_splitter_of_scikit_learn_holds_out_its_last_split():
    groups = np.arange(64) // 4
    for splitter, given in ((TimeSeriesSplit(3, gap=2), {}), (GroupKFold(4), {"groups": groups})):
        train, valid = list(splitter.split(X, y, **given))[-1]
        net = classifier(train_split=splitter).fit(X, y, **given)
        expected = classifier().fit(X[train], y[train], X_val=X[valid], y_val=y[valid])
        assert net.history[:, "valid_loss"] == expected.history[:, "valid_loss"]


class Once:
    def __init__(self):
        self.batches = iter(BATCHES)

    def __iter__(self):
        return self.batches


RAGGED, TEXTS = [[1, 2, 3], [4]] * 32, ["a good film", "dull"] * 32


@pytest.mark.parametrize(
    ("message", "data"),
    [
        ("generator that can be read only once", [(batch for batch in BATCHES)]),
        ("Once that can be read only once", [Once()]),
        ("different lengths. Pad them", [RAGGED, y]),
        ("different lengths. Pad them", [np.array(RAGGED, object), y]),
        ("different lengths. Pad them", [pd.Series(RAGGED), y]),
        ("rows of y have different lengths", [X, RAGGED]),
        ("has strings.*TfidfVectorizer", [TEXTS, y]),
        ("has strings.*TfidfVectorizer", [np.array(TEXTS)[:, None], y]),
        ("has strings.*TfidfVectorizer", [pd.Series(TEXTS), y]),
        ("not numeric.*n_categories", [pd.DataFrame({"text": TEXTS}), y]),
    ],
)
def test_data_that_need_another_form_say_which(message, data):
    with pytest.raises((ValueError, TypeError), match=message):
        classifier().fit(*data)


def test_evaluate_equals_keras_and_changes_nothing_even_in_a_callback():
    labels, seen = np.array(list("abc"))[y], []
    params = {"metrics": ["accuracy"], "module__norm": True, "module__dropout": 0.2}
    hook = On("on_batch_end", lambda net, **_: seen.append(net.evaluate(X[:9], labels[:9])))
    net, expected = (classifier(callbacks=c, **params).fit(X, labels) for c in ([hook], None))
    assert_same_weights(net, expected, 1e-6)
    assert net.history[:, "train_accuracy"] == expected.history[:, "train_accuracy"]
    by_keras = net.module_.evaluate(X[:9], y[:9], verbose=0, return_dict=True)
    assert seen[-1] == net.evaluate(X[:9], labels[:9]) == pytest.approx(by_keras, abs=1e-6)
