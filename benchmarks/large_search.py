"""A grid search and a bagging at real size: one net at a time, stacked, and on two workers."""

import argparse
import statistics
import time
from contextlib import nullcontext

from skorch_keras_accel import KerasClassifier, vectorized
from skorch_keras_accel._tracing import cache

import keras
from joblib.externals.loky import get_reusable_executor
from sklearn.datasets import make_classification
from sklearn.ensemble import BaggingClassifier
from sklearn.model_selection import GridSearchCV

X, y = make_classification(20_000, 40, n_informative=20, n_classes=5, random_state=0)
GRID = {"lr": [3e-4, 1e-3, 3e-3, 1e-2], "optimizer__weight_decay": [1e-3, 1e-2, 1e-1]}
#: Whether each way is stacked, and its `n_jobs`.
WAYS = {"plain": (False, None), "vectorized()": (True, None), "n_jobs=2": (False, 2)}


def build(input_shape, n_outputs):
    hidden = [keras.layers.Dense(128, "relu") for _ in range(3)]
    head = keras.layers.Dense(n_outputs, "softmax")
    return keras.Sequential([keras.Input(input_shape), *hidden, head])


def search(net, n_jobs):
    return GridSearchCV(net, GRID, cv=5, n_jobs=n_jobs, error_score="raise").fit(X, y).best_score_


def bagging(net, n_jobs):
    return BaggingClassifier(net, 16, n_jobs=n_jobs, random_state=0).fit(X, y).score(X, y)


def measure(job, device, stacked, n_jobs):
    """Return the seconds and the accuracy of a job, which pays for its own tracing and workers."""
    stopping = keras.callbacks.EarlyStopping(patience=1)
    net = KerasClassifier(build, callbacks=[stopping], device=device, random_state=0, verbose=0)
    cache.clear()
    start = time.perf_counter()
    with vectorized(progress=False) if stacked else nullcontext():
        accuracy = job(net, n_jobs)
    seconds = time.perf_counter() - start
    get_reusable_executor(reuse=True).shutdown()
    return seconds, accuracy


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="as torch names it, such as cuda")
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    for job in (search, bagging):
        results = {name: [] for name in WAYS}
        for _ in range(args.rounds):
            for name, way in WAYS.items():
                results[name].append(measure(job, args.device, *way))
        medians = {name: statistics.median(rows) for name, rows in results.items()}
        print(f"{job.__name__:14}{'median s':>10}{'speed-up':>10}{'accuracy':>10}")
        for name, (seconds, accuracy) in medians.items():
            ratio = medians["plain"][0] / seconds
            print(f"{name:14}{seconds:10.1f}{ratio:10.2f}{accuracy:10.4f}", flush=True)


if __name__ == "__main__":
    main()
