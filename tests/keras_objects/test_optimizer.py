"""The learning rate and Keras's `MultiOptimizer` take effect, or are refused by name."""

import pickle

import keras
import pytest
import torch
from helpers import assert_same_weights, classification, classifier, distance, mlp
from keras import optimizers
from sklearn.base import clone
from skorch.callbacks import LRScheduler

X, y = classification(40)

IN_ORDER = {"iterator_train__shuffle": False}


@pytest.mark.parametrize("optimizer", ["sgd", torch.optim.SGD])
@pytest.mark.parametrize("name", ["optimizer__lr", "optimizer__learning_rate"])
def test_a_learning_rate_is_given_once(optimizer, name):
    expected = classifier(optimizer=optimizer, lr=0.3).fit(X, y)
    for params in ({name: 0.3}, {name: 0.3, "lr": 0.3}, {name: None, "lr": 0.3}):
        assert_same_weights(classifier(optimizer=optimizer, **params).fit(X, y), expected)
    with pytest.raises(ValueError, match=f"lr=0.3 and {name}=0.1 both set"):
        expected.set_params(**{name: 0.1}).partial_fit(X, y)


def by_map():
    adam = optimizers.Adam(0.01)
    rules = {".*hidden/kernel": adam, ".*hidden/bias": adam}
    return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.1, 0.5), rules))


def by_function():
    adam = optimizers.Adam(0.01)
    sgd = optimizers.SGD(0.1, 0.5)
    return optimizers.MultiOptimizer(lambda variable: adam if "hidden" in variable.path else sgd)


both_kinds = pytest.mark.parametrize("make_optimizer", [by_map, by_function])


@both_kinds
@pytest.mark.parametrize("engine", ["traced", "eager"])
def test_a_multi_optimizer_makes_keras_updates_and_is_not_changed(make_optimizer, engine):
    model = mlp((6,), 3)
    given = make_optimizer()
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
    for resumed in nets:
        resumed.module_.get_layer("hidden").trainable = True
        assert_same_weights(resumed.partial_fit(X, y), net)
        rates = sorted(float(part.learning_rate) for part in resumed.module_.optimizer.optimizers)
        assert rates == pytest.approx([0.01 / 16, 0.1 / 16])
    assert distance(net.module_.get_layer("hidden").get_weights(), before) > 1e-3


class Nested(keras.Model):
    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.body = keras.Sequential([keras.layers.Dense(4)])
        self.head = keras.layers.Dense(3, activation="softmax")

    def call(self, x):
        return self.head(self.body(x))


def test_a_rule_finds_weights_whose_paths_keras_has_numbered():
    Nested()
    model = Nested()  # The layers of a second model have numbers in their names.
    model(X)

    def make_optimizer():
        rules = {model.body.weights[0].path: optimizers.Adam(0.05)}
        return optimizers.MultiOptimizer(optimizers.OptimizerMap(optimizers.SGD(0.1), rules))

    net = classifier(model, optimizer=make_optimizer(), max_epochs=2, **IN_ORDER).fit(X, y)
    net = pickle.loads(pickle.dumps(net)).partial_fit(X, y)
    paths = [weight.path for weight in net.module_.weights]
    assert paths == [weight.path for weight in model.weights]
    model.compile(make_optimizer(), "sparse_categorical_crossentropy")
    model.fit(X, y, 8, 4, verbose=0, shuffle=False)
    assert_same_weights(net, model, 1e-5)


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


def test_the_fused_update_is_right_under_another_default_dtype():
    expected = classifier(engine="eager").fit(X, y)
    torch.set_default_dtype(torch.float64)
    try:
        net = classifier().fit(X, y)
    finally:
        torch.set_default_dtype(torch.float32)
    assert_same_weights(net, expected, 1e-5)
