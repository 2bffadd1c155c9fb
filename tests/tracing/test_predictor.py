"""Replayed predictions are those of the model's own call, whatever has happened to it since."""

import pickle
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from skorch_keras_accel import KerasClassifier, KerasNet
from skorch_keras_accel._keras import rowwise
from skorch_keras_accel._keras.kernels import using_kernels

import keras
import numpy as np
import pandas as pd
import pytest
import torch
from architectures import FLAT, SEQUENCE, around, as_layer, stack
from engines import X, is_replayed, warmed, y
from helpers import QUIET, classifier, mlp
from hypothesis import given, settings
from hypothesis import strategies as st
from keras import layers
from sklearn.base import clone
from sklearn.metrics import accuracy_score


def assert_as_keras(net, rows=X[:3]):
    """A replay equals the call with kernels bit for bit, and Keras's own code up to rounding."""
    with torch.no_grad():
        plain = net.module_(rows, training=False).cpu()
        with using_kernels(net.module_):
            expected = net.module_(rows, training=False).cpu()
    np.testing.assert_array_equal(net.forward(rows), expected)
    np.testing.assert_allclose(expected, plain, atol=1e-5)


@settings(max_examples=12)
@given(
    sequence=st.lists(st.sampled_from(sorted(SEQUENCE)), max_size=1),
    flat=st.lists(st.sampled_from(sorted(FLAT)), max_size=3),
    count=st.integers(1, 8),
)
def test_generated_architectures_predict_bit_for_bit(sequence, flat, count):
    net = warmed(classifier(stack(sequence, flat)).initialize(X, y), X[:count])
    assert is_replayed(net, X[:count]) != adds_loss(net)
    for rows in (X[8 : 8 + count], X[:2], X[20 : 20 + count]):
        assert_as_keras(net, rows)


def adds_loss(net):
    return any(layer._losses for layer in net.module_._flatten_layers())


class Scale(layers.Layer):
    factor = 1.0

    def call(self, x):
        return x * self.factor + keras.config.epsilon()


def scaled(input_shape, n_outputs):
    return keras.Sequential([Scale(name="scale"), mlp(input_shape, n_outputs, norm=True)])


CHANGES = {
    "weights": lambda net: net.module_.set_weights([w + 1 for w in net.module_.get_weights()]),
    "training": lambda net: net.partial_fit(X, y),
    "attribute": lambda net: setattr(net.module_.get_layer("scale"), "factor", 3.0),
    "hook": lambda net: net.module_.layers[0].register_forward_hook(lambda _, __, out: 2 * out),
    "setting": lambda net: keras.config.set_epsilon(0.5),
    "lora": lambda net: lora(net.module_.layers[1].get_layer("head")),
    "model": lambda net: setattr(net, "module_", mlp((6,), 3)),
}


def lora(layer):
    layer.enable_lora(2)
    layer.lora_kernel_b.assign(np.random.rand(2, 3))


@pytest.mark.parametrize("name", CHANGES)
def test_a_change_shows_in_the_very_next_prediction(name):
    net = warmed(classifier(scaled).fit(X, y))
    assert is_replayed(net)
    before = net.forward(X[:3])
    try:
        CHANGES[name](net)
        assert not torch.equal(net.forward(X[:3]), before)
        for _ in range(4):
            assert_as_keras(net)
    finally:
        keras.config.set_epsilon(1e-7)


def test_a_pickle_replays_too_and_the_eager_engine_never():
    net = warmed(classifier().fit(X, y))
    assert is_replayed(warmed(pickle.loads(pickle.dumps(net))))
    assert not is_replayed(net.set_params(engine="eager"))


def test_a_stateless_scope_supplies_the_weights():
    net = warmed(classifier().fit(X, y))
    with keras.StatelessScope([(each, 0 * each.value) for each in net.module_.variables]):
        np.testing.assert_allclose(net.forward(X[:3]), 1 / 3)


def test_an_offloaded_model_keeps_the_hooks_that_free_its_memory(tmp_path):
    mlp((6,), 3).save(tmp_path / "model.keras")
    assert not is_replayed(warmed(KerasNet.from_keras(tmp_path / "model.keras", max_memory=0)))


def test_dropout_that_stays_on_draws_anew():
    class Doubting(layers.Dropout):
        def call(self, x):
            return super().call(x, training=True)

    net = classifier(lambda: keras.Sequential([Doubting(0.5), layers.Dense(3)])).fit(X, y)
    assert not torch.equal(warmed(net).forward(X[:3]), net.forward(X[:3]))


def test_a_branch_on_the_data_is_taken_each_time():
    class Branching(keras.Model):
        def call(self, x):
            return x if x.sum() > 0 else -x

    net = warmed(KerasNet(Branching).initialize(X), np.abs(X[:3]))
    np.testing.assert_array_equal(net.predict(-np.abs(X[:3])), np.abs(X[:3]))


def test_several_inputs_and_outputs_keep_their_names():
    a, b = keras.Input((6,), name="a"), keras.Input((6,), name="b")
    net = KerasNet.from_keras(keras.Model({"a": a, "b": b}, {"less": a - b, "same": b * 1}))
    assert is_replayed(warmed(net, rows := {"a": X[:3], "b": X[3:6]}), rows)
    found = net.predict({"b": X[6:9], "a": X[:3]})
    np.testing.assert_array_equal(found["less"], X[:3] - X[6:9])
    np.testing.assert_array_equal(found["same"], X[6:9])


def test_a_single_batch_obeys_the_loader_and_leaves_the_rows_alone():
    class Doubling(keras.Model):
        def call(self, x):
            return x.mul_(2) - x.mean(0)

    net, rows = KerasNet(Doubling).initialize(X), X[:4].copy()
    np.testing.assert_allclose(net.predict(rows), 2 * (rows - rows.mean(0)), atol=1e-6)
    np.testing.assert_array_equal(rows, X[:4])
    np.testing.assert_array_equal(net.set_params(iterator_valid__batch_size=1).predict(rows), 0)


def test_threads_share_a_net():
    net = classifier().fit(X, y)
    rows = [X[index % 40 :][: 1 + index % 3] for index in range(200)]
    with ThreadPoolExecutor(4) as pool:
        found = list(pool.map(net.forward, rows))
    for each, output in zip(rows, found, strict=True):
        np.testing.assert_array_equal(output, net.module_(each).detach().cpu())


# A few rows of floats go straight to a replay


def goes_straight(net, rows=X[:3]):
    with mock.patch.object(net, "_ready_to_predict", wraps=net._ready_to_predict) as spy:
        net.predict(rows)
    return not spy.called


@pytest.fixture(scope="module")
def warm_net():
    return warmed(classifier().fit(X, y))


@pytest.mark.parametrize(
    "rows",
    [X[:3], X[:3].astype("f8"), X[:3].astype(">f4"), np.asfortranarray(X[:3]), X[:6:2], X[2::-1]],
)
def test_a_few_rows_go_straight_to_the_replay(warm_net, rows):
    assert goes_straight(warm_net, rows)
    expected = torch.cat(list(warm_net.forward_iter(rows)))
    assert torch.equal(warm_net.forward(rows), expected)
    np.testing.assert_array_equal(warm_net.predict(rows), expected.argmax(1))


@pytest.mark.parametrize(
    ("value", "message"),
    [(np.nan, "contains NaN"), (-np.inf, "infinity"), (1e39, "too large"), (1e200, "too large")],
)
def test_bad_values_do_not_reach_a_ready_replay(warm_net, value, message):
    rows = X[:3].astype(float)
    rows[2, 5] = value
    with pytest.raises(ValueError, match=message):
        warm_net.predict_proba(rows)


def test_large_values_take_the_usual_checks(warm_net):
    # An integer beyond 2**24 may be an id that is rounded, and the square of 1e30 overflows.
    for value, dtype in [(2**24 + 1, "f8"), (1e30, "f4")]:
        rows = X[:3].astype(dtype)
        rows[0, 0] = value
        assert not goes_straight(warm_net, rows)


def test_a_ready_replay_still_checks_the_columns(warm_net):
    with pytest.raises(ValueError, match="has 5 features"):
        warm_net.predict(X[:3, :5])

    frame = pd.DataFrame(X, columns=list("abcdef"))
    net = warmed(classifier().fit(frame, y), frame[:3])
    with pytest.warns(UserWarning, match="feature names"):
        net.predict(X[:3])


@pytest.mark.parametrize("method", ["forward_iter", "get_dataset", "evaluation_step", "infer"])
def test_a_method_that_is_overridden_later_is_called(method):
    class Net(KerasClassifier):
        pass

    net = warmed(Net(mlp, **QUIET).initialize(X, y))
    stock = getattr(net, method)
    for owner in (net, Net):
        assert goes_straight(net)
        with mock.patch.object(owner, method, wraps=stock) as override:
            net.predict(X[:3])
        assert override.called


@pytest.mark.parametrize(
    "params",
    [{"batch_size": 2}, {"iterator_valid__batch_size": 2}, {"unwrap_after_train": False}],
)
def test_a_parameter_that_is_assigned_later_is_obeyed(params):
    net = warmed(classifier().initialize(X, y))
    assert goes_straight(net)
    vars(net).update(params)
    assert not goes_straight(net)


def test_a_ready_replay_is_not_used_for_another_device(warm_net):
    with keras.device("meta"):
        assert warm_net._replayed_output(X[:3]) is None


def test_a_replayed_output_shares_no_memory_with_the_rows_or_the_weights():
    class Passing(keras.layers.Layer):
        def build(self, shape):
            self.table = self.add_weight(shape=(3, 6), initializer="ones")

        def call(self, x):
            return x.mul_(2), self.table.value

    x = keras.Input((6,))
    net, rows = KerasNet.from_keras(keras.Model(x, Passing()(x))), X[:3].copy()
    assert goes_straight(warmed(net, rows), rows)
    for output in net.predict(rows):
        output.fill(0)
    np.testing.assert_array_equal(rows, X[:3])
    np.testing.assert_array_equal(net.predict(rows), [2 * X[:3], np.ones((3, 6))])


@pytest.mark.parametrize("labels", [y, y > 0, np.array(["a", "bb", "ccc"])[y], 1.0 * y])
def test_the_score_is_scikit_learns_accuracy(labels):
    net = classifier().initialize(X, labels)
    score = net.score(X, labels)
    assert type(score) is float
    assert score == accuracy_score(labels, net.predict(X))
    with pytest.raises(ValueError, match="inconsistent numbers"):
        net.score(X, labels[:1])


# Many batches in one call


def sizes_of_calls(net, rows):
    # A hook would keep the batches apart. A patch of Keras's own class does not.
    with mock.patch.object(
        keras.Layer, "__call__", autospec=True, side_effect=keras.Layer.__call__
    ) as spy:
        batches = list(net.forward_iter(rows))
    calls = [call.args for call in spy.call_args_list]
    sizes = [len(args[1]) for args in calls if args[0] is net.module_]
    assert [len(each) for each in batches] == [8] * 5 + [4]
    by_hand = [net.module_(rows[start : start + 8], training=False) for start in range(0, 44, 8)]
    np.testing.assert_allclose(torch.cat(batches), torch.cat(by_hand).detach().cpu(), atol=1e-6)
    return sizes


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
        {"module": around(lambda: layers.Dense(8, layers.Softmax(axis=0)))},
        {"module": around(lambda: layers.Activation(keras.ops.flip))},
        {"module": always_training},
    ],
)
def test_prediction_keeps_its_batches_where_they_could_matter(params):
    assert sizes_of_calls(classifier(**params).fit(X, y), X) == [8] * 5 + [4]


def centre(module, args, output):
    return output - output.mean(0)


def replace_forward(layer):
    forward = layer.forward
    vars(layer)["forward"] = lambda *args, **kwargs: centre(layer, args, forward(*args, **kwargs))


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.register_forward_hook(centre),
        lambda model: model.layers[0].register_forward_hook(centre),
        lambda model: model.layers[1].register_forward_pre_hook(lambda _, x: x[0] - x[0].mean(0)),
        replace_forward,
        lambda model: replace_forward(model.layers[0]),
        lambda model: setattr(model.layers[0], "option_of_a_newer_keras", True),
    ],
)
def test_prediction_keeps_its_batches_for_a_hook_or_a_changed_layer(change):
    net = classifier().fit(X, y)
    change(net.module_)
    assert sizes_of_calls(net, X) == [8] * 5 + [4]


def test_prediction_keeps_its_batches_for_a_global_hook():
    net = classifier().fit(X, y)
    with torch.nn.modules.module.register_module_forward_hook(centre):
        assert sizes_of_calls(net, X) == [8] * 5 + [4]


def test_each_layer_that_keeps_rows_apart_is_known():
    tokens = keras.Input((6,), dtype="int32")
    x = layers.Flatten()(layers.Reshape((3, -1))(layers.Embedding(3, 2, lora_rank=1)(tokens)))
    x = layers.Concatenate()([x, layers.Add()([x, x])])
    activations = [layers.ReLU(), layers.LeakyReLU(), layers.PReLU(), layers.ELU()]
    norms = [layers.BatchNormalization(), layers.LayerNormalization(), layers.Softmax()]
    noise = [layers.Dropout(0.1), layers.GaussianNoise(0.1)]
    last = [layers.Activation("gelu"), layers.Dense(3, layers.LeakyReLU())]
    for layer in [*activations, *norms, *noise, *last]:
        x = layer(x)
    model = keras.Model(tokens, x)
    assert {type(layer) for layer in model.layers} == rowwise.LAYERS
    assert sizes_of_calls(classifier(model).fit(X > 0, y), X > 0) == [44]
