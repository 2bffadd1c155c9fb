"""The nets behind the files in format_v1/. Those files name this module: do not change it.

`write()` made the files. Never run it again: a new format gets a new module and directory.
"""

import json
import pickle
from pathlib import Path

from skorch_keras_accel import AccelerateMixin, KerasClassifier, KerasRegressor, KerasTransformer
from skorch_keras_accel.callbacks import EMA

import keras
import numpy as np
import torch
from keras import layers
from skorch import NeuralNetClassifier
from skorch.callbacks import LRScheduler

DIRECTORY = Path(__file__).with_name("format_v1")
X = np.sin(np.arange(72, dtype="float32")).reshape(24, 3)
y = np.arange(24) % 3


class Scale(layers.Layer):
    def __init__(self, factor, **kwargs):
        super().__init__(**kwargs)
        self.factor = factor

    def call(self, x):
        return x * self.factor


class Line(keras.Model):
    def __init__(self, units):
        super().__init__()
        self.dense = layers.Dense(units)

    def call(self, x):
        return self.dense(x)


class TorchNet(AccelerateMixin, NeuralNetClassifier):
    pass


def build(input_shape, n_outputs):
    middle = [layers.Dense(2, use_bias=False, name="code"), layers.BatchNormalization(), Scale(0.5)]
    return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(n_outputs)])


def with_lambda(n_features_in):
    square = layers.Lambda(lambda x: keras.ops.square(x))
    return keras.Sequential([layers.Dense(2, name="code"), square, layers.Dense(n_features_in)])


def nets():
    """Return unfitted nets by name, each with its y and the method that it predicts with."""
    common = {"max_epochs": 2, "batch_size": 8, "lr": 0.05, "verbose": 0, "device": "cpu"}
    # Unshuffled, so that the next epochs do not depend on any library's random numbers.
    common["iterator_train__shuffle"] = False
    schedule = {"policy": "StepLR", "step_size": 2, "step_every": "batch", "gamma": 0.9}
    callbacks = [EMA(0.5), LRScheduler(**schedule), keras.callbacks.EarlyStopping("loss", 0, 9)]
    classifier = KerasClassifier(build, callbacks=callbacks, metrics=["accuracy"], **common)
    regressor = KerasRegressor(Line(1), optimizer=torch.optim.Adam, **common)
    transformer = KerasTransformer(with_lambda, layer="code", mixed_precision="fp16", **common)
    linear = {"module__in_features": 3, "module__out_features": 3, "train_split": None}
    plain = TorchNet(torch.nn.Linear, criterion=torch.nn.CrossEntropyLoss, **linear, **common)
    return {
        "classifier": (classifier, np.array(["a", "b", "c"])[y], "predict_proba"),
        "regressor": (regressor, X.sum(1), "predict"),
        "transformer": (transformer, None, "transform"),
        "torch": (plain.set_params(callbacks=[LRScheduler(**schedule)]), y, "predict_proba"),
    }


def write():
    expected = {}
    for name, (net, target, method) in nets().items():
        net.fit(X, target).save_state(DIRECTORY / f"{name}.safetensors")
        (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(net, protocol=5))
        stored = getattr(net, method)(X[:3]).tolist()
        expected[name] = [stored, getattr(net.partial_fit(X, target), method)(X[:3]).tolist()]
    (DIRECTORY / "expected.json").write_text(json.dumps(expected))
