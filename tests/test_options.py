"""Each option takes effect, or is refused by name."""

import functools
import os
import pickle
import signal

from skorch_keras_accel import vectorized
from skorch_keras_accel.callbacks import ResumeCheckpoint

import joblib
import keras
import numpy as np
import pytest
import torch
from helpers import On, assert_same_weights, classification, classifier, distance, mlp, torch_net
from keras import optimizers
from sklearn.base import clone
from sklearn.metrics import log_loss
from skorch.callbacks import LRScheduler
from skorch.history import History

X, y = classification(40)
both_nets = pytest.mark.parametrize("make", [torch_net, classifier])
IN_ORDER = {"iterator_train__shuffle": False}


class MyHistory(History):
    pass


@both_nets
@pytest.mark.parametrize("cls", [History, MyHistory])
def test_a_given_history_is_filled(make, cls):
    net = make(history=(given := cls())).fit(X, y)
    assert net.history is given
    twin = clone(net).set_params(max_epochs=3).fit(X, y)
    assert (type(twin.history), len(twin.history), len(given)) == (cls, 3, 2)
    assert type(pickle.loads(pickle.dumps(net)).history) is cls


@pytest.mark.parametrize("optimizer", ["sgd", torch.optim.SGD])
@pytest.mark.parametrize("name", ["optimizer__lr", "optimizer__learning_rate"])
def test_a_learning_rate_is_given_once(optimizer, name):
    expected = classifier(optimizer=optimizer, lr=0.3).fit(X, y)
    for params in ({name: 0.3}, {name: 0.3, "lr": 0.3}, {name: None, "lr": 0.3}):
        assert_same_weights(classifier(optimizer=optimizer, **params).fit(X, y), expected)
    with pytest.raises(ValueError, match=f"lr=0.3 and {name}=0.1 both set"):
        expected.set_params(**{name: 0.1}).partial_fit(X, y)


@pytest.mark.parametrize("epochs", [0, 1, 3])
def test_keras_callbacks_see_the_epochs_argument(epochs):
    seen = []
    look = keras.callbacks.LambdaCallback(
        on_train_begin=lambda _: seen.append(look.params["epochs"])
    )
    net = classifier(callbacks=[look]).fit(X, y, epochs=epochs).partial_fit(X, y, epochs=epochs)
    assert (seen, len(net.history)) == ([epochs, 2 * epochs], 2 * epochs)


@both_nets
def test_a_checkpoint_does_not_go_beyond_the_epochs_argument(make, tmp_path):
    net = make(callbacks=[ResumeCheckpoint(tmp_path)], max_epochs=3).fit(X, y)
    for epochs in (0, 1, 4):
        assert_same_weights(net.fit(X, y, epochs=epochs), make(max_epochs=epochs).fit(X, y))
    with pytest.raises(ValueError, match="epochs must be"):
        net.fit(X, y, epochs=-1)


# Several optimizers


def by_map():
    rules = {".*hidden/kernel": (adam := optimizers.Adam(0.01)), ".*hidden/bias": adam}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.1, 0.5), rules))


def by_function():
    adam, sgd = optimizers.Adam(0.01), optimizers.SGD(0.1, 0.5)
    return optimizers.MultiOptimizer(lambda variable: adam if "hidden" in variable.path else sgd)


both_kinds = pytest.mark.parametrize("make_optimizer", [by_map, by_function])


@both_kinds
@pytest.mark.parametrize("engine", ["traced", "eager"])
def test_a_multi_optimizer_makes_keras_updates_and_is_not_changed(make_optimizer, engine):
    model, given = mlp((6,), 3), make_optimizer()
    net = classifier(model, optimizer=given, engine=engine, max_epochs=4, **IN_ORDER)
    net = clone(net.fit(X, y)).fit(X, y)
    model.compile(given, "sparse_categorical_crossentropy")
    model.fit(X, y, 8, 4, verbose=0, shuffle=False)
    assert_same_weights(net, model, 1e-5)


@both_kinds
def test_a_multi_optimizer_is_stored_scheduled_and_extended(make_optimizer, tmp_path):
    def frozen():
        model = mlp((6,), 3)
        model.get_layer("hidden").trainable = False
        return model

    def make():
        return classifier(
            frozen, optimizer=make_optimizer(), callbacks=[LRScheduler("ExponentialLR", gamma=0.5)]
        )

    net = make().fit(X, y)
    net.save_state(tmp_path / "state")
    nets = [net, pickle.loads(pickle.dumps(net)), make().load_state(tmp_path / "state")]
    before = net.module_.get_layer("hidden").get_weights()
    for each in nets:
        each.module_.get_layer("hidden").trainable = True
        assert_same_weights(each.partial_fit(X, y), net)
        rates = sorted(float(part.learning_rate) for part in each.module_.optimizer.optimizers)
        assert rates == pytest.approx([0.01 / 16, 0.1 / 16])
    assert distance(net.module_.get_layer("hidden").get_weights(), before) > 1e-3


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"optimizer": by_map(), "lr": 0.1}, "lr cannot be applied to a MultiOptimizer"),
        ({"optimizer": by_map(), "optimizer__clipnorm": 1}, "optimizer__clipnorm cannot"),
        ({"optimizer__param_groups": [("head*", {"lr": 0})]}, "param_groups.*MultiOptimizer"),
        ({"optimizer": optimizers.SGD(), "optimizer__param_groups": []}, "MultiOptimizer"),
    ],
)
def test_what_a_keras_optimizer_cannot_take_is_refused(params, message):
    with pytest.raises(ValueError, match=message):
        classifier(**params).fit(X, y)


# Steps that the user calls


WEIGHTS = np.linspace(0, 2, 40, dtype="float32")


def weighted_loss(net):
    return log_loss(y, net.predict_proba(X), sample_weight=WEIGHTS)


def test_steps_outside_a_fit_take_sample_weights():
    params = {"optimizer": "sgd", "lr": 0.5, "batch_size": -1, "max_epochs": 1}
    net = classifier(**params).initialize(X, y)
    expected = weighted_loss(net)
    for step in (net.validation_step, net.train_step):
        assert step((X, y, WEIGHTS))["loss"].item() == pytest.approx(expected, rel=1e-5)
    assert_same_weights(net, classifier(**params).fit(X, y, WEIGHTS), 1e-6)
    with pytest.raises(ValueError, match="class_weight"):
        net.set_params(class_weight="balanced").train_step((X, y))


@pytest.mark.parametrize("hook", ["on_batch_end", "on_epoch_end"])
def test_a_step_that_a_callback_calls_has_its_own_weights(hook):
    found = []

    def look(net, **_):
        found.append(net.validation_step((X, y, WEIGHTS))["loss"].item() - weighted_loss(net))
        found.append(net.validation_step((X, y))["loss"].item() - log_loss(y, net.predict_proba(X)))

    classifier(callbacks=[On(hook, look)], batch_size=-1, engine="eager").fit(X, y, WEIGHTS[::-1])
    assert found == pytest.approx([0] * 4, abs=1e-5)


# Ctrl-C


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


# The order of Keras's hooks

HOOKS = [name for name in vars(keras.callbacks.Callback) if name.startswith("on_")]


def recorder(name, calls, per_batch, stop_at):
    def note(self, *args, hook, logs=None):
        logs = logs or next((each for each in args if isinstance(each, dict)), {})
        index = [each for each in args if isinstance(each, int)]
        values = {key: float(logs[key]) for key in logs if not key.endswith("acc")}
        calls.append((name, hook, *index, pytest.approx(values, abs=1e-5)))
        if (hook, *index) == stop_at:
            setattr(self.model, "stop_evaluating" if "test" in hook else "stop_training", True)

    hooks = [
        each for each in HOOKS if "batch" not in each or (per_batch and "on_batch" not in each)
    ]
    methods = {hook: functools.partialmethod(note, hook=hook) for hook in hooks}
    return type("Recorder", (keras.callbacks.Callback,), methods)()


@pytest.mark.parametrize(
    ("per_batch", "stop_at"),
    [
        (False, None),
        (True, None),
        (True, ("on_train_batch_end", 2)),
        (True, ("on_test_batch_end", 1)),
    ],
)
def test_keras_callbacks_get_the_calls_of_keras_fit_in_its_order(per_batch, stop_at):
    ours, theirs = [], []
    model = mlp((6,), 3)
    model.compile(optimizers.SGD(0.1), "sparse_categorical_crossentropy", metrics=["accuracy"])
    first, second = (
        [recorder(n, calls, per_batch, stop_at) for n in "ab"] for calls in (ours, theirs)
    )
    classifier(model, callbacks=first, max_epochs=4, **IN_ORDER).fit(
        X, y, X_val=X[:20], y_val=y[:20]
    )
    model.fit(
        X, y, 8, 4, verbose=0, callbacks=second, validation_data=(X[:20], y[:20]), shuffle=False
    )
    assert [(*each[:-1], each[-1].expected) for each in ours] == theirs


@pytest.mark.parametrize("return_as", ["generator", "generator_unordered"])
def test_a_generator_of_results_is_refused_inside_vectorized(return_as):
    with (
        vectorized(progress=False),
        pytest.raises(ValueError, match=r"return_as.*inside vectorized"),
    ):
        joblib.Parallel(return_as=return_as)
