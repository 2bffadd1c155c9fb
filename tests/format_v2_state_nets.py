"""The nets behind the state files in format_v2_state/, which leave out frozen weights.

`write()` made the files. Never run it again: a new format gets a new module and directory.
"""

import json
from pathlib import Path

from skorch_keras_accel import KerasRegressor

import keras
import numpy as np
import torch
from format_v1_nets import TorchNet, X, y
from keras import layers
from skorch.callbacks import EarlyStopping

DIRECTORY = Path(__file__).with_name("format_v2_state")
#: These values are exact in binary, so every processor builds the same base.
BASE = ((np.arange(96) * 7 % 17 - 8) / 16).astype("float32").reshape(3, 32)


def build(input_shape):
    base = layers.Dense(32, "tanh", use_bias=False, trainable=False)
    model = keras.Sequential([keras.Input(input_shape), base, layers.Dense(1)])
    base.kernel.assign(BASE)
    return model


def module():
    base = torch.nn.Linear(3, 32, bias=False).requires_grad_(False)
    base.weight.copy_(torch.tensor(BASE.T))
    return torch.nn.Sequential(base, torch.nn.Tanh(), torch.nn.Linear(32, 3))


def nets():
    """Return unfitted nets by name, each with its y and the method that it predicts with."""
    common = {"max_epochs": 2, "batch_size": 8, "lr": 0.01, "verbose": 0, "device": "cpu"}
    # Unshuffled, so that the next epochs do not depend on any library's random numbers.
    common |= {"iterator_train__shuffle": False, "train_split": None}
    keeps_arrays = keras.callbacks.EarlyStopping("loss", patience=9, restore_best_weights=True)
    keeps_tensors = EarlyStopping("train_loss", load_best=True)
    regressor = KerasRegressor(build, callbacks=[keeps_arrays], **common)
    loss = torch.nn.CrossEntropyLoss
    plain = TorchNet(module, criterion=loss, callbacks=[keeps_tensors], **common)
    return {"regressor": (regressor, X.sum(1), "predict"), "torch": (plain, y, "predict_proba")}


def write():
    expected = {}
    for name, (net, target, method) in nets().items():
        net.fit(X, target).save_state(DIRECTORY / f"{name}.safetensors", trainable_only=True)
        stored = getattr(net, method)(X[:3]).tolist()
        expected[name] = [stored, getattr(net.partial_fit(X, target), method)(X[:3]).tolist()]
    (DIRECTORY / "expected.json").write_text(json.dumps(expected))
