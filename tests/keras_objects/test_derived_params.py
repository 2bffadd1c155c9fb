"""`set_params` follows what a subclass derives from its own parameters, and is all or nothing."""

from skorch_keras_accel import KerasRegressor

import keras
import numpy as np
import pytest
from skorch.callbacks import Callback, LRScheduler

X = np.random.default_rng(0).normal(size=(8, 2))
y = X[:, 0]


def build(sizes, regularizer=None):
    hidden = [keras.layers.Dense(size, kernel_regularizer=regularizer) for size in sizes]
    return keras.Sequential([keras.Input((2,)), *hidden, keras.layers.Dense(1)])


class Perceptron(KerasRegressor):
    def __init__(self, width=3, delta=1.0, decay=0.1, **kwargs):
        super().__init__(build, "huber", optimizer="adamw", max_epochs=1, verbose=0, **kwargs)
        self.width = width
        self.delta = delta
        self.decay = decay

    def get_params_for(self, prefix):
        own = {
            "module": {"sizes": [self.width], "regularizer": keras.regularizers.L2()},
            "criterion": {} if self.delta is None else {"delta": self.delta},
            "optimizer": {"weight_decay": self.decay},
        }
        return super().get_params_for(prefix) | own.get(prefix, {})


def test_each_derived_argument_changes_its_own_part():
    net = Perceptron().fit(X, y)
    net.set_params(width=3, delta=2.0, decay=0.5).partial_fit(X, y)
    # An error of 10 has the Huber loss delta * (10 - delta / 2).
    assert float(net.criterion_(np.zeros((1, 1)), np.full((1, 1), 10.0))) == 18.0
    assert net.module_.optimizer.weight_decay == 0.5
    assert net.module_.optimizer.iterations.numpy() == 2

    assert net.set_params(delta=None).partial_fit(X, y).criterion_ == "huber"
    assert len(net.history) == 3

    net.set_params(width=5).partial_fit(X, y)
    assert net.module_.layers[0].units == 5
    assert len(net.history) == 1


def test_a_refused_rate_leaves_the_other_parameters_as_they_were():
    net = Perceptron(callbacks=[LRScheduler("WarmRestartLR")]).fit(X, y)
    with pytest.raises(ValueError, match="lr would have no effect"):
        net.set_params(width=5, decay=0.5, optimizer__beta_1=0.5, lr=0.1)
    net.partial_fit(X, y)
    assert (net.width, net.decay, len(net.history)) == (3, 0.1, 2)
    assert (net.module_.optimizer.weight_decay, net.module_.optimizer.beta_1) == (0.1, 0.9)


def test_a_derived_argument_of_the_model_is_refused_in_a_fit():
    class Widen(Callback):
        def on_epoch_end(self, net, **kwargs):
            with pytest.raises(ValueError, match="in the middle of a fit"):
                net.set_params(batch_size=2, width=5)

    net = Perceptron(callbacks=[Widen()]).fit(X, y)
    assert (net.width, net.batch_size) == (3, 128)
