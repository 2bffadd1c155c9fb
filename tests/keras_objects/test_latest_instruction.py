"""The latest instruction wins, for what it names and nothing else."""

import pickle

from skorch_keras_accel.callbacks import EMA

import keras
import numpy as np
import pytest
import torch
from against_keras import CLASSES, X, output, y
from helpers import classification, classifier, linear_mlp, regressor, torch_net
from keras import layers
from sklearn.base import clone
from skorch.callbacks import Freezer, LRScheduler


def kernel_of(net, name="hidden"):
    return net.module_.get_layer(name).get_weights()[0]


def rate_of(net):
    return net.optimizer_.param_groups[0]["lr"]


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adam])
def test_a_replaced_head_is_trained(optimizer):
    net = regressor(optimizer=optimizer, lr=0.02).fit(X, y)
    net.module_.pop()
    net.module_.add(layers.Dense(1, name="new"))
    before = kernel_of(net, "new")
    assert abs(kernel_of(net.partial_fit(X, y), "new") - before).max() > 0.01


def test_a_softmax_that_is_added_later_gives_the_probabilities():
    net = classifier(linear_mlp).fit(X, CLASSES)
    expected = net.predict_proba(X)
    net.module_.add(layers.Softmax())
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-6)
    loss = -np.log(expected[np.arange(80), CLASSES]).mean()
    np.testing.assert_allclose(net.evaluate(X, CLASSES)["loss"], loss, rtol=1e-5)


def test_new_metrics_keep_the_loss_that_the_fitted_model_was_compiled_with():
    net = regressor(criterion="mse").fit(X, y)
    net.module_.compile("sgd", "mae")
    errors = net.partial_fit(X, y).set_params(metrics=["mse"]).partial_fit(X, y).predict(X) - y
    expected = {"loss": abs(errors).mean(), "mse": (errors**2).mean()}
    assert net.evaluate(X, y) == pytest.approx(expected, rel=1e-4)


def test_an_option_that_is_set_after_compiling_changes_the_compiled_optimizer():
    net = regressor(optimizer="adam", lr=0.02).fit(X, y)
    net.module_.compile(keras.optimizers.SGD(0.125), "mse")
    optimizer = net.set_params(optimizer__clipnorm=0.5).partial_fit(X, y).module_.optimizer
    assert (type(optimizer).__name__, optimizer.clipnorm, rate_of(net)) == ("SGD", 0.5, 0.125)
    assert rate_of(net.set_params(lr=1e-5).partial_fit(X, y)) == 1e-5
    assert rate_of(net.fit(X, y)) == pytest.approx(1e-5)
    assert type(net.module_.optimizer).__name__ == "Adam"


def test_a_new_option_keeps_a_rate_that_was_set_on_the_model():
    net = regressor(lr=0.02).fit(X, y)
    net.module_.optimizer.learning_rate = 0.125
    assert rate_of(net.set_params(optimizer__clipnorm=1.0).partial_fit(X, y)) == 0.125


def test_a_number_in_place_of_a_schedule_keeps_the_optimizers_state():
    net = regressor(lr=keras.optimizers.schedules.CosineDecay(0.1, 100)).fit(X, y)
    assert int(net.set_params(lr=0.01).partial_fit(X, y).module_.optimizer.iterations) == 40


def test_a_state_file_opens_with_an_option_that_only_the_compiled_optimizer_takes(tmp_path):
    net = regressor().fit(X, y)
    net.module_.compile("sgd", "mse")
    net.set_params(optimizer__momentum=0.5).save_state(tmp_path / "state")
    loaded = clone(net).load_state(tmp_path / "state")
    expected = net.partial_fit(X, y).predict(X)
    np.testing.assert_allclose(loaded.partial_fit(X, y).predict(X), expected, atol=1e-6)


def absolute_error(true, predicted):
    return keras.ops.mean(abs(true - predicted), axis=-1)


def test_a_state_file_names_a_compiled_loss_of_the_users(tmp_path):
    net = regressor().fit(X, y)
    net.module_.compile("sgd", absolute_error)
    net.save_state(tmp_path / "state")
    with pytest.raises(ValueError, match="compiled with \\['absolute_error'\\]"):
        clone(net).load_state(tmp_path / "state")
    loaded = regressor(criterion=absolute_error).load_state(tmp_path / "state")
    expected = net.partial_fit(X, y).predict(X)
    np.testing.assert_allclose(loaded.partial_fit(X, y).predict(X), expected, atol=1e-6)


@pytest.mark.parametrize("copied", [False, True])
@pytest.mark.parametrize("make", [classifier, torch_net])
def test_a_lambda_schedule_goes_on_from_a_new_rate(make, copied):
    data = classification()
    net = make(callbacks=[LRScheduler("LambdaLR", lr_lambda=decay)], lr=0.1).fit(*data)
    net = pickle.loads(pickle.dumps(net)) if copied else net
    net.set_params(lr=1e-5).partial_fit(*data)
    assert net.history[:, "event_lr"] == pytest.approx([0.1, 0.09, 1e-5 * 0.9**2, 1e-5 * 0.9**3])
    assert rate_of(net) == pytest.approx(1e-5 * 0.9**4)


def decay(epoch):
    return 0.9**epoch


def test_a_new_rate_is_refused_under_a_schedule_that_would_ignore_it():
    schedule = LRScheduler(torch.optim.lr_scheduler.OneCycleLR, max_lr=0.1, total_steps=9)
    net = regressor(callbacks=[schedule]).fit(X, y)
    with pytest.raises(ValueError, match="LRScheduler's OneCycleLR"):
        net.set_params(lr=1e-5)
    assert net.lr is None
    assert rate_of(net.set_params(lr=1e-5, callbacks=None).partial_fit(X, y)) == 1e-5


@pytest.mark.parametrize("averaging", [{"callbacks": [EMA()]}, {"optimizer__use_ema": True}])
def test_a_frozen_layer_stays_as_it_is_under_an_average(averaging):
    net = clone(regressor(lr=0.02, **averaging)).fit(X, y)
    hidden = net.module_.get_layer("hidden")
    hidden.trainable = False
    hidden.bias.assign(np.ones(8))
    before = hidden.get_weights()
    net.partial_fit(X, y)
    np.testing.assert_equal(hidden.get_weights(), before)


def test_a_layer_that_a_callback_freezes_stays_as_it_is_under_ema():
    net = regressor(lr=0.02, callbacks=[EMA(0.9), Freezer("hidden*", at=3)]).fit(X, y)
    before = kernel_of(net)
    np.testing.assert_array_equal(kernel_of(net.partial_fit(X, y)), before)


def on_backbone(backbone):
    return keras.Sequential([keras.Input((3,)), backbone, layers.Dense(1)])


@pytest.mark.parametrize("way", ["parameter", "closure", "model"])
def test_unfreezing_the_backbone_that_was_passed_takes_effect(way):
    parts = [layers.Dense(4, name="dense"), layers.BatchNormalization(name="norm")]
    backbone = keras.Sequential([keras.Input((3,)), *parts], name="backbone")
    backbone.trainable = False
    before = output(backbone, X)
    modules = {"closure": lambda: on_backbone(backbone), "model": on_backbone(backbone)}
    given = {"module": modules[way]} if way in modules else {"module__backbone": backbone}
    net = regressor(**{"module": on_backbone, **given}).fit(X, y)

    backbone.trainable = True
    backbone.get_layer("norm").trainable = False
    copy = net.partial_fit(X, y).module_.get_layer("backbone")
    assert [layer.trainable for layer in copy.layers] == [True, False]
    assert not np.allclose(output(copy, X), before)
    np.testing.assert_array_equal(output(backbone, X), before)

    copy.trainable = False
    assert not net.partial_fit(X, y).module_.get_layer("backbone").trainable_weights
