"""A large sharded model is never whole in the memory of any process, the caller included."""

import copy
import gc
import os
import pickle
import re
import shutil
import signal
from functools import cache, partial
from pathlib import Path
from unittest import mock

from skorch_keras_accel._utils import disk, disk_folder
from skorch_keras_accel.callbacks import ResumeCheckpoint

import keras
import numpy as np
import pytest
import torch
from helpers import OLD_KERAS, On, assert_same_weights, classification, classifier
from sharded import model_parallel
from skorch.callbacks import Callback, Checkpoint, EarlyStopping
from torch.distributed.tensor import DTensor

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not Path("/proc/self/status").exists(), reason="Memory is read in /proc."),
]
WIDTH = 2100
#: Four kernels are just above the size at which a model goes to disk.
MODEL_BYTES = 4 * 4 * WIDTH**2
X, y = classification(16, features=WIDTH)
#: With its default epsilon, Adam would blow up the rounding errors of tiny gradients.
ADAM = {"optimizer": "adam", "optimizer__epsilon": 1e-3, "lr": 1e-4}
FSDP = {"distribution": "fsdp", "num_processes": 2}


def build(weights_file=None):
    hidden = [keras.layers.Dense(WIDTH, "tanh", name=f"hidden{index}") for index in range(4)]
    model = keras.Sequential([keras.Input((WIDTH,)), *hidden, keras.layers.Dense(3, "softmax")])
    if weights_file is not None:
        model.load_weights(weights_file)
    return model


def large_net(**params):
    return classifier(build, **{"batch_size": 16, "max_epochs": 2, **ADAM, **params})


@cache
def in_one_process(max_epochs):
    return large_net(max_epochs=max_epochs).fit(X, y).predict_proba(X)


def assert_predicts(net, expected):
    np.testing.assert_allclose(net.predict_proba(X), expected, atol=1e-5)


def bytes_in_memory(net):
    """Count the weights and optimizer state that the system could not drop from this process.

    Linux reports how much of each mapping is anonymous, which a page of a file is once written to.
    """
    mappings = re.findall(
        r"^(\w+)-(\w+) .*?^Anonymous: +(\d+)", Path("/proc/self/smaps").read_text(), re.M | re.S
    )
    total = 0
    for variable in [*net.module_.variables, *net.module_.optimizer.variables]:
        for start, end, kilobytes in mappings:
            if int(start, 16) <= variable.value.data_ptr() < int(end, 16):
                total += min(variable.value.nbytes, 1024 * int(kilobytes))
    return total


class Watch(Callback):
    """Fails the fit if any process holds the model between epochs, or gathers it in a step."""

    def on_train_begin(self, net, **_):
        assert bytes_in_memory(net) < MODEL_BYTES / 20

    def on_batch_begin(self, net, **_):
        self.spy_ = mock.patch.object(DTensor, "redistribute", side_effect=AssertionError)
        self.spy_.start()

    def on_batch_end(self, net, **_):
        vars(self).pop("spy_").stop()

    on_epoch_end = on_train_end = on_train_begin


@pytest.fixture(scope="module")
def fitted():
    return large_net(**FSDP, callbacks=[Watch()]).fit(X, y)


def test_the_fitted_net_predicts_from_disk_as_that_of_one_process(fitted):
    assert_predicts(fitted, in_one_process(2))
    assert np.abs(in_one_process(2) - in_one_process(1)).max() > 1e-3
    assert bytes_in_memory(fitted) < MODEL_BYTES / 20


def test_the_fitted_net_trains_on_with_and_without_sharding(fitted):
    sharded = copy.deepcopy(fitted).set_params(max_epochs=1).partial_fit(X, y)
    assert bytes_in_memory(sharded) < MODEL_BYTES / 20
    assert_predicts(sharded, in_one_process(3))

    alone = copy.deepcopy(fitted)
    alone.set_params(max_epochs=1, distribution=None, num_processes=1, callbacks=None)
    assert_predicts(alone.partial_fit(X, y), in_one_process(3))
    assert_predicts(fitted, in_one_process(2))


def test_a_pickle_and_a_state_file_outlive_the_files_of_the_weights(fitted, tmp_path):
    pickled = pickle.dumps(fitted)
    fitted.save_state(tmp_path / "state")
    disk_folder.remove_own()

    assert_predicts(pickle.loads(pickled), in_one_process(2))
    loaded = large_net(**FSDP).load_state(tmp_path / "state")
    assert_predicts(loaded, in_one_process(2))
    assert bytes_in_memory(loaded) < MODEL_BYTES / 20


def test_the_files_go_with_the_net():
    net = large_net(**FSDP).initialize(X, y)
    path = disk.path_of(net.module_.weights[0].value)
    assert path.stat().st_size == MODEL_BYTES / 4
    del net
    gc.collect()
    assert not path.exists()


def test_a_build_function_may_write_through_views_of_its_weights():
    def through_views():
        first = keras.layers.Dense(WIDTH)
        first.build((None, WIDTH))
        early_view = first.kernel.value.data
        model = keras.Sequential([keras.Input((WIDTH,)), first, build()])
        early_view.mul_(0.1)

        kernel = model.layers[1].layers[0].kernel
        late_view = kernel.value.data
        kernel.assign(np.ones(kernel.shape))
        late_view.mul_(0.5)
        return model

    on_disk = classifier(through_views, **FSDP).initialize(X, y)
    assert disk.is_on_disk(on_disk.module_.weights[0].value)
    assert_same_weights(on_disk, classifier(through_views).initialize(X, y))


def test_a_fit_without_room_on_disk_raises_before_it_trains_and_keeps_the_net(fitted, tmp_path):
    def fill_disk(net, **_):
        shutil.disk_usage = lambda _: mock.Mock(free=MODEL_BYTES)

    def note_step(net, **_):
        (tmp_path / "step").touch()

    hooks = [("fill", On("on_train_begin", fill_disk)), ("note", On("on_batch_end", note_step))]
    net = copy.deepcopy(fitted).set_params(callbacks=hooks)
    with pytest.raises(OSError, match=r"needs 212 MB, and 71 MB are free.*TMPDIR"):
        net.partial_fit(X, y)
    assert not (tmp_path / "step").exists()
    assert_predicts(net, in_one_process(2))


def test_weights_that_the_build_function_loads_stay_on_disk(tmp_path):
    path = tmp_path / "model.weights.h5"
    build().save_weights(path)
    options = {"module__weights_file": path, "max_epochs": 1}
    net = large_net(**options, **FSDP, callbacks=[Watch()]).fit(X, y)
    assert_predicts(net, large_net(**options).fit(X, y).predict_proba(X))


@pytest.mark.skipif(OLD_KERAS, reason="ModelParallel needs Keras 3.16.")
def test_tensor_parallelism_keeps_the_model_on_disk_too():
    layouts = partial(model_parallel, {".*hidden./kernel": (None, "model")}, shape=(1, 2))
    net = large_net(distribution=layouts, num_processes=2).fit(X, y)
    assert_predicts(net, in_one_process(2))
    assert bytes_in_memory(net) < MODEL_BYTES / 20


def test_a_fit_that_is_killed_while_writing_resumes_on_other_processes(tmp_path):
    flag = tmp_path / "kill"

    def die_in_second_checkpoint(net, **_):
        if flag.exists() and len(net.history) == 2 and torch.distributed.get_rank() == 0:
            os.fsync = lambda _: os.kill(os.getpid(), signal.SIGKILL)
        if not flag.exists():
            (tmp_path / f"epoch {len(net.history)}").touch()

    hooks = [On("on_batch_end", die_in_second_checkpoint), ResumeCheckpoint(tmp_path / "runs")]
    flag.touch()
    with pytest.raises(RuntimeError, match="SIGKILL"):
        large_net(**FSDP, callbacks=hooks).fit(X, y)

    flag.unlink()
    shutil.copytree(tmp_path / "runs", tmp_path / "after the kill")
    for distribution, n_processes in [(None, 1), ("fsdp", 3)]:
        shutil.copytree(tmp_path / "after the kill", tmp_path / "runs", dirs_exist_ok=True)
        net = large_net(distribution=distribution, num_processes=n_processes, callbacks=hooks)
        assert_predicts(net.fit(X, y), in_one_process(2))
        (only_epoch,) = tmp_path.glob("epoch *")
        assert only_epoch.name == "epoch 2"
        only_epoch.unlink()


@pytest.mark.parametrize("kind", ["skorch", "keras", "checkpoint"])
def test_the_best_weights_come_back_on_disk(tmp_path, kind):
    """Each callback takes the first epoch for the best."""
    keeper = {
        "skorch": EarlyStopping("train_loss", 1, 10.0, "abs", load_best=True),
        "keras": keras.callbacks.EarlyStopping("loss", min_delta=10.0, restore_best_weights=True),
        "checkpoint": Checkpoint(
            lambda net: len(net.history) == 1, dirname=str(tmp_path), load_best=True
        ),
    }[kind]
    net = large_net(**FSDP, callbacks=[keeper, Watch()]).fit(X, y)
    assert_predicts(net, in_one_process(1))
