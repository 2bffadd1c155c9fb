"""A label or a weight for each position of a sequence or an image, and labels that are ignored."""

from skorch_keras_accel import KerasClassifier, KerasNet

import keras
import numpy as np
import pytest
import torch
from helpers import QUIET, assert_same_weights, classifier, mlp, regressor
from keras import losses
from sklearn.metrics import accuracy_score, f1_score, log_loss, r2_score
from sklearn.utils.class_weight import compute_sample_weight
from tasks import (
    FUTURE,
    IMAGES,
    PIXELS,
    STEP_WEIGHTS,
    TAGS,
    TOKENS,
    X,
    forecaster,
    segmenter,
    tagger,
    y,
)

WHOLE = {"optimizer": "sgd", "lr": 0.5, "batch_size": -1}
REAL = TAGS != "pad"
INDICES = np.where(REAL, np.searchsorted(["noun", "other", "verb"], TAGS), -1)


def by_keras(model, loss, X, y, weight=None):
    model.compile(keras.optimizers.SGD(0.5), loss)
    model.fit(X, y, len(X), 2, 0, sample_weight=None if weight is None else weight / weight.mean())
    return model


@pytest.mark.parametrize("weight", [None, STEP_WEIGHTS, STEP_WEIGHTS[:, 0]], ids=np.ndim)
@pytest.mark.parametrize(
    "criterion", [None, losses.CategoricalCrossentropy(from_logits=True), torch.nn.CrossEntropyLoss]
)
def test_tags_train_as_with_the_ignore_class_of_keras(criterion, weight):
    model = tagger((5,), 3, head=None)
    net = classifier(model, criterion=criterion, ignore_label="pad", **WHOLE).fit(
        TOKENS, TAGS, weight
    )
    loss = losses.SparseCategoricalCrossentropy(from_logits=True, ignore_class=-1)
    by_step = None if weight is None else weight.reshape(96, -1) * np.ones((96, 5))
    assert_same_weights(net, by_keras(model, loss, TOKENS, INDICES, by_step), 1e-5)


@pytest.mark.parametrize("mask", [False, True])
def test_the_ignored_label_counts_in_no_loss_metric_or_score(mask):
    metrics = ["accuracy", keras.metrics.F1Score("macro", name="f1")]
    net = classifier(tagger, module__mask=mask, ignore_label="pad", metrics=metrics, batch_size=-1)
    net.fit(TOKENS, TAGS, X_val=TOKENS, y_val=TAGS)
    predicted, probabilities = net.predict(TOKENS), net.predict_proba(TOKENS)
    assert (net.classes_.tolist(), probabilities.shape) == (["noun", "other", "verb"], (96, 5, 3))
    accuracy = accuracy_score(TAGS[REAL], predicted[REAL])
    assert net.score(TOKENS, TAGS) == net.history[-1, "valid_acc"] == accuracy < 1
    expected = {"loss": log_loss(TAGS[REAL], probabilities[REAL]), "accuracy": accuracy}
    expected["f1"] = f1_score(TAGS[REAL], predicted[REAL], average="macro")
    assert net.evaluate(TOKENS, TAGS) == pytest.approx(expected, abs=1e-5)
    weighted = accuracy_score(TAGS[REAL], predicted[REAL], sample_weight=STEP_WEIGHTS[REAL])
    assert net.score(TOKENS, TAGS, STEP_WEIGHTS) == pytest.approx(weighted)


@pytest.mark.parametrize(("units", "head"), [(2, "softmax"), (1, "sigmoid"), (1, None)])
@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_rows_with_the_ignored_label_are_as_good_as_absent(units, head, class_weight):
    model, labels = mlp((6,), units, head=head), np.array(["no", "yes", -1], object)[y]
    params = {"class_weight": class_weight, "metrics": [keras.metrics.AUC(name="auc")], **WHOLE}
    net = classifier(model, ignore_label=-1, **params).fit(X[1:], labels[1:])
    kept = X[1:][y[1:] < 2], labels[1:][y[1:] < 2]
    expected = classifier(model, **params).fit(*kept)
    assert_same_weights(net, expected, 1e-5)
    assert net.history[:, "train_auc"] == pytest.approx(expected.history[:, "train_auc"], abs=1e-5)
    assert net.score(X[1:], labels[1:]) == expected.score(*kept)


def flattened(y_true, y_pred):
    rows = losses.sparse_categorical_crossentropy(y_true.reshape(-1), y_pred.reshape(-1, 3))
    return rows.reshape(y_true.shape)


@pytest.mark.parametrize("class_weight", [None, "balanced"])
def test_pixels_train_as_rows_of_pixels_would_in_keras(class_weight):
    model = segmenter((4, 4, 3), 3)
    net = classifier(model, class_weight=class_weight, **WHOLE).fit(IMAGES, PIXELS)
    weight = compute_sample_weight(class_weight, PIXELS.ravel()).reshape(PIXELS.shape)
    assert_same_weights(net, by_keras(model, flattened, IMAGES, PIXELS // 5, weight), 1e-5)
    assert net.score(IMAGES, PIXELS) == np.mean(net.predict(IMAGES) == PIXELS)
    imported = KerasClassifier.from_keras(model, classes=[0, 5, 10])
    np.testing.assert_array_equal(imported.predict(IMAGES), net.predict(IMAGES))


@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_the_sparse_cross_entropy_of_images_has_a_gradient_in_any_net(engine):
    model, loss = segmenter((4, 4, 3), 3), "sparse_categorical_crossentropy"
    net = KerasNet(model, loss, engine=engine, **QUIET | WHOLE).fit(IMAGES, PIXELS // 5)
    assert_same_weights(net, by_keras(model, flattened, IMAGES, PIXELS // 5), 1e-5)


@pytest.mark.parametrize(("units", "head"), [(2, "softmax"), (1, "sigmoid")])
def test_a_matrix_of_0_and_1_has_a_label_for_each_position_if_the_model_says_so(units, head):
    model, labels = tagger((5,), units, head=head), TOKENS > 3
    net = classifier(model, **WHOLE).fit(TOKENS, labels)
    loss = "binary_crossentropy" if units == 1 else "sparse_categorical_crossentropy"
    assert_same_weights(net, by_keras(model, loss, TOKENS, labels.astype(int)), 1e-5)
    assert (net.predict(TOKENS).dtype, net.predict_proba(TOKENS).shape) == (bool, (96, 5, 2))
    assert net.score(TOKENS, labels) == np.mean(net.predict(TOKENS) == labels)


def test_a_forecast_takes_weights_by_step_and_scores_by_output():
    model, weight = forecaster((6,), (3, 2)), STEP_WEIGHTS[:, :3]
    net = regressor(model, **WHOLE).fit(X / 9, FUTURE, weight)
    assert_same_weights(net, by_keras(model, "mse", X / 9, FUTURE, weight), 1e-5)
    expected = r2_score(FUTURE.reshape(96, 6), net.predict(X).reshape(96, 6))
    assert net.score(X, FUTURE) == pytest.approx(expected, rel=1e-5)  # Both are in float32.


@pytest.mark.parametrize(
    ("message", "fit"),
    [
        ("cannot occur", lambda: classifier(tagger, ignore_label=0).fit(TOKENS, TAGS)),
        ("not NaN", lambda: classifier(ignore_label=np.nan).fit(X, y)),
        ("each of .5,. positions", lambda: classifier().fit(TOKENS, TAGS)),
        ("label for each position", lambda: classifier(tagger).fit(TOKENS, y)),
        ("no meaning", lambda: classifier(ignore_label=-1).fit(X, X > 0)),
        (
            "cannot leave out",
            lambda: classifier(tagger, criterion="dice", ignore_label="pad").fit(TOKENS, TAGS),
        ),
        ("each position in", lambda: classifier(tagger).fit(TOKENS, TAGS, STEP_WEIGHTS[:, :4])),
        ("weights have 2 axes", lambda: regressor().fit(X, X[:, :5], STEP_WEIGHTS)),
        (
            "Call fit to change",
            lambda: classifier().fit(X, y).set_params(ignore_label=2).partial_fit(X, y),
        ),
    ],
)
def test_what_cannot_work_is_refused(message, fit):
    with pytest.raises(ValueError, match=message):
        fit()
