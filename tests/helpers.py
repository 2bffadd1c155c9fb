"""Data, models and comparisons that several test files use."""

import gc
import os
import subprocess
import sys
import textwrap
import tracemalloc
from pathlib import Path

from skorch_keras_accel import AccelerateMixin, KerasClassifier, KerasRegressor

import keras
import numpy as np
import torch
from accelerate import Accelerator
from keras import layers
from skorch import NeuralNetClassifier
from skorch.callbacks import Callback

OLD_KERAS = keras.__version__.startswith("3.15.")


def peak_memory(function):
    """Return the most bytes that NumPy's arrays and Python's objects take during a call."""
    thresholds = gc.get_threshold()
    gc.set_threshold(0)  # What only the garbage collector would free counts too.
    if torch.__version__ < "2.12":  # A cycle in its `tree_flatten` leaves batches to the collector.
        gc.freeze()
        gc.collect()
        gc.set_threshold(20, 1, 1)
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
        gc.set_threshold(*thresholds)
        gc.unfreeze()


def classification(n=64, features=6, classes=3, seed=0):
    rng = np.random.default_rng(seed)
    y = rng.permutation(np.arange(n) % classes)
    X = rng.normal(size=(n, features)) + 2.5 * np.eye(features)[y % features]
    return X.astype("float32"), y


def regression(n=64, features=6, seed=0):
    rng = np.random.default_rng(seed)
    X = rng.normal(size=(n, features)).astype("float32")
    return X, X @ rng.normal(size=features).astype("float32")


def mlp(input_shape, n_outputs, hidden=8, head="softmax", dropout=0.0, norm=False):
    return keras.Sequential(
        [
            keras.Input(input_shape),
            layers.Dense(hidden, activation="tanh", name="hidden"),
            *([layers.BatchNormalization()] if norm else []),
            *([layers.Dropout(dropout, name="drop")] if dropout else []),
            layers.Dense(n_outputs, activation=head, name="head"),
        ]
    )


def linear_mlp(input_shape, n_outputs, hidden=8):
    return mlp(input_shape, n_outputs, hidden, head=None)


QUIET = {"max_epochs": 2, "batch_size": 8, "random_state": 0, "verbose": 0}


def classifier(module=mlp, **params):
    return KerasClassifier(module, **{**QUIET, **params})


def regressor(module=linear_mlp, **params):
    return KerasRegressor(module, **{**QUIET, **params})


class TorchNet(AccelerateMixin, NeuralNetClassifier):
    pass


class TorchMLP(torch.nn.Module):
    def __init__(self, hidden=8, dropout=0.0):
        super().__init__()
        self.first, self.last = torch.nn.Linear(6, hidden), torch.nn.Linear(hidden, 3)
        self.drop = torch.nn.Dropout(dropout)

    def forward(self, x):
        return self.last(self.drop(self.first(x).tanh()))


class TwoOfEach(TorchNet):
    def initialize_module(self):
        self.module_, self.second_ = TorchMLP(), TorchMLP()

    def initialize_criterion(self):
        self.criterion_, self.size_ = torch.nn.CrossEntropyLoss(), torch.nn.MSELoss()

    def initialize_optimizer(self):
        self.optimizer_ = torch.optim.SGD(self.module_.parameters(), 0.1)
        self.other_ = torch.optim.Adam(self.second_.parameters(), 0.01)

    def infer(self, x):
        return super().infer(x) + self.second_(x.to(next(self.second_.parameters()).device))

    def get_loss(self, y_pred, y_true, **_):
        return self.criterion_(y_pred, y_true.to(y_pred.device)) + self.size_(
            y_pred, 0 * y_pred.detach()
        )


def torch_net(cls=TorchNet, module=TorchMLP, **params):
    defaults = {"criterion": torch.nn.CrossEntropyLoss, "train_split": None, "lr": 0.1}
    return cls(module, **{**QUIET, **defaults, **params})


def with_scaler(init_scale=1024.0, **options):
    """Return an Accelerator with a real GradScaler, which it only creates itself on a GPU."""
    accelerator = Accelerator(**options)
    accelerator.scaler = torch.amp.GradScaler(accelerator.device.type, init_scale=init_scale)
    accelerator.native_amp = True
    return accelerator


class On(Callback):
    """Calls `function(net, **kwargs)` on one hook."""

    def __init__(self, hook, function):
        self.hook, self.function = hook, function

    def initialize(self):
        vars(self)[self.hook] = self.function
        return self

    def _get_param_names(self):
        return ["hook", "function"]


def weights(thing):
    module = getattr(thing, "module_", thing)
    if isinstance(module, keras.Model):
        return module.get_weights()
    return [value.detach().cpu().numpy().copy() for value in module.state_dict().values()]


def assert_same_weights(first, second, atol=0.0):
    first, second = (each if isinstance(each, list) else weights(each) for each in (first, second))
    assert len(first) == len(second) > 0
    for ours, theirs in zip(first, second, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=0, atol=atol, equal_nan=False)


def distance(first, second):
    first, second = (each if isinstance(each, list) else weights(each) for each in (first, second))
    return max(np.abs(a - b).max() for a, b in zip(first, second, strict=True))


def environment(**variables):
    """Return a child's environment: no Keras backend chosen, and these helpers importable."""
    inherited = {name: value for name, value in os.environ.items() if name != "KERAS_BACKEND"}
    tests = Path(__file__).parent
    path = os.pathsep.join([str(tests), str(tests.parent)])
    return {**inherited, "PYTHONPATH": path, **variables}


def run_python(code, *args, **variables):
    command = [sys.executable, "-c", textwrap.dedent(code), *map(str, args)]
    result = subprocess.run(
        command, env=environment(**variables), capture_output=True, text=True, timeout=300
    )
    assert result.returncode == 0, result.stderr
    return result.stdout
