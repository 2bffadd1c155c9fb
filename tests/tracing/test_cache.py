"""Nets borrow each other's recorded steps, but only if they compute the same."""

import gc
import weakref

from skorch_keras_accel._tracing.tracer import Tracer

import keras
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, classification, classifier, distance, mlp
from keras import layers, ops
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler

X, y = classification(48)
SGD = {"optimizer": torch.optim.SGD, "lr": 0.1, "max_epochs": 3}


def test_a_search_records_each_architecture_once(recordings):
    net = classifier(max_epochs=4, module__norm=True, module__dropout=0.1, random_state=None)
    grid = {"kerasclassifier__lr": [0.01, 0.1], "kerasclassifier__module__hidden": [4, 8]}
    search = GridSearchCV(make_pipeline(StandardScaler(), net), grid, cv=3).fit(X, y)
    assert search.best_estimator_[-1].engine_ == "traced"
    assert len(recordings) == 2 * 2


@pytest.mark.parametrize("module", [mlp, mlp((6,), 3, norm=True, dropout=0.2)])
def test_borrowing_changes_no_bit(module, recordings):
    first = classifier(module, max_epochs=4, metrics=["acc"], train_split=0.2).fit(X, y)
    count = len(recordings)
    second = classifier(**first.get_params()).fit(X, y)
    assert len(recordings) == count > 0
    assert_same_weights(first, second)
    assert first.history[:, "valid_acc"] == second.history[:, "valid_acc"]


def test_a_compiled_step_is_compiled_once(recordings):
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        # The factor exaggerates the different rounding of a real compiler.
        return lambda *args: [output * 1.001 for output in graph(*args)]

    first = classifier(compile=True, compile__backend=backend).fit(X, y)
    second = classifier(compile=True, compile__backend=backend).fit(X, y)
    assert len(graphs) == 1
    assert_same_weights(first, second)


def calls_until_ready(tracer, weight, x):
    for n_calls in range(10):
        if tracer.ready_replay("step", [x]) is not None:
            return n_calls
        tracer.run("step", lambda: ([x * weight], None), [x])
    return None


def test_what_is_cached_does_not_change_when_a_replay_is_ready(recordings):
    weight = torch.ones(3)
    for _ in range(2):
        tracer = Tracer(roots=lambda: [weight])
        # The first shape takes an eager call and two recordings, and a further shape one.
        assert calls_until_ready(tracer, weight, torch.ones(4, 3)) == 3
        assert calls_until_ready(tracer, weight, torch.ones(2, 3)) == 1
        assert len(recordings) == 3


def test_no_model_is_kept_alive():
    net = classifier(max_epochs=4).fit(X, y)
    references = [weakref.ref(net.module_), weakref.ref(net.module_.weights[0].value)]
    del net
    gc.collect()
    assert [reference() for reference in references] == [None, None]


FACTOR = [1.0]


class Scale(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def call(self, x):
        return ops.multiply(x, self.factor) * FACTOR[0]


class ReadsOptimizer(keras.Sequential):
    def compute_loss(self, *args, **kwargs):
        return super().compute_loss(*args, **kwargs) * self.optimizer.weight_decay


def model(middle, cls=keras.Sequential):
    def build():
        return cls([keras.Input((6,)), layers.Dense(6, "tanh"), middle(), layers.Dense(3)])

    return {"module": build}


def function(f):
    return model(lambda: layers.Lambda(f, output_shape=(6,)))


def wired(join):
    def build():
        x = keras.Input((6,))
        first = layers.Dense(6, "tanh")(x)
        second = layers.Dense(6, "tanh")(first)
        return keras.Model(x, layers.Dense(3)(join(x, first, second)))

    return {"module": build}


def local_class(flag):
    class Local(layers.Layer):
        factor = 2.0 if flag else 1.0

        def call(self, x):
            return x * self.factor

    return model(Local)


def with_global(flag):
    FACTOR[0] = 2.0 if flag else 1.0
    return model(lambda: Scale(1.0))


def with_epsilon(flag):
    keras.config.set_epsilon(0.2 if flag else 1e-7)
    return {}


# Each function takes a flag, and returns the parameters of one of two nets that differ.
DIFFERENCES = {
    "attribute": lambda b: model(lambda: Scale(1.0 + b)),
    "array": lambda b: model(lambda: Scale(np.full(6, 1.0 + b, "float32"))),
    "tensor": lambda b: model(lambda: Scale(torch.full((6,), 1.0 + b))),
    "activation": lambda b: model(lambda: layers.Activation("relu" if b else "elu")),
    "dropout rate": lambda b: {"module__dropout": 0.5 if b else 0.1},
    "regularizer": lambda b: model(
        lambda: layers.Dense(6, kernel_regularizer=keras.regularizers.L2(0.1 + b))
    ),
    "frozen": lambda b: model(lambda: layers.Dense(6, trainable=b)),
    "code": lambda b: function((lambda x: 2 * x) if b else (lambda x: 3 * x)),
    "closure": lambda b: function(lambda x: x * (1 + b)),
    "default": lambda b: function(lambda x, factor=1 + b: x * factor),
    "builtin": lambda b: model(lambda: layers.Activation(torch.sin if b else torch.cos)),
    "class attribute": local_class,
    "global": with_global,
    "wiring": lambda b: wired(lambda x, first, second: layers.Add()([second, first if b else x])),
    "operand": lambda b: wired(lambda x, first, second: second * (1.0 + b)),
    "order": lambda b: wired(lambda x, p, q: layers.Subtract()([p, q] if b else [q, p])),
    "call argument": lambda b: wired(
        lambda x, p, q: layers.BatchNormalization()(q, mask=p[:, 0] > -b * 9)
    ),
    "loss": lambda b: {
        "criterion": "categorical_crossentropy",
        "criterion__label_smoothing": b / 2,
    },
    "torch loss": lambda b: {
        "module__head": None,
        "criterion": torch.nn.CrossEntropyLoss(label_smoothing=b / 2),
    },
    "precision": lambda b: {"mixed_precision": "bf16" if b else "no"},
    "keras setting": with_epsilon,
    "optimizer setting": lambda b: {
        **model(layers.Identity, ReadsOptimizer),
        "optimizer": "sgd",
        "optimizer__weight_decay": 0.1 + b,
    },
}


@pytest.mark.parametrize("params", DIFFERENCES.values(), ids=DIFFERENCES)
def test_a_net_that_differs_gets_its_own_result(params):
    try:
        first = classifier(**SGD | params(False)).fit(X, y)
        second = classifier(**SGD | params(True)).fit(X, y)
        reference = classifier(**SGD | params(True), engine="eager").fit(X, y)
    finally:
        with_global(False)
        with_epsilon(False)
    assert first.engine_ == second.engine_ == "traced"
    assert distance(first, second) > 1e-4
    assert_same_weights(second, reference, 1e-5)
