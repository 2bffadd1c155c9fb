"""When a net's layers use the kernels, and that nothing is left of them afterwards."""

from concurrent.futures import ThreadPoolExecutor
from unittest import mock

from skorch_keras_accel import vectorized
from skorch_keras_accel._keras.kernels import KERNELS, batch_norm, dense

import keras
import numpy as np
import pytest
import torch
from architectures import around, as_layer, stack
from engines import X, both_engines, is_replayed, warmed, y
from helpers import On, assert_same_weights, classifier
from keras import layers
from sklearn.base import clone
from sklearn.model_selection import cross_validate

MODEL = stack(["conv", "lstm", "gru"], ["batch norm", "layer norm"])


@pytest.fixture
def calls(recordings):
    """Count the calls of the batch norm's kernel."""
    name, kernel = KERNELS[layers.BatchNormalization]
    spy = mock.Mock(side_effect=kernel)
    with mock.patch.dict(
        KERNELS, {layers.BatchNormalization: (name, lambda *a, **k: spy(*a, **k))}
    ):
        yield spy


def replaced_methods(model):
    names = {name for name, _ in KERNELS.values()}
    return [name for layer in model._flatten_layers() for name in names & vars(layer).keys()]


def test_only_the_eager_engine_is_pure_keras(calls):
    classifier(MODEL, engine="eager").fit(X, y).predict(X)
    assert not calls.called
    untraceable = around(lambda: keras.Sequential([branching(), layers.BatchNormalization()]))
    net = both_engines(untraceable)
    assert net.engine_ == "eager"
    assert calls.call_count == 24
    net.predict(X[:3])
    assert calls.call_count == 25


def branching():
    return as_layer(lambda x: x if x.mean() > 0 else -x)()


def test_callbacks_and_saved_models_see_plain_keras(tmp_path):
    found = []
    watch = On("on_batch_end", lambda net, **_: found.extend(replaced_methods(net.module_)))
    net = classifier(MODEL, callbacks=[watch]).fit(X, y)
    assert is_replayed(warmed(net))
    assert found == replaced_methods(net.module_) == []
    net.module_.save(tmp_path / "model.keras")
    expected = keras.models.load_model(tmp_path / "model.keras").predict(X, verbose=0)
    np.testing.assert_allclose(net.forward(X), expected, atol=1e-5)


def test_an_error_leaves_no_kernel_behind():
    net = classifier(around(lambda: Failing(layers.LayerNormalization()))).fit(X, y)
    with pytest.raises(OSError, match="too many"):
        net.set_params(batch_size=44).predict(X)
    assert replaced_methods(net.module_) == []


class Failing(layers.Wrapper):
    def call(self, x):
        if len(x) == 44:
            raise OSError("too many")
        return self.layer(x)


def test_a_method_that_the_user_has_put_on_a_layer_stays():
    net = classifier(around(layers.LayerNormalization)).fit(X, y)
    vars(net.module_.layers[1])["call"] = torch.zeros_like
    bias = net.module_.layers[2].bias.numpy()
    np.testing.assert_allclose(net.forward(X[:2]), [bias, bias])
    assert replaced_methods(net.module_) == ["call"]


def test_threads_predict_at_once():
    net = classifier(MODEL, batch_size=44).fit(X, y)
    expected = net.predict_proba(X)
    with ThreadPoolExecutor(4) as pool:
        for found in pool.map(net.predict_proba, [X] * 40):
            np.testing.assert_array_equal(found, expected)
    assert replaced_methods(net.module_) == []


def test_a_rematerialized_layer_uses_its_kernel_in_both_calls():
    def build(input_shape, n_outputs):
        with keras.RematScope("full"):
            return stack(["conv", "gru"], ["layer norm"])(input_shape, n_outputs)

    both_engines(build, max_epochs=3)


class WithTorchLSTM(layers.Layer):
    def __init__(self):
        super().__init__()
        self.lstm = torch.nn.LSTM(2, 3, batch_first=True)

    def compute_output_shape(self, shape):
        return shape[0], 3

    def call(self, x):
        return self.lstm(x.reshape(-1, 4, 2))[0][:, -1]


def test_a_torch_lstm_is_traced():
    assert both_engines(around(WithTorchLSTM), engine="traced").engine_ == "traced"


def masked(cls):
    def build(n_outputs):
        front = keras.Input((6,), dtype="int32"), layers.Embedding(3, 4, mask_zero=True)
        return keras.Sequential([*front, layers.Bidirectional(cls(3)), layers.Dense(n_outputs)])

    return build


@pytest.mark.filterwarnings("ignore:Layer .* mask")  # Keras warns when a mask ends.
@pytest.mark.parametrize("cls", [layers.LSTM, layers.GRU])
def test_masked_sequences_are_traced_and_stacked(cls):
    tokens = np.random.default_rng(0).integers(3, size=(44, 6))
    net = both_engines(masked(cls), (tokens, y), max_epochs=5)
    assert net.engine_ == "traced"
    with mock.patch.multiple(dense, PREFERS_ONEDNN=True, FEWEST_ROWS=1, FEWEST_PRODUCTS=1):
        with vectorized(progress=False):
            together = cross_validate(net, tokens, y, cv=4, return_estimator=True)["estimator"]
        apart = cross_validate(net, tokens, y, cv=4, return_estimator=True)["estimator"]
    for ours, theirs in zip(together, apart, strict=True):
        assert ours.engine_ == "stacked", ours.engine_reason_
        assert_same_weights(ours, theirs, 2e-5)


def test_a_batch_norm_of_many_rows_is_traced_stacked_and_compiled(recordings):
    with mock.patch.object(batch_norm, "MAX_ROWS_PER_SUM", 2):
        build = around(layers.BatchNormalization)
        net = both_engines(build, engine="traced")
        with vectorized(progress=False):
            together = cross_validate(net, X, y, cv=4, return_estimator=True)["estimator"]
        apart = cross_validate(net, X, y, cv=4, return_estimator=True)["estimator"]
        compiled = clone(net).set_params(compile=True, compile__backend="aot_eager").fit(X, y)
    assert_same_weights(compiled, net, 2e-5)
    for ours, theirs in zip(together, apart, strict=True):
        assert ours.engine_ == "stacked", ours.engine_reason_
        assert_same_weights(ours, theirs, 1e-4)
