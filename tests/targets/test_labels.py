"""Labels of any kind reach losses and metrics in the form that those need."""

from functools import partial

import keras
import numpy as np
import pandas as pd
import polars as pl
import pytest
import torch
from helpers import assert_same_weights, classification, classifier
from keras import ops
from sklearn.metrics import accuracy_score, f1_score

X, y = classification(90)
X2, y2 = classification(90, classes=2)
GOOD = {"lr": 0.05, "max_epochs": 6}

LABELS = {
    "text": np.array(["no", "yes"])[y2],
    "objects": np.array(["no", "yes"], object)[y2],
    "list": [["no", "yes"][index] for index in y2],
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
    net = classifier(train_split=0.2).fit(X2, labels)
    expected = classifier(train_split=0.2).fit(X2, y2)
    np.testing.assert_array_equal(net.predict_proba(X2), expected.predict_proba(X2))
    classes = np.unique(np.asarray(labels))
    assert net.predict(X2).tolist() == classes[expected.predict(X2)].tolist()
    assert net.history[:, "valid_acc"] == expected.history[:, "valid_acc"]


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


def test_partial_fit_takes_classes_that_come_later():
    net = classifier(**GOOD).partial_fit(X[y == 0], y[y == 0], classes=[2, 1, 0])
    assert net.classes_.tolist() == [0, 1, 2]
    assert net.partial_fit(X, y).score(X, y) > 0.9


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
    "names", [["Yes", "yes", "no"], ["No", "no", "Yes"], ["yes", "yes ", "no"], ["a", " a", "b"]]
)
@pytest.mark.parametrize("dtype", [str, object])
def test_one_word_in_several_spellings_is_refused_unless_classes_names_them(names, dtype):
    labels = np.array(names, dtype)[y]
    with pytest.raises(
        ValueError, match=r"differ only in letter case or in .* spaces.*LabelEncoder"
    ):
        classifier().fit(X, labels)
    net = classifier(max_epochs=0).partial_fit(X, labels, classes=np.unique(labels))
    assert net.classes_.tolist() == sorted(names)


@pytest.mark.parametrize(
    "names", [["a", "A", "space"], ["AA", "Aa", "aa"], ["AaBb", "aabb", "AABB"], [" ", "\n", "a"]]
)
def test_letters_and_codes_are_classes_in_any_case(names):
    net = classifier(max_epochs=0).fit(X, np.array(names)[y])
    assert net.classes_.tolist() == sorted(names)


def test_the_words_of_a_vocabulary_are_classes_in_any_case():
    words = ["The", "the", " the", *(f"word{number}" for number in range(400))]
    net = classifier(max_epochs=0).fit(np.zeros((3 * len(words), 1)), 3 * words)
    assert len(net.classes_) == len(words)
