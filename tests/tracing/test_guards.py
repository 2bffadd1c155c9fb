"""A replay is never out of date, whatever Python state the model reads and however it changes."""

import dataclasses
import enum
import functools
import os
import tempfile
import types
from collections import OrderedDict, UserDict, defaultdict, deque, namedtuple
from contextlib import nullcontext
from pathlib import Path
from types import SimpleNamespace

from skorch_keras_accel import vectorized

import keras
import numpy as np
import pytest
import torch
from architectures import around
from engines import X, both_engines, is_replayed, warmed, y
from helpers import On, assert_same_weights, classifier, distance
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers, ops
from sklearn.model_selection import cross_validate
from skorch.callbacks import Freezer, LRScheduler, Unfreezer


class Reading(layers.Layer):
    def __init__(self, read):
        super().__init__()
        self.read = read

    def call(self, x):
        return x * self.read()

    def compute_output_shape(self, shape):
        return shape


# Each holder takes a value, and returns itself with a function to read it and one to replace it.


def attribute_of(make, name="value"):
    def hold(value):
        holder = make()
        setattr(holder, name, value)
        return holder, lambda h: getattr(h, name), lambda h, new: setattr(h, name, new)

    return hold


def item_of(make, key=0):
    def hold(value):
        holder = make()
        holder[key] = value
        return holder, lambda h: h[key], lambda h, new: h.__setitem__(key, new)

    return hold


def subclass_of(base, *args, **members):
    return lambda: type("Mine", (base,), members)(*args)


class Key:
    def __init__(self, value):
        self.value = value


def replace_key(holder, new):
    holder.clear()
    holder[Key(new)] = None


def in_closure(value):
    def get():
        return value

    return get, lambda h: h(), lambda h, new: setattr(h.__closure__[0], "cell_contents", new)


def in_cache(value):
    cached = functools.lru_cache(4)(lambda: [None])
    cached()[0] = value
    return cached, lambda h: h()[0], lambda h, new: h().__setitem__(0, new)


def in_descriptor(value):
    class Field:
        def __get__(self, obj, owner):
            return self.value

    field = Field()
    field.value = value
    owner = type("ParameterHolder", (), {"field": field})()
    return owner, lambda h: h.field, lambda _, new: setattr(field, "value", new)


def in_constructor(value):
    box = [value]

    class Made:
        def __init__(self):
            self.value = box[0]

    return Made, lambda h: h().value, lambda _, new: box.__setitem__(0, new)


def in_first_place(value):
    def set_first(holder, new):
        holder["second"] = new
        holder.move_to_end("first")

    return OrderedDict(first=value, second=value), lambda h: next(iter(h.values())), set_first


def in_new_dict(value):
    return Key(value), lambda h: h.value, lambda h, new: setattr(h, "__dict__", {"value": new})


def in_new_class(value):
    def class_with(value):
        return type("Mine", (), {"value": staticmethod(lambda: value)})

    return (
        class_with(value)(),
        lambda h: h.value(),
        lambda h, new: setattr(h, "__class__", class_with(new)),
    )


HOLDERS = {
    "list": item_of(lambda: [None]),
    "dict": item_of(dict),
    "bookkeeping key": item_of(dict, "_losses"),
    "deque": item_of(lambda: deque([None])),
    "user dict": item_of(UserDict),
    "object array": item_of(lambda: np.empty(1, object)),
    "namespace": attribute_of(types.SimpleNamespace),
    "dataclass": attribute_of(lambda: dataclasses.make_dataclass("Mine", [])()),
    "class from make_dataclass": attribute_of(lambda: dataclasses.make_dataclass("Mine", [])),
    "class": attribute_of(lambda: type("Mine", (), {})),
    "special name of a class": attribute_of(lambda: type("Mine", (), {}), "__value__"),
    "module": attribute_of(lambda: types.ModuleType("mine")),
    "function": attribute_of(lambda: lambda: None),
    "slots": attribute_of(subclass_of(object, __slots__=("value",))),
    "slots beside a dict": attribute_of(subclass_of(object, __slots__=("value", "__dict__"))),
    "ordered dict": attribute_of(OrderedDict),
    "dict subclass": attribute_of(subclass_of(dict)),
    "list subclass": attribute_of(subclass_of(list)),
    "tuple subclass": attribute_of(subclass_of(namedtuple("Pair", "a b"), 1, 2)),
    "float subclass": attribute_of(subclass_of(float)),
    "str subclass": attribute_of(subclass_of(str)),
    "array subclass": attribute_of(subclass_of(np.ndarray, 0)),
    "enum member": attribute_of(lambda: enum.Enum("Mine", "A", module=__name__).A, "extra"),
    "tensor": attribute_of(lambda: torch.ones(1)),
    "partial": attribute_of(lambda: functools.partial(abs)),
    "default factory": lambda value: (
        defaultdict(lambda: value),
        lambda h: h.default_factory(),
        lambda h, new: setattr(h, "default_factory", lambda: new),
    ),
    "key": lambda value: ({Key(value): None}, lambda h: next(iter(h)).value, replace_key),
    "attribute of a key": lambda value: (
        {Key(value): None},
        lambda h: next(iter(h)).value,
        lambda h, new: setattr(next(iter(h)), "value", new),
    ),
    "closure": in_closure,
    "cache": in_cache,
    "descriptor": in_descriptor,
    "constructor": in_constructor,
    "order": in_first_place,
    "replaced dict": in_new_dict,
    "replaced class": in_new_class,
}


def nested(names):
    """Return a function that reads a number through nested holders, and one that changes it."""
    leaf, read, write = HOLDERS[names[0]](1.0)
    root = leaf
    readers = [read]
    for name in names[1:]:
        root, read, _ = HOLDERS[name](root)
        readers.insert(0, read)
    return lambda: functools.reduce(lambda x, f: f(x), readers, root), lambda new: write(leaf, new)


def outputs_after_a_change(names, moment, engine):
    read, write = nested(names)

    def act(net, **_):
        if len(net.history) == 3 and moment == "epochs":
            write(0.25)

    net = classifier(around(lambda: Reading(read)), engine=engine, optimizer="sgd", lr=0.1)
    net.set_params(max_epochs=4, callbacks=[On("on_epoch_begin", act)]).fit(X[:32], y[:32])
    if moment == "predictions":
        warmed(net)
    if moment != "epochs":
        write(0.25)
    if moment == "fits":
        net.fit(X[:32], y[:32])
    return net.engine_reason_, net.forward(X[:3])


def assert_change_is_noticed(names, moment):
    reason, found = outputs_after_a_change(names, moment, engine="auto")
    _, expected = outputs_after_a_change(names, moment, engine="eager")
    torch.testing.assert_close(found, expected, atol=2e-5, rtol=0)
    return reason


@pytest.mark.parametrize("name", HOLDERS)
def test_each_kind_of_holder_is_traced_and_watched(name):
    assert assert_change_is_noticed([name], "epochs") is None


@settings(max_examples=40)
@given(
    names=st.lists(st.sampled_from(sorted(HOLDERS)), min_size=1, max_size=4),
    moment=st.sampled_from(["epochs", "fits", "predictions"]),
)
def test_a_change_in_nested_state_gives_the_eager_result(names, moment):
    assert_change_is_noticed(names, moment)


def test_a_renamed_key_is_noticed():
    modes = {}

    def act(net, **_):
        modes.clear()
        modes["half" if len(net.history) > 2 else "whole"] = True

    build = around(lambda: Reading(lambda: 0.5 if "half" in modes else 1.0))
    assert both_engines(build, callbacks=[On("on_epoch_begin", act)]).engine_ == "traced"


def test_torchs_list_of_a_layers_weights_is_watched_for_user_code():
    class Counting(layers.Layer):
        def call(self, x):
            return x * (1 + len(list(self.parameters())))

    net = warmed(classifier(around(Counting)).fit(X, y))
    assert is_replayed(net)
    net.module_.layers[1].torch_params["extra"] = torch.nn.Parameter(torch.ones(1))
    expected = net.module_(X[:3]).detach().cpu()
    torch.testing.assert_close(net.forward(X[:3]), expected)


def test_code_that_is_replaced_in_place_is_noticed():
    def factor():
        return 1.0

    def act(net, **_):
        factor.__code__ = (lambda: 0.5).__code__ if len(net.history) > 2 else (lambda: 1.0).__code__

    both_engines(around(lambda: Reading(factor)), callbacks=[On("on_epoch_begin", act)])


FILE = Path(tempfile.gettempdir()) / f"factor-{os.getpid()}"
UNWATCHABLE = {
    "buffer": (lambda data=bytearray(b"\1"): data[0], "hidden state"),  # noqa: B008
    "proxy": (lambda data=types.MappingProxyType({0: 1}): data[0], "hidden state"),
    "environment": (lambda: float(os.environ.get("NO_SUCH_FACTOR", 1)), "os.environ"),
    "file": (lambda: 1.0 + FILE.exists(), "may differ each step"),
    "foreign memory": (lambda a=np.ones(1, "f"): torch.from_dlpack(a), "no attribute"),  # noqa: B008
}


@pytest.mark.parametrize(("read", "reason"), UNWATCHABLE.values(), ids=UNWATCHABLE)
def test_state_that_cannot_be_watched_runs_eagerly(read, reason):
    assert reason in both_engines(around(lambda: Reading(read))).engine_reason_


def test_a_borrowed_recording_of_user_code_must_prove_itself(monkeypatch):
    # No guard looks into Keras's own classes.
    build = around(lambda: Reading(lambda: layers.Dense.factor))
    for factor in (1.0, 0.25):
        monkeypatch.setattr(layers.Dense, "factor", factor, raising=False)
        assert both_engines(build).engine_ == "traced"


def test_a_proof_takes_one_recording(recordings):
    build = around(lambda: Reading(lambda: 0.5))
    first = classifier(build, max_epochs=4).fit(X[:40], y[:40])
    second = classifier(build, max_epochs=4).fit(X[:40], y[:40])
    assert len(recordings) == 2 + 1
    assert_same_weights(first, second)


def test_settings_and_global_hooks_that_change_in_a_fit_are_noticed():
    def set_epsilon(net, **_):
        keras.config.set_epsilon(0.3 if len(net.history) in (2, 3) else 1e-7)

    changed = both_engines(callbacks=[On("on_epoch_begin", set_epsilon)])
    assert distance(changed, both_engines()) > 1e-3
    net = warmed(changed)
    with torch.nn.modules.module.register_module_forward_hook(lambda _, __, output: 0 * output):
        assert not net.forward(X[:3]).any()


# The training flag


class ByFlag(layers.Layer):
    def call(self, x):
        return x * (0.5 if self.training else 1.0)


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_train_batch_begin"])
@pytest.mark.parametrize("validates", [False, True])
def test_a_layers_training_flag_is_what_it_is_in_keras(hook, validates):
    def switch(self, index, logs=None):
        self.model.layers[1].train(index < 2)

    model = around(ByFlag)((6,), 3)
    model.compile(keras.optimizers.SGD(0.1), keras.losses.SparseCategoricalCrossentropy(True))
    callbacks = [type("Switch", (keras.callbacks.Callback,), {hook: switch})()]
    net = classifier(model, callbacks=callbacks, max_epochs=4, iterator_train__shuffle=False)
    net.fit(X, y, **({"X_val": X, "y_val": y} if validates else {}))
    options = {"validation_data": (X, y) if validates else None, "shuffle": False}
    model.fit(X, y, 8, 4, verbose=0, callbacks=callbacks, **options)
    assert net.engine_ == "traced"
    assert_same_weights(net, model, 2e-5)


def test_a_step_that_sets_a_flag_itself_is_still_traced():
    class Frozen(layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = layers.TorchModuleWrapper(torch.nn.BatchNorm1d(8))

        def call(self, x):
            return self.norm(x, training=False)

        def compute_output_shape(self, shape):
            return shape

    assert both_engines(around(Frozen), train_split=0.25).engine_ == "traced"


# Variables that the step reads or writes


def reading_optimizer(read):
    class Model(keras.Sequential):
        def compute_loss(self, x=None, y=None, y_pred=None, sample_weight=None, training=True):
            extra = read(self.optimizer) * ops.mean(y_pred**2) if self.optimizer.built else 0
            return super().compute_loss(x, y, y_pred, sample_weight, training) + extra

    return lambda: Model([keras.Input((6,)), layers.Dense(3)])


OPTIMIZER_READS = {
    "counter": lambda optimizer: ops.cast(optimizer.iterations, "float32") / 10,
    "rate": lambda optimizer: 3 * optimizer.learning_rate,
    "slot": lambda optimizer: 10 * ops.mean(ops.abs(optimizer.variables[-1])),
    "setting": lambda optimizer: optimizer.momentum,
}


@pytest.mark.parametrize("read", OPTIMIZER_READS.values(), ids=OPTIMIZER_READS)
def test_what_a_step_reads_of_the_optimizer_is_current_alone_and_in_a_stack(read):
    def act(net, **_):
        net.module_.optimizer.learning_rate = 0.2 / len(net.history)
        net.module_.optimizer.momentum = 0.5 / len(net.history)

    params = {"optimizer__momentum": 0.5, "callbacks": [On("on_epoch_end", act)], "max_epochs": 5}
    net = both_engines(reading_optimizer(read), **params)
    assert net.engine_ == "traced"
    assert_stacks_like_eager(net)


def assert_stacks_like_eager(net, engine="stacked", data=(X, y)):
    with vectorized(progress=False):
        found = cross_validate(net, *data, cv=3, return_estimator=True, error_score="raise")
    expected = cross_validate(net.set_params(engine="eager"), *data, cv=3, return_estimator=True)
    for ours, theirs in zip(found["estimator"], expected["estimator"], strict=True):
        assert engine in (None, ours.engine_), ours.engine_reason_
        torch.testing.assert_close(
            ours.forward(data[0]), theirs.forward(data[0]), atol=1e-4, rtol=0
        )


TORCH_NORMS = {
    "batch": lambda: torch.nn.BatchNorm1d(8),
    "instance": lambda: torch.nn.Sequential(
        torch.nn.Unflatten(1, (2, 4)),
        torch.nn.InstanceNorm1d(2, track_running_stats=True),
        torch.nn.Flatten(),
    ),
}


@pytest.mark.parametrize("make", TORCH_NORMS.values(), ids=TORCH_NORMS)
@pytest.mark.parametrize("optimizer", ["sgd", torch.optim.SGD])
def test_a_stack_writes_back_torchs_running_statistics(make, optimizer):
    build = around(lambda: layers.TorchModuleWrapper(make(), output_shape=(None, 8)))
    assert_stacks_like_eager(both_engines(build, optimizer=optimizer, max_epochs=6))


def test_statistics_are_updated_even_if_the_output_is_not_used():
    class Monitor(layers.Layer):
        def __init__(self):
            super().__init__()
            self.norm = layers.TorchModuleWrapper(torch.nn.BatchNorm1d(8, affine=False))

        def call(self, x, training=False):
            self.norm(x, training=training)
            return x - self.norm.module.running_mean.clone()

        def compute_output_shape(self, shape):
            return shape

    assert both_engines(around(Monitor)).engine_ == "traced"


def test_tensors_that_share_memory_are_not_stacked():
    class Tied(layers.Layer):
        def build(self, shape):
            self.scale = self.add_weight(shape=(8,), initializer="ones")
            self.first = self.scale.value.detach()[:1]

        def call(self, x):
            return x * self.scale * self.first

    assert_stacks_like_eager(both_engines(around(Tied), max_epochs=6), "traced")


# The modes that operators run in


class Recurrent(layers.Layer):
    def build(self, shape):
        self.parts = [self.add_weight(shape=s) for s in [(16, 2), (16, 4), (16,), (16,)]]

    def call(self, x):
        zeros = x.new_zeros(1, len(x), 4)
        weights = [part.value for part in self.parts]
        rows = x.reshape(-1, 4, 2)
        return torch.lstm(rows, (zeros, zeros), weights, True, 1, 0.0, True, False, True)[1][0]

    def compute_output_shape(self, shape):
        return shape[0], 4


@pytest.mark.parametrize(
    "params",
    [{}, {"gradient_accumulation_steps": 2}, {"train_split": 0.25}],
)
def test_a_kernel_that_looks_at_the_grad_mode_is_replayed_in_its_own(params):
    assert both_engines(around(Recurrent), **params).engine_ == "traced"
    assert torch.is_grad_enabled()


def test_a_kernel_that_looks_at_the_grad_mode_is_right_in_a_stack_and_compiled():
    net = both_engines(around(Recurrent), (X[:40], y[:40]), max_epochs=6)
    compiled = classifier(**{**net.get_params(), "compile": True, "compile__backend": "aot_eager"})
    assert_same_weights(compiled.fit(X[:40], y[:40]), net, 2e-5)
    assert_stacks_like_eager(net, None)


def test_a_part_without_autocast_stays_so_in_validation():
    class Precise(layers.Layer):
        def call(self, x):
            with torch.autocast(x.device.type, enabled=False):
                return (x.float() + 100) @ torch.eye(8, device=x.device) - 100

        def compute_output_shape(self, shape):
            return shape

    params = {
        "mixed_precision": "bf16",
        "train_split": 0.5,
        "max_epochs": 6,
        "optimizer": torch.optim.SGD,
    }
    assert both_engines(around(Precise), **params).engine_ == "traced"


# Calls that fail


@pytest.mark.parametrize("pattern", ["--+++", "+-+-+", "-+-++", "++-+"])
def test_failed_predictions_leave_the_net_usable(pattern):
    def build():
        return keras.Sequential([layers.Embedding(9, 4), layers.Flatten(), layers.Dense(3)])

    ids = np.arange(176).reshape(44, 4) % 9
    net = classifier(build).fit(ids, y)
    expected = warmed(net, ids[:5]).forward(ids[:5])
    for outcome in pattern:
        with pytest.raises(IndexError) if outcome == "-" else nullcontext():
            found = net.forward(ids[:3] + (99 if outcome == "-" else 0))
    torch.testing.assert_close(found, expected[:3])
    assert is_replayed(net, ids[:3])


# Changes in the middle of a fit

SETTINGS = SimpleNamespace(factor=1.0)
FACTOR = 1.0


class Scaled(layers.Layer):
    shared = 1.0

    def __init__(self):
        super().__init__(name="scaled")
        self.factor = 1.0
        self.options = {"factors": [1.0]}
        self.array = np.ones(8, "float32")
        self.tensor = torch.ones(())
        self.function = ops.copy

    def call(self, x):
        x = self.function(x * self.factor * self.options["factors"][0] * self.shared)
        return ops.multiply(x, self.array) * self.tensor.to(x.device) * SETTINGS.factor * FACTOR


def scaled(net):
    return net.module_.get_layer("scaled")


def reset_globals():
    global FACTOR
    FACTOR = SETTINGS.factor = Scaled.shared = 1.0


CHANGES = {
    "attribute": lambda net: setattr(scaled(net), "factor", 0.5),
    "nested": lambda net: scaled(net).options["factors"].__setitem__(0, 0.5),
    "array": lambda net: scaled(net).array.fill(0.5),
    "tensor": lambda net: scaled(net).tensor.fill_(0.5),
    "new tensor": lambda net: setattr(scaled(net), "tensor", torch.tensor(0.5)),
    "function": lambda net: setattr(scaled(net), "function", ops.relu),
    "class attribute": lambda net: setattr(Scaled, "shared", 0.5),
    "global": lambda net: globals().update(FACTOR=0.5),
    "global object": lambda net: setattr(SETTINGS, "factor", 0.5),
    "frozen": lambda net: setattr(net.module_.layers[0], "trainable", False),
    "learning rate": lambda net: setattr(net.module_.optimizer, "learning_rate", 0.5),
    "set_params": lambda net: net.set_params(lr=0.5),
    "criterion": lambda net: net.set_params(criterion="categorical_hinge"),
    "weights": lambda net: net.module_.set_weights([w / 2 for w in net.module_.get_weights()]),
    "replaced data": lambda net: setattr(net.module_.weights[0].value, "data", torch.ones(6, 8)),
    "regularizer": lambda net: setattr(
        net.module_.weights[0], "regularizer", keras.regularizers.L2(1)
    ),
}


@pytest.mark.parametrize("hook", ["on_epoch_begin", "on_batch_end"])
@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_a_change_by_a_callback_is_noticed(change, hook):
    def act(net, **_):
        if len(net.history) == 3 and len(net.history[-1, "batches"]) == (hook == "on_batch_end"):
            change(net)

    net = both_engines(around(Scaled), before=reset_globals, callbacks=[On(hook, act)])
    assert net.engine_ == "traced"
    reset_globals()
    assert distance(net, both_engines(around(Scaled))) > 1e-3


def test_batch_norm_stops_learning_when_frozen_and_dropout_follows_its_rate():
    def act(net, **_):
        net.module_.layers[1].trainable = len(net.history) < 2
        net.module_.get_layer("drop").rate = 0.1 * len(net.history)

    net = both_engines(module__norm=True, module__dropout=0.1, callbacks=[On("on_epoch_end", act)])
    assert net.engine_ == "traced"


def test_skorchs_freezer_and_scheduler_are_noticed(recordings):
    schedule = LRScheduler("ExponentialLR", gamma=0.9, step_every="batch")
    callbacks = [Freezer("hidden/*"), Unfreezer("hidden/kernel", at=3), schedule]
    net = both_engines(data=(X[:40], y[:40]), callbacks=callbacks)
    assert not net.module_.get_layer("hidden").bias.numpy().any()
    assert len(recordings) == 4  # A new learning rate needs no new recording.


def test_a_change_on_every_batch_ends_tracing():
    def act(net, **_):
        scaled(net).factor *= 0.99

    net = both_engines(around(Scaled), callbacks=[On("on_batch_begin", act)])
    assert "scaled.factor changes too often" in net.engine_reason_
