"""How the fits inside `vectorized` start, end, share the process and report."""

import gc
import random
import signal
import threading
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

from skorch_keras_accel import vectorized
from skorch_keras_accel._fit.running import running_fit
from skorch_keras_accel._tracing.stacking import garbage_collection, schedule
from skorch_keras_accel._tracing.stacking.stack import Stack

import joblib
import keras
import numpy as np
import pytest
import sklearn
import torch
from helpers import On, classification, classifier
from sklearn.model_selection import (
    GridSearchCV,
    StratifiedShuffleSplit,
    cross_val_score,
    cross_validate,
)
from sklearn.neighbors import KNeighborsClassifier

X, y = classification(60)


def scores(cv=3, **params):
    net = classifier(**{"max_epochs": 4, **params})
    return cross_val_score(net, X, y, cv=cv, scoring="neg_log_loss", error_score="raise")


def process_state():
    generators = (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )
    backend = type(joblib.parallel.get_active_backend()[0])
    settings = list(warnings.filters), sklearn.get_config(), torch.is_grad_enabled(), backend
    return generators, settings, set(threading.enumerate()), keras.config.dtype_policy().name


@pytest.fixture
def nets():
    """A callback that notes each net, and a check that none is left alive or in mid-fit."""
    seen = []
    before = process_state()
    yield [On("on_train_begin", lambda net, **_: seen.append(weakref.ref(net)))]
    gc.collect()
    assert seen
    assert all(ref() is None or running_fit(ref()) is None for ref in seen)
    assert process_state()[2:] == before[2:]


def test_the_process_is_left_as_it_was():
    before = process_state()
    with vectorized(progress=False):
        scores(module__dropout=0.2)
    assert process_state() == before


def test_each_fit_keeps_its_own_settings_and_random_stream():
    def draws(number):
        seen = []

        def note(net, **_):
            config = sklearn.get_config()["working_memory"], keras.config.dtype_policy().name
            seen.append((random.random(), np.random.rand(), torch.rand(()).item(), *config))

        keras.config.set_dtype_policy("mixed_bfloat16" if number else "float32")
        try:
            with sklearn.config_context(working_memory=number):
                hooks = [On("on_epoch_begin", note), On("on_epoch_end", note)]
                classifier(random_state=number, callbacks=hooks, module__dropout=0.1).fit(X, y)
        finally:
            keras.config.set_dtype_policy("float32")
        return seen

    with vectorized(progress=False) as report:
        together = joblib.Parallel()(joblib.delayed(draws)(number) for number in range(4))
    assert together == [draws(number) for number in range(4)]
    assert report.stacked == 3


@pytest.mark.parametrize("where", ["callback", "stack"])
def test_ctrl_c_ends_all_fits(where, nets, monkeypatch):
    def press(net, **_):
        if len(net.history) == 3:
            signal.raise_signal(signal.SIGINT)

    if where == "stack":
        monkeypatch.setattr(Stack, "_draw_noise", lambda *_: signal.raise_signal(signal.SIGINT))
    before = process_state()
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt), vectorized(progress=False):
            scores(callbacks=[*nets, On("on_epoch_end", press)])
    finally:
        signal.signal(signal.SIGINT, previous)
    assert process_state() == before


def test_an_error_ends_all_fits_and_the_block_can_go_on(nets):
    epochs = []

    def fail(net, **_):
        epochs.append(len(net.history))
        if epochs.count(2) == 3:
            raise OSError("no space")

    with vectorized(progress=False):
        with pytest.raises(OSError, match="no space"):
            scores(callbacks=[*nets, On("on_epoch_end", fail)], max_epochs=50)
        after = scores()
    assert max(epochs) == 2
    np.testing.assert_allclose(after, scores(), atol=1e-5)


def test_a_callback_can_run_a_vectorized_search_of_its_own(nets):
    inner = []

    def search(net, **_):
        if len(net.history) == 2:
            with vectorized(progress=False) as report:
                inner.append((scores(lr=0.01), report.stacked))

    with vectorized(progress=False) as report:
        outer = scores(callbacks=[*nets, On("on_epoch_end", search)], module__dropout=0.2)
    np.testing.assert_allclose(outer, scores(module__dropout=0.2), atol=1e-5)
    np.testing.assert_allclose([found for found, _ in inner], [scores(lr=0.01)] * 3, atol=1e-5)
    assert [report.stacked, *(count for _, count in inner)] == [3] * 4


def test_it_works_outside_the_main_thread():
    def search():
        with vectorized(progress=False) as report:
            return scores(), report.stacked

    with ThreadPoolExecutor(1) as pool:
        result, count = pool.submit(search).result(120)
    np.testing.assert_allclose(result, scores(), atol=1e-5)
    assert count == 3


@pytest.mark.parametrize(
    ("limit", "value", "most"), [("MAX_LIVE_TASKS", 4, 4), ("MAX_LIVE_BYTES", 15_000, 2)]
)
def test_a_long_search_runs_in_groups(limit, value, most, monkeypatch):
    monkeypatch.setattr(schedule, limit, value)
    alive = weakref.WeakSet()
    counts = []

    def note(net, **_):
        alive.add(net.module_)
        gc.collect()
        counts.append(len(alive))

    cv = StratifiedShuffleSplit(12, random_state=0)
    with vectorized(progress=False) as report:
        result = scores(cv, callbacks=[On("on_train_begin", note)])
    assert (max(counts), report.stacked) == (most, 12)
    np.testing.assert_allclose(result, scores(cv), atol=1e-5)


def test_more_tasks_than_joblib_hands_over_at_once():
    with vectorized(progress=False):
        assert joblib.Parallel()(joblib.delayed(abs)(-i) for i in range(2500)) == list(range(2500))


@pytest.mark.parametrize("progress", [True, False])
def test_there_is_one_progress_bar_and_no_log(progress, capsys):
    search = GridSearchCV(classifier(max_epochs=4, verbose=1), {"lr": [0.1, 0.2]}, refit=False)
    threads = threading.active_count()
    with vectorized(progress):
        search.fit(X, y)
        scores()
    out, err = capsys.readouterr()
    assert (out, threading.active_count()) == ("", threads)
    assert err.count("\n") == progress
    assert ("100%" in err and "13/13 fits" in err) == progress


def test_n_jobs_is_named_as_having_no_effect():
    with vectorized(progress=False) as report, pytest.warns(UserWarning, match="n_jobs=2 has no"):
        cross_validate(classifier(max_epochs=4), X, y, n_jobs=2)
    assert report.stacked == 5


def test_an_estimator_as_the_argument_is_refused():
    with pytest.raises(TypeError, match="with vectorized"), vectorized(classifier()):
        pass


@pytest.mark.parametrize("return_as", ["generator", "generator_unordered"])
def test_a_generator_of_results_is_refused_inside_vectorized(return_as):
    with (
        vectorized(progress=False),
        pytest.raises(ValueError, match=r"return_as.*inside vectorized"),
    ):
        joblib.Parallel(return_as=return_as)


@pytest.mark.parametrize("was_frozen", [False, True])
def test_the_garbage_collector_is_left_as_it_was(was_frozen):
    thresholds = gc.get_threshold()
    if was_frozen:
        gc.freeze()
    try:
        with vectorized(progress=False):
            assert gc.get_freeze_count()
        assert bool(gc.get_freeze_count()) == was_frozen
        assert gc.get_threshold() == thresholds
    finally:
        gc.unfreeze()


def test_finished_fits_are_freed_during_a_search(monkeypatch):
    monkeypatch.setattr(garbage_collection, "SECONDS_PER_COLLECTION", 0)
    alive = weakref.WeakSet()
    counts = []

    def note(net, **_):
        alive.add(net.module_)
        counts.append(len(alive))

    with vectorized(progress=False):
        scores(cv=5, engine="eager", max_epochs=1, callbacks=[On("on_train_begin", note)])
    assert len(counts) == 5
    assert max(counts) <= 2


def test_silent_nets_draw_no_bar_into_a_log(capsys):
    with vectorized():
        scores()
    assert capsys.readouterr().err == ""


def test_the_number_of_jobs_that_scikit_learn_hands_on_causes_no_warning():
    neighbours = KNeighborsClassifier(metric="cosine").fit(X, y)
    expected = neighbours.predict(X)
    with vectorized():  # A warning is an error in these tests.
        np.testing.assert_array_equal(neighbours.predict(X), expected)
