"""Models that override `compute_loss` or `train_step`, against Keras's `fit`."""

import pickle

from skorch_keras_accel import KerasNet, KerasTransformer

import keras
import numpy as np
import pytest
import torch
from architectures import gan, step
from helpers import QUIET, assert_same_weights, classification, classifier
from keras import layers, ops
from skorch.callbacks import EarlyStopping, GradientNormClipping

X, y = classification(40)
ORDERED = {**QUIET, "max_epochs": 4, "iterator_train__shuffle": False}


def keras_fit(model, *data):
    return model.fit(*data, batch_size=8, epochs=4, shuffle=False, verbose=0).history


class Confident(keras.Model):
    def __init__(self):
        super().__init__()
        self.dense, self.entropy = layers.Dense(3, "softmax"), keras.metrics.Mean(name="entropy")

    def call(self, x):
        return self.dense(x)

    def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None):
        entropy = -ops.mean(y_pred * ops.log(y_pred))
        self.entropy.update_state(entropy)
        return super().compute_loss(x, y, y_pred, sample_weight) + entropy


def test_compute_loss_is_used_and_traced():
    model = Confident()
    model(X)
    model.compile("adam", "sparse_categorical_crossentropy")
    net = classifier(model, **ORDERED).fit(X, y)
    history = keras_fit(model, X, y)
    assert net.engine_ == "traced"
    assert_same_weights(net, model, 1e-5)
    np.testing.assert_allclose(net.history[:, "train_entropy"], history["entropy"], atol=1e-5)
    with pytest.raises(ValueError, match="torch criterion"):
        classifier(model, criterion=torch.nn.NLLLoss).fit(X, y)


class VAE(keras.Model):
    def __init__(self):
        super().__init__()
        self.encoder = keras.Sequential([keras.Input((6,)), layers.Dense(4)], name="encoder")
        self.decoder = keras.Sequential([keras.Input((2,)), layers.Dense(6)], name="decoder")
        self.seeds = keras.random.SeedGenerator(1)
        self.total, self.kl = (keras.metrics.Mean(name=n) for n in ("total_loss", "kl_loss"))
        self.built = True

    def train_step(self, x):
        mean, log_var = ops.split(self.encoder(x), 2, axis=1)
        z = mean + ops.exp(log_var / 2) * keras.random.normal(mean.shape, seed=self.seeds)
        kl = ops.mean(mean**2 + ops.exp(log_var) - log_var - 1) / 2
        loss = ops.mean((self.decoder(z) - x) ** 2) + kl
        step(self, self.optimizer, loss, self)
        self.total.update_state(loss)
        self.kl.update_state(kl)
        return {"loss": self.total.result(), "kl_loss": self.kl.result()}


def test_a_vae_trains_through_its_own_step():
    model = VAE()
    model.compile("adam")
    net = KerasTransformer(model, layer="encoder", **ORDERED).fit(X)
    history = keras_fit(model, X)
    assert net.engine_reason_ == "VAE overrides train_step"
    assert_same_weights(net, model, 1e-6)
    for name in ("loss", "kl_loss"):
        np.testing.assert_allclose(net.history[:, f"train_{name}"], history[name], atol=1e-5)
    expected = model.encoder.predict(X, verbose=0)
    np.testing.assert_allclose(net.transform(X), expected, atol=1e-5)
    assert_same_weights(pickle.loads(pickle.dumps(net)).partial_fit(X), net.partial_fit(X))


@pytest.mark.parametrize("as_instance", [False, True])
def test_a_gan_trains_through_its_own_step(as_instance):
    model = gan()
    net = KerasNet(model if as_instance else gan, **ORDERED).fit(X)
    keras_fit(model, X)
    assert_same_weights(net, model, 1e-6)
    row = net.history[-1]
    assert row["train_loss"] == pytest.approx(row["train_d_loss"] + row["train_g_loss"])
    assert_same_weights(pickle.loads(pickle.dumps(net)).partial_fit(X), net.partial_fit(X))


class OwnClassifier(keras.Sequential):
    def train_step(self, data):
        x, y, weight = keras.utils.unpack_x_y_sample_weight(data)
        y_pred = self(x, training=True)
        loss = self.compute_loss(y=y, y_pred=y_pred, sample_weight=weight)
        step(self, self.optimizer, loss, self)
        return {**self.compute_metrics(x, y, y_pred), "loss": loss}


def test_a_classifiers_own_step_gets_encoded_labels_and_weights():
    def build(cls):
        return cls([keras.Input((6,)), layers.Dense(3)])

    data = X, np.array(list("abc"))[y], np.arange(40.0)
    params = {"metrics": ["accuracy"], "callbacks": [EarlyStopping()], "lr": 0.05}
    own, usual = (
        classifier(build, module__cls=c, **params).fit(*data)
        for c in (OwnClassifier, keras.Sequential)
    )
    assert_same_weights(own, usual, 1e-5)
    for key in ("train_loss", "train_accuracy", "valid_loss", "valid_acc"):
        np.testing.assert_allclose(own.history[:, key], usual.history[:, key], atol=1e-5)


@pytest.mark.parametrize(
    ("params", "named"),
    [
        ({"gradient_accumulation_steps": 2}, "gradient_accumulation_steps"),
        ({"mixed_precision": "fp16"}, "fp16"),
        ({"optimizer": torch.optim.Adam}, "torch optimizer"),
        ({"criterion": torch.nn.MSELoss}, "torch criterion"),
        ({"callbacks": [GradientNormClipping(1)]}, "GradientNormClipping"),
        ({"lr": 0.1}, "lr or optimizer"),
        ({"engine": "traced"}, "engine='traced'"),
        ({"compile": True}, "compile=True"),
    ],
)
def test_what_cannot_combine_with_an_own_step_is_refused_by_name(params, named):
    with pytest.raises(ValueError, match=named):
        KerasNet(gan, **params).fit(X)


def test_a_fit_argument_that_an_own_step_would_drop_is_refused():
    class Scaled(OwnClassifier):
        def call(self, x, scale=1.0, training=None):
            return super().call(x * scale, training=training)

    net = classifier(lambda: Scaled([keras.Input((6,)), layers.Dense(3)]))
    with pytest.raises(TypeError, match="'scale' cannot reach a model that has its own train_step"):
        net.fit(X, y, scale=2.0)
