"""A multilayer perceptron is called without Keras's `__call__`, if that changes nothing."""

from unittest import mock

from skorch_keras_accel._keras import mlp as mlp_calls
from skorch_keras_accel._keras import probe

import keras
import pytest
import torch
from helpers import OLD_KERAS, classification, classifier, mlp
from keras import layers

X, y = classification(20)
ROWS = torch.from_numpy(X)
needs_bare_dropout_call = pytest.mark.skipif(
    OLD_KERAS, reason="Its graph has training=False for a dropout, so Keras makes the call."
)


def functional(*hidden, shape=(6,)):
    x = inputs = keras.Input(shape)
    for layer in hidden:
        x = layer(x)
    return keras.Model(inputs, layers.Dense(3, "softmax")(x))


def output_and_gradients(call, model, x, training):
    seeds = [variable for variable in model.variables if not variable.trainable]
    before = [seed.value.clone() for seed in seeds]
    torch.manual_seed(0)
    output = call(model, x, training)
    for seed, value in zip(seeds, before, strict=True):
        seed.assign(value)
    params = [weight.value for weight in model.trainable_weights]
    return [output, *torch.autograd.grad(output.square().sum(), params)]


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize(
    ("build", "x"),
    [
        pytest.param(lambda: mlp((6,), 3, dropout=0.5), ROWS, marks=needs_bare_dropout_call),
        (lambda: functional(layers.Dense(4, "gelu", use_bias=False), layers.Dense(4)), ROWS),
        (lambda: functional(*[layers.Dense(6, "relu")] * 2), ROWS),
        (lambda: functional(layers.Dense(4, "selu"), shape=(2, 3)), ROWS.view(-1, 2, 3)),
    ],
)
def test_outputs_and_gradients_have_the_bits_of_keras(build, x, training):
    model = build()
    assert mlp_calls.bypassable_layers(model, x) is not None
    ours = output_and_gradients(probe.call_bypassing_keras, model, x, training)
    expected = output_and_gradients(probe.call, model, x, training)
    assert all(map(torch.equal, ours, expected))


def with_skip_connection():
    inputs = keras.Input((6,))
    return keras.Model(inputs, layers.Dense(6)(inputs) + inputs)


def with_constant_argument():
    inputs = keras.Input((6,))
    return keras.Model(inputs, layers.Dropout(0.5)(inputs, training=True))


def with_named_output():
    inputs = keras.Input((6,))
    return keras.Model(inputs, {"out": layers.Dense(6)(inputs)})


def with_remat():
    with keras.RematScope("full"):
        return mlp((6,), 3)


@pytest.mark.parametrize(
    "build",
    [
        with_skip_connection,
        with_constant_argument,
        with_named_output,
        with_remat,
        lambda: functional(layers.Dense(4, activity_regularizer="l2")),
        lambda: functional(layers.Dense(4, lambda x: x * 2)),
        lambda: functional(layers.Dense(4, dtype="mixed_bfloat16")),
        lambda: functional(layers.Dense(4, lora_rank=2)),
        lambda: functional(type("Mine", (layers.Dense,), {})(4)),
        lambda: functional(shape=(5,)),
    ],
)
def test_keras_calls_any_other_model(build):
    assert mlp_calls.bypassable_layers(build(), ROWS) is None


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.register_forward_hook(lambda *_: None),
        lambda model: model.layers[0].register_forward_pre_hook(lambda *_: None),
        lambda model: setattr(model, "call", lambda x: x),
        lambda model: setattr(model.layers[0], "call", lambda x: x),
        lambda model: model.layers[0].add_loss(torch.ones(())),
    ],
)
def test_keras_calls_a_model_that_the_user_has_changed(change):
    model = mlp((6,), 3)
    assert mlp_calls.bypassable_layers(model, ROWS) is not None
    change(model)
    assert mlp_calls.bypassable_layers(model, ROWS) is None


def test_keras_gets_what_it_would_convert_or_pass_on():
    model = mlp((6,), 3)
    assert mlp_calls.bypassable_layers(model, ROWS.double()) is None
    with torch.autocast("cpu"):
        assert mlp_calls.bypassable_layers(model, ROWS) is None
    with mock.patch.object(layers.Dropout, "call", lambda self, inputs, training=None: inputs):
        assert mlp_calls.bypassable_layers(mlp((6,), 3, dropout=0.5), ROWS) is None


@pytest.mark.parametrize("name", ["kernel", "bias"])
def test_keras_calls_a_model_with_a_weight_that_torch_has_cast(name):
    model = mlp((6,), 3)
    weight = getattr(model.layers[0], name).value
    weight.data = weight.data.double()
    assert mlp_calls.bypassable_layers(model, ROWS) is None


@pytest.mark.parametrize(
    "hidden",
    [
        lambda: [layers.Dense(4)],
        lambda: [layers.LayerNormalization()],
        lambda: [layers.Reshape((2, 3)), layers.GRU(3)],
    ],
)
def test_a_net_predicts_the_same_after_its_weights_are_cast_to_double(hidden):
    net = classifier(lambda: functional(*hidden())).fit(X, y)
    expected = [net.predict_proba(X) for _ in range(4)][-1]
    net.module_.double()
    for _ in range(4):  # The later calls are replayed.
        assert net.predict_proba(X) == pytest.approx(expected, abs=1e-6)


def test_the_eager_engine_lets_keras_make_each_step():
    net = classifier(engine="eager").initialize(X, y)
    with mock.patch.object(mlp_calls, "run") as run:
        net.partial_fit(X, y).predict(X)
    assert not run.called


def test_keras_takes_the_fitted_model_for_called():
    assert classifier().fit(X, y).module_._called  # Its `export` refuses any other.
