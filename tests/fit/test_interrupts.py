"""Ctrl-C ends a fit or a search with `KeyboardInterrupt`, and leaves a usable net."""

import functools
import os
import signal

import pytest
from helpers import On, classification, classifier, torch_net
from marks import both_nets
from sklearn.model_selection import GridSearchCV

X, y = classification(40)


def raising(number, frame):
    raise KeyboardInterrupt


def forgetful(number, frame):
    del number, frame
    stop()


def replacing_itself(*args):
    signal.signal(signal.SIGINT, signal.default_int_handler)
    raise KeyboardInterrupt


def stop(*args, **kwargs):
    raise KeyboardInterrupt


def press_ctrl_c(net, **_):
    os.kill(os.getpid(), signal.SIGINT)


def press_and_raise_another(net, **_):
    try:
        press_ctrl_c(net)
    except KeyboardInterrupt:
        raise KeyboardInterrupt("cleaned up") from None


@both_nets
@pytest.mark.parametrize("act", [press_ctrl_c, press_and_raise_another])
@pytest.mark.parametrize(
    "handler",
    [signal.default_int_handler, raising, forgetful, replacing_itself, functools.partial(raising)],
)
def test_ctrl_c_under_any_handler_is_no_early_stop(make, act, handler):
    before = signal.signal(signal.SIGINT, handler)
    try:
        assert len(make(callbacks=[On("on_epoch_end", stop)]).fit(X, y).history) == 1
        with pytest.raises(KeyboardInterrupt):
            make(callbacks=[On("on_epoch_end", act)]).fit(X, y)
    finally:
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("make", [classifier, torch_net])
def test_ctrl_c_stops_a_whole_search_and_leaves_a_usable_net(make):
    X, y = classification(60)
    fits, ends = [], []

    def press(net, **_):
        if len(net.history) == 2:
            fits.append(net)
            signal.raise_signal(signal.SIGINT)

    callbacks = [On("on_epoch_end", press), On("on_train_end", lambda *_, **__: ends.append(1))]
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            GridSearchCV(make(callbacks=callbacks, max_epochs=5), {"lr": [0.1, 0.2]}).fit(X, y)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert len(fits) == len(ends) == 1
    assert fits[0].score(X, y) > 0.6
    assert len(fits[0].partial_fit(X, y).history) == 7
