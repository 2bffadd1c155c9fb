"""What a classifier takes its model's output for: probabilities or logits."""

import pickle

import keras
import numpy as np
import pytest
from helpers import OLD_KERAS, classification, classifier, mlp
from keras import layers, ops
from scipy.special import expit

X, y = classification(48, classes=2)


def one_unit(activation, **params):
    return classifier(lambda: mlp((6,), 1, head=activation), **params)


def assert_taken_for(net, transform):
    output = net.module_.predict(X, verbose=0)[:, -1]
    np.testing.assert_allclose(net.predict_proba(X)[:, 1], transform(output), atol=1e-6)


def squashed(x):
    return (ops.tanh(x) + 1) / 2


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["sigmoid", "hard_sigmoid", "sparse_sigmoid", "sparsemax"])
def test_keras_bounded_activations_give_probabilities(name, seed):
    if name == "sparsemax" and OLD_KERAS:
        pytest.skip("The sparsemax of Keras 3.15 does not sum to one.")
    units = 2 if name == "sparsemax" else 1
    net = classifier(lambda: mlp((6,), units, head=name), random_state=seed).fit(X, y)
    assert_taken_for(net, lambda output: output)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize(
    "name",
    ["tanh", "softsign", "hard_tanh", "relu6", "relu", "exponential", "log_sigmoid", "softplus"],
)
def test_keras_other_confined_activations_are_taken_for_logits_with_a_warning(name, seed):
    with pytest.warns(UserWarning, match="keeps it from covering.*taken for logits"):
        net = one_unit(name, random_state=seed).fit(X, y)
    assert_taken_for(net, expit)
    one_unit(name, criterion="hinge").fit(X, y)  # With a loss there is no warning.


@pytest.mark.parametrize(
    "last", [layers.BatchNormalization, layers.LeakyReLU, lambda: layers.Activation("tanh_shrink")]
)
def test_unbounded_keras_layers_give_logits_in_silence(last):
    net = classifier(lambda: keras.Sequential([layers.Dense(1), last()])).fit(X, y)
    assert_taken_for(net, expit)


def ending_in_operation(function):
    x = keras.Input((6,))
    return keras.Model(x, function(layers.Dense(1)(x)))


UNKNOWN = {
    "activation": lambda f: mlp((6,), 1, head=f),
    "lambda": lambda f: keras.Sequential([layers.Dense(1), layers.Lambda(f)]),
    "operation": ending_in_operation,
}


@pytest.mark.parametrize("build", UNKNOWN.values(), ids=UNKNOWN)
def test_the_loss_says_what_an_unknown_activation_gives(build):
    def fit(function, from_logits):
        loss = keras.losses.BinaryCrossentropy(from_logits)
        return classifier(lambda: build(function), criterion=loss).fit(X, y)

    assert_taken_for(fit(squashed, False), lambda output: output)
    assert_taken_for(fit(squashed, True), expit)
    assert_taken_for(
        fit(lambda x: 0.6 * ops.tanh(x) + 0.5, False), lambda output: output.clip(0, 1)
    )


@pytest.mark.parametrize("build", UNKNOWN.values(), ids=UNKNOWN)
def test_without_a_loss_an_unknown_activation_is_asked_about_unless_it_gives_logits(build):
    with pytest.raises(ValueError, match=r"may be logits or probabilities.*from_logits"):
        classifier(lambda: build(squashed)).fit(X, y)
    assert_taken_for(classifier(lambda: build(lambda x: ops.clip(x, -9, 9))).fit(X, y), expit)


def test_a_stored_net_keeps_what_its_output_was_taken_for(tmp_path):
    net = one_unit(squashed, criterion=keras.losses.BinaryCrossentropy(from_logits=True)).fit(X, y)
    net.save_state(tmp_path / "state")
    assert_taken_for(one_unit(squashed).load_state(tmp_path / "state"), expit)
    assert_taken_for(pickle.loads(pickle.dumps(net)).partial_fit(X, y), expit)
