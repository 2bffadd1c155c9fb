"""Nets in several threads get the results that they get alone, and never wait for ever."""

import copy
import pickle
import queue
import random
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

from skorch_keras_accel._utils import turn_lock

import joblib
import numpy as np
import pytest
import torch
from helpers import On, assert_same_weights, classification, classifier, distance, mlp, torch_net
from marks import both_nets
from sklearn.model_selection import cross_val_score

X, y = classification(48)

pytestmark = pytest.mark.timeout(120)


@pytest.fixture(autouse=True)
def _quick_turns(monkeypatch):
    monkeypatch.setattr(turn_lock, "TIME_SLICE", 0.002)
    monkeypatch.setattr(turn_lock, "OTHER_CODE_TIMEOUT", 0.5)


def fit(make, seed=0, act=lambda: None, epochs=6):
    """Return a net and what its callback has drawn from each of the global generators."""
    drawn = []

    def draw(net, **_):
        act()
        drawn.append((random.random(), np.random.rand(), torch.rand(()).item()))

    params = {"module__dropout": 0.2, "iterator_train__shuffle": True, "max_epochs": epochs}
    net = make(random_state=seed, callbacks=[On("on_epoch_end", draw)], **params).fit(X, y)
    return net, drawn


def assert_same_fit(found, expected):
    assert found[1] == expected[1]
    assert_same_weights(found[0], expected[0])


def in_thread(function, *args):
    results = queue.Queue()
    threading.Thread(target=lambda: results.put(function(*args)), daemon=True).start()
    return results


JOBS = {
    "pickle": lambda net: pickle.loads(pickle.dumps(net)),
    "copy": copy.deepcopy,
    "state": lambda net: type(net)(**net.get_params(deep=False)).load_state_dict(net.state_dict()),
    "predict": lambda net: net.predict(X),
    "sample": lambda net: net.forward(X, training=True),
    "unseeded fit": lambda net: type(net)(
        **{**net.get_params(deep=False), "random_state": None}
    ).fit(X, y),
}


@both_nets
@pytest.mark.parametrize("job", JOBS.values(), ids=JOBS)
@pytest.mark.parametrize("fits_in_main", [True, False])
def test_a_job_in_one_thread_does_not_disturb_a_fit_in_another(make, job, fits_in_main):
    expected, other = fit(make), make(module__dropout=0.2).fit(X, y)
    has_begun, done, count = threading.Event(), threading.Event(), 0

    def fitting():
        try:
            return fit(make, act=lambda: (has_begun.set(), time.sleep(0.01)))
        finally:
            done.set()

    def working():
        nonlocal count
        has_begun.wait()
        while not done.is_set():
            job(other)
            count += 1

    with ThreadPoolExecutor(1) as pool:
        beside = pool.submit(working if fits_in_main else fitting)
        found = (fitting if fits_in_main else working)() or beside.result()
        beside.result()
    assert count
    assert_same_fit(found, expected)


@both_nets
def test_fits_in_the_main_thread_and_in_others_keep_their_streams_and_the_callers(make):
    expected = [fit(make, seed) for seed in range(3)]
    before = random.getstate(), np.random.get_state()[1].tolist(), torch.get_rng_state().tolist()
    with ThreadPoolExecutor(2) as pool:
        others = pool.map(lambda seed: fit(make, seed), [1, 2])
        found = [fit(make, 0), *others]
    for pair in zip(found, expected, strict=True):
        assert_same_fit(*pair)
    assert before == (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
    )


def test_a_long_fit_in_another_thread_does_not_keep_the_main_thread_out():
    has_begun, done = threading.Event(), threading.Event()

    def until_done():
        has_begun.set()
        if done.is_set():
            raise KeyboardInterrupt

    background = in_thread(fit, classifier, 1, until_done, 10**6)
    has_begun.wait()
    found = fit(classifier)
    done.set()
    background.get()
    assert_same_fit(found, fit(classifier))


def test_a_slow_step_keeps_its_turn_beyond_any_timeout():
    lock = turn_lock.TurnLock(pause=nullcontext)
    events = []

    def enter():
        with lock.held(is_fit=False):
            events.append("other thread")

    # The lock goes by the name of the module whose code is running.
    step = eval("lambda: sleep(1)", {"__name__": "torch.slow", "sleep": time.sleep})
    with lock.held(is_fit=True):
        other = in_thread(enter)
        step()
        events.append("step")
    other.get()
    assert events == ["step", "other thread"]


def search():
    with joblib.parallel_config("threading"):
        return cross_val_score(classifier(), X, y, cv=2, n_jobs=2, scoring="neg_log_loss").tolist()


def by_lock():
    lock = threading.Lock()
    lock.acquire()
    results = in_thread(lambda: (search(), lock.release()))
    lock.acquire()
    return results.get()[0]


def by_polling(pause):
    results = in_thread(search)
    while not results.queue:
        pause()
    return results.get()


def by_fit_in_thread():
    found = []
    in_thread(fit, torch_net, 5, lambda: found.append(search()), 1).get()
    return found[0]


WAITS = {
    "joblib": search,
    "queue": lambda: in_thread(search).get(),
    "lock": by_lock,
    "sleep": lambda: by_polling(lambda: time.sleep(0.01)),
    "spin": lambda: by_polling(lambda: None),
    "twice nested": by_fit_in_thread,
}


@pytest.mark.parametrize("wait", WAITS.values(), ids=WAITS)
@pytest.mark.parametrize("in_main", [True, False])
def test_a_callback_may_wait_for_fits_in_other_threads(wait, in_main):
    scores = []
    arguments = classifier, 0, lambda: scores.append(wait()), 2
    found = fit(*arguments) if in_main else in_thread(fit, *arguments).get()
    assert scores == [search()] * 2
    assert_same_fit(found, fit(classifier, epochs=2))


def test_a_build_function_may_wait_for_fits_in_other_threads():
    def build(input_shape, n_outputs):
        search()
        return mlp(input_shape, n_outputs)

    assert_same_weights(in_thread(classifier(build).fit, X, y).get(), classifier().fit(X, y))


def test_fits_may_wait_for_each_other():
    barrier = threading.Barrier(2)

    def in_step(seed):
        meet = On("on_epoch_end", lambda net, **_: barrier.wait())
        return classifier(random_state=seed, module__dropout=0.2, callbacks=[meet]).fit(X, y)

    with ThreadPoolExecutor(2) as pool:
        for seed, net in enumerate(pool.map(in_step, range(2))):
            assert_same_weights(net, classifier(random_state=seed, module__dropout=0.2).fit(X, y))


def test_unseeded_fits_inside_a_seeded_one_differ():
    nets = []
    fit(
        classifier,
        act=lambda: nets.append(in_thread(torch_net(random_state=None).fit, X, y).get()),
        epochs=2,
    )
    assert distance(*nets) > 1e-3
