"""Benchmark "digits-mlp": a whole `fit` against Keras's own, on torch, in one run."""

import argparse
import statistics
import time

from skorch_keras_accel import KerasClassifier

import keras
from sklearn.datasets import load_digits
from sklearn.preprocessing import StandardScaler

BATCH_SIZE, EPOCHS = 32, 30


def build(input_shape, n_outputs):
    return keras.Sequential(
        [
            keras.Input(input_shape),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(64, activation="relu"),
            keras.layers.Dense(n_outputs, activation="softmax"),
        ]
    )


def keras_fit(X, y, seed):
    keras.utils.set_random_seed(seed)
    model = build(X.shape[1:], 10)
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(X, y, batch_size=BATCH_SIZE, epochs=EPOCHS, verbose=0)
    return lambda X: model.predict(X, verbose=0).argmax(1)


def our_fit(X, y, seed, **params):
    net = KerasClassifier(build, batch_size=BATCH_SIZE, max_epochs=EPOCHS, verbose=0, **params)
    return net.set_params(random_state=seed).fit(X, y).predict


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds

    X, y = load_digits(return_X_y=True)
    X = StandardScaler().fit_transform(X).astype("float32")
    contenders = {
        "KerasClassifier": our_fit,
        "Keras fit": keras_fit,
        "KerasClassifier, eager": lambda *args: our_fit(*args, engine="eager"),
    }
    seconds = {name: [] for name in contenders}
    accuracy = {name: [] for name in contenders}
    for seed in range(rounds):
        for name, fit in contenders.items():
            start = time.perf_counter()
            predict = fit(X, y, seed)
            seconds[name].append(time.perf_counter() - start)
            accuracy[name].append((predict(X) == y).mean())

    reference = seconds["Keras fit"]
    print(f"{'':24}{'median s':>10}{'speed-up':>10}{'first call':>12}{'accuracy':>10}")
    for name, times in seconds.items():
        median = statistics.median(times)
        print(
            f"{name:24}{median:10.2f}{statistics.median(reference) / median:10.1f}"
            f"{reference[0] / times[0]:12.1f}{statistics.mean(accuracy[name]):10.4f}"
        )


if __name__ == "__main__":
    main()
