"""Recurrent layers, rematerialization and replays on a device, against the same fit on the CPU."""

import warnings
from functools import partial

from skorch_keras_accel._tracing.graph import assemble
from skorch_keras_accel._tracing.recorder import record

import keras
import numpy as np
import pretend_cudnn
import pytest
import torch
from device_helpers import DEVICE, X, on_pretend, y
from helpers import assert_same_weights, classifier, torch_net
from keras import layers

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* mask")  # Keras warns when a mask ends.
PADDED = X * (np.arange(6) // 2 <= y[:, None])
SGD = {"optimizer": "sgd", "lr": 0.1}


@pytest.fixture
def cudnn_calls():
    """Send the pretend device's LSTM to cuDNN's stand-in as torch would, and list the dtypes."""
    dtypes = []
    if DEVICE != "pretend":
        yield dtypes
        return

    def lstm(x, states, weights, has_biases, layers, dropout, train, bidirectional, batch_first):
        tensors = [x.transpose(0, 1) if batch_first else x, *states, *weights]
        run = pretend_cudnn.plain_lstm
        if torch.backends.cudnn.enabled:
            run = pretend_cudnn.cudnn_lstm
            if torch.is_autocast_enabled(DEVICE):
                tensors = [tensor.half() for tensor in tensors]
            if torch.is_grad_enabled():
                dtypes.append(tensors[0].dtype)
        with torch.autocast(DEVICE, enabled=False):
            outputs, hidden, cell = run(*tensors[:3], tensors[3:])
        return outputs.transpose(0, 1) if batch_first else outputs, hidden, cell

    with pretend_cudnn.installed("PrivateUse1"), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
        with torch.library._scoped_library("aten", "IMPL") as library:
            library.impl("lstm.input", lstm, "AutogradPrivateUse1", allow_override=True)
            yield dtypes


class TorchLSTM(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(2, 3, batch_first=True)

    def forward(self, x):
        return self.lstm(x.reshape(-1, 3, 2))[0][:, -1]


class Penalized(layers.Layer):
    """Adds the square of its layers' gradient to the loss."""

    def __init__(self, *inner):
        super().__init__()
        self.inner = keras.Sequential([keras.Input((6,)), *inner])

    def compute_output_shape(self, shape):
        return shape[0], 3

    def call(self, x):
        if not torch.is_grad_enabled():
            return self.inner(x)
        x = x.detach().requires_grad_()
        output = self.inner(x)
        (gradient,) = torch.autograd.grad(output.sum(), x, create_graph=True)
        self.add_loss(gradient.square().sum())
        return output


RECURRENT = {
    "LSTM": lambda: [layers.Reshape((3, 2)), layers.LSTM(3)],
    "masked LSTM": lambda: [layers.Reshape((3, 2)), layers.Masking(), layers.LSTM(3)],
    "torch.nn.LSTM": lambda: [layers.TorchModuleWrapper(TorchLSTM(), output_shape=(None, 3))],
}


def build(make, remat=None):
    with keras.RematScope(remat):
        return keras.Sequential([keras.Input((6,)), *make(), layers.Dense(3)])


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_has_a_second_derivative(name, engine, cudnn_calls):
    module = partial(build, lambda: [Penalized(*RECURRENT[name]())])
    net = classifier(module, engine=engine, **SGD).fit(PADDED, y)
    expected = classifier(module, engine="eager", device="cpu", **SGD).fit(PADDED, y)
    assert_same_weights(net, expected, 1e-4)
    if DEVICE == "pretend":  # Keras's own code takes cuDNN only on a device that is named "cuda".
        has_kernel = name == "masked LSTM" and engine == "traced"
        assert bool(cudnn_calls) == (has_kernel or name == "torch.nn.LSTM")


@pytest.mark.parametrize("remat", [None, "full"])
@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("name", RECURRENT)
def test_a_recurrent_layer_trains_as_on_the_cpu(name, engine, remat, cudnn_calls):
    net = classifier(partial(build, RECURRENT[name], remat), engine=engine, **SGD).fit(PADDED, y)
    expected = classifier(partial(build, RECURRENT[name]), engine="eager", device="cpu", **SGD)
    assert_same_weights(net, expected.fit(PADDED, y), 1e-4)


@on_pretend
@pytest.mark.parametrize(("precision", "dtype"), [("bf16", torch.float32), ("fp16", torch.float16)])
@pytest.mark.parametrize(
    "make_net",
    [
        partial(classifier, partial(build, RECURRENT["torch.nn.LSTM"])),
        partial(torch_net, module=TorchLSTM),
    ],
    ids=["keras", "torch"],
)
def test_cudnn_computes_in_fp16_only_if_that_is_asked_for(make_net, precision, dtype, cudnn_calls):
    net = make_net(mixed_precision=precision).fit(X, y)
    assert set(cudnn_calls) == {dtype}
    expected = make_net(device="cpu").fit(X, y).history[:, "train_loss"]
    np.testing.assert_allclose(net.history[:, "train_loss"], expected, atol=0.02)


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("seed", [None, 1])
def test_rematerialization_does_not_change_training_on_a_device(seed, engine):
    def make():
        return [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5, seed=seed)]

    net = classifier(partial(build, make, "full"), engine=engine, **SGD).fit(X, y)
    expected = classifier(partial(build, make), engine=engine, **SGD).fit(X, y)
    assert_same_weights(net, expected, 1e-5)


def test_a_replay_writes_no_result_of_the_device_over_a_number_on_the_cpu():
    def step():
        return [(on_cpu * 2) * on_device.sum()], None

    on_cpu = torch.tensor(3.0)
    on_device = torch.ones(2, device=DEVICE)
    replay = assemble(record(step, [on_cpu, on_device])[2], None, None)
    (result,) = replay(torch.tensor(5.0), on_device)
    assert result.device.type == DEVICE
    assert result.item() == 20
