"""The traced engine against the eager one."""

import itertools
import random
import time
from functools import partial
from types import SimpleNamespace

from skorch_keras_accel import KerasClassifier
from skorch_keras_accel._keras import rowwise

import keras
import numpy as np
import pytest
import torch
from helpers import On, assert_same_weights, classification, classifier, distance, mlp, run_python
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from sklearn.base import clone
from skorch.callbacks import Freezer, LRScheduler, Unfreezer

X, y = classification(44)


def around(make_layer):
    def build(input_shape, n_outputs):
        middle = [layers.Dense(8, "tanh"), make_layer()]
        return keras.Sequential([keras.Input(input_shape), *middle, layers.Dense(n_outputs)])

    return build


def both_engines(module=mlp, data=(X, y), before=lambda: None, engine="auto", **params):
    """Fit on both engines, check that they agree, and return the net that was free to trace."""
    nets = []
    for each in (engine, "eager"):
        before()
        defaults = {"max_epochs": 4, "optimizer": "sgd", "lr": 0.1}
        nets.append(classifier(module, **{**defaults, **params}, engine=each).fit(*data))
    assert_same_weights(*nets, 2e-5)
    for key in nets[1].history[-1].keys() - {"batches", "dur"}:
        np.testing.assert_allclose(*(net.history[:, key] for net in nets), atol=2e-5)
    return nets[0]


def test_replays_run_no_python_of_the_model(recordings):
    net = classifier(max_epochs=10, module__norm=True, module__dropout=0.2, train_split=0.25)
    net.set_params(metrics=["accuracy"]).fit(X, y)
    assert (net.engine_, net.engine_reason_) == ("traced", None)
    # Two for each of four batch shapes, less one where the same code has repeated itself already.
    assert len(recordings) == 7


FLAT = {
    "dense": lambda: layers.Dense(8, "gelu", kernel_regularizer="l2"),
    "prelu": layers.PReLU,
    "batch norm": layers.BatchNormalization,
    "layer norm": layers.LayerNormalization,
    "unit norm": layers.UnitNormalization,
    "dropout": lambda: layers.Dropout(0.3),
    "activity": lambda: layers.ActivityRegularization(l2=0.01),
    "lambda": lambda: layers.Lambda(lambda x: 1 / (2 + ops.cos(x)) - ops.flip(x, 1)),
}


class SelfAttention(layers.Layer):
    def __init__(self):
        super().__init__()
        self.attention = layers.MultiHeadAttention(2, 2, dropout=0.1)

    def build(self, shape):
        self.attention.build(shape, shape)

    def call(self, x):
        return x + self.attention(x, x, use_causal_mask=True)


SEQUENCE = {
    "conv": lambda: layers.Conv1D(4, 2, padding="causal", activation="relu"),
    "separable": lambda: layers.SeparableConv1D(4, 3, padding="same"),
    "pool": lambda: layers.MaxPooling1D(2, 1, padding="same"),
    "lstm": lambda: layers.LSTM(4, return_sequences=True),
    "gru": lambda: layers.Bidirectional(layers.GRU(2, return_sequences=True)),
    "rnn": lambda: layers.SimpleRNN(4, return_sequences=True, dropout=0.2),
    "attention": SelfAttention,
    "group norm": lambda: layers.GroupNormalization(1),
}
#: Traced, but not stacked.
SEEDED = {
    "seeded dropout": lambda: layers.Dropout(0.3, seed=1),
    "noise": lambda: layers.GaussianNoise(0.3),
    "spatial dropout": lambda: layers.SpatialDropout1D(0.3),
}


def stack(sequence, flat):
    def build(input_shape, n_outputs):
        front = [keras.Input(input_shape), layers.Reshape((3, 2))]
        middle = [*((SEQUENCE | SEEDED)[name]() for name in sequence), layers.Flatten()]
        return keras.Sequential(
            [*front, *middle, *(FLAT[k]() for k in flat), layers.Dense(n_outputs)]
        )

    return build


@pytest.mark.parametrize("name", SEQUENCE | SEEDED)
def test_keras_layers_are_traced(name):
    assert (
        both_engines(stack([name], []), engine="traced", max_epochs=3, lr=0.01).engine_ == "traced"
    )


@given(
    sequence=st.lists(
        st.sampled_from(["conv", "separable", "pool", "group norm", *SEEDED]), max_size=2
    ),
    flat=st.lists(st.sampled_from(sorted(FLAT)), max_size=4),
    batch_size=st.sampled_from([8, 12, 44]),
    steps=st.integers(1, 3),
    split=st.sampled_from([None, 0.25]),
)
def test_generated_architectures_agree(sequence, flat, batch_size, steps, split):
    params = {"batch_size": batch_size, "gradient_accumulation_steps": steps, "train_split": split}
    net = both_engines(stack(sequence, flat), engine="traced", lr=0.01, metrics=["acc"], **params)
    assert net.engine_ == "traced"


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_is_traced(precision):
    params = {"optimizer": torch.optim.SGD, "lr": 0.1}
    half = both_engines(engine="traced", mixed_precision=precision, **params)
    assert 1e-6 < distance(half, both_engines(**params)) < 0.05


def test_compile_gives_the_same_weights():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    net = classifier(compile=True, compile__backend=backend, module__norm=True).fit(X[:40], y[:40])
    assert len(graphs) == 1
    assert_same_weights(net, classifier(module__norm=True, engine="traced").fit(X[:40], y[:40]))
    with pytest.raises(ValueError, match="compile=True"):
        classifier(compile=True, engine="eager").fit(X, y)


def test_inductor_gives_the_same_weights():
    params = {"module": around(layers.BatchNormalization), "optimizer": "sgd", "lr": 0.1}
    compiled, eager = classifier(**params, compile=True), classifier(**params, engine="eager")
    assert_same_weights(compiled.fit(X[:40], y[:40]), eager.fit(X[:40], y[:40]), 2e-5)


def test_without_a_compiler_the_step_is_traced_with_a_warning():
    code = """
        import pytest
        from helpers import assert_same_weights, classification, classifier

        with pytest.warns(UserWarning, match="compile=True needs a C.. compiler"):
            net = classifier(compile=True, device="cpu").fit(*classification())
        assert_same_weights(net, classifier(device="cpu").fit(*classification()))
        print(net.engine_)
    """
    assert run_python(code, CXX="no-such-compiler") == "traced\n"


class Drawing(layers.Layer):
    def __init__(self, draw, seed=None):
        super().__init__()
        self.draw, self.seeds = draw, keras.random.SeedGenerator(seed)

    def call(self, x):
        return self.draw(x, self.seeds)


DRAWS = {
    "uniform": lambda x, seed: x + keras.random.uniform(x.shape, seed=seed),
    "twice": lambda x, s: (
        keras.random.normal((8,), seed=s) * keras.random.dropout(x, 0.5, (1, 8), s)
    ),
    "randint": lambda x, seed: x + keras.random.randint(x.shape, 0, 2, seed=seed),
    "shuffle": lambda x, seed: keras.random.shuffle(x, 1, seed),
}


@pytest.mark.parametrize("name", DRAWS)
def test_draws_from_a_seed_generator_are_traced(name):
    net = both_engines(around(lambda: Drawing(DRAWS[name], 2**31 - 10)), engine="traced")
    assert distance(net, both_engines(around(lambda: Drawing(DRAWS[name], 7)))) > 1e-3


def test_a_seeded_net_does_not_borrow_the_step_of_an_unseeded_one():
    def drop(x, seed):
        return keras.random.dropout(x, 0.5, seed=seed)

    for seed in (None, 1, 2):
        both_engines(around(partial(Drawing, drop, seed)), engine="traced")


def test_a_compiled_step_keeps_its_seeded_draws():
    build = around(lambda: layers.GaussianNoise(0.3))
    net = classifier(build, compile=True, compile__backend="aot_eager").fit(X, y)
    assert_same_weights(net, classifier(build, engine="eager").fit(X, y), 1e-5)


# Changes in the middle of a fit

SETTINGS = SimpleNamespace(factor=1.0)
FACTOR = 1.0


class Scaled(layers.Layer):
    shared = 1.0

    def __init__(self):
        super().__init__(name="scaled")
        self.factor, self.options, self.array = 1.0, {"factors": [1.0]}, np.ones(8, "float32")
        self.tensor, self.function = torch.ones(()), ops.copy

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


# Python that cannot be recorded

STEPS = []
COUNTER = itertools.count()


class Counting(layers.Layer):
    def __init__(self):
        super().__init__()
        self.calls = 0

    def call(self, x, training=False):
        self.calls += bool(training)
        return x * (0.5 if self.calls > 10 else 1.0)


class OwnGenerator(layers.Layer):
    def __init__(self):
        super().__init__()
        self.rng = np.random.default_rng(0)

    def call(self, x):
        return x * (0.5 if self.rng.random() < 0.2 else 1.0)


def with_closure_counter():
    calls = 0

    def function(x):
        nonlocal calls
        calls += 1
        return x * (0.5 if calls > 10 else 1.0)

    return function


def imports_numpy_late(x):
    import numpy

    return x * (0.5 if numpy.random.rand() < 0.2 else 1.0)


class NumpyInBackward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.clone()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * float(gradient.cpu().numpy().max() < 0.1)


def as_layer(function):
    return lambda: layers.Lambda(function, output_shape=lambda shape: shape)


UNTRACEABLE = {
    "branch": (as_layer(lambda x: x if ops.mean(x) > 0 else -x), "values in a tensor"),
    "cond": (as_layer(lambda x: ops.cond(x[0, 0] > 0, lambda: x, lambda: -x)), "values in a"),
    "shape": (as_layer(lambda x: x / max(len(x[x > 0]), 1)), "values in a tensor"),
    "numpy": (as_layer(lambda x: x * float(ops.convert_to_numpy(x).max() > 0)), "out of a tensor"),
    "list": (as_layer(lambda x: x * (x.tolist()[0][0] > -2)), "out of a tensor"),
    "rebuilt": (as_layer(lambda x: x * torch.tensor([x[0, 0].detach()]).abs()), "out of a tensor"),
    "split": (
        as_layer(lambda x: x * x.tensor_split((x[0, :1] > 0.9).long().cpu() + 1, 1)[0].sum()),
        "out of a tensor",
    ),
    "backward": (as_layer(lambda x: NumpyInBackward.apply(x)), "out of a tensor"),
    "numpy random": (as_layer(lambda x: x * (0.5 + (np.random.rand() < 0.8))), "np.random.rand"),
    "python random": (as_layer(lambda x: x * (0.5 + (random.random() < 0.8))), "random.random"),
    "clock": (as_layer(lambda x: x * (time.time() > 0)), "time.time"),
    "late import": (as_layer(imports_numpy_late), "random numbers"),
    "own generator": (OwnGenerator, "rng"),
    "counter": (Counting, "calls"),
    "closure counter": (lambda: as_layer(with_closure_counter())(), "calls"),
    "global list": (as_layer(lambda x: STEPS.append(1) or x * (1 + (len(STEPS) > 9))), "STEPS"),
    "iterator": (as_layer(lambda x: x * (1 + (next(COUNTER) > 9))), "COUNTER"),
    "global seed": (as_layer(lambda x: x + keras.random.normal(x.shape)), "without a seed"),
    "fixed seed": (as_layer(lambda x: x + keras.random.normal(x.shape, seed=1)), "generator"),
}


def reset_counters():
    global COUNTER
    COUNTER = itertools.count()
    STEPS.clear()


@pytest.mark.parametrize(("make_layer", "reason"), UNTRACEABLE.values(), ids=UNTRACEABLE)
def test_what_cannot_be_recorded_runs_eagerly_and_says_why(make_layer, reason):
    net = both_engines(around(make_layer), before=reset_counters)
    assert net.engine_ == "eager"
    assert reason in net.engine_reason_
    with pytest.raises(ValueError, match=f"engine='traced' cannot be honoured.*{reason}"):
        classifier(around(make_layer), engine="traced").fit(X, y)


def test_a_loss_with_python_state_runs_eagerly():
    def loss(y_true, y_pred):
        STEPS.append(1)
        return keras.losses.sparse_categorical_crossentropy(y_true, y_pred) / len(STEPS)

    assert "STEPS" in both_engines(before=reset_counters, criterion=loss).engine_reason_


def test_hooks_keep_being_called():
    calls = []

    def register(net, **_):
        net.module_.weights[0].value.register_hook(lambda gradient: calls.append(1))

    net = classifier(max_epochs=4, callbacks=[On("on_train_begin", register)]).fit(X, y)
    assert (len(calls), net.engine_) == (24, "eager")


def test_run_eagerly_is_obeyed():
    model = mlp((6,), 3)
    model.compile("adam", run_eagerly=True)
    assert "run_eagerly" in both_engines(model).engine_reason_


@pytest.mark.parametrize(
    "method", ["train_step", "train_step_single", "infer", "get_loss", "validation_step"]
)
def test_an_overridden_step_method_runs_on_every_batch(method):
    calls = []

    def counted(self, *args, **kwargs):
        calls.append(1)
        return getattr(KerasClassifier, method)(self, *args, **kwargs)

    cls = type("Net", (KerasClassifier,), {method: counted})
    params = {"batch_size": 8, "max_epochs": 4, "verbose": 0, "random_state": 0}
    net = cls(mlp, **params).fit(X, y, X_val=X, y_val=y)
    assert net.engine_reason_ == f"Net overrides {method}"
    assert len(calls) == (48 if method in ("infer", "get_loss") else 24)
    assert_same_weights(net, classifier(**params).fit(X, y), 1e-6)


def test_a_step_written_for_skorch_gets_encoded_labels_weights_and_metrics():
    class Net(KerasClassifier):
        def train_step_single(self, batch):
            self._set_training(True)
            Xi, yi = batch
            y_pred = self.infer(Xi)
            loss = self.get_loss(y_pred, yi, X=Xi, training=True)
            loss.backward()
            return {"loss": loss, "y_pred": y_pred}

    reference = classifier(metrics=["acc"], gradient_accumulation_steps=2, module__norm=True)
    data = X, np.array(list("abc"))[y], np.arange(44)
    net = Net(**reference.get_params()).fit(*data)
    assert_same_weights(net, reference.fit(*data), 1e-6)
    assert net.history[:, "train_acc"] == reference.history[:, "train_acc"]


def test_a_short_fit_is_not_traced(recordings):
    net = classifier(max_epochs=1).fit(X, y)
    assert (net.engine_, len(recordings)) == ("eager", 0)
    assert "fewer than" in net.engine_reason_


def sizes_of_calls(net, rows):
    sizes = []
    net.module_.layers[0].register_forward_pre_hook(lambda _, args: sizes.append(len(args[0])))
    batches = list(net.forward_iter(rows))
    assert [len(each) for each in batches] == [8] * 5 + [4]
    by_hand = [net.module_(rows[start : start + 8], training=False) for start in range(0, 44, 8)]
    np.testing.assert_allclose(torch.cat(batches), torch.cat(by_hand).detach().cpu(), atol=1e-6)
    return sizes[:-6]


def test_prediction_takes_many_batches_at_a_time_within_a_bound(monkeypatch):
    net = classifier(module__norm=True, module__dropout=0.5).fit(X, y)
    assert sizes_of_calls(net, X) == [44]
    monkeypatch.setattr(rowwise, "MOST_VALUES", 20 * (6 + 8 + 8 + 8 + 3))
    assert sizes_of_calls(clone(net).fit(X, y), X) == [16, 16, 12]


def always_training():
    x = keras.Input((6,))
    model = keras.Model(x, layers.BatchNormalization()(layers.Dense(3)(x), training=True))
    return keras.Sequential([keras.Input((6,)), layers.Dense(6), model])


@pytest.mark.parametrize(
    "params",
    [
        {"iterator_valid__batch_size": 8},
        {"module": around(as_layer(lambda x: x - x.mean(0)))},
        {"module": around(lambda: layers.Activation(lambda x: x - x.mean(0)))},
        {"module": around(lambda: layers.Softmax(axis=0))},
        {"module": always_training},
    ],
)
def test_prediction_keeps_its_batches_where_they_could_matter(params):
    assert sizes_of_calls(classifier(**params).fit(X, y), X) == [8] * 5 + [4]
