"""What all Keras nets share: checks of parameters, steps that the user calls, several heads."""

from skorch_keras_accel import KerasClassifier, KerasNet

import keras
import numpy as np
import pytest
import torch
from helpers import QUIET, On, assert_same_weights, classification, classifier, mlp, regressor
from keras import layers
from refusals import X, assert_refused, y
from sklearn.exceptions import NotFittedError
from sklearn.metrics import log_loss
from skorch.callbacks import EarlyStopping


def with_units(input_shape, units, head="softmax"):
    return mlp(input_shape, units, head=head)


FROM_LOGITS = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
BAD_PARAMS = {
    "width": ({"module": with_units, "module__units": 4}, "4 units, but y has 3 classes"),
    "double softmax": ({"criterion": FROM_LOGITS}, "contradicts the model's softmax"),
    "torch double softmax": ({"criterion": torch.nn.CrossEntropyLoss}, "contradicts"),
    "no softmax": (
        {"criterion": "categorical_crossentropy", "module__head": None},
        "contradicts the model's logits.*from_logits=True",
    ),
    "relu head": ({"criterion": "categorical_crossentropy", "module__head": "relu"}, "contradicts"),
    "no return": ({"module": lambda: None}, "returned None.*return model"),
    "torch module": ({"module": torch.nn.Linear}, "AccelerateMixin"),
    "missing argument": ({"module": with_units}, "set module__units"),
    "instance argument": ({"module": mlp((6,), 3), "module__hidden": 3}, "module__hidden cannot"),
    "misspelt argument": ({"module__hiden": 3}, "Did you mean 'module__hidden'"),
    "misspelt prefix": ({"optimiser__beta_1": 0.5}, "Did you mean 'optimizer__beta_1'"),
    "optimizer option": ({"optimizer__betta": 0.5}, "betta"),
    "optimizer": ({"optimizer": "adamm"}, "adamm"),
    "criterion": ({"criterion": "msee"}, "msee"),
    "torch function": ({"criterion": torch.nn.functional.nll_loss}, "torch.nn class"),
    "one callback": ({"callbacks": EarlyStopping()}, "callbacks must be a list"),
    "no callback": ({"callbacks": [print]}, "skorch or Keras callbacks"),
    "lr": ({"lr": -1}, "lr must be"),
    "engine": ({"engine": "fast"}, "engine must be"),
    "batch_size": ({"iterator_train__batch_size": 0}, "batch_size must be"),
    "max_epochs": ({"max_epochs": 1.5}, "max_epochs must be"),
    "train_split": ({"train_split": 5}, "train_split must be"),
    "no validation": ({"train_split": None, "callbacks": [EarlyStopping()]}, "EarlyStopping needs"),
    "class_weight": ({"class_weight": {"0": 2}}, r"keys \['0'\]"),
    "no batches": ({"batch_size": 50, "iterator_train__drop_last": True}, "no batches"),
}


@pytest.mark.parametrize(("params", "message"), BAD_PARAMS.values(), ids=BAD_PARAMS)
def test_bad_parameters(params, message):
    net = classifier().fit(X, y).set_params(**params)
    assert_refused(net, lambda: net.fit(X, y), message)
    new = classifier(**params)
    with pytest.raises((ValueError, TypeError), match=message):
        new.fit(X, y)
    with pytest.raises(NotFittedError):
        new.predict(X)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("hidden", "module__hidden"),
        ("max_epoch", "max_epochs"),
        ("epochs", "max_epochs"),
        ("learning_rate", "lr"),
        ("module_hidden", "module__hidden"),
    ],
)
def test_a_misspelt_parameter_gets_its_spelling(given, meant):
    with pytest.raises(ValueError, match=f"'{given}'.*Did you mean '{meant}'"):
        KerasClassifier(mlp, **{given: 3}).fit(X, y)
    with pytest.raises(ValueError, match=f"Did you mean '{meant}'"):
        KerasClassifier(mlp).set_params(**{given: 3})


@pytest.mark.filterwarnings("ignore:You are using a softmax")
def test_heads_that_cannot_fit_the_target():
    with pytest.raises(ValueError, match="softmax over one unit"):
        classifier(with_units, module__units=1).fit(X, y > 0)
    with pytest.raises(ValueError, match="no label or several"):
        classifier().fit(X, X > 0)
    with pytest.raises(ValueError, match=r"shape \(n, 3\), but the target has shape \(n,\)"):
        regressor(with_units, module__units=3).fit(X, y)


def test_a_changed_module_applies_from_the_next_training():
    net = classifier().fit(X, y)
    assert len(net.set_params(**net.get_params()).partial_fit(X, y).history) == 4
    expected = net.predict_proba(X)
    np.testing.assert_array_equal(net.set_params(module__hidden=5).predict_proba(X), expected)
    assert_same_weights(net.partial_fit(X, y), classifier(module__hidden=5).fit(X, y))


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


@pytest.mark.parametrize("as_dict", [False, True])
def test_several_heads_with_their_own_losses_and_weights(as_dict):
    X, y = classification(90)
    x = keras.Input((6,))
    hidden = layers.Dense(8, "tanh")(x)
    heads = {
        "size": layers.Dense(1, name="size")(hidden),
        "kind": layers.Dense(3, "softmax", name="kind")(hidden),
    }
    model = keras.Model(x, heads if as_dict else list(heads.values()))
    losses = {"kind": "sparse_categorical_crossentropy", "size": "mae"}
    model.compile("sgd", losses, loss_weights={"kind": 2.0, "size": 0.5}, metrics={"kind": "acc"})
    targets, weight = {"kind": y, "size": X[:, 0]}, np.linspace(0, 2, 90)
    net = KerasNet(model, iterator_train__shuffle=False, **QUIET).fit(X, targets, weight)
    targets = targets if as_dict else [targets[name] for name in heads]
    history = model.fit(X, targets, 8, 2, verbose=0, shuffle=False, sample_weight=weight).history
    assert net.engine_ == "traced"
    assert_same_weights(net, model, 1e-5)
    for name, values in history.items():
        np.testing.assert_allclose(net.history[:, f"train_{name}"], values, atol=1e-5)
    ours, theirs = net.predict(X), model.predict(X, verbose=0)
    keras.tree.map_structure(lambda a, b: np.testing.assert_allclose(a, b, atol=1e-5), ours, theirs)
