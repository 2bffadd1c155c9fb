"""The fits of "digits-search", written by hand in JAX as `jit` of `vmap` of `scan`."""

import time
from functools import partial
from itertools import pairwise, product

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import StratifiedKFold
from sklearn.preprocessing import StandardScaler

BETA_1, BETA_2, EPSILON = 0.9, 0.999, 1e-7


def initial_weights(key, widths):
    keys = jax.random.split(key, len(widths) - 1)
    glorot = jax.nn.initializers.glorot_uniform()
    shapes = pairwise(widths)
    return [
        (glorot(key, shape), jnp.zeros(shape[1])) for key, shape in zip(keys, shapes, strict=True)
    ]


def logits(weights, x):
    *hidden, (last_kernel, last_bias) = weights
    for kernel, bias in hidden:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ last_kernel + last_bias


def loss(weights, x, y, is_real):
    picked = jnp.take_along_axis(jax.nn.log_softmax(logits(weights, x)), y[:, None], axis=1)
    return -(picked[:, 0] * is_real).sum() / is_real.sum()


def fit(hidden, rate, X, y, batches):
    """Train with Adam. `batches` has the rows of each step, with -1 to fill a short batch."""

    def step(state, rows):
        weights, means, squares, count = state
        gradients = jax.grad(loss)(weights, X[rows], y[rows], rows >= 0)
        means = jax.tree.map(lambda m, g: m + (g - m) * (1 - BETA_1), means, gradients)
        squares = jax.tree.map(lambda s, g: s + (g * g - s) * (1 - BETA_2), squares, gradients)
        size = rate * jnp.sqrt(1 - BETA_2**count) / (1 - BETA_1**count)
        weights = jax.tree.map(
            lambda w, m, s: w - size * m / (jnp.sqrt(s) + EPSILON), weights, means, squares
        )
        return (weights, means, squares, count + 1), None

    weights = initial_weights(jax.random.key(0), [X.shape[1], hidden, hidden, 10])
    zeros = jax.tree.map(jnp.zeros_like, weights)
    (weights, *_), _ = jax.lax.scan(step, (weights, zeros, zeros, 1.0), batches)
    return weights


@partial(jax.jit, static_argnums=0)
def fit_and_predict(hidden, rates, tables, y, batches):
    """Train one net for each rate, table and list of batches, and predict all rows of its table."""

    def one_net(rate, X, batches):
        return logits(fit(hidden, rate, X, y, batches), X).argmax(1)

    return jax.vmap(one_net)(rates, tables, batches)


def draw_batches(rows, batch_size, epochs):
    rng = np.random.default_rng(0)
    shuffled = np.stack([rng.permutation(rows) for _ in range(epochs)])
    filled = np.pad(shuffled, [(0, 0), (0, -len(rows) % batch_size)], constant_values=-1)
    return filled.reshape(-1, batch_size)


def search(widths, rates, n_folds, batch_size, epochs):
    """Return the seconds that the search and its refit take, and the best mean accuracy."""
    X, y = load_digits(return_X_y=True)
    start = time.perf_counter()

    def train(hidden, nets):
        rates = np.array([rate for rate, _ in nets])
        tables = np.stack([StandardScaler().fit(X[rows]).transform(X) for _, rows in nets])
        batches = np.stack([draw_batches(rows, batch_size, epochs) for _, rows in nets])
        return np.asarray(fit_and_predict(hidden, rates, tables, y, batches))

    folds = list(StratifiedKFold(n_folds).split(X, y))
    candidates = list(product(rates, folds))
    accuracies = {}
    for hidden in widths:
        predictions = train(hidden, [(rate, rows) for rate, (rows, _) in candidates])
        for (rate, (_, test)), predicted in zip(candidates, predictions, strict=True):
            accuracies.setdefault((hidden, rate), []).append(np.mean(predicted[test] == y[test]))

    hidden, rate = max(accuracies, key=lambda candidate: np.mean(accuracies[candidate]))
    train(hidden, [(rate, np.arange(len(X)))])
    return time.perf_counter() - start, np.mean(accuracies[hidden, rate])
