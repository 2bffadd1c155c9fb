"""Each worker process of a search takes another device."""

import importlib
import os
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from weakref import WeakSet

from skorch_keras_accel._fit import search_workers
from skorch_keras_accel._utils.gpu_claim import GpuClaim

import joblib
import keras
import numpy as np
import pytest
import torch
from accelerate import Accelerator
from device_helpers import DEVICE, N_DEVICES, X, on_two_devices, y
from helpers import TorchMLP, classifier, torch_net
from joblib.externals.loky import get_reusable_executor
from marks import both_nets
from sklearn.ensemble import BaggingClassifier
from sklearn.metrics import log_loss
from sklearn.model_selection import cross_val_score, cross_validate

pytestmark = on_two_devices

#: What a new process must import before it has the device.
SET_UP = "pretend_device" if DEVICE == "pretend" else "torch"


@pytest.fixture(autouse=True)
def _own_locks(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))


def index_of(net):
    (index,) = {param.device.index for _, param in net.get_all_learnable_params()}
    return index


# Real workers


@pytest.fixture
def _two_visible(monkeypatch):
    """Let workers inherit a list of two GPUs."""
    visible = os.getenv("CUDA_VISIBLE_DEVICES", "0,1").split(",")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", ",".join(visible[:2]))


def has_used(index):
    if DEVICE == "pretend":
        return importlib.import_module("pretend_device").allocations(index) > 0
    return torch.accelerator.max_memory_allocated(index) > 0


def report(folder, n_workers, net, X, y):
    """A scorer that says where a net is. It waits for the other workers, so each gets one fit."""
    loss = log_loss(y, net.predict_proba(X))
    (folder / str(os.getpid())).touch()
    deadline = time.monotonic() + 120
    while len(os.listdir(folder)) < n_workers:
        assert time.monotonic() < deadline
        time.sleep(0.01)

    index = index_of(net)
    assert keras.ops.ones(1).device.index == index
    return {"loss": loss, "pid": os.getpid(), "index": index, "used_other": has_used(1 - index)}


def search(net, n_workers, tmp_path):
    """Make one fit in each worker, and check the results against those of this process."""
    folder = tmp_path / f"reports-{time.monotonic_ns()}"
    folder.mkdir()
    scoring = partial(report, folder, n_workers)
    options = {"cv": n_workers, "error_score": "raise", "return_estimator": True}
    results = cross_validate(net, X, y, scoring=scoring, n_jobs=n_workers, **options)

    serial = cross_validate(net, X, y, scoring="neg_log_loss", n_jobs=1, **options)
    np.testing.assert_allclose(results["test_loss"], -serial["test_score"], 1e-3)
    for returned, own in zip(results["estimator"], serial["estimator"], strict=True):
        np.testing.assert_allclose(returned.predict_proba(X), own.predict_proba(X), atol=1e-3)
        assert index_of(returned) == index_of(own) == 0
    return results


@pytest.mark.cluster
@pytest.mark.usefixtures("_two_visible")
def test_lokys_workers_spread_over_the_devices_also_when_they_are_reused(tmp_path):
    options = {"initializer": importlib.import_module, "initargs": (SET_UP,)}
    try:
        with joblib.parallel_config("loky", inner_max_num_threads=1, **options):
            first = search(classifier(module__dropout=0.2, max_epochs=4), 3, tmp_path)
            fewer = search(torch_net(accelerator=Accelerator()), 2, tmp_path)
            bagging = BaggingClassifier(classifier(), 2, n_jobs=2, random_state=0).fit(X, y)
            in_workers = bagging.predict_proba(X)
    finally:
        get_reusable_executor(reuse=True).shutdown(kill_workers=True)

    assert sorted(first["test_index"]) == [0, 0, 1]
    assert not first["test_used_other"].any()
    assert set(fewer["test_pid"]) < set(first["test_pid"])
    assert sorted(fewer["test_index"]) == [0, 1]
    here = bagging.set_params(n_jobs=1).predict_proba(X)
    np.testing.assert_allclose(in_workers, here, atol=1e-3)


def dask_client(tmp_path):
    return pytest.importorskip("distributed").Client(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address=None,
        scheduler_kwargs={"dashboard": False, "dashboard_address": "127.0.0.1:0"},
        local_directory=str(tmp_path / "dask"),
        preload=[SET_UP],
    )


@pytest.mark.cluster
@pytest.mark.usefixtures("_two_visible")
def test_dasks_workers_spread_over_the_devices(tmp_path):
    with dask_client(tmp_path), joblib.parallel_config("dask"):
        results = search(torch_net(), 2, tmp_path)
    assert sorted(results["test_index"]) == [0, 1]
    assert not results["test_used_other"].any()


# This process as a worker


@pytest.fixture
def in_worker(monkeypatch):
    """Return a function that runs a task as the second worker of loky would."""
    monkeypatch.setattr(search_workers, "is_loky_worker", lambda: True)
    monkeypatch.setattr(search_workers, "_claim", None)
    monkeypatch.setattr(search_workers, "_models", WeakSet())
    _first_worker = GpuClaim("loky", N_DEVICES)
    with ThreadPoolExecutor(1) as thread:  # The current device of the tests' thread stays.
        yield lambda task: thread.submit(task).result()


@both_nets
@pytest.mark.parametrize(
    ("device", "index"), [(None, 1), (DEVICE, 1), (f"{DEVICE}:0", 0), ("cpu", None)]
)
def test_a_worker_chooses_only_if_the_device_names_no_gpu(in_worker, make, device, index):
    assert index_of(in_worker(lambda: make(device=device).fit(X, y))) == index


def test_a_worker_keeps_the_gpu_that_accelerate_was_given(in_worker, monkeypatch):
    monkeypatch.setenv("ACCELERATE_TORCH_DEVICE", f"{DEVICE}:0")
    assert index_of(in_worker(lambda: torch_net(accelerator=Accelerator()).fit(X, y))) == 0


def test_a_worker_keeps_the_gpu_of_its_launcher(in_worker, monkeypatch):
    net = torch_net(device="cpu").fit(X, y)
    net.device = None
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("LOCAL_RANK", "0")
    in_worker(lambda: net.predict(X))
    assert index_of(net) == 0


def test_a_worker_keeps_the_current_device_that_its_task_has_set(in_worker):
    assert index_of(in_worker(lambda: torch_net().fit(X, y))) == 1
    in_worker(lambda: torch.accelerator.set_device_index(0))
    assert index_of(in_worker(lambda: torch_net().fit(X, y))) == 0


def test_a_module_finds_the_workers_gpu_under_the_name_without_an_index(in_worker):
    class WithConstants(TorchMLP):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones(6, device=DEVICE)

        def forward(self, x):
            return super().forward(x * self.scale + torch.zeros(6, device=DEVICE))

    assert index_of(in_worker(lambda: torch_net(module=WithConstants).fit(X, y))) == 1


def test_the_threads_of_a_worker_share_its_gpu(in_worker):
    options = {"scoring": lambda net, X, y: index_of(net), "cv": 2, "n_jobs": 2}
    with joblib.parallel_config("threading"):
        assert list(cross_val_score(classifier(), X, y, **options)) == [1, 1]


@both_nets
def test_a_worker_changes_to_an_idle_gpu_once_its_nets_are_gone(in_worker, make):
    others = [GpuClaim("loky", N_DEVICES) for _ in range(N_DEVICES - 1)]
    net = in_worker(lambda: make().fit(X, y))
    assert index_of(net) == 0

    others.clear()
    assert in_worker(lambda: index_of(make().fit(X, y))) == 0
    del net
    assert in_worker(lambda: index_of(make().fit(X, y))) == 1


# No worker


@pytest.mark.parametrize("backend", ["sequential", "threading"])
def test_the_main_process_and_its_threads_keep_the_first_device(backend, tmp_path):
    options = {"scoring": lambda net, X, y: index_of(net), "cv": 2, "n_jobs": 2}
    with joblib.parallel_config(backend):
        assert list(cross_val_score(classifier(), X, y, **options)) == [0, 0]
    assert not list(tmp_path.glob("skorch-gpus-*"))
