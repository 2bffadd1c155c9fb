"""A load changes all or nothing, and a file is replaced only by a whole one, with its mode."""

import copy
import os
import pickle
import stat
import threading

from skorch_keras_accel.callbacks import LivePlot

import keras
import numpy as np
import pytest
import torch
from helpers import assert_same_weights, classification, classifier, torch_net
from hypothesis import given, settings
from hypothesis import strategies as st
from sklearn.base import clone
from skorch.callbacks import Checkpoint, TrainEndCheckpoint

X, y = classification(24)
both_nets = pytest.mark.parametrize("make", [torch_net, classifier])


def assert_trains_on_like(net, twin):
    assert len(net.history) == len(twin.history)
    assert_same_weights(net, twin)
    assert_same_weights(net.partial_fit(X, y), twin.partial_fit(X, y))


@both_nets
@pytest.mark.parametrize("damage", ["cut", "missing", "other shapes"])
@pytest.mark.parametrize("name", ["params.pt", "optimizer.pt", "criterion.pt", "history.json"])
def test_a_checkpoint_with_one_bad_file_loads_nothing(make, name, damage, tmp_path):
    checkpoint = Checkpoint(monitor=None, dirname=tmp_path / "good")
    make(callbacks=[checkpoint], random_state=1, max_epochs=1).fit(X, y)
    if damage == "other shapes":  # Of which only the first weight does not fit.
        state = torch.load(tmp_path / "good/params.pt")
        torch.save({**state, next(iter(state)): torch.ones(1)}, tmp_path / "good" / name)
    elif damage == "cut":
        os.truncate(tmp_path / "good" / name, 100)
    else:
        (tmp_path / "good" / name).unlink()
    net, twin = (make().fit(X, y) for _ in range(2))
    with pytest.raises((ValueError, RuntimeError, OSError, KeyError)) as caught:
        net.load_params(checkpoint=checkpoint)
    assert caught.type.__module__ == "builtins"
    assert net.device is None
    assert_trains_on_like(net, twin)


def test_a_failed_load_leaves_a_new_net_unfitted(tmp_path):
    net = torch_net()
    with pytest.raises(FileNotFoundError):
        net.load_params(checkpoint=Checkpoint(dirname=tmp_path))
    assert not net.initialized_


@pytest.fixture(scope="module")
def state_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("state") / "state"
    classifier(max_epochs=9).fit(X, y).save_state(path)
    return path


@settings(max_examples=60)
@given(place=st.floats(0, 1, exclude_max=True), bit=st.integers(0, 7))
def test_a_state_file_with_a_flipped_bit_is_refused_or_unharmed(state_file, place, bit):
    data = bytearray(state_file.read_bytes())
    data[int(place * len(data))] ^= 1 << bit
    (damaged := state_file.with_name("damaged")).write_bytes(data)
    net = classifier()
    try:
        net.load_state(damaged)
    except ValueError as error:
        assert type(error) is ValueError
        assert "save_state" in str(error) or "format" in str(error)
        assert not net.initialized_
    else:
        assert_trains_on_like(net, classifier().load_state(state_file))


@both_nets
@pytest.mark.parametrize("key", ["history", "seed", "callbacks", "layout"])
def test_an_incomplete_state_is_refused_and_changes_nothing(make, key):
    state = make(random_state=1).fit(X, y).state_dict()
    state = (
        {**state, key: "[{"} if key == "history" else {k: state[k] for k in state.keys() - {key}}
    )
    net, twin = (make().fit(X, y) for _ in range(2))
    with pytest.raises(ValueError, match="incomplete or damaged"):
        net.load_state_dict(state)
    assert_trains_on_like(net, twin)


def fit_with(callback):
    return classifier(callbacks=[callback]).fit(X, y)


ONLY_PICKLE = dict.fromkeys(["f_params", "f_optimizer", "f_criterion", "f_history"])
WRITERS = {
    "state": lambda path: classifier().fit(X, y).save_state(path),
    "params": lambda path: classifier().fit(X, y).save_params(path),
    "safetensors": lambda path: classifier().fit(X, y).save_params(path, use_safetensors=True),
    "history": lambda path: classifier().fit(X, y).save_params(f_history=path),
    "pickle": lambda path: fit_with(Checkpoint(None, f_pickle=str(path), **ONLY_PICKLE)),
    "last.pickle": lambda path: fit_with(TrainEndCheckpoint(f_pickle=path, **ONLY_PICKLE)),
    "plot.png": lambda path: fit_with(LivePlot(path=path)),
    "model.keras": lambda path: fit_with(keras.callbacks.ModelCheckpoint(path)),
    "model.weights.h5": lambda path: fit_with(
        keras.callbacks.ModelCheckpoint(path, save_weights_only=True)
    ),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize("mode", [0o600, 0o664])
def test_a_file_keeps_its_mode_and_is_never_written_in_place(name, mode, tmp_path):
    (path := tmp_path / name).write_text("old")
    path.chmod(mode)
    with path.open() as reader:
        WRITERS[name](path)
        assert reader.read() == "old"
    assert path.stat().st_size > 3
    assert stat.S_IMODE(path.stat().st_mode) == mode
    assert list(tmp_path.iterdir()) == [path]


@both_nets
def test_a_pickle_that_fails_leaves_the_last_checkpoint(make, tmp_path):
    checkpoint = Checkpoint(None, f_pickle="net.pickle", dirname=tmp_path, **ONLY_PICKLE)
    net = make(callbacks=[checkpoint]).fit(X, y)
    net.lock_ = threading.Lock()
    with pytest.raises(TypeError, match="pickle"):
        net.partial_fit(X, y)
    stored = pickle.loads((tmp_path / "net.pickle").read_bytes())
    assert len(stored.history) == 2
    assert type(stored.callbacks[0]) is Checkpoint


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    classifier().fit(X, y).save_params(f_history=path)
    assert os.read(reader, 2) == b"[{"
    os.close(reader)
    assert path.is_fifo()


class Remembering(torch.nn.Linear):
    def forward(self, x):
        self.outputs = {"last": super().forward(x)}
        return self.outputs["last"]


@pytest.mark.filterwarnings("ignore:.*weight_norm.*deprecated")
@pytest.mark.parametrize(
    "wrap", [torch.nn.utils.weight_norm, torch.nn.utils.spectral_norm, lambda _: Remembering(6, 3)]
)
def test_a_module_that_keeps_a_computed_tensor_is_pickled_copied_and_cloned(wrap):
    net = torch_net(module=wrap(torch.nn.Linear(6, 3))).fit(X, y)
    copies = [pickle.loads(pickle.dumps(net)), copy.deepcopy(net)]
    assert clone(net).fit(X, y).module_ is not net.module_
    expected = net.partial_fit(X, y).predict_proba(X)
    for each in copies:
        np.testing.assert_array_equal(each.partial_fit(X, y).predict_proba(X), expected)
