"""How time and memory grow with the number of rows, and with the number of epochs."""

import statistics
import tracemalloc

from skorch_keras_accel import KerasClassifier

import numpy as np
from scipy import sparse
from sklearn.datasets import load_digits
from workloads import keras_model

N_FEATURES = 64


def build(input_shape):
    return keras_model("mlp", input_shape)


def data(n_rows, kind):
    rng = np.random.default_rng(0)
    if kind == "sparse":
        X = sparse.random_array((n_rows, N_FEATURES), density=0.05, format="csr", rng=rng)
    else:
        X = rng.normal(size=(n_rows, N_FEATURES))
    return X, rng.integers(0, 10, n_rows)


def epoch_seconds(X, y):
    net = KerasClassifier(build, max_epochs=4, verbose=0).fit(X, y)
    return statistics.median(net.history[1:, "dur"])


def peak_copies(X, y):
    """Return the peak memory of a fit beyond the data, in float32 copies of X.

    Batches are NumPy arrays that torch only wraps, so tracemalloc sees them.
    """
    tracemalloc.start()
    KerasClassifier(build, max_epochs=1, verbose=0).fit(X, y)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / (X.shape[0] * N_FEATURES * 4)


def main():
    for kind in ("dense", "sparse"):
        small, large = data(100_000, kind), data(1_000_000, kind)
        growth = statistics.median(epoch_seconds(*large) / epoch_seconds(*small) for _ in range(3))
        print(
            f"{kind}: ten times the rows take {growth:.1f} times as long; peak memory is "
            f"{peak_copies(*small):.2f} and {peak_copies(*large):.2f} float32 copies of X"
        )
    X, y = load_digits(return_X_y=True)
    ratios = []
    for _ in range(3):
        net = KerasClassifier(build, batch_size=32, max_epochs=503, verbose=0).fit(X / 16, y)
        early, late = (statistics.median(net.history[n - 3 : n + 2, "dur"]) for n in (5, 500))
        ratios.append(late / early)
    print(f"epoch 500 takes {statistics.median(ratios):.2f} times as long as epoch 5")


if __name__ == "__main__":
    main()
