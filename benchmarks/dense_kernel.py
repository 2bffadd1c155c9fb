"""Benchmark "dense-kernel": wide `Dense` layers with oneDNN's products against torch's own.

The kernel is switched on and off by hand, so the benchmark also runs on processors where the
package does not choose it. A speed-up above 1 is a gain from the kernel.
"""

import argparse
import time
from unittest import mock

from skorch_keras_accel import KerasClassifier
from skorch_keras_accel._keras.kernels import dense

import keras
import numpy as np
import torch

#: The width of the layers, the batch size, and the number of rows. The first case is the smallest
#: product that the kernel takes. Wider layers get fewer rows, so that no case takes long.
CASES = [(256, 64, 8192), (512, 256, 8192), (1024, 32, 512), (1024, 1024, 2048)]


def build(input_shape, n_outputs, name):
    hidden = [keras.layers.Dense(input_shape[0], activation="relu") for _ in range(2)]
    head = keras.layers.Dense(n_outputs, activation="softmax", name=name)
    return keras.Sequential([keras.Input(input_shape), *hidden, head])


def switched(*, use_kernel):
    return mock.patch.object(dense, "PREFERS_ONEDNN", use_kernel)


def warmed_net(X, y, batch_size, *, use_kernel):
    """Return a net that has recorded its training step and its prediction."""
    # Nets with one architecture share their recordings, so a layer's name tells the two apart.
    name = "with_kernel" if use_kernel else "without_kernel"
    params = {"batch_size": batch_size, "max_epochs": 1, "random_state": 0, "verbose": 0}
    net = KerasClassifier(build, module__name=name, **params)
    with switched(use_kernel=use_kernel):
        net.fit(X, y, epochs=2)
        net.predict_proba(X)
    return net


def seconds(net, X, y, *, use_kernel):
    """Return the seconds that one more epoch takes, and those of a prediction."""
    spy = mock.patch.object(dense, "onednn_linear", new=Counting(dense.onednn_linear))
    with switched(use_kernel=use_kernel), spy as products:
        start = time.perf_counter()
        net.partial_fit(X, y)
        fit_seconds = time.perf_counter() - start
        products_in_fit = products.n_calls

        start = time.perf_counter()
        net.predict_proba(X)
        predict_seconds = time.perf_counter() - start
        products_in_prediction = products.n_calls - products_in_fit

    assert (products_in_fit > 0) == use_kernel
    assert (products_in_prediction > 0) == use_kernel
    return fit_seconds, predict_seconds


class Counting:
    """Counts the calls of a function. Unlike a mock, it keeps no argument alive."""

    def __init__(self, function):
        self.function = function
        self.n_calls = 0

    def __call__(self, *args):
        self.n_calls += 1
        return self.function(*args)


def speed_ups(width, batch_size, n_rows, rounds):
    """Return an array with a row for each round: the speed-up of the fit and of the prediction."""
    X = np.random.default_rng(0).standard_normal((n_rows, width), dtype="float32")
    y = X[:, :10].argmax(1)
    plain_net = warmed_net(X, y, batch_size, use_kernel=False)
    kernel_net = warmed_net(X, y, batch_size, use_kernel=True)

    ratios = []
    for _ in range(rounds):
        without_kernel = seconds(plain_net, X, y, use_kernel=False)
        with_kernel = seconds(kernel_net, X, y, use_kernel=True)
        ratios.append(np.divide(without_kernel, with_kernel))
    return np.array(ratios)


def summary(ratios):
    return f"{np.median(ratios):.2f} ({ratios.min():.2f} to {ratios.max():.2f})"


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    processor = torch.cpu.get_capabilities()["cpu_name"]
    instructions = torch.backends.cpu.get_cpu_capability()
    choice = "uses" if dense.PREFERS_ONEDNN else "does not use"
    print(f"{processor} with {instructions}, on which the package {choice} the kernel.")

    print(f"{'width':>6}{'batch':>7}{'speed-up of fit':>24}{'speed-up of prediction':>26}")
    for width, batch_size, n_rows in CASES:
        ratios = speed_ups(width, batch_size, n_rows, rounds)
        print(f"{width:6}{batch_size:7}{summary(ratios[:, 0]):>24}{summary(ratios[:, 1]):>26}")


if __name__ == "__main__":
    main()
