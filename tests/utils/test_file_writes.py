"""A file is replaced only by a whole one, and keeps its mode."""

import os
import pickle
import stat
import threading

from skorch_keras_accel.callbacks import LivePlot

import keras
import pytest
from helpers import classification, classifier
from marks import both_nets
from skorch.callbacks import Checkpoint, TrainEndCheckpoint

X, y = classification(24)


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
    path = tmp_path / name
    path.write_text("old")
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
    path = tmp_path / "pipe"
    os.mkfifo(path)
    reader = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    classifier().fit(X, y).save_params(f_history=path)
    assert os.read(reader, 2) == b"[{"
    os.close(reader)
    assert path.is_fifo()
