"""Benchmark "digits-search": a grid search of 41 fits against Keras's `fit` and against JAX."""

import argparse
import importlib.util
import multiprocessing
import time
from contextlib import nullcontext

from skorch_keras_accel import KerasClassifier, vectorized
from skorch_keras_accel._tracing import cache

import keras
import numpy as np
from joblib.externals.loky import get_reusable_executor
from sklearn.base import BaseEstimator, ClassifierMixin
from sklearn.datasets import load_digits
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import Pipeline
from sklearn.preprocessing import StandardScaler

BATCH_SIZE, EPOCHS, FOLDS = 32, 20, 5
WIDTHS, RATES = [32, 64], [3e-4, 1e-3, 3e-3, 1e-2]


def build(input_shape, n_outputs, hidden):
    return keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Dense(hidden, activation="relu"),
            keras.layers.Dense(hidden, activation="relu"),
            keras.layers.Dense(n_outputs, activation="softmax"),
        ]
    )


class PlainKeras(ClassifierMixin, BaseEstimator):
    """The least that lets GridSearchCV call Keras's own `fit`."""

    def __init__(self, hidden=None, lr=None, device="cpu"):
        self.hidden, self.lr, self.device = hidden, lr, device

    def fit(self, X, y):
        keras.utils.set_random_seed(0)
        self.classes_ = np.unique(y)
        with keras.device(self.device):
            self.model_ = build(X.shape[1:], len(self.classes_), self.hidden)
            self.model_.compile(keras.optimizers.Adam(self.lr), "sparse_categorical_crossentropy")
            self.model_.fit(X, y, batch_size=BATCH_SIZE, epochs=EPOCHS, verbose=0)
        return self

    def predict(self, X):
        with keras.device(self.device):
            return self.model_.predict(X, batch_size=BATCH_SIZE, verbose=0).argmax(1)


def search(device, ours, stacked=False, n_jobs=None, validates=False):
    """Return the seconds that the whole search takes, and its best cross-validated accuracy."""
    net = KerasClassifier(
        build, batch_size=BATCH_SIZE, max_epochs=EPOCHS, device=device, random_state=0, verbose=0
    )
    if validates:  # It is too patient to stop, so that the number of epochs stays the same.
        net.set_params(callbacks=[keras.callbacks.EarlyStopping(patience=EPOCHS)])
    pipe = Pipeline(
        [("scale", StandardScaler()), ("net", net if ours else PlainKeras(device=device))]
    )
    grid = {"net__module__hidden" if ours else "net__hidden": WIDTHS, "net__lr": RATES}
    X, y = load_digits(return_X_y=True)
    start = time.perf_counter()
    with vectorized(progress=False) if stacked else nullcontext():
        fitted = GridSearchCV(pipe, grid, cv=FOLDS, n_jobs=n_jobs, error_score="raise").fit(X, y)
    return time.perf_counter() - start, fitted.best_score_


def searches_in_jax():
    """Return the results of a first search, which compiles, and of a second one."""
    import jax_search

    return [jax_search.search(WIDTHS, RATES, FOLDS, BATCH_SIZE, EPOCHS) for _ in range(2)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="as torch names it, such as cuda")
    parser.add_argument("--quick", action="store_true", help="leave out Keras, JAX and n_jobs")
    device, quick = (args := parser.parse_args()).device, args.quick
    contenders = {
        "vectorized()": {"ours": True, "stacked": True},
        "vectorized(), validating": {"ours": True, "stacked": True, "validates": True},
        "Keras fit": {"ours": False},
        "KerasClassifier": {"ours": True},
        "KerasClassifier, n_jobs=2": {"ours": True, "n_jobs": 2},
        "Keras fit, n_jobs=2": {"ours": False, "n_jobs": 2},
    }
    if quick:
        contenders = {k: v for k, v in contenders.items() if v["ours"] and "n_jobs" not in v}
    results = {name: [] for name in contenders}
    # The shortest are the most exposed to a busy machine, so they run before each of the others.
    short, long = list(contenders)[:2], list(contenders)[2:]
    for other in long:
        for name in (*short, other):
            cache.clear()  # Each search pays for its own tracing.
            results[name].append(search(device, **contenders[name]))
        if "n_jobs" in contenders[other]:  # And for starting its workers.
            get_reusable_executor(reuse=True).shutdown()

    if importlib.util.find_spec("jax") is None:
        print('JAX is left out. Install it with pip install ".[peers]".')
    elif not quick:
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            first, second = pool.apply(searches_in_jax)
        results["JAX by hand, with compiling"] = [first]
        results["JAX by hand, once compiled"] = [second]

    reference = np.median(results["KerasClassifier" if quick else "Keras fit"], axis=0)[0]
    print(f"{'':30}{'median s':>10}{'speed-up':>10}{'accuracy':>10}  each run")
    for name, rows in results.items():
        seconds, accuracy = np.median(rows, axis=0)
        runs = " ".join(f"{row[0]:.1f}" for row in rows)
        print(f"{name:30}{seconds:10.1f}{reference / seconds:10.1f}{accuracy:10.4f}  {runs}")


if __name__ == "__main__":
    main()
