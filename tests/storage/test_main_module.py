"""Nets whose code was defined in a script, loaded in a process that lacks it."""

import copy
import pickle
import sys
from pathlib import Path
from types import ModuleType

from skorch_keras_accel._storage import main_module

import cloudpickle
import joblib
import numpy as np
import pytest
from helpers import assert_same_weights, classification, run_python

X, y = classification(400)

SCRIPT = """
from skorch_keras_accel import AccelerateMixin, KerasClassifier
import keras, numpy as np, skorch, torch
from helpers import QUIET, classification

X, y = classification(400)
TABLE = torch.linspace(1, 2, 2000)

@keras.saving.register_keras_serializable("script")
class Scale(keras.layers.Layer):
    def call(self, x):
        return x * TABLE[-1]

class Count(skorch.callbacks.Callback):
    def on_epoch_end(self, net, **kwargs):
        net.history.record("counted", len(net.history))

def bent(x):
    return keras.ops.tanh(x) + 0.1 * x

def loss(y_true, y_pred):
    return keras.losses.sparse_categorical_crossentropy(y_true, y_pred)

def build(n_outputs):
    layers = [keras.layers.Dense(WIDTH, bent), Scale(), keras.layers.Dense(n_outputs, "softmax")]
    return keras.Sequential([keras.Input(X.shape[1:]), *layers])

def from_data():
    return build(len(np.unique(X[:, 0] > 0)) + 1)

class Mine(KerasClassifier):
    pass

class Module(torch.nn.Linear):
    pass

class TorchNet(AccelerateMixin, skorch.NeuralNetClassifier):
    pass

WIDTH, LOSS = 5, {"criterion": torch.nn.CrossEntropyLoss}
nets = {
    "keras": Mine(build, loss, callbacks=[Count()], **QUIET),
    "data": KerasClassifier(from_data, **QUIET),
    "torch": TorchNet(Module(6, 3), callbacks=[Count()], **QUIET, **LOSS),
}
"""


def script(monkeypatch, code=""):
    """Run code as a new `__main__`, and return that module."""
    main = ModuleType("__main__")
    monkeypatch.setitem(sys.modules, "__main__", main)
    exec(code, vars(main))
    return main


def stored(monkeypatch, name, code=SCRIPT):
    net = script(monkeypatch, code).nets[name].fit(X, y)
    return net, pickle.dumps(net)


def test_a_new_process_predicts_trains_on_and_stores_again(monkeypatch, tmp_path):
    nets = [net.fit(X, y) for net in script(monkeypatch, SCRIPT).nets.values()]
    path = tmp_path / "nets.pickle"
    path.write_bytes(pickle.dumps(nets))
    code = """
        import joblib, sys
        import skorch_keras_accel
        from helpers import classification
        X, y = classification(400)
        nets = joblib.load(sys.argv[1])
        before = [net.predict_proba(X) for net in nets]
        joblib.dump([before, [net.partial_fit(X, y) for net in nets]], sys.argv[1])
    """
    run_python(code, path)
    expected = [(net.predict_proba(X), net.partial_fit(X, y).predict_proba(X)) for net in nets]
    script(monkeypatch)
    for before, net, (first, later) in zip(*joblib.load(path), expected, strict=True):
        np.testing.assert_allclose(before, first, atol=1e-6)
        np.testing.assert_allclose(net.predict_proba(X), later, atol=1e-5)


def test_a_process_that_has_the_names_keeps_its_own(monkeypatch):
    net, data = stored(monkeypatch, "keras")
    loaded = pickle.loads(data)
    assert (type(loaded), loaded.module) == (type(net), net.module)


def test_two_pickles_keep_their_own_function_of_one_name(monkeypatch):
    pickles = [stored(monkeypatch, "keras", SCRIPT + f"WIDTH = {n}")[1] for n in (4, 7)]
    script(monkeypatch)
    nets = [pickle.loads(data) for data in pickles]
    assert [net.fit(X, y).module_.layers[0].units for net in nets] == [4, 7]


def test_a_name_that_the_script_has_set_to_none_counts_as_missing(monkeypatch):
    net, data = stored(monkeypatch, "keras")
    main = script(monkeypatch)
    pickle.loads(data)
    main.loss = None
    np.testing.assert_array_equal(pickle.loads(data).predict_proba(X), net.predict_proba(X))


def test_the_scripts_data_are_left_out_and_their_use_is_refused(monkeypatch):
    net, data = stored(monkeypatch, "data")
    assert X[:4].tobytes() not in data
    script(monkeypatch)
    loaded = pickle.loads(data)
    with pytest.raises(ValueError, match=r"a global of shape \(400, 6\)"):
        loaded.fit(X, y)
    np.testing.assert_array_equal(loaded.predict_proba(X), net.predict_proba(X))


def test_a_global_backbone_comes_with_its_weights(monkeypatch):
    code = """
base = keras.Sequential([keras.Input((6,)), keras.layers.Dense(300)])
def on_base():
    return keras.Sequential([base, keras.layers.Dense(3)])
nets["base"] = KerasClassifier(on_base, **QUIET)
"""
    net, data = stored(monkeypatch, "base", SCRIPT + code)
    script(monkeypatch)
    assert_same_weights(pickle.loads(data).fit(X, y), net)


def test_cloudpickle_needs_no_names_and_defines_none(monkeypatch):
    net = stored(monkeypatch, "data")[0]
    data = cloudpickle.dumps(net)
    main = script(monkeypatch)
    assert_same_weights(pickle.loads(data).fit(X, y), net)
    assert not hasattr(main, "from_data")


def test_a_callback_may_refer_to_the_scripts_net(monkeypatch):
    code = SCRIPT.replace("len(net.history)", "len(nets)")
    _, data = stored(monkeypatch, "torch", code)
    script(monkeypatch)
    assert pickle.loads(data).partial_fit(X, y).history[:, "counted"] == [3] * 4


def test_another_python_needs_the_names_defined(monkeypatch):
    net, data = stored(monkeypatch, "torch")
    monkeypatch.setattr(main_module, "PYTHON_VERSION", "4.0")
    assert pickle.loads(data).score(X, y) == net.score(X, y)
    script(monkeypatch)
    with pytest.raises(pickle.UnpicklingError, match="Define or import it before loading"):
        pickle.loads(data)


@pytest.mark.skipif(
    main_module.PYTHON_VERSION != "3.11", reason="the stored code is for Python 3.11"
)
def test_a_pickle_of_an_earlier_release_brings_its_code(monkeypatch):
    script(monkeypatch)
    net, expected = pickle.loads((Path(__file__).parents[1] / "format_v2/script.bin").read_bytes())
    np.testing.assert_allclose(net.predict_proba(X[:8]), expected, atol=1e-6)


SMALL = """
from skorch_keras_accel import KerasClassifier
import keras, numpy as np
from helpers import QUIET, classification

rows, labels = classification(40)
SIZES, FACTOR = [5, 4], 2


class Block(keras.layers.Layer):
    def call(self, x):
        return FACTOR * x


def build():
    hidden = [keras.layers.Dense(size) for size in SIZES]
    head = keras.layers.Dense(len(np.unique(labels)), "softmax")
    return keras.Sequential([keras.Input(rows.shape[1:]), Block(), *hidden, head])


net = KerasClassifier(build, **QUIET).fit(rows, labels)
"""


def test_few_training_rows_are_left_out_too_but_settings_are_kept(monkeypatch):
    main = script(monkeypatch, SMALL)
    data = pickle.dumps(main.net)
    assert main.rows[7].tobytes() not in data
    assert main.labels.tobytes() not in data
    script(monkeypatch)
    assert pickle.loads(data).module.__globals__["SIZES"] == [5, 4]


@pytest.mark.parametrize("edit", [("FACTOR * x", "-x"), ("[5, 4], 2", "[5, 4], 3")], ids=str)
@pytest.mark.parametrize("is_new_process", [False, True])
def test_a_pickle_does_not_take_another_class_of_the_same_name(edit, is_new_process, monkeypatch):
    net = script(monkeypatch, SMALL).net
    data = pickle.dumps(net)
    if is_new_process:
        main_module._dumped_here.clear()
    main = script(monkeypatch, SMALL.replace(*edit))
    own_class = main.Block
    np.testing.assert_array_equal(pickle.loads(data).predict_proba(X), net.predict_proba(X))
    assert main.Block is own_class


def test_an_unchanged_script_uses_its_own_classes(monkeypatch):
    data = pickle.dumps(script(monkeypatch, SMALL).net)
    main_module._dumped_here.clear()
    main = script(monkeypatch, SMALL)
    assert type(pickle.loads(data).module_.layers[0]) is main.Block


def test_a_copy_keeps_its_layer_class_after_that_is_defined_again(monkeypatch):
    main = script(monkeypatch, SMALL)
    exec("class Block(keras.layers.Layer):\n    def call(self, x): return -x", vars(main))
    for twin in (copy.deepcopy(main.net), pickle.loads(pickle.dumps(main.net))):
        np.testing.assert_array_equal(twin.predict_proba(X), main.net.predict_proba(X))
