"""Benchmark "two-processes": a compute-bound fit on two one-thread processes against one."""

import argparse
import time

from skorch_keras_accel import KerasClassifier

import keras
import numpy as np
import torch
from joblib import Parallel, delayed

ROWS, BATCH_SIZE, EPOCHS = 32_768, 4096, 5


def build(input_shape, n_outputs):
    hidden = [keras.layers.Dense(1024, activation="relu") for _ in range(2)]
    head = keras.layers.Dense(n_outputs, activation="softmax")
    return keras.Sequential([keras.Input(input_shape), *hidden, head])


def fit(X, y, count, batch_size=BATCH_SIZE):
    """Return the seconds in epochs, the seconds around them, and the last loss."""
    params = {"batch_size": batch_size, "max_epochs": EPOCHS, "random_state": 0, "verbose": 0}
    torch.set_num_threads(1)
    start = time.perf_counter()
    net = KerasClassifier(build, num_processes=count, **params).fit(X, y)
    whole, training = time.perf_counter() - start, sum(net.history[:, "dur"])
    assert net.engine_ == "traced"
    return training, whole - training, net.history[-1, "train_loss"]


def apart(X, y):
    """What the machine allows: each half of the work in a process of its own, sharing nothing."""
    halves = (delayed(fit)(X[i::2], y[i::2], 1, BATCH_SIZE // 2) for i in range(2))
    return max(each[0] for each in Parallel(2)(halves)), np.nan, np.nan


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds

    X = np.random.default_rng(0).standard_normal((ROWS, 784), dtype="float32")
    y = X[:, :10].argmax(1)
    runs = np.array([[fit(X, y, 1), fit(X, y, 2), apart(X, y)] for _ in range(rounds)])
    medians = np.median(runs, axis=0)
    print(f"{'':16}{'training s':>12}{'speed-up':>10}{'start-up s':>12}{'last loss':>12}")
    names = "one process", "two processes", "two halves apart"
    for name, (training, rest, loss) in zip(names, medians, strict=True):
        print(f"{name:16}{training:12.1f}{medians[0, 0] / training:10.2f}{rest:12.1f}{loss:12.5f}")


if __name__ == "__main__":
    main()
