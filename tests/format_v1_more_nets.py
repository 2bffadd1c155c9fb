"""The nets behind the files in format_v1_more/. Those files name this module: do not change it.

They use the parts of format 1 that format_v1/ does not. `write()` made the files with commit
85a2afc. Never run it again.
"""

import contextlib
import json
import pickle
import tempfile
from pathlib import Path

from skorch_keras_accel import (
    AccelerateMixin,
    KerasClassifier,
    KerasNet,
    KerasRegressor,
)
from skorch_keras_accel.callbacks import EMA, ResumeCheckpoint

import keras
import numpy as np
import pandas as pd
import torch
from accelerate import Accelerator
from keras import layers
from sklearn.base import clone
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback, LRScheduler
from skorch.helper import predefined_split

DIRECTORY = Path(__file__).with_name("format_v1_more")
X = np.sin(np.arange(72, dtype="float32")).reshape(24, 3).round(3)
y = np.arange(24) % 3
VALUES = (np.arange(24, dtype="float32") - 12) / 8
FRAME = pd.DataFrame(X[:, :2], columns=["b", "a"])
TOKENS = np.arange(96).reshape(24, 4) % 5
# Unshuffled, so that the next epochs do not depend on any library's random numbers.
COMMON = {"max_epochs": 2, "batch_size": 8, "verbose": 0, "iterator_train__shuffle": False}


class TorchNet(AccelerateMixin, NeuralNetClassifier):
    pass


class KeepsBatch(Callback):
    def on_batch_end(self, net, batch, **kwargs):
        self.batch = batch


class Crash(Callback):
    """Ends the program before the third epoch of a fit, if it is armed."""

    _armed = False  # Private, which keeps it out of a checkpoint's name.

    def on_train_begin(self, net, **kwargs):
        self.epochs = 0

    def on_epoch_begin(self, net, **kwargs):
        self.epochs += 1
        if self._armed and self.epochs == 3:
            raise SystemExit

    def _get_param_names(self):
        return []


class Pair(keras.Model):
    """Trains each of its two layers with an optimizer of its own."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.first, self.second = layers.Dense(2), layers.Dense(1)

    def call(self, x):
        return self.second(self.first(x))

    def compile(self):
        super().compile(keras.optimizers.SGD(0.05, momentum=0.5))
        self.other = keras.optimizers.Adam(0.05)

    def train_step(self, data):
        self.zero_grad()
        loss = ((self(data[0]) - data[1]) ** 2).mean()
        loss.backward()
        with torch.no_grad():
            for optimizer, layer in ((self.optimizer, self.first), (self.other, self.second)):
                optimizer.apply([each.value.grad for each in layer.weights], layer.weights)
        return {"loss": loss}


def pair():
    model = Pair()
    model.compile()
    return model


def dense(input_shape, n_outputs, dtype=None):
    middle = [layers.Dense(2, dtype=dtype, name="body"), layers.Rescaling(1.0, name="scale")]
    last = layers.Dense(n_outputs, dtype=dtype)
    return keras.Sequential([keras.Input(input_shape, dtype=dtype), *middle, last])


def by_column():
    a, b = keras.Input((1,), name="a"), keras.Input((1,), name="b")
    return keras.Model([a, b], layers.Dense(1)(layers.Concatenate()([a, 2 * b])))


def masked():
    embedding = layers.Embedding(5, 2, mask_zero=True)
    return keras.Sequential([keras.Input((4,), dtype="int64"), embedding, layers.Dense(1)])


def two_heads():
    x = keras.Input((3,))
    model = keras.Model(x, [layers.Dense(1, name="value")(x), layers.Dense(3, name="kind")(x)])
    kind = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    schedule = keras.optimizers.schedules.ExponentialDecay(0.05, 2, 0.9)
    model.compile(keras.optimizers.Adam(schedule), ["mse", kind], loss_weights=[1.0, 0.5])
    return model


def fixed_model():
    model = dense((3,), 3)
    model.set_weights([np.full_like(each, 0.25) for each in model.get_weights()])
    return model


def torch_net(**params):
    linear = {"module__in_features": 3, "module__out_features": 3, "train_split": None}
    return TorchNet(torch.nn.Linear, criterion=torch.nn.CrossEntropyLoss, **linear, **params)


def _change_layers(net):
    net.module_.get_layer("scale").scale = 0.5
    net.module_.get_layer("body").trainable = False


def nets():
    """Return unfitted nets by name, each with its data and with what is done to it after a fit."""
    common = {**COMMON, "lr": 0.05}
    masking = {"gradient_accumulation_steps": 2, "criterion": "mse"}
    labels = np.eye(3, dtype=bool)[y] | (X > 0.5)
    return {
        "columns": (KerasRegressor(by_column, **common), (FRAME, VALUES), None),
        "float64": (KerasRegressor(dense, module__dtype="float64", **common), (X, VALUES), None),
        "masked": (KerasNet(masked, **masking, **common), (TOKENS, TOKENS / 5), None),
        "multilabel": (KerasClassifier(dense, metrics=["AUC"], **common), (X, labels), None),
        "heads": (KerasNet(two_heads, **COMMON), (X, {"value": VALUES, "kind": y}), None),
        "optimizers": (KerasRegressor(pair, **COMMON), (X, VALUES), None),
        "changed": (KerasClassifier(dense, **common), (X, y), _change_layers),
        "lbfgs": (
            torch_net(optimizer=torch.optim.LBFGS, optimizer__max_iter=2, **common),
            (X, y),
            None,
        ),
    }


def only_pickled():
    """Return fitted and unfitted nets by name, with what only a pickle keeps. They take X and y."""
    common = {**COMMON, "lr": 0.05}
    outdated = KerasClassifier(dense, **common).fit(X, y).set_params(optimizer="sgd")
    split = predefined_split(outdated.get_dataset(X[:6], y[:6]))
    accelerator = Accelerator(cpu=True, gradient_accumulation_steps=3)
    return {
        "outdated": outdated,
        "unfitted": KerasClassifier(fixed_model(), class_weight={0: 2}, **common),
        "split": KerasClassifier(dense, train_split=split, **common).fit(X, y),
        "batch": KerasClassifier(dense, callbacks=[KeepsBatch()], **common).fit(X, y),
        "accelerator": KerasClassifier(dense, accelerator=accelerator, **common).fit(X, y),
        "imported": KerasClassifier.from_keras(outdated.module_, classes=[2, 0, 1], **common),
    }


def resumable(directory):
    """Return functions by name, each of which fits for four epochs with a `ResumeCheckpoint`."""

    def options(*extra):
        callbacks = [ResumeCheckpoint(directory), Crash(), *extra]
        return {**COMMON, "lr": 0.05, "max_epochs": 4, "device": "cpu", "callbacks": callbacks}

    def keras_net():
        extra = EMA(0.5), keras.callbacks.EarlyStopping(patience=9)
        net = KerasClassifier(dense, random_state=0, metrics=["accuracy"], **options(*extra))
        return net.fit(X, np.array(["a", "b", "c"])[y], y + 1, X_val=X[:3], y_val=["a", "b", "c"])

    def instances():
        given = {"optimizer": keras.optimizers.SGD(momentum=0.5), "criterion": keras.losses.Huber()}
        return KerasRegressor(fixed_model, **given, **options()).fit(X, X)

    def table():
        return KerasRegressor(by_column, **options()).fit(FRAME, VALUES)

    def torch_module():
        return torch_net(**options(LRScheduler("StepLR", step_size=1, gamma=0.9))).fit(X, y)

    def trained_on():
        net = KerasClassifier(dense, **options()).load_state(DIRECTORY / "changed.safetensors")
        return net.partial_fit(X, y)

    return {each.__name__: each for each in (keras_net, instances, table, torch_module, trained_on)}


def outputs(net, inputs):
    """Return what a net predicts for the first rows, as one list of numbers."""
    found = net.forward(inputs[:3])
    return torch.cat([each.flatten() for each in keras.tree.flatten(found)]).tolist()


def write():
    keras.utils.set_random_seed(0)
    expected = {"both": {}, "pickle": {}, "resumed": {}}
    for name, (net, data, change) in nets().items():
        net = clone(net).fit(*data)
        if change is not None:
            change(net)
        net.save_state(DIRECTORY / f"{name}.safetensors")
        (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(net, protocol=5))
        expected["both"][name] = [outputs(net, data[0]), outputs(net.partial_fit(*data), data[0])]
    for name, net in only_pickled().items():
        (DIRECTORY / f"{name}.pickle").write_bytes(pickle.dumps(net, protocol=5))
        expected["pickle"][name] = outputs(net.partial_fit(X, y), X)
    for name, fit in resumable(DIRECTORY / "checkpoints").items():
        Crash._armed = True
        keras.utils.set_random_seed(1)
        with contextlib.suppress(SystemExit):
            fit()
        Crash._armed = False
        keras.utils.set_random_seed(1)
        with tempfile.TemporaryDirectory() as unbroken:
            net = resumable(unbroken)[name]()
        expected["resumed"][name] = outputs(net, FRAME if name == "table" else X)
    (DIRECTORY / "expected.json").write_text(json.dumps(expected))
