"""A callback and the loss that share a variable go on sharing it, or training is refused."""

import copy
import pickle

from skorch_keras_accel import KerasRegressor, vectorized

import cloudpickle
import keras
import numpy as np
import pytest
import torch
from against_keras import IN_ORDER, X, by_keras, linear, y
from helpers import assert_same_weights, regressor, torch_net
from joblib import Parallel, delayed
from keras import ops
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV, cross_validate
from skorch.callbacks import Callback

TARGET = y[:, None]
WEIGHT = keras.Variable(0.0, trainable=False)
NUMBER = 0.0


class Anneal(keras.callbacks.Callback):
    def __init__(self, weight, rate=1.0):
        super().__init__()
        self.weight = weight
        self.rate = rate

    def on_epoch_begin(self, epoch, logs=None):
        getattr(self.weight, "weight", self.weight).assign(self.rate * epoch)


def penalized(true, predicted, weight):
    return ops.mean((true - predicted) ** 2 + weight * predicted**2, axis=-1)


def with_global(true, predicted):
    return penalized(true, predicted, WEIGHT)


class Penalized(keras.Loss):
    def __init__(self, **options):
        super().__init__(**options)
        self.weight = keras.Variable(0.0, trainable=False)

    def call(self, true, predicted):
        return penalized(true, predicted, self.weight)


def in_closure():
    weight = keras.Variable(0.0, trainable=False)
    return lambda true, predicted: penalized(true, predicted, weight), [Anneal(weight)]


def in_instance():
    loss = Penalized()
    return loss, [Anneal(loss)]


def pickled(net):
    return pickle.loads(pickle.dumps(net))


@pytest.mark.parametrize("make", [in_closure, in_instance, lambda: (with_global, [Anneal(WEIGHT)])])
@pytest.mark.parametrize("duplicate", [clone, copy.deepcopy, pickled])
def test_the_callback_of_a_copy_anneals_the_variable_that_its_loss_reads(make, duplicate):
    loss, callbacks = make()
    expected = by_keras(linear(), loss, X, TARGET, callbacks=callbacks)
    loss, callbacks = make()
    net = KerasRegressor(linear, loss, callbacks=callbacks, **IN_ORDER)
    assert_same_weights(duplicate(net).fit(X, TARGET), expected, atol=1e-5)

    fitted = duplicate(net.fit(X, TARGET, epochs=1))
    fitted.partial_fit(X, TARGET, epochs=3 if duplicate is clone else 2)
    assert_same_weights(fitted, expected, atol=1e-5)


def test_a_copy_that_has_parted_them_predicts_but_refuses_to_train():
    loss, (anneal,) = in_closure()
    weight = anneal.weight
    callback = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: weight.assign(epoch))
    net = KerasRegressor(linear, loss, callbacks=[callback], **IN_ORDER).fit(X, y)
    loaded = cloudpickle.loads(cloudpickle.dumps(net))
    np.testing.assert_array_equal(loaded.predict(X), net.predict(X))
    with pytest.raises(ValueError, match="each have their own copy of the variable"):
        loaded.partial_fit(X, y)


def test_a_clone_of_a_torch_net_keeps_a_tensor_of_two_parameters_one():
    class Holding(Callback):
        def __init__(self, weight):
            self.weight = weight

    weight = torch.ones(3)
    twin = clone(torch_net(criterion__weight=weight, callbacks=[Holding(weight)]))
    assert twin.callbacks[0].weight is twin.criterion__weight is not weight


def test_a_callback_that_holds_the_users_own_model_is_refused():
    model = linear()
    freeze = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "trainable", 0))
    with pytest.raises(ValueError, match="refers to your Sequential, but the net trains a copy"):
        regressor(model, callbacks=[freeze]).fit(X, y)


class SetNumber(keras.callbacks.Callback):
    def __init__(self, rate):
        super().__init__()
        self.rate = rate

    def on_epoch_begin(self, epoch, logs=None):
        global NUMBER
        NUMBER = self.rate * epoch


class SetVariable(SetNumber):
    def on_epoch_begin(self, epoch, logs=None):
        WEIGHT.assign(self.rate * epoch)


def with_number(true, predicted):
    return penalized(true, predicted, NUMBER)


@pytest.mark.parametrize(("loss", "make"), [(with_global, SetVariable), (with_number, SetNumber)])
def test_a_vectorized_search_follows_a_global_that_a_callback_sets(loss, make):
    def scores():
        grid = {"callbacks": [[make(0.0)], [make(1.0)]]}
        search = GridSearchCV(regressor(criterion=loss, max_epochs=4), grid, cv=2, refit=False)
        return search.fit(X, y).cv_results_["mean_test_score"]

    expected = scores()
    with vectorized() as report:
        np.testing.assert_allclose(scores(), expected, rtol=1e-5)
    assert report.stacked == 0


def test_the_reason_for_not_stacking_names_the_global_and_its_reader():
    net = regressor(criterion=with_number, callbacks=[SetNumber(1.0)], max_epochs=4)
    with vectorized(progress=False):
        results = cross_validate(net, X, y, cv=2, return_estimator=True)
    for fitted in results["estimator"]:
        assert "a callback may assign to NUMBER, which criterion_ reads" in fitted.engine_reason_


def test_one_callback_object_in_fits_that_take_turns_is_refused():
    stop = keras.callbacks.EarlyStopping("loss")
    fits = [delayed(regressor(callbacks=[stop], max_epochs=4).fit)(X, y) for _ in range(2)]
    with vectorized(), pytest.raises(ValueError, match="One EarlyStopping is in several nets"):
        Parallel()(fits)


def test_a_callback_that_a_search_has_copied_with_its_variable_is_refused():
    grid = {"callbacks": [[Anneal(WEIGHT)]]}
    search = GridSearchCV(regressor(criterion=with_global), grid, cv=2, error_score="raise")
    with pytest.raises(ValueError, match="each have their own copy of the variable"):
        search.fit(X, y)
