"""On a CPU, `compile=True` compiles only the steps that can gain from it."""

from unittest import mock

from skorch_keras_accel._tracing import cache, compiled

import keras
import pytest
from accelerate import Accelerator
from helpers import assert_same_weights, classification, classifier
from keras import layers

X, y = classification(64)
#: At batch 8, a sequence of this length with 16 features is a large tensor.
LONG = 2100


@pytest.fixture
def compiler(monkeypatch):
    """Stand in for inductor, which takes many seconds, with a compiler that changes nothing."""
    cache.clear()
    stand_in = mock.Mock(side_effect=lambda module, *args, **kwargs: module)
    monkeypatch.setattr(compiled, "compile_for_cpu", stand_in)
    yield stand_in
    cache.clear()


def on_sequences(make_layer, length):
    def build(input_shape, n_outputs):
        body = [layers.RepeatVector(length), make_layer(), layers.GlobalAveragePooling1D()]
        return keras.Sequential([keras.Input(input_shape), *body, layers.Dense(n_outputs)])

    return build


def convolution():
    return layers.Conv1D(16, 3)


def lstm():
    return layers.LSTM(2, return_sequences=True)


def long_formula(x):
    for _ in range(4):
        x = x * keras.ops.sigmoid(x) + 0.1
    return x


def convolution_with_long_formula():
    return layers.Conv1D(16, 3, activation=long_formula)


def fit(module, **params):
    return classifier(module, device="cpu", optimizer="sgd", lr=0.1, **params).fit(X, y)


@pytest.mark.parametrize(("make_layer", "length"), [(convolution, LONG), (lstm, 3)])
def test_a_step_that_is_mostly_torchs_kernels_is_replayed_as_it_is(make_layer, length, compiler):
    module = on_sequences(make_layer, length)
    with mock.patch("torch.compile") as dynamo:
        net = fit(module, compile=True)
    assert net.engine_ == "traced"
    assert not compiler.called
    assert not dynamo.called
    assert_same_weights(net, fit(module, engine="eager"), 1e-5)


@pytest.mark.parametrize(
    ("make_layer", "length"), [(convolution, 3), (convolution_with_long_formula, LONG)]
)
def test_small_or_elementwise_operators_are_compiled(make_layer, length, compiler):
    module = on_sequences(make_layer, length)
    net = fit(module, compile=True)
    assert compiler.call_count == 1
    assert_same_weights(net, fit(module, engine="eager"), 1e-5)


def test_a_short_fit_is_not_compiled_unless_it_must_be_traced(compiler):
    module = on_sequences(convolution, 3)
    net = fit(module, compile=True, max_epochs=1)
    assert net.engine_ == "eager"
    assert "fewer than 16 steps" in net.engine_reason_
    assert not compiler.called

    assert fit(module, compile=True, max_epochs=1, engine="traced").engine_ == "traced"
    assert compiler.call_count == 1


@pytest.mark.parametrize("source", ["net", "accelerator"])
def test_a_backend_that_is_named_compiles_any_step(source, compiler):
    if source == "net":
        params = {"compile": True, "compile__backend": "inductor"}
    else:
        params = {"accelerator": Accelerator(device_placement=False, dynamo_backend="inductor")}
    fit(on_sequences(convolution, LONG), max_epochs=1, **params)
    assert compiler.call_count == 1
