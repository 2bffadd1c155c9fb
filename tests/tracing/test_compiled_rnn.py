"""A compiled step with cuDNN's recurrent operators, which here have stand-ins on the CPU."""

import skorch_keras_accel  # noqa: F401

import pretend_cudnn
import pytest
from architectures import around
from engines import X, y
from helpers import assert_same_weights, classifier
from keras import layers


class Recurrent(layers.Layer):
    def __init__(self, lstm):
        super().__init__()
        self.lstm = lstm

    def build(self, shape):
        self.parts = [self.add_weight(shape=size) for size in [(12, 2), (12, 3), (12,), (12,)]]

    def compute_output_shape(self, shape):
        return shape[0], 3

    def call(self, x):
        steps = x.reshape(-1, 4, 2).transpose(0, 1)
        zeros = x.new_zeros(1, len(x), 3)
        return self.lstm(steps, zeros, zeros, [part.value for part in self.parts])[0][-1]


@pytest.mark.parametrize("backend", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_a_step_with_cudnn_compiles(backend):
    def fit(lstm, **params):
        net = classifier(around(lambda: Recurrent(lstm)), optimizer="sgd", lr=0.5, **params)
        return net.fit(X[:40], y[:40])

    with pretend_cudnn.installed("CPU"):
        net = fit(pretend_cudnn.cudnn_lstm, compile=True, compile__backend=backend)
    assert net.engine_ == "traced"
    assert_same_weights(net, fit(pretend_cudnn.plain_lstm, engine="eager"), 1e-5)
