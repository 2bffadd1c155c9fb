"""Training under `keras.RematScope` against the same training without it."""

import pickle
import random
import weakref
from functools import partial

from skorch_keras_accel import KerasClassifier, vectorized
from skorch_keras_accel._compat import keras_calls

import keras
import numpy as np
import pytest
import torch
from architectures import around, as_layer
from engines import X, both_engines, y
from helpers import assert_same_weights, classifier
from keras import layers, ops
from sklearn.model_selection import cross_validate
from torch.utils.checkpoint import checkpoint

pytestmark = pytest.mark.filterwarnings("ignore:Layer .* mask")  # Keras warns when a mask ends.
PADDED = X * (np.arange(6) // 2 <= y[:, None])


class Block(layers.Layer):
    """Its `call` takes no `training`, so the inner layers get that from Keras's call context."""

    def __init__(self, seed=None):
        super().__init__(name="chosen")
        inner = [layers.Dense(8, "tanh"), layers.BatchNormalization(momentum=0.5)]
        self.inner = keras.Sequential([*inner, layers.Dropout(0.4, seed=seed), layers.Dense(6)])

    def build(self, shape):
        self.inner.build(shape)
        self.rows = self.add_weight(shape=(), initializer="zeros", trainable=False)

    def call(self, x):
        self.rows.assign_add(x.shape[0])
        self.add_loss(0.1 * ops.mean(x * x))
        return ops.tanh(x + self.inner(x))


class Twice(layers.Layer):
    """Calls its layers twice, the first time with the statistics that the second then moves."""

    def __init__(self):
        super().__init__()
        self.norm = layers.BatchNormalization(momentum=0.5)
        self.drop = layers.Dropout(0.3, seed=2)

    def build(self, shape):
        self.norm.build(shape)

    def call(self, x, training=None):
        x = self.drop(self.norm(x, training=False), training=training)
        return self.drop(self.norm(ops.tanh(x), training=training), training=training)


class MaskedAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.2, seed=1)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return self.attention(x, x)


class TorchNorm(layers.Layer):
    def __init__(self):
        super().__init__()
        self.norm = torch.nn.BatchNorm1d(6)

    def compute_output_shape(self, shape):
        return shape

    def call(self, x):
        return self.norm(x)


def with_generator_in_a_closure():
    generator = keras.random.SeedGenerator(1)
    return [layers.Dense(6, lambda x: x * keras.random.uniform(x.shape, seed=generator))]


def steps(*further):
    return [layers.Reshape((3, 2)), layers.Masking(), layers.Dense(2), *further, layers.Flatten()]


def dense_and(make):
    return lambda: [layers.Dense(6), make()]


TRACED = {
    "seeded": dense_and(lambda: Block(seed=1)),
    "unseeded": dense_and(Block),
    "shared": dense_and(Twice),
    "noise": dense_and(lambda: layers.GaussianDropout(0.3)),
    "torch noise": dense_and(as_layer(lambda x: x * torch.rand_like(x))),
    "activity": lambda: [layers.Dense(6, "tanh", activity_regularizer="l2"), layers.Dense(4)],
    "closure": with_generator_in_a_closure,
    "torch norm": dense_and(TorchNorm),
    "lstm": lambda: steps(layers.LSTM(3, dropout=0.3, seed=1)),
    "gru": lambda: steps(layers.GRU(3, dropout=0.3, recurrent_dropout=0.3)),
    "attention": lambda: steps(MaskedAttention()),
}
EAGER = {
    "spectral": lambda: [layers.SpectralNormalization(layers.Dense(6, "tanh"))],
    "global seed": dense_and(as_layer(lambda x: x * keras.random.uniform(x.shape))),
    "numpy": dense_and(as_layer(lambda x: ops.tanh(x * np.random.rand() + random.random()))),
}


def build(input_shape, n_outputs, make, mode):
    with keras.RematScope(mode, output_size_threshold=10, layer_names=["chosen"]):
        return keras.Sequential([keras.Input(input_shape), *make(), layers.Dense(n_outputs)])


def net_with(make, mode, **params):
    return classifier(partial(build, make=make, mode=mode), optimizer="sgd", lr=0.1, **params)


def assert_same_training(make, mode, engine):
    net = net_with(make, mode, engine=engine).fit(PADDED, y)
    expected = net_with(make, None, engine=engine).fit(PADDED, y)
    assert_same_weights(net, expected, 1e-6)
    losses = net.history[:, "train_loss"]
    np.testing.assert_allclose(losses, expected.history[:, "train_loss"], atol=1e-6)
    return net


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("name", TRACED)
def test_rematerialization_does_not_change_training(name, engine):
    assert assert_same_training(TRACED[name], "full", engine).engine_ == engine


@pytest.mark.parametrize("name", EAGER)
def test_rematerialization_does_not_change_a_step_that_cannot_be_traced(name):
    assert_same_training(EAGER[name], "full", "eager")


@pytest.mark.parametrize("engine", ["eager", "traced"])
@pytest.mark.parametrize("name", ["seeded", "unseeded", "closure"])
@pytest.mark.parametrize("mode", ["activations", "larger_than", "list_of_layers"])
def test_no_mode_changes_training(mode, name, engine):
    net = assert_same_training(TRACED[name], mode, engine)
    expected = net_with(TRACED[name], None).fit(PADDED, y)
    np.testing.assert_allclose(net.predict_proba(X), expected.predict_proba(X), atol=1e-4)


def with_state():
    return [layers.Dense(8), layers.BatchNormalization(), layers.Dropout(0.5, seed=1)]


def test_a_pickle_of_a_rematerialized_net_trains_on():
    net = net_with(with_state, "full").fit(X, y)
    assert_same_weights(pickle.loads(pickle.dumps(net)).partial_fit(X, y), net.partial_fit(X, y))


def test_a_nets_own_backward_pass_is_not_changed():
    class Own(KerasClassifier):
        def train_step_single(self, batch):
            self._set_training(True)
            y_pred = self.infer(batch[0])
            loss = self.get_loss(y_pred, batch[1], training=True)
            loss.backward()
            return {"loss": loss, "y_pred": y_pred}

    nets = [Own(**net_with(with_state, mode).get_params(deep=False)) for mode in ("full", None)]
    assert_same_weights(*(net.fit(X, y) for net in nets), 1e-6)


def test_rematerialized_nets_are_stacked():
    def fits(mode):
        net = net_with(TRACED["unseeded"], mode, max_epochs=5)
        return cross_validate(net, X, y, cv=4, return_estimator=True)["estimator"]

    with vectorized(progress=False):
        together = fits("full")
    for net, expected in zip(together, fits(None), strict=True):
        assert net.engine_ == "stacked", net.engine_reason_
        assert_same_weights(net, expected, 2e-5)


def test_a_compiled_step_repeats_its_draws():
    options = {"compile": True, "compile__backend": "aot_eager"}
    net = net_with(TRACED["unseeded"], "full", **options).fit(X[:40], y[:40])
    expected = net_with(TRACED["unseeded"], None, **options).fit(X[:40], y[:40])
    assert_same_weights(net, expected, 1e-5)


class OwnStep(keras.Sequential):
    def train_step(self, data):
        self.zero_grad()
        loss = self.compute_loss(*data, self(data[0], training=True))
        loss.backward()
        weights = self.trainable_weights
        with torch.no_grad():
            self.optimizer.apply([weight.value.grad for weight in weights], weights)
        return {"loss": loss}


def test_a_models_own_step_is_not_changed():
    def fit(mode):
        def build():
            with keras.RematScope(mode):
                return OwnStep([keras.Input((6,)), Block(seed=1), layers.Dense(3, "softmax")])

        return classifier(build, optimizer="sgd", lr=0.1).fit(X, y)

    assert_same_weights(fit("full"), fit(None), 1e-6)


@pytest.mark.parametrize(("mode", "is_kept"), [(None, True), ("full", False)])
def test_inner_activations_are_freed_before_the_backward_pass(mode, is_kept):
    storages = []
    found = []

    def hidden(x):
        inner = x * 2
        storages.append(weakref.ref(inner.untyped_storage()))
        return inner.sin()

    def loss(y_true, y_pred):
        if y_pred.requires_grad:
            found.append(storages[-1]() is not None)
        return y_pred.square().mean(-1)

    net_with(dense_and(as_layer(hidden)), mode, engine="eager", criterion=loss).fit(X, y)
    assert set(found) == {is_kept}


def test_a_replay_repeats_the_dropout_of_torchs_own_checkpoint():
    def dropped(x):
        return torch.nn.functional.dropout(x, 0.5).tanh()

    layer = as_layer(lambda x: checkpoint(dropped, x, use_reentrant=False))
    assert both_engines(around(layer), engine="traced").engine_ == "traced"


def test_a_step_that_rewinds_the_generator_for_another_draw_is_not_traced():
    def noisy(x):
        with torch.random.fork_rng():
            noise = torch.rand_like(x)
        return x + noise * torch.randn_like(x)

    net = both_engines(around(as_layer(noisy)))
    assert net.engine_reason_ == "it sets torch's random generator back"


class TestPrivateAPI:
    def test_a_layer_remembers_its_scope_and_wraps_its_call(self):
        with keras.RematScope("full"):
            layer = layers.Identity()
        assert keras_calls.remat_mode(layer) == "full"
        assert keras_calls.remat_mode(layers.Identity()) is None
        vars(layer)[keras_calls.REMAT_METHOD] = lambda call, x: torch.neg
        assert layer(torch.ones(1)) == -1

    def test_assignments_go_through_one_method(self):
        variable = keras.Variable(1.0)
        assigned = []
        vars(variable)[keras_calls.ASSIGN_METHOD] = assigned.append
        variable.assign_add(2.0)
        assert assigned == [3]
        assert keras_calls.stored_value(variable) == 1

    def test_added_losses_are_in_one_list(self):
        layer = layers.Identity()
        layer.add_loss(torch.tensor(2.0))
        assert vars(layer)[keras_calls.ADDED_LOSSES] == [2]

    def test_a_snapshot_brings_back_a_scope_as_it_was(self):
        variable = keras.Variable(1.0)
        with keras.StatelessScope([(variable, 2.0)]):
            snapshot = keras_calls.thread_state()
            variable.assign(3.0)
        with keras_calls.in_thread_state(snapshot):
            assert variable.value == 2
        assert variable.value == 1

    def test_a_draw_without_a_seed_advances_the_global_seed(self):
        keras.random.normal(())
        (state,) = keras_calls.global_seed_variables()
        before = state.value.tolist()
        keras.random.normal(())
        assert state.value.tolist() != before
