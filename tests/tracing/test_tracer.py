"""Seeded random draws are recorded. Python that cannot be recorded runs eagerly and says why."""

import itertools
import random
import time
from functools import partial

import keras
import numpy as np
import pytest
import torch
from architectures import around, as_layer
from engines import X, both_engines, y
from helpers import assert_same_weights, classifier, distance
from keras import layers, ops


class Drawing(layers.Layer):
    def __init__(self, draw, seed=None):
        super().__init__()
        self.draw = draw
        self.seeds = keras.random.SeedGenerator(seed)

    def call(self, x):
        return self.draw(x, self.seeds)


DRAWS = {
    "uniform": lambda x, seed: x + keras.random.uniform(x.shape, seed=seed),
    "twice": lambda x, s: (
        keras.random.normal((8,), seed=s) * keras.random.dropout(x, 0.5, (1, 8), s)
    ),
    "randint": lambda x, seed: x + keras.random.randint(x.shape, 0, 2, seed=seed),
    "shuffle": lambda x, seed: keras.random.shuffle(x, 1, seed),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_from_a_seed_generator_are_traced(name):
    net = both_engines(around(lambda: Drawing(DRAWS[name], 2**31 - 10)), engine="traced")
    assert distance(net, both_engines(around(lambda: Drawing(DRAWS[name], 7)))) > 1e-3


def test_a_seeded_net_does_not_borrow_the_step_of_an_unseeded_one():
    def drop(x, seed):
        return keras.random.dropout(x, 0.5, seed=seed)

    for seed in (None, 1, 2):
        both_engines(around(partial(Drawing, drop, seed)), engine="traced")


def test_a_compiled_step_keeps_its_seeded_draws():
    build = around(lambda: layers.GaussianNoise(0.3))
    net = classifier(build, compile=True, compile__backend="aot_eager").fit(X, y)
    assert_same_weights(net, classifier(build, engine="eager").fit(X, y), 1e-5)


STEPS = []
COUNTER = itertools.count()


class Counting(layers.Layer):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def call(self, x, training=False):
        self.calls += bool(training)
        return x * (0.5 if self.calls > 10 else 1.0)


class OwnGenerator(layers.Layer):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def call(self, x):
        return x * (0.5 if self.rng.random() < 0.2 else 1.0)


def with_closure_counter():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * (0.5 if calls > 10 else 1.0)

    return function


def imports_numpy_late(x):
    import numpy

    return x * (0.5 if numpy.random.rand() < 0.2 else 1.0)


class NumpyInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * float(gradient.cpu().numpy().max() < 0.1)


UNTRACEABLE = {
    "branch": (as_layer(lambda x: x if ops.mean(x) > 0 else -x), "values in a tensor"),
    "cond": (as_layer(lambda x: ops.cond(x[0, 0] > 0, lambda: x, lambda: -x)), "values in a"),
    "shape": (as_layer(lambda x: x / max(len(x[x > 0]), 1)), "values in a tensor"),
    "numpy": (as_layer(lambda x: x * float(ops.convert_to_numpy(x).max() > 0)), "out of a tensor"),
    "list": (as_layer(lambda x: x * (x.tolist()[0][0] > -2)), "out of a tensor"),
    "rebuilt": (as_layer(lambda x: x * torch.tensor([x[0, 0].detach()]).abs()), "out of a tensor"),
    "split": (
        as_layer(lambda x: x * x.tensor_split((x[0, :1] > 0.9).long().cpu() + 1, 1)[0].sum()),
        "out of a tensor",
    ),
    "backward": (as_layer(lambda x: NumpyInBackward.apply(x)), "out of a tensor"),
    "numpy random": (as_layer(lambda x: x * (0.5 + (np.random.rand() < 0.8))), "np.random.rand"),
    "python random": (as_layer(lambda x: x * (0.5 + (random.random() < 0.8))), "random.random"),
    "clock": (as_layer(lambda x: x * (time.time() > 0)), "time.time"),
    "late import": (as_layer(imports_numpy_late), "random numbers"),
    "own generator": (OwnGenerator, "rng"),
    "counter": (Counting, "calls"),
    "closure counter": (lambda: as_layer(with_closure_counter())(), "calls"),
    "global list": (as_layer(lambda x: STEPS.append(1) or x * (1 + (len(STEPS) > 9))), "STEPS"),
    "iterator": (as_layer(lambda x: x * (1 + (next(COUNTER) > 9))), "COUNTER"),
    "global seed": (as_layer(lambda x: x + keras.random.normal(x.shape)), "without a seed"),
    "fixed seed": (as_layer(lambda x: x + keras.random.normal(x.shape, seed=1)), "generator"),
}


def reset_counters():
    global COUNTER
    COUNTER = itertools.count()
    STEPS.clear()


@pytest.mark.parametrize(("make_layer", "reason"), UNTRACEABLE.values(), ids=UNTRACEABLE)
def test_what_cannot_be_recorded_runs_eagerly_and_says_why(make_layer, reason):
    net = both_engines(around(make_layer), before=reset_counters)
    assert net.engine_ == "eager"
    assert reason in net.engine_reason_
    with pytest.raises(ValueError, match=f"engine='traced' cannot be honoured.*{reason}"):
        classifier(around(make_layer), engine="traced").fit(X, y)


def test_a_loss_with_python_state_runs_eagerly():
    def loss(y_true, y_pred):
        STEPS.append(1)
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred) / len(STEPS)

    assert "STEPS" in both_engines(before=reset_counters, criterion=loss).engine_reason_
