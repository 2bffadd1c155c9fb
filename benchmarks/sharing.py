"""Peak memory of a search on a frozen base and of `from_keras`, and the size of a pickle.

This is a part of memory.py.
"""

import ctypes
import pickle
import tempfile
from pathlib import Path

from skorch_keras_accel import KerasClassifier

import keras
import numpy as np
from peaks import own_peak, watched
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import EarlyStopping

WIDTH = 2048
DEPTH = 64
LAYER_MEGABYTES = 4 * WIDTH * (WIDTH + 1) / 1e6
X = np.random.default_rng(0).normal(size=(80, WIDTH)).astype("float32")
y = np.arange(80) % 2

#: The ways to give a net its base.
BASES = ("an argument", "part of the model", "built by the function")


def make_base(depth):
    hidden = [keras.layers.Dense(WIDTH, "tanh") for _ in range(depth)]
    return keras.Sequential([keras.Input((WIDTH,)), *hidden])


def with_head(base):
    return keras.Sequential([keras.Input((WIDTH,)), base, keras.layers.Dense(2, "softmax")])


def with_lora(base):
    for layer in base.layers:
        layer.enable_lora(4)
    return with_head(base)


def build_with_lora(depth):
    return with_lora(make_base(depth))


def lora_net(depth, base_is):
    stopping = EarlyStopping("train_loss", load_best=True)
    options = {"max_epochs": 1, "callbacks": [stopping], "device": "cpu", "verbose": 0}
    if base_is == "an argument":
        return KerasClassifier(with_lora, module__base=make_base(depth), **options)
    if base_is == "part of the model":
        return KerasClassifier(build_with_lora(depth), **options)
    return KerasClassifier(build_with_lora, module__depth=depth, **options)


def search(depth, base_is):
    """Return the peak of a search in MB, from the moment that it is called."""
    net = lora_net(depth, base_is)
    # When Keras builds a base, glibc keeps the initializers' scratch memory. The search has no
    # part in that.
    ctypes.CDLL(None).malloc_trim(0)
    rates = {"lr": [1e-4, 1e-3, 1e-2]}
    return own_peak(GridSearchCV(net, rates, cv=5, error_score="raise").fit, X, y)


def pickle_megabytes(depth):
    net = lora_net(depth, "an argument").fit(X, y)
    with tempfile.TemporaryFile() as file:
        pickle.dump(net, file)
        return file.tell() / 1e6


def save(depth, path, has_optimizer):
    model = with_head(make_base(depth))
    if has_optimizer:
        model.compile("adam", "sparse_categorical_crossentropy")
        model.optimizer.build(model.trainable_variables)
    model.save(path)


def load_and_predict(path):
    KerasClassifier.from_keras(path, device="cpu").predict(X)


def report(name, megabytes, size, of):
    print(f"{name}: {megabytes:.0f} MB, {megabytes / size:.2f} times {of} ({size:.0f} MB)")


def report_search(idle, *, depth=DEPTH, base_is=BASES[0]):
    """Print the peak of five folds for each of three learning rates, and a last fit on all rows."""
    peak, peaks = watched(search, depth, base_is)
    name = f"Search with LoRA, the base is {base_is}"
    report(name, peak - idle, depth * LAYER_MEGABYTES, of="the base")
    report("  with all that precedes it", max(peaks) - idle, depth * LAYER_MEGABYTES, of="the base")


def report_pickle(*, depth=DEPTH // 4):
    """Print the size of a fitted net that has the base as a parameter and in `module_`."""
    megabytes, _ = watched(pickle_megabytes, depth)
    report("Pickle", megabytes, depth * LAYER_MEGABYTES, of="the base")


def report_loading(idle, *, depth=DEPTH, has_optimizer=False):
    """Print the peak from the start of `from_keras` to the end of the first `predict`."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "model.keras")
        watched(save, depth, path, has_optimizer)
        _, peaks = watched(load_and_predict, path)
        name = "from_keras, with Adam's state" if has_optimizer else "from_keras"
        report(name, max(peaks) - idle, path.stat().st_size / 1e6, of="the file")


def report_all(idle, *, depth=DEPTH):
    """Print every figure. `idle` must be that of a process that has imported this module."""
    for base_is in BASES:
        report_search(idle, depth=depth, base_is=base_is)
    report_pickle(depth=max(1, depth // 4))
    report_loading(idle, depth=depth)
    report_loading(idle, depth=max(1, depth // 3), has_optimizer=True)
