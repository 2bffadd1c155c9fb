"""`KerasClassifier` trains and predicts with each kind of head."""

from unittest import mock

from skorch_keras_accel import KerasClassifier
from skorch_keras_accel._targets import Labels

import keras
import numpy as np
import pytest
from helpers import On, classification, classifier, mlp, peak_memory
from keras import layers, ops
from scipy.special import expit, softmax
from sklearn.metrics import accuracy_score, log_loss

X, y = classification(90)
X2, y2 = classification(90, classes=2)
GOOD = {"lr": 0.05, "max_epochs": 6}


def with_head(input_shape, units, head):
    return mlp(input_shape, units, head=head)


@pytest.mark.parametrize(
    ("units", "head", "expected"),
    [
        (3, "softmax", lambda out: out),
        (3, None, lambda out: softmax(out, 1)),
        (3, "log_softmax", np.exp),
        (3, "sigmoid", lambda out: out / out.sum(1, keepdims=True)),
        (2, "softmax", lambda out: out),
        (1, "sigmoid", lambda out: np.c_[1 - out, out]),
        (1, None, lambda out: np.c_[expit(-out), expit(out)]),
    ],
)
def test_each_head_trains_and_gives_probabilities(units, head, expected):
    data = (X, y) if units == 3 else (X2, y2)
    net = classifier(with_head, module__units=units, module__head=head, **GOOD)
    net.fit(*data, X_val=data[0], y_val=data[1])
    probabilities = net.predict_proba(data[0])
    np.testing.assert_allclose(
        probabilities, expected(net.module_.predict(data[0], verbose=0)), atol=1e-6
    )
    assert net.score(*data) > 0.9
    assert net.history[-1, "valid_loss"] == pytest.approx(
        log_loss(data[1], probabilities), abs=1e-5
    )


class Ensemble(keras.Model):
    def __init__(self, units, head):
        super().__init__()
        self.members = [layers.Dense(units, head) for _ in range(2)]

    def call(self, x):
        return ops.squeeze((self.members[0](x) + self.members[1](x)) / 2)


@pytest.mark.parametrize(("units", "head"), [(2, "softmax"), (1, "sigmoid")])
def test_an_average_of_heads_is_not_squashed_again(units, head):
    net = classifier(Ensemble, module__units=units, module__head=head).fit(X2, y2)
    out = net.module_.predict(X2, verbose=0).reshape(90, -1)
    np.testing.assert_allclose(net.predict_proba(X2)[:, 1], out[:, -1], atol=1e-6)


@pytest.mark.parametrize("head", ["sigmoid", None])
def test_multilabel(head):
    Y = X[:, 3:] > 0
    net = classifier(module__head=head, lr=0.05, max_epochs=20, train_split=0.2).fit(X, Y)
    np.testing.assert_array_equal(net.predict(X), net.predict_proba(X) > 0.5)
    assert (net.predict(X) == Y).mean() > 0.9


def test_rows_sorted_by_class_are_shuffled():
    order, seen = np.argsort(y), []
    record = On("on_batch_begin", lambda _, batch, **__: seen.append(batch[1]))
    net = classifier(callbacks=[record], batch_size=30, **GOOD).fit(X[order], y[order])
    assert all(len(set(labels)) == 3 for labels in seen)
    assert net.score(X, y) > 0.9


@pytest.mark.parametrize(
    "metric", ["accuracy", keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)]
)
def test_accuracy_of_a_logit_head_is_that_of_predict(metric):
    net = classifier(with_head, module__units=1, module__head=None, metrics=[metric])
    net.fit(X2, y2, X_val=X2, y_val=y2)
    assert net.history[-1, "valid_accuracy"] == pytest.approx(net.score(X2, y2))


def test_memory_follows_the_batch_with_many_classes():
    X, y = np.random.default_rng(0).normal(size=(20_000, 3)), np.arange(20_000) % 1000
    net = classifier(criterion="categorical_crossentropy", batch_size=250, max_epochs=1)
    assert peak_memory(lambda: net.fit(X, y)) < 20_000 * 1000 * 4 / 4
    with mock.patch.object(Labels, "decode", autospec=True, side_effect=Labels.decode) as decode:
        labels = net.predict(X)
    assert max(len(call.args[1]) for call in decode.call_args_list) <= 1000
    np.testing.assert_array_equal(labels, net.predict_proba(X).argmax(1))


def test_predict_follows_probabilities_that_depend_on_all_rows(monkeypatch):
    class Balanced(KerasClassifier):
        def predict_proba(self, X):
            return (found := super().predict_proba(X)) - found.mean(0)

    monkeypatch.setattr("skorch_keras_accel._data.loading.BLOCK_VALUES", 1)
    X, y = classification()
    centered = classifier(predict_nonlinearity=lambda found: found - found.mean(0))
    for net in (Balanced(**classifier().get_params()), centered):
        np.testing.assert_array_equal(net.fit(X, y).predict(X), net.predict_proba(X).argmax(1))


@pytest.mark.parametrize(
    "labels", [[0, 1, 2], ["a", "bb", "c"], [0.0, 1.0, 2.0], [True, False, True]], ids=str
)
def test_valid_acc_is_scikit_learns_accuracy(labels):
    X, y = classification(90)
    y = np.array(labels)[y]
    net = classifier().fit(X[:50], y[:50], X_val=X[50:], y_val=y[50:])
    assert net.history[-1, "valid_acc"] == accuracy_score(y[50:], net.predict(X[50:])) < 1
