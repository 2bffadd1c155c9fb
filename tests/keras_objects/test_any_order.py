"""A fitted net that is changed, copied and stored in any order trains as plain Keras does."""

import copy
import pickle
import tempfile
from pathlib import Path

from skorch_keras_accel import KerasRegressor

import keras
import numpy as np
from helpers import assert_same_weights, regression
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule
from keras import layers
from sklearn.base import clone

X, y = regression(16)
RATES = st.sampled_from([0.001, 0.01, 0.03])
LOSSES = st.sampled_from(["mse", "mae", "huber"])
OPTIMIZERS = st.sampled_from(["sgd", "adam"])
METRICS = st.sampled_from(["mae", "mse"])
LAYERS = st.sampled_from([0, 1])
SEEDS = st.integers(0, 3)


def dense(units, seed, activation=None):
    return layers.Dense(units, activation, kernel_initializer=keras.initializers.HeNormal(seed))


def build():
    return keras.Sequential([keras.Input((6,)), dense(4, 10, "tanh"), dense(1, 11)])


def new_optimizer(name, rate):
    optimizer = keras.optimizers.get(name)
    optimizer.learning_rate = rate
    return optimizer


class PlainKeras:
    """A model with the loss, metrics and optimizer that the latest instructions have named."""

    def __init__(self):
        self.model, self.loss, self.metrics = build(), "mse", []
        self.use(new_optimizer("adam", 0.01))

    def use(self, optimizer):
        self.optimizer = optimizer
        optimizer.build(self.model.weights)

    def replace_head(self, seed):
        self.model.pop()
        self.model.add(dense(1, seed))
        old = self.optimizer
        self.use(type(old).from_config(old.get_config()))
        for new, kept in zip(self.optimizer.variables, old.variables, strict=True):
            if not new.path.endswith(("momentum", "velocity")) or new.shape[-1] == 4:
                new.assign(kept)  # Only the state of the head starts again.

    def fit(self):
        self.model.compile(self.optimizer, self.loss, metrics=self.metrics)
        return self.model.fit(X, y, batch_size=1, shuffle=False, verbose=0).history


class AnyOrder(RuleBasedStateMachine):
    @initialize(engine=st.sampled_from(["auto", "eager"]))
    def fit(self, engine):
        options = {"batch_size": 1, "max_epochs": 1, "iterator_train__shuffle": False}
        self.net = KerasRegressor(build, lr=0.01, engine=engine, verbose=0, **options).fit(X, y)
        self.plain = PlainKeras()
        self.plain.fit()

    def models(self):
        return self.net.module_, self.plain.model

    @rule(rate=RATES)
    def set_rate(self, rate):
        self.net.set_params(lr=rate)
        self.plain.optimizer.learning_rate = rate

    @rule(loss=LOSSES)
    def set_criterion(self, loss):
        self.net.set_params(criterion=loss)
        self.plain.loss = loss

    @rule(metric=METRICS)
    def set_metrics(self, metric):
        self.net.set_params(metrics=[metric])
        self.plain.metrics = [metric]

    @rule(name=OPTIMIZERS, rate=RATES)
    def set_optimizer(self, name, rate):
        self.net.set_params(optimizer=keras.optimizers.get(name), lr=rate)
        self.plain.use(new_optimizer(name, rate))

    @rule(name=OPTIMIZERS, rate=RATES, loss=st.none() | LOSSES, metric=st.none() | METRICS)
    def compile(self, name, rate, loss, metric):
        self.net.module_.compile(new_optimizer(name, rate), loss, metrics=metric and [metric])
        self.plain.use(new_optimizer(name, rate))
        self.plain.loss = loss or self.plain.loss
        self.plain.metrics = [metric] if metric else self.plain.metrics

    @rule(frozen=st.none() | LAYERS)
    def freeze(self, frozen):
        for model in self.models():
            for position, layer in enumerate(model.layers):
                layer.trainable = position != frozen

    @rule(seed=SEEDS)
    def replace_head(self, seed):
        self.net.module_.pop()
        self.net.module_.add(dense(1, seed))
        self.plain.replace_head(seed)

    @rule(position=LAYERS, seed=SEEDS)
    def set_weights(self, position, seed):
        for model in self.models():
            rng, layer = np.random.default_rng(seed), model.layers[position]
            layer.set_weights([rng.normal(size=weight.shape) for weight in layer.weights])

    @rule()
    def deepcopy(self):
        self.net = copy.deepcopy(self.net)

    @rule()
    def pickle(self):
        self.net = pickle.loads(pickle.dumps(self.net))

    @rule(into_clone=st.booleans())
    def save_and_load(self, into_clone):
        with tempfile.TemporaryDirectory() as folder:
            self.net.save_state(Path(folder, "state"))
            self.net = (clone(self.net) if into_clone else self.net).load_state(
                Path(folder, "state")
            )

    @rule()
    def partial_fit(self):
        epoch = self.net.partial_fit(X, y).history[-1]
        for name, values in self.plain.fit().items():
            np.testing.assert_allclose(epoch[f"train_{name}"], values[-1], rtol=1e-3)

    @invariant()
    def predicts_alike(self):
        assert_same_weights(*self.models(), atol=1e-4)
        expected = self.plain.model(X).detach().numpy()[:, 0]
        np.testing.assert_allclose(self.net.predict(X), expected, atol=1e-3)

    def teardown(self):
        if hasattr(self, "net"):  # Whatever the last instructions were, they must take effect.
            self.partial_fit()
            self.predicts_alike()


TestAnyOrder = AnyOrder.TestCase
TestAnyOrder.settings = settings(max_examples=60, stateful_step_count=12)
