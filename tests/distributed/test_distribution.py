"""The `distribution` parameter: what it refuses, and sharding on the workers of `num_processes`."""

import os
import pickle
from functools import partial
from unittest import mock

from skorch_keras_accel._distributed import group

import keras
import numpy as np
import pytest
import sharded
import torch
from accelerate import Accelerator, DistributedType
from accelerate.utils import FullyShardedDataParallelPlugin
from helpers import OLD_KERAS, On, assert_same_weights, classifier, torch_net
from keras import layers
from sharded import MLP, X, model_parallel, y
from sklearn.base import clone

needs_mesh = pytest.mark.skipif(OLD_KERAS, reason="ModelParallel needs Keras 3.16.")
pair = partial(model_parallel, shape=(1, 2))


def from_group():
    mesh = keras.distribution.DeviceMesh(
        (1, 2), ["batch", "model"], keras.distribution.list_devices()
    )
    (layouts := keras.distribution.LayoutMap(mesh)).update(MLP)
    return keras.distribution.ModelParallel(layout_map=layouts)


def note_shape(net, **_):
    net.history.record("shape", tuple(net.module_.weights[0].value.to_local().shape))


@pytest.mark.parametrize(
    ("given", "shape"), [("fsdp", (3, 8)), pytest.param(from_group, (6, 4), marks=needs_mesh)]
)
def test_workers_shard_and_return_an_ordinary_net(given, shape):
    net = sharded.fit(given, num_processes=2, callbacks=[On("on_batch_end", note_shape)])
    assert net.history[-1, "shape"] == shape
    assert (net.engine_, net.engine_reason_) == ("eager", "its weights are sharded")
    expected = sharded.fit(None)
    assert_same_weights(net, expected, 1e-5)
    copy = pickle.loads(pickle.dumps(net)).set_params(
        distribution=None, num_processes=None, callbacks=None
    )
    assert_same_weights(copy.partial_fit(X, y), expected.partial_fit(X, y), 1e-5)


@needs_mesh
def test_workers_get_a_global_distribution_and_one_that_fails_in_mid_step_is_heard():
    def fail(net, **_):
        note_shape(net)  # Raises unless the kernel is sharded.
        if os.environ["RANK"] == "1":  # The other waits for it to clip the gradients.
            group.PATIENCE = 0.5
            raise MemoryError("no room")

    net = sharded.fit(None, optimizer__global_clipnorm=0.1)
    before = net.predict_proba(X)
    net.set_params(num_processes=2, callbacks=[On("on_grad_computed", fail)])
    with pair(MLP).scope(), pytest.raises(MemoryError, match="no room"):
        net.partial_fit(X, y)
    np.testing.assert_array_equal(net.predict_proba(X), before)


@needs_mesh
def test_a_distribution_clones_and_is_pickled_as_plain_data():
    net = classifier(distribution=pair(MLP))
    assert clone(net).distribution is net.distribution
    stored = pickle.dumps(net)
    assert b"keras.src.distribution" not in stored
    loaded = pickle.loads(stored).distribution
    assert (loaded.device_mesh.shape, loaded.batch_dim_name) == ((1, 2), "batch")
    assert loaded.get_tensor_layout("a/hidden/kernel").axes == (None, "model")


@needs_mesh
def test_a_mesh_of_one_device_trains_as_usual():
    assert_same_weights(sharded.fit(model_parallel(MLP, (1, 1))), sharded.fit(None))


def reversed_devices():
    mesh = keras.distribution.DeviceMesh((1, 2), ["batch", "model"], ["cpu:1", "cpu:0"])
    return keras.distribution.ModelParallel(layout_map=keras.distribution.LayoutMap(mesh))


@needs_mesh
@pytest.mark.parametrize(
    ("make", "message"),
    [
        (partial(pair, {"kernel": ("model",)}), r"'kernel' matches no.*hidden/kernel.*head/bias"),
        (partial(pair, {".*hidden/output": ("batch", None)}), "matches no trainable variable"),
        (partial(pair, {".*bias": (None, "model")}), "does not fit .*hidden/bias"),
        (partial(pair, {".*kernel": ("model", "model")}), "no axis twice"),
        (partial(pair, {".*kernel": ("model",), ".*head.*": (None,)}), "matches multiple"),
        (partial(model_parallel, MLP, (2, 2)), "Set num_processes=4"),
        (reversed_devices, "in order"),
    ],
)
def test_a_wrong_layout_is_refused_before_any_worker_starts(make, message):
    with mock.patch("subprocess.Popen", None), pytest.raises(ValueError, match=message):
        sharded.fit(make(), num_processes=2)


def wrapping():
    return keras.Sequential([layers.TorchModuleWrapper(torch.nn.Linear(6, 3))])


@pytest.mark.parametrize(
    ("params", "message"),
    [
        ({"distribution": "zero"}, "distribution must be"),
        ({"distribution": keras.distribution.DataParallel}, "distribution must be"),
        ({"distribution": lambda: None, "num_processes": None}, "returned None"),
        ({"num_processes": None}, "needs several processes"),
        ({"optimizer": torch.optim.LBFGS}, "needs a closure"),
        ({"module": wrapping}, "TorchModuleWrapper"),
        (
            {"callbacks": [keras.callbacks.ModelCheckpoint("a.keras", save_freq=2)]},
            "between batches",
        ),
    ],
)
def test_what_cannot_be_sharded_is_refused(params, message):
    with mock.patch("subprocess.Popen", None), pytest.raises(ValueError, match=message):
        classifier(**{"distribution": "fsdp", "num_processes": 2, **params}).fit(X, y)


@pytest.mark.skipif(not OLD_KERAS, reason="For Keras 3.15.")
def test_model_parallel_needs_a_later_keras():
    with pytest.raises(ValueError, match=r"needs Keras 3\.16"):
        sharded.fit(pair(MLP), num_processes=2)


@pytest.mark.parametrize(("make", "mode"), [(torch_net, "MEGATRON_LM"), (classifier, "XLA")])
def test_a_mode_that_a_net_cannot_take_is_refused_by_name(make, mode):
    accelerator = Accelerator()
    accelerator.state.distributed_type = DistributedType(mode)  # Its package is not installed.
    with pytest.raises(NotImplementedError, match=f"its {mode} mode"):
        make(accelerator=accelerator).fit(X, y)


def test_so_is_a_mode_that_accelerate_has_dropped(monkeypatch):
    accelerator = Accelerator()
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(NotImplementedError, match="its DEEPSPEED mode, but is in NO"):
        torch_net(accelerator=accelerator).fit(X, y)


def test_so_is_a_mode_that_only_the_launcher_has_set(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_DEEPSPEED", "true")
    with pytest.raises(NotImplementedError, match="its DEEPSPEED mode"):
        classifier().fit(X, y)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (classifier, {"fsdp_version": 1}, "fsdp_version=1"),
        (classifier, {"cpu_offload": True}, "cpu_offload"),
        (torch_net, {}, "num_processes cannot be combined with accelerate's FSDP mode"),
    ],
)
def test_fsdp_settings_that_cannot_be_honoured_are_refused(make, options, message):
    accelerator = Accelerator()  # Only on GPUs does it keep a plugin itself.
    accelerator.state.distributed_type = DistributedType.FSDP
    accelerator.state.fsdp_plugin = FullyShardedDataParallelPlugin(**{"fsdp_version": 2, **options})
    with pytest.raises(NotImplementedError, match=message):
        make(accelerator=accelerator, num_processes=2).fit(X, y)
