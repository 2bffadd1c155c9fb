"""The short form of the cross-entropy against Keras's own, and losses that cannot train."""

from skorch_keras_accel import KerasNet
from skorch_keras_accel._keras.losses import short_crossentropy

import keras
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, classification, classifier, mlp
from hypothesis import given
from hypothesis import strategies as st
from keras.losses import SparseCategoricalCrossentropy as Loss


def compiled(loss, **options):
    model = mlp((6,), 3)
    model.compile(loss=loss, **options)
    return model


@given(
    shape=st.tuples(st.integers(1, 9), st.integers(2, 12)),
    scale=st.sampled_from([0.1, 3.0, 100.0]),  # At 100 most probabilities are clipped.
    weighted=st.booleans(),
    loss=st.sampled_from([Loss(), "sparse_categorical_crossentropy"]),
)
def test_value_and_gradient_are_those_of_keras(shape, scale, weighted, loss):
    logits = (scale * torch.randn(shape)).requires_grad_()
    y = torch.randint(shape[1], shape[:1])
    weight = torch.rand(shape[0]) if weighted else None
    with keras.device("cpu"):
        ours = short_crossentropy(compiled(loss), logits.softmax(-1), y, weight)
        theirs = Loss()(y, logits.softmax(-1), weight)
    torch.testing.assert_close(ours, theirs, atol=1e-6, rtol=1e-6)
    gradient = torch.autograd.grad(ours, logits)
    expected_gradient = torch.autograd.grad(theirs, logits)
    torch.testing.assert_close(gradient, expected_gradient, atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("loss", "options", "head"),
    [
        (Loss(), {}, lambda x: x.softmax(0)),
        (Loss(), {}, torch.sigmoid),
        (Loss(), {"loss_weights": 2.0}, None),
        (Loss(reduction="sum"), {}, None),
        (Loss(ignore_class=0), {}, None),
        (Loss(from_logits=True), {}, None),
        (Loss(dtype="float16"), {}, None),
        (type("Mine", (Loss,), {})(), {}, None),
        ("mse", {}, None),
    ],
)
def test_anything_else_is_left_to_keras(loss, options, head):
    y_pred = (head or (lambda x: x.softmax(1)))(torch.randn(3, 3, requires_grad=True))
    assert short_crossentropy(compiled(loss, **options), y_pred, torch.arange(3), None) is None


def doubled(function):
    return lambda *args, **kwargs: 2 * function(*args, **kwargs)


@pytest.mark.parametrize(
    ("owner", "name"),
    [
        (lambda model: model.loss, "call"),
        (lambda model: model.loss, "fn"),
        (lambda model: model._compile_loss, "call"),
        (lambda model: model, "compute_loss"),
        (lambda model: model, "_compute_loss"),
        (lambda model: model, "_aggregate_additional_loss"),
    ],
)
def test_a_replaced_method_is_left_to_keras(owner, name):
    model = compiled(Loss())
    y_pred = torch.randn(3, 3, requires_grad=True).softmax(1)
    assert short_crossentropy(model, y_pred, torch.arange(3), None) is not None
    vars(owner(model))[name] = doubled(getattr(owner(model), name))
    assert short_crossentropy(model, y_pred, torch.arange(3), None) is None


def test_an_unknown_option_or_a_gradient_hook_is_left_to_keras():
    y_pred = torch.randn(3, 3, requires_grad=True).softmax(1)
    newer = Loss()
    newer._fn_kwargs["option_of_a_newer_keras"] = 1
    assert short_crossentropy(compiled(newer), y_pred, torch.arange(3), None) is None
    y_pred.register_hook(torch.sign)
    assert short_crossentropy(compiled(Loss()), y_pred, torch.arange(3), None) is None


@pytest.mark.parametrize("name", ["ce", "CE", "Crossentropy"])
def test_each_spelling_of_the_crossentropy_trains_on_images(name):
    def build():
        return keras.Sequential([keras.Input((4, 4, 2)), keras.layers.Dense(3, "softmax")])

    rng = np.random.default_rng(0)
    images = rng.random((8, 4, 4, 2), "float32")
    pixel_classes = rng.integers(3, size=(8, 4, 4))

    def fit(criterion):
        net = KerasNet(build, criterion=criterion, max_epochs=2, random_state=0, verbose=0)
        return net.fit(images, pixel_classes)

    assert_same_weights(fit(name), fit("sparse_categorical_crossentropy"), 1e-6)


def test_a_loss_that_cannot_train_is_refused():
    X, y = classification(40)
    with pytest.raises(ValueError, match="no gradient"):
        classifier(criterion=lambda y, p: keras.ops.cast(y != p.argmax(1), "float32")).fit(X, y)
    regularized = keras.Sequential([keras.layers.Dense(1, kernel_regularizer="l2")])
    with pytest.raises(ValueError, match="Set criterion"):
        KerasNet(regularized).fit(X, y)
