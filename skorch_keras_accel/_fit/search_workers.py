"""Gives each worker process of loky or Dask a GPU of its own, as far as there are enough.

The GPU becomes torch's current device. That is what "cuda" without an index means to Keras, to
accelerate and to the user's own code, so none of them needs to be told.
"""

import sys
import threading
from weakref import WeakSet

import torch

from .._compat.accelerate import launched_processes
from .._compat.joblib import is_loky_worker
from .._utils.devices import accelerator_type
from .._utils.gpu_claim import GpuClaim
from .._utils.types import Device
from .model import FittedModel


class _ThreadState(threading.local):
    """torch has a current device for each thread, and this is the one that we have left it with."""

    index = 0


_lock = threading.Lock()
_claim: GpuClaim | None = None
#: The models that rely on the claim. While one of them lives, this process keeps its GPU.
_models: WeakSet[FittedModel] = WeakSet()
_thread = _ThreadState()


def is_worker() -> bool:
    """Tell whether this process is a worker of loky or Dask."""
    # Dask does not know a thread that one of its tasks has started, but the claim does.
    return _claim is not None or _pool() is not None


def select_gpu(wanted: Device, model: FittedModel) -> None:
    """Make this worker's GPU the current device, unless something else has chosen one."""
    device = torch.device(wanted)
    if device.index is not None or device.type != accelerator_type():
        return
    if torch.accelerator.device_count() < 2 or launched_processes() > 1:
        return
    if torch.accelerator.current_device_index() != _thread.index:
        return  # The user's code has set the current device.

    index = _claimed_index(model)
    if index != _thread.index:
        torch.accelerator.set_device_index(index)
        torch.accelerator.empty_cache()  # Other workers need the memory of an earlier GPU.
        _thread.index = index


def _claimed_index(model: FittedModel) -> int:
    global _claim
    with _lock:
        if _claim is None:
            _claim = GpuClaim(str(_pool()), torch.accelerator.device_count())
        elif not _models:
            _claim.rebalance()
        _models.add(model)
        return _claim.index


def _pool() -> str | None:
    """Name the pool of processes in which this one works, if any."""
    if is_loky_worker():
        return "loky"

    dask = sys.modules.get("distributed.worker")
    if dask is None:
        return None
    try:
        return dask.get_worker().scheduler.address
    except ValueError:  # This thread runs no task of Dask's.
        return None
