"""`ResumeCheckpoint` continues the same fit, and starts any other anew."""

import collections
import datetime
import functools
import io
import operator
import os
import re
import subprocess
import sys
import threading
from decimal import Decimal
from fractions import Fraction
from pathlib import Path

from skorch_keras_accel.callbacks import ResumeCheckpoint

import keras
import long_run
import numpy as np
import pandas as pd
import pytest
import torch
from checkpoints import epochs_run, resuming
from helpers import (
    On,
    TorchMLP,
    assert_same_weights,
    classification,
    classifier,
    environment,
    mlp,
    run_python,
    torch_net,
)
from marks import both_nets
from scipy import special
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV
from skorch.callbacks import Freezer
from skorch.dataset import ValidSplit

X, y = classification(48)


def without_times(history):
    return [{key: value for key, value in row.items() if key != "dur"} for row in history]


@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork and SIGKILL")
@pytest.mark.parametrize("kind", ["keras", "torch"])
@pytest.mark.cluster
def test_a_run_killed_20_times_ends_as_an_unbroken_one(kind, tmp_path):
    command = [sys.executable, Path(__file__).parents[1] / "kill_driver.py", kind, tmp_path]
    variables = environment(CUDA_VISIBLE_DEVICES="", OMP_NUM_THREADS="1")
    run = subprocess.run(command, env=variables, capture_output=True, text=True, timeout=400)
    assert run.returncode == 0, run.stderr
    killed, in_write = map(int, run.stdout.split())
    assert killed == 20
    assert in_write >= 7

    unbroken = long_run.make(kind).fit(long_run.X, long_run.y)
    resumed = long_run.make(kind).load_state(tmp_path / "final.safetensors")
    assert 30 < len(unbroken.history) < unbroken.max_epochs
    assert unbroken.scaler_.state_dict() == resumed.scaler_.state_dict()
    assert unbroken.scaler_.get_scale() < 2**24  # Without overflows it would be far larger.
    assert_same_weights(resumed, unbroken)
    np.testing.assert_equal(without_times(resumed.history), without_times(unbroken.history))
    assert len(list((tmp_path / "checkpoints").iterdir())) == 1


@both_nets
def test_the_same_fit_goes_on_and_more_epochs_extend_it(make, tmp_path):
    params = {"iterator_train__shuffle": True, "module__dropout": 0.2}
    nets = [resuming(make, tmp_path, max_epochs=n, **params) for n in (4, 4, 4, 6, 3)]
    assert epochs_run(lambda: nets[0].fit(X, y), budget=3) == [1, 2, 3]
    runs = [epochs_run(lambda net=net: net.fit(X, y)) for net in nets[1:]]
    assert runs == [[4], [], [5, 6], [1, 2, 3]]
    for net in nets[1:]:
        assert_same_weights(net, make(max_epochs=net.max_epochs, **params).fit(X, y))


@both_nets
def test_an_unseeded_fit_keeps_its_split_and_its_random_stream(make, tmp_path):
    params = {"random_state": None, "train_split": ValidSplit(0.3), "max_epochs": 4}
    params |= {"iterator_train__shuffle": True, "module__dropout": 0.2}
    first = resuming(make, tmp_path, **params)
    epochs_run(lambda: first.fit(X, y), budget=2)
    first.history.pop()
    second = resuming(make, tmp_path, **params)
    assert epochs_run(lambda: second.fit(X, y)) == [3, 4]
    assert_same_weights(second, first.set_params(callbacks=None, max_epochs=2).partial_fit(X, y))


@both_nets
def test_each_partial_fit_of_a_script_resumes(make, tmp_path):
    def script():
        return resuming(make, tmp_path).fit(X, y).partial_fit(X, y).partial_fit(X[:20], y[:20])

    assert epochs_run(script, budget=3) == [1, 2, 3]
    assert epochs_run(script) == [4, 5, 6]
    assert_same_weights(script(), make().fit(X, y).partial_fit(X, y).partial_fit(X[:20], y[:20]))


ACTIVATION = "relu"


def from_a_global(input_shape, n_outputs):
    hidden = keras.layers.Dense(8, ACTIVATION)
    return keras.Sequential([keras.Input(input_shape), hidden, keras.layers.Dense(n_outputs)])


def halving(factor):
    return keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * factor)


CHANGES = {
    "lr": ({"lr": 0.1}, {"lr": 0.2}),
    "seed": ({"random_state": 0}, {"random_state": 1}),
    "module argument": ({"module__hidden": 8}, {"module__dropout": 0.1}),
    "code": ({"module": lambda: mlp((6,), 3, head=None)}, {"module": lambda: mlp((6,), 3)}),
    "optimizer": (
        {"optimizer": keras.optimizers.SGD(0.1)},
        {"optimizer": keras.optimizers.SGD(0.2)},
    ),
    "precision": ({}, {"mixed_precision": "bf16"}),
    "callback": ({"extra": [Freezer("hidden*")]}, {"extra": [Freezer("head*")]}),
    "callback closure": ({"extra": [halving(0.5)]}, {"extra": [halving(0.6)]}),
    "class_weight": ({}, {"class_weight": {0: 2}}),
}


@pytest.mark.parametrize(("before", "after"), CHANGES.values(), ids=CHANGES)
def test_a_changed_setting_starts_anew(before, after, tmp_path):
    nets = [clone(resuming(classifier, tmp_path, **params)) for params in (before, after, before)]
    assert [epochs_run(lambda net=net: net.fit(X, y)) for net in nets] == [[1, 2], [1, 2], []]


class Slots:
    __slots__ = ("value",)

    def __init__(self, value):
        self.value = value


class Options(dict):
    def __init__(self, value):
        self.value = value


def with_property(value):
    return type("Mine", (), {"value": property(lambda _: value)})()


VALUES = {
    "fraction": lambda n: Fraction(1, n),
    "decimal": Decimal,
    "date": lambda n: datetime.date(2020, 1, n),
    "deque": lambda n: collections.deque([n]),
    "bytearray": bytearray,
    "pattern": lambda n: re.compile("a" * n),
    "itemgetter": operator.itemgetter,
    "bound builtin": lambda n: {0: n}.get,
    "cached function": lambda n: functools.cache(lambda: n),
    "slots": Slots,
    "dict subclass": Options,
    "property": with_property,
    "numpy generator": np.random.default_rng,
    "random state": np.random.RandomState,
    "torch generator": lambda n: torch.Generator().manual_seed(n),
    "timestamp": pd.Timestamp,
    "ufunc": lambda n: [special.erf, special.expit][n - 1],
}


def with_option(option):
    return mlp((6,), 3)


@pytest.mark.parametrize("make_value", VALUES.values(), ids=VALUES)
def test_a_value_counts_wherever_its_object_keeps_it(make_value, tmp_path):
    def run(n):
        net = resuming(classifier, tmp_path, module=with_option, module__option=make_value(n))
        return epochs_run(lambda: net.fit(X, y))

    assert [run(1), run(2), run(1)] == [[1, 2], [1, 2], []]


@pytest.mark.parametrize("make", [threading.Lock, io.StringIO, np.random.default_rng])
def test_what_is_no_setting_does_not_prevent_resuming(make, tmp_path):
    nets = [resuming(classifier, tmp_path, module=with_option, module__option=make()) for _ in "ab"]
    assert [epochs_run(lambda net=net: net.fit(X, y)) for net in nets] == [[1, 2], []]


def test_a_value_that_cannot_be_hashed_is_refused_by_name(tmp_path):
    net = resuming(classifier, tmp_path, module=with_option, module__option=(n for n in "ab"))
    with pytest.raises(TypeError, match=r"in module__option, a builtins\.generator"):
        net.fit(X, y)


@pytest.mark.slow
def test_a_model_instance_resumes_in_another_process(tmp_path):
    code = """
        import sys
        from checkpoints import epochs_run, resuming
        from helpers import classification, classifier, keras, mlp

        X, y = classification(48)
        keras.utils.set_random_seed(0)
        print(epochs_run(lambda: resuming(classifier, sys.argv[1], module=mlp((6,), 3)).fit(X, y)))
    """
    assert [run_python(code, tmp_path) for _ in range(2)] == ["[1, 2]\n", "[]\n"]


def test_a_changed_global_or_changed_data_start_anew(tmp_path, monkeypatch):
    def run(*data, **fit_params):
        return epochs_run(
            lambda: resuming(classifier, tmp_path, module=from_a_global).fit(*data, **fit_params)
        )

    other = X.copy()
    other[-1, -1] += 1
    assert run(X, y) == run(other, y) == run(X, y[::-1]) == run(X, y, y + 1) == [1, 2]
    assert run(X, y, X_val=X, y_val=y) == run(X, y, X_val=other, y_val=y) == [1, 2]
    assert run(X, y) == run(X.copy(), y.tolist()) == []
    monkeypatch.setattr(sys.modules[__name__], "ACTIVATION", "tanh")
    assert run(X, y) == [1, 2]


@pytest.mark.parametrize(
    ("make", "build"), [(torch_net, TorchMLP), (classifier, lambda: mlp((6,), 3))]
)
def test_an_instance_resumes_only_from_the_same_weights(make, build, tmp_path):
    def run(seed):
        keras.utils.set_random_seed(seed)
        return epochs_run(lambda: resuming(make, tmp_path, module=build()).fit(X, y))

    assert (run(0), run(0)) == ([1, 2], [])
    with pytest.warns(UserWarning, match="other initial weights"):
        assert run(1) == [1, 2]


@pytest.mark.slow
def test_a_killed_search_resumes_and_parallel_folds_keep_apart(tmp_path):
    def search(net, n_jobs=1):
        options = {"cv": 3, "scoring": "neg_log_loss", "n_jobs": n_jobs, "error_score": "raise"}
        return GridSearchCV(net, {"lr": [0.01, 0.1]}, **options).fit(X, y).cv_results_

    assert len(epochs_run(lambda: search(resuming(classifier, tmp_path / "a")), budget=7)) == 7
    assert len(epochs_run(lambda: search(resuming(classifier, tmp_path / "a")))) == 14 - 7
    expected = search(classifier())["mean_test_score"]
    np.testing.assert_array_equal(
        search(resuming(classifier, tmp_path / "a"))["mean_test_score"], expected
    )
    for n_jobs in (2, 1):
        found = search(classifier(callbacks=[ResumeCheckpoint(tmp_path / "b")]), n_jobs)
        np.testing.assert_array_equal(found["mean_test_score"], expected)
        assert len(list((tmp_path / "b").iterdir())) == 7


def test_keras_callbacks_and_changed_layers_resume(tmp_path):
    def anneal(net, **_):
        if len(net.history) == 2:
            net.module_.get_layer("drop").rate = 0.05
            net.module_.layers[1].trainable = False

    def make():
        extra = [
            On("on_epoch_end", anneal),
            keras.callbacks.ReduceLROnPlateau(patience=2, factor=0.5),
            keras.callbacks.CSVLogger(tmp_path / "log.csv", append=True),
            keras.callbacks.EarlyStopping(patience=6, restore_best_weights=True),
        ]
        params = {"module__dropout": 0.3, "module__norm": True, "optimizer__use_ema": True}
        return extra, {"max_epochs": 30, "lr": 0.05, **params}

    def fit(net):
        return net.fit(X, y, X_val=X, y_val=(y + 1) % 3)

    for _ in range(8):
        extra, params = make()
        net = resuming(classifier, tmp_path, extra, **params)
        run = epochs_run(lambda net=net: fit(net), budget=2)
    extra, params = make()
    unbroken = fit(classifier(callbacks=extra, **params))
    assert run == [len(unbroken.history)]
    assert_same_weights(net, unbroken)
    assert without_times(net.history) == without_times(unbroken.history)


@both_nets
def test_a_checkpoint_does_not_go_beyond_the_epochs_argument(make, tmp_path):
    X, y = classification(40)
    net = make(callbacks=[ResumeCheckpoint(tmp_path)], max_epochs=3).fit(X, y)
    for epochs in (0, 1, 4):
        assert_same_weights(net.fit(X, y, epochs=epochs), make(max_epochs=epochs).fit(X, y))
    with pytest.raises(ValueError, match="epochs must be"):
        net.fit(X, y, epochs=-1)
