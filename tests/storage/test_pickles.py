"""Pickle, joblib, deepcopy and clone."""

import copy
import io
import pickle
import pickletools

from skorch_keras_accel import KerasNet

import joblib
import keras
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from helpers import (
    assert_same_weights,
    classification,
    classifier,
    distance,
    mlp,
    run_python,
    torch_net,
    weights,
    with_scaler,
)
from keras import layers, ops
from marks import both_nets
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.utils.validation import check_is_fitted
from skorch.callbacks import Callback, EpochScoring, LRScheduler

X, y = classification(40)


def via_pickle(net):
    return pickle.loads(pickle.dumps(net))


def via_joblib(net):
    buffer = io.BytesIO()
    joblib.dump(net, buffer)
    buffer.seek(0)
    return joblib.load(buffer)


COPIERS = [via_pickle, via_joblib, copy.deepcopy]


def assert_copies_train_alike(net, data=(X, y), copiers=COPIERS):
    copies = [copier(net) for copier in copiers]
    if net.initialized_:
        for twin in copies:
            np.testing.assert_array_equal(twin.predict(data[0]), net.predict(data[0]))
    before = weights(net) if net.initialized_ else None
    for twin in copies:
        twin.partial_fit(*data)
    if before is not None:
        assert_same_weights(net, before)
        assert distance(copies[0], before) > 0
    net.partial_fit(*data)
    for twin in copies:
        assert_same_weights(twin, net)
        assert twin.history[-1, "train_loss"] == net.history[-1, "train_loss"]


class FailOnce(Callback):
    def __init__(self, error):
        self.error = error

    def on_batch_end(self, net, **kwargs):
        if len(net.history) == 2 and len(net.history[-1, "batches"]) == 3:
            raise self.error


SETTINGS = {
    "plain": lambda: {},
    "bf16": lambda: {"mixed_precision": "bf16", "unwrap_after_train": False},
    "fp16": lambda: {"mixed_precision": "fp16"},
    "accelerator": lambda: {"accelerator": Accelerator()},
    "accelerator bf16": lambda: {
        "accelerator": Accelerator(mixed_precision="bf16", gradient_accumulation_steps=2)
    },
    "accelerator fp16": lambda: {"accelerator": with_scaler(2.0**19, mixed_precision="fp16")},
}


@both_nets
@pytest.mark.parametrize("settings", SETTINGS.values(), ids=SETTINGS)
@pytest.mark.parametrize("stage", ["new", "fitted", "stopped", "failed"])
def test_a_copy_trains_on_as_the_original(make, settings, stage):
    errors = {"stopped": KeyboardInterrupt, "failed": OSError}
    callbacks = [LRScheduler("ExponentialLR", gamma=0.9)]
    callbacks += [FailOnce(errors[stage])] if stage in errors else []
    params = {"module__dropout": 0.2, "iterator_train__shuffle": True, "optimizer__momentum": 0.5}
    params["optimizer"] = torch.optim.SGD if make is torch_net else "rmsprop"
    net = make(callbacks=callbacks, **params, **settings())
    fresh = clone(net)
    if stage == "failed":
        with pytest.raises(OSError):
            net.fit(X, y)
    elif stage != "new":
        net.fit(X, y)
    clones = [clone(net), clone(via_pickle(net))]
    assert_copies_train_alike(net, copiers=[via_pickle, copy.deepcopy])
    fresh.set_params(max_epochs=1).fit(X, y)
    for twin in clones:
        with pytest.raises(NotFittedError):
            check_is_fitted(twin)
        assert_same_weights(twin.set_params(max_epochs=1).fit(X, y), fresh)


@both_nets
@pytest.mark.parametrize("optimizer", [torch.optim.Adam, torch.optim.LBFGS])
def test_a_copy_of_an_unseeded_net_with_a_torch_optimizer(make, optimizer):
    torch.manual_seed(0)
    params = {"iterator_train__shuffle": True, "random_state": None, "batch_size": 20}
    assert_copies_train_alike(make(optimizer=optimizer, lr=0.001, **params).fit(X, y))


@both_nets
def test_deepcopy_and_clone_keep_the_accelerator_and_a_pickle_does_not(make):
    net = make(accelerator=Accelerator(), verbose=1).fit(X, y)
    assert copy.deepcopy(net).accelerator is clone(net).accelerator is net.accelerator
    assert via_pickle(net).accelerator is None
    assert b"accelerate." not in pickle.dumps(net)


class PickleMidFit(Callback):
    def on_epoch_end(self, net, **kwargs):
        PickleMidFit.stored = pickle.dumps(net)


@both_nets
def test_no_pickle_holds_training_data(make):
    X, y = classification(20_000)
    scoring = EpochScoring("accuracy", on_train=True)
    net = make(accelerator=Accelerator(), batch_size=10_000, callbacks=[scoring, PickleMidFit()])
    for stored in (pickle.dumps(net.fit(X, y)), PickleMidFit.stored):
        assert len(stored) < 20_000
        assert pickle.loads(stored).predict(X).shape == y.shape


def test_a_pickle_names_no_private_module():
    callbacks = [keras.callbacks.EarlyStopping(), LRScheduler("ExponentialLR", gamma=0.9)]
    net = classifier(callbacks=callbacks, metrics=["acc"], optimizer=keras.optimizers.SGD())
    stored = pickle.dumps(net.fit(X, y))
    strings = {arg for _, arg, _ in pickletools.genops(stored) if isinstance(arg, str)}
    assert {text for text in strings if text.startswith("skorch_keras_accel")} == {
        "skorch_keras_accel.classifier"
    }


def test_a_newer_format_is_refused():
    net = classifier().fit(X, y)
    with pytest.raises(ValueError, match=r"format 99.*Upgrade"):
        copy.deepcopy(net).__setstate__({**net.__getstate__(), "_format_version": 99})


# Models that Keras's own pickling fails on, or gets wrong


class Scale(layers.Layer):
    def __init__(self, factor):
        super().__init__()
        self.factor = factor

    def build(self, shape):
        self.gain = self.add_weight(shape[-1:], "ones")

    def call(self, x):
        return x * self.gain * self.factor


class Forgetful(layers.Layer):
    def __init__(self, function=ops.tanh, offset=0.0, **kwargs):
        super().__init__(**kwargs)
        self.function = function
        self.offset = offset

    def call(self, x):
        return self.function(x) + self.offset

    def get_config(self):
        return super().get_config()


class Residual(layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def build(self, shape):
        self.inner.build(shape)

    def call(self, x):
        return x + self.inner(x)


class Subclassed(keras.Model):
    def __init__(self, n_outputs=3, hidden=4):
        super().__init__()
        self.stack = [layers.Dense(hidden, "tanh", name="twin") for _ in range(11)]
        self.head = layers.Dense(n_outputs)

    def call(self, x):
        for layer in self.stack:
            x = layer(x)
        return self.head(x)


def halve(x):
    return x / 2


def local_class():
    class Local(layers.Layer):
        def call(self, x):
            return ops.sin(x)

    return Local()


def adapted():
    layer = layers.Normalization()
    layer.adapt(X)
    return layer


LAYERS = {
    "unregistered": lambda: Scale(0.5),
    "incomplete config": lambda: Forgetful(ops.sin, 1.0),
    "lambda with a global": lambda: layers.Lambda(lambda x: ops.sin(x)),
    "lambda activation": lambda: layers.Dense(6, lambda x: ops.sin(x)),
    "named function": lambda: layers.Dense(6, halve),
    "local class": local_class,
    "no config": lambda: Residual(layers.Dense(6)),
    "seeded": lambda: layers.Dropout(0.3, seed=4),
    "noise": lambda: layers.GaussianNoise(0.3),
    "frozen": lambda: layers.Dense(6, trainable=False),
    "adapted": adapted,
    "nested": lambda: mlp((6,), 6, norm=True),
    "torch module": lambda: layers.TorchModuleWrapper(
        torch.nn.BatchNorm1d(6), output_shape=(None, 6)
    ),
}


def with_layer(kind):
    return keras.Sequential([keras.Input((6,)), LAYERS[kind](), layers.Dense(3)])


@pytest.mark.parametrize("kind", LAYERS)
def test_any_layer_from_a_build_function(kind):
    assert_copies_train_alike(classifier(with_layer, module__kind=kind).fit(X, y))


@pytest.mark.parametrize("kind", LAYERS)
def test_any_layer_in_an_instance(kind):
    model = with_layer(kind)
    expected = keras.ops.softmax(model(X, training=False)).detach().cpu()
    net = classifier(model)
    for twin in (net, via_pickle(net), clone(net)):
        np.testing.assert_allclose(twin.initialize(X, y).predict_proba(X), expected, atol=1e-6)
    assert_copies_train_alike(net.fit(X, y), copiers=[via_pickle])


def test_an_instance_that_cannot_be_copied_is_refused_with_the_fix():
    with pytest.raises(ValueError, match=r"(?s)cannot be copied.*get_config.*function that builds"):
        classifier(tied((6,))).fit(X, y)


@pytest.mark.parametrize("form", ["class", "instance", "built instance"])
def test_a_subclassed_model_with_arguments_and_equal_layer_names(form):
    model = Subclassed(3, hidden=5)
    net = classifier(Subclassed, module__hidden=5) if form == "class" else classifier(model)
    if form == "built instance":
        model(X)
        assert_same_weights(via_pickle(net).initialize(X, y), model)
    assert weights(net.fit(X, y))[0].shape == (6, 5)
    assert_copies_train_alike(net)
    assert bool(model.weights) == (form == "built instance")


def tied(input_shape):
    first = layers.Dense(3)
    x = keras.Input(input_shape)
    again = layers.Lambda(lambda h: ops.matmul(h, first.kernel[:3]), output_shape=(3,))
    return keras.Model(x, again(first(x)))


def test_a_lambda_that_uses_the_models_own_weights():
    assert_copies_train_alike(classifier(tied).fit(X, y))


def test_a_sublayer_that_two_parts_of_an_instance_share():
    class Sharing(keras.Model):
        def __init__(self, units):
            super().__init__()
            self.dense = layers.Dense(6)
            self.again = Residual(self.dense)
            self.head = layers.Dense(units)

        def call(self, x):
            return self.head(self.dense(self.again(x)))

    model = Sharing(3)
    model(X)
    net = classifier(model).initialize(X, y)
    assert net.module_.again.inner is net.module_.dense
    assert_same_weights(net, model)
    assert_copies_train_alike(net.fit(X, y))


ACTIVATION = "relu"


def from_a_global(needs_recipe):
    extra = [layers.Lambda(lambda x: x)] if needs_recipe else []
    return keras.Sequential([keras.Input((6,)), layers.Dense(3, ACTIVATION), *extra])


@pytest.mark.parametrize("needs_recipe", [False, True])
@pytest.mark.filterwarnings("ignore:The model's output comes from an activation")
def test_a_changed_environment_never_changes_a_stored_model(needs_recipe, monkeypatch):
    keras.config.set_dtype_policy("mixed_bfloat16")
    try:
        net = classifier(from_a_global, module__needs_recipe=needs_recipe).fit(X, y)
        stored = pickle.dumps(net)
    finally:
        keras.config.set_dtype_policy("float32")
    np.testing.assert_array_equal(pickle.loads(stored).predict_proba(X), net.predict_proba(X))
    monkeypatch.setitem(globals(), "ACTIVATION", "tanh")
    if needs_recipe:
        with pytest.raises(ValueError, match="activation relu, and now has tanh"):
            pickle.loads(stored)
    else:
        np.testing.assert_array_equal(pickle.loads(stored).predict_proba(X), net.predict_proba(X))


@pytest.mark.parametrize("optimizer", ["adam", torch.optim.Adam])
def test_variables_that_a_fitted_model_gains_are_trained(optimizer):
    net = classifier(optimizer=optimizer).fit(X, y)
    hidden = net.module_.get_layer("hidden")
    hidden.enable_lora(2)
    assert_copies_train_alike(net)
    assert hidden.lora_kernel_b.numpy().all()
    assert_copies_train_alike(net)


def test_changes_to_a_fitted_model_are_kept():
    net = classifier(module__dropout=0.5, module__norm=True).fit(X, y)
    net.module_.get_layer("drop").rate = 0.0
    net.module_.get_layer("hidden").activation = halve
    net.module_.layers[1].trainable = False
    net.module_.get_layer("head").bias.value.requires_grad = False
    net.module_.optimizer.beta_1 = 0.5
    assert_copies_train_alike(net)


def test_a_frozen_weight_that_was_unfrozen_in_torch_stays_unfrozen():
    net = classifier().fit(X, y)
    kernel = net.module_.get_layer("head").kernel
    kernel.trainable = False
    kernel.value.requires_grad = True
    copied = via_pickle(net).module_.get_layer("head").kernel
    assert not copied.trainable
    assert copied.value.requires_grad


class Focal(keras.losses.Loss):
    def __init__(self, gamma):
        super().__init__()
        self.gamma = gamma

    def call(self, y_true, y_pred):
        return -ops.sum(y_true * (1 - y_pred) ** self.gamma * ops.log(y_pred), -1)


class Confidence(keras.Metric):
    def __init__(self, power):
        super().__init__(name="confidence")
        self.power = power
        self.top = self.add_variable((), "zeros")

    def update_state(self, y_true, y_pred, sample_weight=None):
        self.top.assign(ops.maximum(self.top, ops.max(y_pred) ** self.power))

    def result(self):
        return self.top


class Harmonic(keras.optimizers.schedules.LearningRateSchedule):
    def __call__(self, step):
        return 0.1 / (1 + ops.cast(step, "float32"))


@pytest.mark.parametrize("fitted", [False, True])
def test_custom_losses_metrics_and_schedules_without_a_config(fitted):
    optimizer = keras.optimizers.Adam(Harmonic())
    net = classifier(criterion=Focal(3.0), metrics=[Confidence(2)], optimizer=optimizer)
    twin = via_pickle(net.fit(X, y) if fitted else net)
    assert_copies_train_alike(net)
    assert (
        twin.partial_fit(X, y).history[:, "train_confidence"] == net.history[:, "train_confidence"]
    )
    assert not optimizer.built


def test_a_net_trimmed_for_prediction():
    net = classifier().fit(X, y)
    expected = net.predict_proba(X)
    net.trim_for_prediction()
    np.testing.assert_array_equal(via_pickle(net).predict_proba(X), expected)


def test_a_pickle_trains_on_in_a_new_process(tmp_path):
    accelerator = Accelerator(mixed_precision="bf16")
    net = KerasNet(mlp, "mse", accelerator=accelerator, module__dropout=0.2, verbose=0)
    (tmp_path / "net").write_bytes(pickle.dumps((net.fit(X, X), X)))
    code = """
        import pickle, sys
        net, X = pickle.load(open(sys.argv[1], "rb"))
        print(net.partial_fit(X, X).history[-1, "train_loss"])
    """
    loss = float(run_python(code, tmp_path / "net"))
    assert loss == pytest.approx(net.partial_fit(X, X).history[-1, "train_loss"], rel=1e-6)


def test_an_instance_that_shares_its_input_with_a_nested_model():
    x = keras.Input((6,))
    base = keras.Model(x, layers.Dense(4)(x))
    model = keras.Model(x, layers.Dense(3, name="head")(base(x)))
    model.get_layer("head").kernel.trainable = False
    net = via_pickle(classifier(model, max_epochs=0).fit(X, y))
    np.testing.assert_array_equal(net.forward(X), model(X).detach())
    assert [weight.trainable for weight in net.module_.weights] == [True, True, False, True]
