"""`from_keras` with `max_memory`: the values of plain Keras, with the weights on disk."""

import copy
import gc
import pickle
import sys

from skorch_keras_accel import KerasClassifier, KerasNet, KerasTransformer

import keras
import numpy as np
import psutil
import pytest
from helpers import classification, mlp
from hypothesis import given
from hypothesis import strategies as st
from keras import layers, ops
from sklearn.base import clone

X, y = classification()
TOKENS = np.random.default_rng(0).integers(0, 9, (20, 5))
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="Reads the process's mappings.")


@keras.saving.register_keras_serializable("test_offload")
class Tied(keras.Model):
    """Has no `build`, and uses a weight outside the call of its layer."""

    def __init__(self, **kwargs):
        super().__init__(**kwargs)
        self.embedding = layers.Embedding(9, 4)

    def call(self, x):
        return ops.mean(self.embedding(x), 1) @ ops.transpose(self.embedding.embeddings)


def text(*middle, **options):
    embedding = layers.Embedding(9, 8, **options)
    return keras.Sequential([keras.Input((5,), dtype="int32"), embedding, *middle])


def attention():
    tokens = keras.Input((5,), dtype="int32")
    x = layers.Embedding(9, 8)(tokens)
    return keras.Model(tokens, layers.LayerNormalization()(layers.MultiHeadAttention(2, 4)(x, x)))


def normalized():
    scaling = layers.Normalization()
    scaling.adapt(TOKENS)
    return keras.Sequential([keras.Input((5,)), scaling, layers.BatchNormalization()])


MODELS = {
    "lstm": lambda: text(
        layers.Bidirectional(layers.LSTM(6, return_sequences=True)), layers.GRU(3)
    ),
    "attention": attention,
    "tied": Tied,
    "normalized": normalized,
    "bfloat16": lambda: text(layers.Dense(3, dtype="float32"), dtype="bfloat16"),
}


def saved(model, folder):
    """Save a model with weights that no initializer would give."""
    for weight, values in zip(model.weights, model.get_weights(), strict=True):
        weight.assign((values + np.random.rand(*values.shape)).astype(values.dtype))
    model.save(folder / "model.keras")
    return folder / "model.keras"


def mapped(folder):
    found = psutil.Process().memory_maps(grouped=False)
    return [mapping for mapping in found if mapping.path.startswith(str(folder))]


def on_disk(model, folder):
    """Tell for each weight whether its address lies in a mapped file of the folder."""
    spans = []
    for mapping in mapped(folder):
        start, end = mapping.addr.split("-")
        spans.append(range(int(start, 16), int(end, 16)))
    return [any(weight.value.data_ptr() in span for span in spans) for weight in model.weights]


@pytest.mark.parametrize("name", MODELS)
def test_an_offloaded_model_predicts_what_keras_does(name, tmp_path):
    model = MODELS[name]()
    model(TOKENS)
    path = saved(model, tmp_path)
    net = KerasNet.from_keras(path, max_memory=0, offload_folder=tmp_path / "a" / "b")
    for _ in range(2):
        np.testing.assert_allclose(net.predict(TOKENS), model.predict(TOKENS, verbose=0), atol=1e-6)
    assert sys.platform != "linux" or all(on_disk(net.module_, tmp_path))


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    hidden = [layers.Dense(32, "tanh") for _ in range(6)]
    model = keras.Sequential([keras.Input((6,)), *hidden, layers.Dense(3, "softmax")])
    return saved(model, tmp_path_factory.mktemp("deep")), model.predict(X, verbose=0)


@linux_only
@given(budget=st.integers(0, 30_000))
def test_the_weights_in_memory_keep_to_any_budget(deep, budget):
    path, expected = deep
    net = KerasClassifier.from_keras(path, max_memory={"cpu": budget}, offload_folder=path.parent)
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-6)
    pairs = zip(net.module_.weights, on_disk(net.module_, path.parent), strict=True)
    in_memory = sum(weight.value.nbytes for weight, is_mapped in pairs if not is_mapped)
    # accelerate leaves room for the largest weight, of 4,096 bytes, to be loaded.
    assert min(budget - 2 * 4096, 22_412) <= in_memory <= budget
    assert sum(mapping.rss for mapping in mapped(path.parent)) == 0


def test_the_files_go_with_the_net_and_two_nets_share_a_folder(deep, tmp_path):
    path, expected = deep
    first = KerasClassifier.from_keras(path, max_memory="1KB", offload_folder=tmp_path)
    second = KerasTransformer.from_keras(path, max_memory="1KB", offload_folder=tmp_path)
    assert len(list(tmp_path.iterdir())) == 2
    del first
    gc.collect()
    assert len(list(tmp_path.iterdir())) == 1
    np.testing.assert_allclose(second.transform(X), expected, atol=1e-6)


def test_a_trained_model_keeps_the_meaning_of_its_output(tmp_path):
    model = mlp((6,), 3, head="sigmoid")
    model.compile("adam", "sparse_categorical_crossentropy")
    model.fit(X, y, verbose=0)
    model.save(tmp_path / "folder", zipped=False)
    labels = KerasClassifier.from_keras(tmp_path / "folder", max_memory=0).predict(X)
    np.testing.assert_array_equal(labels, np.eye(3)[model.predict(X, verbose=0).argmax(1)])


@pytest.mark.parametrize(
    "action",
    [
        lambda net: net.fit(X, y),
        lambda net: net.partial_fit(X, y),
        lambda net: clone(net).fit(X, y),
        lambda net: KerasClassifier(net.module_).fit(X, y),
        lambda net: net.state_dict(),
        pickle.dumps,
        copy.deepcopy,
    ],
)
def test_what_needs_all_weights_is_refused_and_the_net_predicts_on(deep, action):
    net = KerasClassifier.from_keras(deep[0], max_memory=0)
    with pytest.raises(ValueError, match=r"offloaded net can only predict.*without max_memory"):
        action(net)
    np.testing.assert_allclose(net.predict_proba(X), deep[1], atol=1e-6)


@pytest.mark.parametrize("budget", ["lots", -1, 0.5, {}, {"gpu": 1}, {99: "1GB"}, {"cpu": None}])
def test_a_wrong_budget_is_refused(deep, budget):
    with pytest.raises(ValueError, match="max_memory must be"):
        KerasNet.from_keras(deep[0], max_memory=budget)


def test_only_a_whole_keras_file_is_offloaded(deep, tmp_path):
    with pytest.raises(TypeError, match="need the path"):
        KerasNet.from_keras(mlp((6,), 3), max_memory=0)
    (tmp_path / "cut.keras").write_bytes(deep[0].read_bytes()[:999])
    with pytest.raises(ValueError, match=r"not a whole \.keras file"):
        KerasNet.from_keras(tmp_path / "cut.keras", offload_folder=tmp_path)
    assert [file.name for file in tmp_path.iterdir()] == ["cut.keras"]
