"""A copy behaves as the original, also in what is no weight. Otherwise copying raises."""

import copy
import pickle
from unittest import mock

from skorch_keras_accel._compat import keras as keras_compat

import keras
import numpy as np
import pytest
import skops.io
import torch
from against_keras import X, around, y
from helpers import regressor
from keras import layers, ops
from sklearn.base import clone


def through_state(net, path):
    net.save_state(path / "state")
    return clone(net).load_state(path / "state")


def through_params(net, path):
    net.save_params(f_params=path / "params", use_safetensors=True)
    other = clone(net).fit(10 * X, y)
    other.load_params(f_params=path / "params", use_safetensors=True)
    return other


WAYS = {
    "deepcopy": lambda net, _: copy.deepcopy(net),
    "pickle": lambda net, _: pickle.loads(pickle.dumps(net)),
    "state": through_state,
}


class RandomArrays(layers.Layer):
    def build(self, input_shape):
        self.scale = np.random.rand(3).astype("float32")
        self._shift = ops.convert_to_tensor(np.random.rand(3).astype("float32"))

    def call(self, x):
        self.last_batch = x
        return x * ops.convert_to_tensor(self.scale) + self._shift


class RandomNumbers(layers.Layer):
    def build(self, input_shape):
        self.columns = np.random.randint(3, size=9).tolist()
        self.scale = np.random.rand()

    def call(self, x):
        return x[:, list(self.columns)] * self.scale


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("layer", [RandomArrays, RandomNumbers])
def test_a_copy_has_the_random_constants_of_a_layer(layer, way, tmp_path):
    net = regressor(around(lambda: [layer()]), random_state=None).fit(X, y)
    np.testing.assert_array_equal(WAYS[way](net, tmp_path).predict(X), net.predict(X))


def test_a_state_holds_no_batch_that_a_layer_has_kept():
    net = regressor(around(lambda: [RandomArrays()])).fit(X, y)
    assert sorted(net.state_dict()["keras"]["constants"]) == ["1/_shift", "1/scale"]


def binned():
    return [layers.Discretization(num_bins=4), layers.Embedding(4, 2), layers.Flatten()]


@pytest.mark.parametrize("make", [binned, lambda: [RandomArrays()], lambda: [RandomNumbers()]])
def test_save_params_keeps_boundaries_and_arrays(make, tmp_path):
    net = regressor(around(make), random_state=None).fit(X, y)
    np.testing.assert_array_equal(through_params(net, tmp_path).predict(X), net.predict(X))


def with_constant_in_graph():
    x = keras.Input((3,))
    scaled = x * np.random.rand(3).astype("float32")
    return keras.Model(x, layers.Dense(1)(layers.Lambda(lambda v: 2 * v)(scaled)))


def with_constant_in_closure():
    scale = np.random.rand(3).astype("float32")
    scaling = layers.Lambda(lambda v: v * ops.convert_to_tensor(scale))
    return keras.Sequential([keras.Input((3,)), scaling, layers.Dense(1)])


@pytest.mark.parametrize("build", [with_constant_in_graph, with_constant_in_closure])
def test_a_constant_outside_any_layer_is_pickled_and_checked_in_a_state_file(build, tmp_path):
    net = regressor(build, random_state=None).fit(X, y)
    np.testing.assert_allclose(WAYS["pickle"](net, None).predict(X), net.predict(X), atol=1e-6)
    with pytest.raises(ValueError, match="other constants"):
        through_state(net, tmp_path)
    net.set_params(random_state=0).fit(X, y)
    np.testing.assert_array_equal(through_state(net, tmp_path).predict(X), net.predict(X))


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.skipif(keras.__version__ < "3.16", reason="Keras's own stateful layers fail.")
@pytest.mark.parametrize("way", WAYS)
def test_a_copy_keeps_the_state_of_a_stateful_lstm(way, tmp_path):
    def build():
        lstm = layers.LSTM(4, stateful=True)
        return keras.Sequential([keras.Input((3, 1), batch_size=4), lstm, layers.Dense(1)])

    steps = X[:8, :, None]
    net = regressor(build, batch_size=4).fit(steps, y[:8])
    twin = WAYS[way](net, tmp_path)
    np.testing.assert_allclose(twin.predict(steps[:4]), net.predict(steps[:4]), atol=1e-6)


def test_a_local_build_function_is_stored_without_the_rows_that_it_mentions():
    rows = np.random.default_rng(1).random((80, 3))

    def build():
        front = layers.Normalization(mean=rows.mean(0), variance=rows.var(0))
        return keras.Sequential([keras.Input(rows.shape[1:]), front, layers.Dense(1)])

    net = regressor(build).fit(rows, y)
    data = pickle.dumps(net)
    assert rows[7].tobytes() not in data
    np.testing.assert_array_equal(pickle.loads(data).predict(rows), net.predict(rows))


def test_a_local_build_function_keeps_a_pretrained_matrix():
    table = np.random.default_rng(1).random((200, 8))

    def build():
        vectors = layers.Embedding(200, 8, weights=[table])
        return keras.Sequential([keras.Input((3,)), vectors, layers.Flatten(), layers.Dense(1)])

    tokens = (200 * X).astype(int)
    net = regressor(build).fit(tokens, y)
    again = pickle.loads(pickle.dumps(net)).fit(tokens, y)
    np.testing.assert_array_equal(again.predict(tokens), net.predict(tokens))


def doubled(x):
    return 2 * x


def with_lambda_layer():
    return keras.Sequential([keras.Input((3,)), layers.Lambda(doubled), layers.Dense(1)])


def test_loading_a_skops_file_runs_no_code_beyond_the_trusted_types(tmp_path):
    net = regressor(with_lambda_layer).fit(X, y)
    data = skops.io.dumps(net)
    trusted = skops.io.get_untrusted_types(data=data)
    np.testing.assert_array_equal(skops.io.loads(data, trusted).predict(X), net.predict(X))

    marker = str(tmp_path / "marker")
    touching = layers.Lambda(lambda x, path=marker: (open(path, "w").close(), x)[1])
    state = net.__getstate__()
    config = state["_keras"]["built"]["module"]["blueprint"]["config"]["config"]["layers"][1]
    config["config"]["function"] = touching.get_config()["function"]
    with mock.patch.object(type(net), "__getstate__", lambda _: state):
        data = skops.io.dumps(net)
    with pytest.raises(ValueError, match="a lambda's code"):
        skops.io.loads(data, trusted)
    assert not list(tmp_path.iterdir())


def with_torch_module():
    wrapped = layers.TorchModuleWrapper(torch.nn.Linear(3, 1))
    return keras.Sequential([keras.Input((3,)), wrapped])


def test_skops_takes_a_pickled_torch_module_only_with_keras_unsafe_mode():
    net = regressor(with_torch_module()).fit(X, y)
    with pytest.raises(ValueError, match="pickled torch module"):
        skops.io.dumps(net)
    with keras_compat.own_thread_state():
        keras.config.enable_unsafe_deserialization()
        data = skops.io.dumps(net)
        loaded = skops.io.loads(data, skops.io.get_untrusted_types(data=data))
    np.testing.assert_array_equal(loaded.predict(X), net.predict(X))
