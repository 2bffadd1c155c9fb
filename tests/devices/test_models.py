"""Models and losses that need care on a device."""

import pickle
from functools import partial

from skorch_keras_accel import KerasNet, KerasTransformer

import keras
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from architectures import stack
from device_helpers import DEVICE, X, on_cuda, y
from helpers import QUIET, TorchMLP, TorchNet, assert_same_weights, classifier, mlp, torch_net
from keras import layers

SCALE = np.linspace(0.5, 2, 6, dtype="float32")
binary = y > 0


class Scaled(layers.Layer):
    def __init__(self, make, **kwargs):
        super().__init__(**kwargs)
        self.scale = make()

    def call(self, x):
        return x * self.scale


def after(first, input_shape, n_outputs):
    head = layers.Dense(n_outputs, "softmax")
    return keras.Sequential([keras.Input(input_shape), first(), layers.Dense(8, "tanh"), head])


def closure():
    scale = keras.ops.array(SCALE)
    return layers.Lambda(lambda x: x * scale)


def given(device):
    tensor = torch.tensor(SCALE, device=device)
    return layers.Lambda(lambda x: x * tensor)


HOLDERS = {
    "keras.ops": lambda: Scaled(lambda: keras.ops.array(SCALE)),
    "torch": lambda: Scaled(lambda: torch.tensor(SCALE)),
    "from_numpy": lambda: Scaled(lambda: torch.from_numpy(SCALE)),
    "closure": closure,
    "on the device": partial(given, DEVICE),
}


def fitted_on_scaled_data():
    return classifier(partial(after, layers.Identity), device="cpu").fit(X * SCALE, y)


@pytest.mark.parametrize("holder", HOLDERS)
@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("engine", ["eager", "traced"])
def test_a_layer_may_hold_a_plain_tensor(holder, device, engine):
    net = classifier(partial(after, HOLDERS[holder]), device=device, engine=engine).fit(X, y)
    expected = fitted_on_scaled_data().predict_proba(X * SCALE)
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-4)
    moved = net.set_params(device=DEVICE if device else "cpu")
    np.testing.assert_allclose(moved.predict_proba(X), expected, atol=1e-4)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("home", [DEVICE, "cpu"])
def test_the_users_own_tensor_stays_where_it_is(device, home):
    def build(input_shape, n_outputs):
        return after(lambda: layers.Lambda(lambda x: x * tensor), input_shape, n_outputs)

    tensor = torch.tensor(SCALE, device=home)
    net = classifier(build, device=device).fit(X, y)
    assert_same_weights(net, fitted_on_scaled_data(), 1e-4)
    assert tensor.device.type == home


def test_a_nets_own_tensor_moves_with_it_also_after_a_pickle():
    def build(input_shape, n_outputs):
        return after(lambda: Scaled(lambda: keras.ops.array(SCALE)), input_shape, n_outputs)

    net = classifier(build).fit(X, y)
    loaded = pickle.loads(pickle.dumps(net))
    np.testing.assert_allclose(loaded.predict_proba(X), net.predict_proba(X), atol=1e-6)
    assert {each.module_.layers[0].scale.device.type for each in (net, loaded)} == {DEVICE}


class WeightedError(keras.Loss):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.factors = keras.ops.array([1.0, 2.0, 3.0])

    def call(self, y_true, y_pred):
        return ((y_true - y_pred) ** 2 * self.factors).mean(-1)


@pytest.mark.parametrize("device", [None, "cpu"])
@pytest.mark.parametrize("make", [WeightedError, lambda: WeightedError], ids=["instance", "class"])
def test_a_loss_may_hold_a_plain_tensor(make, device):
    model, params = mlp((6,), 3, head=None), {**QUIET, "batch_size": 64, "optimizer": "sgd"}
    net = KerasNet(model, make(), device=device, **params).fit(X, X[:, :3])
    model.compile("sgd", WeightedError())
    model.fit(X, X[:, :3], batch_size=64, epochs=2, verbose=0)
    assert_same_weights(net, model, 1e-4)


class OnlyOnTheDevice(layers.Layer):
    def call(self, x):
        if x.is_cpu:
            raise RuntimeError("This kernel has no CPU version.")
        return x


def test_a_model_that_cannot_run_on_the_cpu_trains_and_pickles():
    net = classifier(partial(after, OnlyOnTheDevice)).fit(X * SCALE, y)
    assert_same_weights(pickle.loads(pickle.dumps(net)), fitted_on_scaled_data(), 1e-4)


@on_cuda
def test_flash_attention_trains():
    def build(input_shape, n_outputs):
        x = layers.Reshape((3, 2))(inputs := keras.Input(input_shape))
        x = layers.MultiHeadAttention(2, 8, flash_attention=True, dtype="mixed_bfloat16")(x, x)
        return keras.Model(inputs, layers.Dense(n_outputs)(layers.Flatten()(x)))

    losses = classifier(build, max_epochs=10, lr=0.02).fit(X, y).history[:, "train_loss"]
    assert losses[-1] < losses[0]


class TorchLSTM(layers.Layer):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.lstm = torch.nn.LSTM(2, 4, batch_first=True)

    def call(self, x):
        return self.lstm(x.reshape(-1, 3, 2))[0][:, -1]


def masked(kind, input_shape, n_outputs):
    steps = layers.Reshape((3, 2)), layers.Masking(), kind(4), layers.Dense(n_outputs)
    return keras.Sequential([keras.Input(input_shape), *steps])


def attention(input_shape, n_outputs):
    x = layers.Reshape((3, 2))(inputs := keras.Input(input_shape))
    x = layers.LayerNormalization()(layers.MultiHeadAttention(2, 4, output_shape=4)(x, x))
    return keras.Model(inputs, layers.Dense(n_outputs)(layers.Flatten()(x)))


MODELS = {
    **{name: stack([name], ["batch norm"]) for name in ("lstm", "gru", "conv")},
    "attention": attention,
    "torch.nn.LSTM": partial(after, TorchLSTM),
    "masked LSTM": partial(masked, layers.LSTM),
    "masked GRU": partial(masked, layers.GRU),
}


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.filterwarnings("ignore:.*does not support masking")  # Keras says so of its own RNNs.
def test_layers_with_kernels_are_traced_and_give_the_result_of_keras_on_the_cpu(name):
    data, params = X * (np.arange(6) // 2 <= y[:, None]), {"optimizer": "sgd", "lr": 0.05}
    net = classifier(MODELS[name], engine="traced", **params).fit(data, y)
    reference = classifier(MODELS[name], engine="eager", device="cpu", **params).fit(data, y)
    assert_same_weights(net, reference, 1e-4)


def test_a_transformer_gives_the_features_of_the_cpu():
    params = {"module": lambda: mlp((6,), 6, head=None), "layer": "hidden", **QUIET}
    found = [KerasTransformer(**params, device=each).fit_transform(X) for each in (None, "cpu")]
    np.testing.assert_allclose(*found, atol=1e-4)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        self.zero_grad()
        (loss := self.compute_loss(*data, self(data[0]))).backward()
        with torch.no_grad():
            weights = self.trainable_weights
            self.optimizer.apply([each.value.grad for each in weights], weights)
        return {"loss": loss}


class Probability(TorchMLP):
    def forward(self, x):
        return super().forward(x)[:, 0].sigmoid()


class Binary(TorchNet):
    def check_data(self, X, y):
        pass


def sigmoid(cls=keras.Sequential):
    return cls([keras.Input((6,)), layers.Dense(8, "tanh"), layers.Dense(1, "sigmoid")])


BINARY = {
    "loss": partial(classifier, sigmoid),
    "eager": partial(classifier, sigmoid, engine="eager"),
    "metric": partial(classifier, sigmoid, metrics=["binary_crossentropy"], train_split=0.2),
    "BCELoss": partial(classifier, sigmoid, criterion=torch.nn.BCELoss),
    "own step": partial(classifier, partial(sigmoid, OwnStep)),
    "torch module": partial(torch_net, Binary, Probability, criterion=torch.nn.BCELoss),
}


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", BINARY)
def test_a_binary_cross_entropy_trains_in_half_precision(name, precision):
    precision = "bf16" if name == "own step" else precision  # It cannot have a scaler.
    params = {"lr": 0.02, "max_epochs": 5}
    net = BINARY[name](accelerator=Accelerator(mixed_precision=precision), **params)
    losses = net.fit(X, binary.astype("float32")).history[:, "train_loss"]
    full = BINARY[name](device="cpu", mixed_precision="no", **params)
    expected = full.fit(X, binary.astype("float32")).history[:, "train_loss"]
    np.testing.assert_allclose(losses, expected, atol=0.05)


@pytest.mark.parametrize("name", BINARY)
def test_a_nan_in_a_binary_cross_entropy_is_our_error_and_no_assertion_on_the_device(name):
    net = BINARY[name]().fit(X, binary.astype("float32"))
    with torch.no_grad():
        next(net.get_all_learnable_params())[1][0, 0] = np.nan
    with pytest.raises(ValueError, match=r"training loss became nan|stopped being finite"):
        net.partial_fit(X, binary.astype("float32"))
