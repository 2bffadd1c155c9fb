"""Labels, heads, losses, weights and splits."""

from functools import partial

from skorch_keras_accel import KerasNet

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import (
    QUIET,
    On,
    assert_same_weights,
    classification,
    classifier,
    mlp,
    regression,
    regressor,
)
from keras import layers, ops
from scipy.special import expit, softmax
from sklearn.metrics import accuracy_score, f1_score, log_loss
from sklearn.utils.class_weight import compute_sample_weight
from skorch.callbacks import EarlyStopping, EpochScoring
from skorch.dataset import ValidSplit

X, y = classification(90)
X2, y2 = classification(90, classes=2)
GOOD = {"lr": 0.05, "max_epochs": 6}

LABELS = {
    "text": np.array(["no", "yes"])[y2],
    "objects": np.array(["no", "yes"], object)[y2],
    "list": [["no", "yes"][each] for each in y2],
    "bool": y2.astype(bool),
    "signs": 2 * y2 - 1,
    "5 and 7": 5 + 2 * y2,
    "int32": y2.astype("int32"),
    "floats": y2.astype(float),
    "tensor": torch.tensor(y2),
    "categorical": pd.Series(pd.Categorical.from_codes(1 - y2, ["yes", "no"])),
    "pandas text": pd.Series(np.array(["no", "yes"])[y2], index=np.arange(90)[::-1]),
    "nullable": pd.Series(y2, dtype="Int64"),
    "polars": pl.Series(np.array(["no", "yes"])[y2]),
}


@pytest.mark.parametrize("labels", LABELS.values(), ids=LABELS)
def test_any_labels_act_as_0_and_1(labels):
    net, expected = (classifier(train_split=0.2).fit(X2, each) for each in (labels, y2))
    np.testing.assert_array_equal(net.predict_proba(X2), expected.predict_proba(X2))
    classes = np.unique(np.asarray(labels))
    assert net.predict(X2).tolist() == classes[expected.predict(X2)].tolist()
    assert net.history[:, "valid_acc"] == expected.history[:, "valid_acc"]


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


def own_sparse(y_true, y_pred):
    return -ops.log(ops.take_along_axis(y_pred, ops.cast(y_true, "int32")[:, None], 1))


def own_one_hot(y_true, y_pred):
    return -ops.sum(y_true * ops.log(y_pred), -1)


@pytest.mark.parametrize(
    "criterion",
    [
        "sparse_categorical_crossentropy",
        "categorical_crossentropy",
        "crossentropy",
        keras.losses.CategoricalCrossentropy,
        keras.losses.KLDivergence(),
        own_sparse,
        own_one_hot,
        torch.nn.NLLLoss,
    ],
)
def test_plain_labels_serve_sparse_and_one_hot_losses(criterion):
    params = {"optimizer": "sgd", "lr": 0.1, "batch_size": 3}
    net = classifier(criterion=criterion, **params).fit(X, y)
    assert_same_weights(net, classifier(**params).fit(X, y), 1e-4)


def test_one_hot_rows_are_predicted_as_such():
    net, expected = classifier().fit(X, np.eye(3, dtype=int)[y]), classifier().fit(X, y)
    assert_same_weights(net, expected, 1e-6)
    np.testing.assert_array_equal(net.predict(X), np.eye(3)[expected.predict(X)])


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


def test_partial_fit_takes_classes_that_come_later():
    net = classifier(**GOOD).partial_fit(X[y == 0], y[y == 0], classes=[2, 1, 0])
    assert net.classes_.tolist() == [0, 1, 2]
    assert net.partial_fit(X, y).score(X, y) > 0.9


class Mse(keras.Loss):
    def call(self, y_true, y_pred):
        return ops.square(y_true - y_pred)


@pytest.mark.parametrize("criterion", [None, Mse(), torch.nn.MSELoss])
def test_regression_targets_keep_their_shape(criterion):
    X, y = regression(120)
    y = (y * 3).round().astype(int)
    params = {"criterion": criterion, "lr": 0.05, "max_epochs": 20}
    flat, column = (regressor(**params).fit(X, each) for each in (y, y[:, None]))
    assert flat.predict(X).shape == (120,)
    np.testing.assert_array_equal(flat.predict(X)[:, None], column.predict(X))
    assert flat.score(X, y) > 0.95
    several = pd.DataFrame({"a": y, "b": -y})
    assert regressor(**params).fit(X, several).score(X, several) > 0.95


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_heads_with_their_own_losses_and_weights(as_dict):
    x = keras.Input((6,))
    hidden = layers.Dense(8, "tanh")(x)
    heads = {
        "size": layers.Dense(1, name="size")(hidden),
        "kind": layers.Dense(3, "softmax", name="kind")(hidden),
    }
    model = keras.Model(x, heads if as_dict else list(heads.values()))
    losses = {"kind": "sparse_categorical_crossentropy", "size": "mae"}
    model.compile("sgd", losses, loss_weights={"kind": 2.0, "size": 0.5}, metrics={"kind": "acc"})
    targets, weight = {"kind": y, "size": X[:, 0]}, np.linspace(0, 2, 90)
    net = KerasNet(model, iterator_train__shuffle=False, **QUIET).fit(X, targets, weight)
    targets = targets if as_dict else [targets[name] for name in heads]
    history = model.fit(X, targets, 8, 2, verbose=0, shuffle=False, sample_weight=weight).history
    assert net.engine_ == "traced"
    assert_same_weights(net, model, 1e-5)
    for name, values in history.items():
        np.testing.assert_allclose(net.history[:, f"train_{name}"], values, atol=1e-5)
    ours, theirs = net.predict(X), model.predict(X, verbose=0)
    keras.tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)


class TestWeights:
    def test_they_follow_their_rows_through_shuffle_and_split(self):
        wrong = np.arange(90) % 2 == 0
        params = {"train_split": ValidSplit(5), "max_epochs": 3}
        nets = [classifier(**params).fit(X, np.where(wrong, label, y), ~wrong) for label in (0, 1)]
        assert_same_weights(*nets)
        assert nets[0].history[:, "valid_loss"] == nets[1].history[:, "valid_loss"]

    def test_their_scale_does_not_matter(self):
        weight = np.linspace(0, 1, 90)
        nets = (classifier(optimizer="sgd").fit(X, y, weight * scale) for scale in (1, 1e-4))
        assert_same_weights(*nets, 1e-6)

    @pytest.mark.parametrize("class_weight", ["balanced", {"a": 5, "c": 0.5}])
    def test_class_weight_equals_scikit_learns_sample_weights(self, class_weight):
        labels = np.array(list("abc"))[np.where(np.arange(90) < 30, 0, y)]
        weight = compute_sample_weight(class_weight, labels)
        net = classifier(class_weight=class_weight).fit(X, labels)
        assert_same_weights(net, classifier().fit(X, labels, weight), 1e-6)

    def test_a_sequence_as_long_as_the_batch_is_weighted_by_row(self):
        model = keras.Sequential([keras.Input((8, 1)), layers.Dense(1)])
        X, weight = np.random.default_rng(0).normal(size=(8, 8, 1)), np.eye(8)[0]
        net = regressor(model, optimizer="sgd").fit(X, X**2, weight)
        assert_same_weights(net, regressor(model, optimizer="sgd").fit(X[:1], X[:1] ** 2), 1e-6)


class TestSplit:
    def held_out(self, net, labels=y, **fit_params):
        seen = []
        record = On("on_batch_end", lambda _, batch, training, **__: training or seen.append(batch))
        net.set_params(callbacks=[*(net.callbacks or []), record], max_epochs=1)
        net.partial_fit(X, labels, **fit_params)
        return [(float(x[0]), label) for batch in seen for x, label in zip(*batch, strict=True)]

    def test_auto_trains_on_all_rows_if_no_callback_needs_scores(self):
        callbacks = [EarlyStopping("train_loss"), EpochScoring("accuracy", on_train=True)]
        assert self.held_out(classifier(callbacks=callbacks)) == []

    @pytest.mark.parametrize(
        "callback", [EarlyStopping(), EpochScoring("f1_macro"), keras.callbacks.ReduceLROnPlateau()]
    )
    def test_auto_holds_out_a_seeded_stratified_fifth_if_one_does(self, callback):
        net = classifier(callbacks=[callback])
        rows = self.held_out(net)
        assert np.bincount([label for _, label in rows]).tolist() == [6, 6, 6]
        assert self.held_out(net) == rows  # partial_fit must not train on earlier validation rows.
        assert self.held_out(classifier(callbacks=[callback], random_state=1)) != rows

    def test_a_class_with_one_row_does_not_prevent_it(self):
        assert len(self.held_out(classifier(train_split=0.1), np.r_[3, y[1:]])) == 9

    def test_given_validation_data_replaces_it(self):
        net = classifier(callbacks=[EarlyStopping()])
        assert len(self.held_out(net, X_val=X[:7], y_val=y[:7])) == 7
        assert sum(net.history[-1, "batches", :, "train_batch_size"]) == 90
        weight = np.arange(7.0)
        net.fit(X, y, X_val=X[:7], y_val=y[:7], sample_weight_val=weight)
        expected = log_loss(y[:7], net.predict_proba(X[:7]), sample_weight=weight, labels=[0, 1, 2])
        assert net.history[-1, "valid_loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize(
    "criterion", [None, keras.losses.CategoricalCrossentropy(from_logits=True)]
)
def test_metrics_get_labels_in_the_form_that_they_need(criterion):
    for metric, score in [
        (keras.metrics.CategoricalAccuracy(name="m"), accuracy_score),
        (keras.metrics.SparseCategoricalAccuracy(name="m"), accuracy_score),
        (keras.metrics.F1Score("macro", name="m"), partial(f1_score, average="macro")),
    ]:
        net = classifier(module__head=None, criterion=criterion, metrics=[metric])
        net.fit(X, y, X_val=X, y_val=y)
        assert net.history[-1, "valid_m"] == pytest.approx(score(y, net.predict(X)), abs=1e-5)


@pytest.mark.parametrize(
    "metric", ["accuracy", keras.metrics.BinaryAccuracy("accuracy", threshold=0.0)]
)
def test_accuracy_of_a_logit_head_is_that_of_predict(metric):
    net = classifier(with_head, module__units=1, module__head=None, metrics=[metric])
    net.fit(X2, y2, X_val=X2, y_val=y2)
    assert net.history[-1, "valid_accuracy"] == pytest.approx(net.score(X2, y2))
