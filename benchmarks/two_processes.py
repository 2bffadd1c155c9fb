"""Benchmark "two-processes": a compute-bound fit on two one-thread processes against one."""

import argparse
import statistics
import time

from skorch_keras_accel import KerasClassifier

import keras
import numpy as np
import torch

ROWS, BATCH_SIZE, EPOCHS = 32_768, 4096, 5


def build(input_shape, n_outputs):
    hidden = [keras.layers.Dense(1024, activation="relu") for _ in range(2)]
    head = keras.layers.Dense(n_outputs, activation="softmax")
    return keras.Sequential([keras.Input(input_shape), *hidden, head])


def fit(X, y, count):
    """Return the seconds in epochs, the seconds around them, and the last loss."""
    params = {"batch_size": BATCH_SIZE, "max_epochs": EPOCHS, "random_state": 0, "verbose": 0}
    start = time.perf_counter()
    net = KerasClassifier(build, num_processes=count, **params).fit(X, y)
    whole, training = time.perf_counter() - start, sum(net.history[:, "dur"])
    assert net.engine_ == "traced"
    return training, whole - training, net.history[-1, "train_loss"]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds

    torch.set_num_threads(1)
    X = np.random.default_rng(0).standard_normal((ROWS, 784), dtype="float32")
    y = X[:, :10].argmax(1)
    runs = [[fit(X, y, count) for count in (1, 2)] for _ in range(rounds)]
    medians = [
        list(map(statistics.median, zip(*each, strict=True))) for each in zip(*runs, strict=True)
    ]
    print(f"{'processes':10}{'training s':>12}{'speed-up':>10}{'start-up s':>12}{'last loss':>12}")
    for count, (training, rest, loss) in enumerate(medians, 1):
        print(
            f"{count:<10}{training:12.1f}{medians[0][0] / training:10.2f}{rest:12.1f}{loss:12.5f}"
        )


if __name__ == "__main__":
    main()
