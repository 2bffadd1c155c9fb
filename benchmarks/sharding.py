"""Peak memory of a sharded fit with a checkpoint, from the start of `fit` to the end of `predict`.

This is a part of memory.py. The processes are the caller, its workers and their fork server.
"""

import tempfile
from pathlib import Path

from skorch_keras_accel import KerasClassifier
from skorch_keras_accel.callbacks import ResumeCheckpoint

import keras
import numpy as np
from peaks import watched

WIDTH = 2048
DEPTH = 64
LEARNING_RATES = {"sgd": 1e-3, "adam": 1e-6}
X = np.random.default_rng(0).normal(size=(64, WIDTH)).astype("float32")
y = np.arange(64) % 10


def build(depth, weights_file=None):
    hidden = [keras.layers.Dense(WIDTH, "tanh") for _ in range(depth)]
    head = keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((WIDTH,)), *hidden, head])
    if weights_file is not None:
        model.load_weights(weights_file)
    return model


def save_weights(path):
    keras.utils.set_random_seed(1)
    build(DEPTH).save_weights(path)


def fit_and_predict(optimizer, n_processes, depth, weights_file):
    """Return the size of the weights in MB, and the predictions of a fitted net."""
    with tempfile.TemporaryDirectory() as folder:
        net = KerasClassifier(
            build,
            module__depth=depth,
            module__weights_file=weights_file,
            optimizer=optimizer,
            lr=LEARNING_RATES[optimizer],
            batch_size=32,
            max_epochs=2,
            random_state=0,
            device="cpu",
            verbose=0,
        )
        if n_processes > 1:
            net.set_params(
                distribution="fsdp",
                num_processes=n_processes,
                callbacks=[ResumeCheckpoint(folder)],
            )
        probabilities = net.fit(X, y).predict_proba(X)
    return 4e-6 * net.module_.count_params(), probabilities


def report(optimizer, idle, *, n_processes=4, depth=DEPTH, weights_file=None):
    """Print the peaks of one sharded fit, and how far it is from the same fit in one process."""
    job = depth, weights_file
    (size, found), peaks = watched(fit_and_predict, optimizer, n_processes, *job)
    (_, expected), _ = watched(fit_and_predict, optimizer, 1, *job)

    highest = max(peaks) - idle
    source = "initializers" if weights_file is None else "a file"
    print(
        f"{size:.0f} MB from {source}, {optimizer}, {n_processes} processes: {highest:.0f} MB "
        f"({highest / size:.2f} of the weights), the caller {peaks[0] - idle:.0f} MB; predictions "
        f"at most {np.abs(found - expected).max():.1e} from one process's"
    )


def report_all(idle):
    with tempfile.TemporaryDirectory() as folder:
        weights_file = str(Path(folder, "model.weights.h5"))
        watched(save_weights, weights_file)
        for optimizer in LEARNING_RATES:
            report(optimizer, idle)
            report(optimizer, idle, weights_file=weights_file)
            report(optimizer, idle, n_processes=8, depth=2 * DEPTH)
