"""The contenders of `run.py`. Each trains with Adam at 0.001, and returns its `predict_proba`."""

import functools
import importlib.util
import itertools
import logging
import math
import os
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
from workloads import REAL_SIZE, WORKLOADS, keras_model, torch_model

LOSS, PATIENCE = "sparse_categorical_crossentropy", 1000
#: When each epoch of the current fit has ended.
epoch_ends = []


def fitted(work, X, y, device, seed, overridden=None, **params):
    """Return our net. `overridden` names a method that a subclass replaces by a call of ours."""
    from skorch_keras_accel import KerasClassifier

    def passing_on(self, *args, **kwargs):
        return getattr(KerasClassifier, overridden)(self, *args, **kwargs)

    cls = (
        type("Mine", (KerasClassifier,), {overridden: passing_on})
        if overridden
        else KerasClassifier
    )
    params.update(batch_size=work.batch_size, max_epochs=work.epochs, **_extras(work))
    build = partial(keras_model, work.kind)
    return cls(build, device=device, random_state=seed, verbose=0, **params).fit(X, y)


def ours(*args, **params):
    return fitted(*args, **params).predict_proba


def ours_exported(work, X, y, device, seed):
    """Only for the workloads that time predictions."""
    from skorch_keras_accel import to_onnx

    import onnxruntime

    if not work.predicts or device != "cpu":
        return None
    model = to_onnx(fitted(work, X, y, device, seed), X)
    session = onnxruntime.InferenceSession(model.SerializeToString())
    return lambda rows: session.run(["probabilities"], {"X": rows})[0]


def _extras(work):
    import keras

    class Clock(keras.callbacks.Callback):
        def on_epoch_end(self, epoch, logs=None):
            epoch_ends.append(time.perf_counter())

    if work.kind in REAL_SIZE:
        return {"callbacks": [Clock()]}
    stopping = keras.callbacks.EarlyStopping(patience=PATIENCE)
    return {"metrics": ["accuracy"], "callbacks": [stopping]} if work.validates else {}


def keras_fit(work, X, y, device, seed, **options):
    import keras

    keras.utils.set_random_seed(seed)
    model, extra = keras_model(work.kind, X.shape[1:]), _extras(work)
    model.compile("adam", LOSS, metrics=extra.pop("metrics", None), **options)
    split = 0.2 * work.validates
    model.fit(X, y, work.batch_size, work.epochs, verbose=0, validation_split=split, **extra)
    return partial(model.predict, batch_size=work.batch_size, verbose=0)


def scikeras(work, X, y, device, seed):
    from scikeras.wrappers import KerasClassifier

    net = KerasClassifier(
        partial(keras_model, work.kind, X.shape[1:]),
        **{"optimizer": "adam", "loss": LOSS, "validation_split": 0.2 * work.validates},
        **{"batch_size": work.batch_size, "epochs": work.epochs, **_extras(work)},
        **{"random_state": seed, "verbose": 0},
    )
    return net.fit(X, y).predict_proba


def skorch_mixin(work, X, y, device, seed):
    """On the torch model, since skorch's mixin does not train a Keras one correctly."""
    import skorch.hf
    import torch
    from accelerate import Accelerator

    class Net(skorch.hf.AccelerateMixin, skorch.NeuralNetClassifier):
        pass

    torch.manual_seed(seed)
    stopping = {"callbacks": [skorch.callbacks.EarlyStopping(patience=PATIENCE)]}
    net = Net(
        torch_model(work.kind, X.shape[1:]),
        **{"criterion": torch.nn.CrossEntropyLoss, "optimizer": torch.optim.Adam, "lr": 1e-3},
        **{"batch_size": work.batch_size, "max_epochs": work.epochs, "verbose": 0},
        **(stopping if work.validates else {"train_split": None}),
        iterator_train__shuffle=True,
        callbacks__print_log__sink=id,  # It would print in spite of verbose=0.
        accelerator=Accelerator(cpu=device == "cpu"),
    )
    return net.fit(X, y).predict_proba


def torch_loop(work, X, y, device, seed):
    import torch
    from torch.nn.functional import cross_entropy

    torch.manual_seed(seed)
    model = torch_model(work.kind, X.shape[1:]).to(device)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3, fused=True)
    X, y = torch.from_numpy(X).to(device), torch.from_numpy(y).to(device)
    cut, history = int(len(X) * (1 - 0.2 * work.validates)), []
    for _ in range(work.epochs):
        model.train()
        for rows in torch.randperm(cut, device=device).split(work.batch_size):
            optimizer.zero_grad()
            (loss := cross_entropy(model(X[rows]), y[rows])).backward()
            optimizer.step()
        loss.item()  # Waits for the device.
        epoch_ends.append(time.perf_counter())
        model.eval()
        if work.validates:
            with torch.no_grad():
                logits = model(X[cut:])
            hits = logits.argmax(1) == y[cut:]
            history.append((cross_entropy(logits, y[cut:]).item(), hits.float().mean().item()))
    return torch.no_grad()(lambda X: model(torch.from_numpy(X).to(device)).softmax(1).cpu().numpy())


def sklearn_mlp(work, X, y, device, seed):
    from sklearn.neural_network import MLPClassifier

    if work.kind not in ("mlp", "wide") or device != "cpu":
        return None
    net = MLPClassifier(
        [1024 if work.kind == "wide" else 64] * 2,
        **{"alpha": 0, "batch_size": min(work.batch_size, len(X)), "max_iter": work.epochs},
        **{"early_stopping": work.validates, "validation_fraction": 0.2},
        **{"n_iter_no_change": PATIENCE, "random_state": seed},
    )
    return net.fit(X, y).predict_proba


def products(work, X, y, device, seed):
    """Not a way to train: only the matrix products of an MLP's forward and backward passes."""
    import torch

    if work.kind not in ("mlp", "wide") or work.validates or work.predicts:
        return None
    widths = [X.shape[1], *[1024 if work.kind == "wide" else 64] * 2, 10]
    kernels = [torch.rand(shape, device=device) for shape in itertools.pairwise(widths)]
    values = [torch.rand(work.batch_size, width, device=device) for width in widths]
    pairs = [(values[i], kernel) for i, kernel in enumerate(kernels)]
    pairs += [(values[i].T, values[i + 1]) for i in range(len(kernels))]
    pairs += [(values[i + 1], kernel.T) for i, kernel in enumerate(kernels) if i]
    for _ in range(work.epochs * math.ceil(len(X) / work.batch_size)):
        results = [torch.mm(*pair) for pair in pairs]
    results[-1].cpu()  # Waits for the device.
    return lambda X: None


@dataclass(frozen=True)
class Peer:
    fit: Callable
    #: What it imports, before any clock runs.
    modules: tuple[str, ...] = ("keras",)
    backend: str = "torch"
    takes_real_size: bool = False

    @property
    def is_installed(self):
        names = (name.partition(".")[0] for name in (*self.modules, self.backend))
        return all(map(importlib.util.find_spec, names))


OURS = ("skorch_keras_accel.classifier",)
PEERS = {
    "keras": Peer(keras_fit, takes_real_size=True),
    "ours": Peer(ours, OURS, takes_real_size=True),
    "ours-compile": Peer(partial(ours, compile=True), OURS, takes_real_size=True),
    "ours-onnx": Peer(ours_exported, (*OURS, "onnxruntime", "onnxscript")),
    **{
        f"own-{method}": Peer(partial(ours, overridden=method), OURS, takes_real_size=True)
        for method in ("on_batch_end", "get_loss", "train_step_single")
    },
    "keras-jit": Peer(partial(keras_fit, jit_compile=True)),
    "jax": Peer(keras_fit, backend="jax", takes_real_size=True),
    "jax-steps": Peer(partial(keras_fit, steps_per_execution=32), backend="jax"),
    "scikeras": Peer(scikeras, ("scikeras.wrappers",)),
    "skorch": Peer(skorch_mixin, ("skorch.hf", "accelerate")),
    "torch-loop": Peer(torch_loop, ("torch",), takes_real_size=True),
    "sklearn": Peer(sklearn_mlp, ("sklearn.neural_network",)),
    "products": Peer(products, ("torch",)),
}


def set_up(name, device):
    """Make this process that of one peer."""
    os.environ.update(KERAS_BACKEND=PEERS[name].backend, KERAS_TORCH_DEVICE=device)
    os.environ["JAX_PLATFORMS"] = device.partition(":")[0]
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    for module in PEERS[name].modules:
        importlib.import_module(module)


@functools.cache
def _data(workload):
    return WORKLOADS[workload].data()


def measure(name, workload, device, seed):
    """Return the seconds of a workload and the training accuracy, or None if it does not apply."""
    work, (X, y) = WORKLOADS[workload], _data(workload)
    if work.kind in REAL_SIZE and not PEERS[name].takes_real_size:
        return None
    epoch_ends.clear()
    start = time.perf_counter()
    if (predict := PEERS[name].fit(work, X, y, device, seed)) is None:
        return None
    if device != "cpu":
        predict(X[:1])  # Waits for the device.
    seconds = time.perf_counter() - start
    if work.kind in REAL_SIZE:
        seconds = float(np.median(np.diff(epoch_ends)))
    if work.predicts:
        calls, rows = work.predicts[0], X[np.arange(work.predicts[1]) % len(X)]
        start = time.perf_counter()
        for _ in range(calls):
            predict(rows)
        seconds = time.perf_counter() - start
    found = predict(X)
    return seconds, math.nan if found is None else float((found.argmax(1) == y).mean())
