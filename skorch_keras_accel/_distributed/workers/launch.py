"""Runs a job in the workers of `num_processes`, and makes sure that they end.

`job_files.py` writes the job to a private directory. The fork server (`forking.py`, `server.py`)
starts the workers, which run `worker.py`. `supervision.py` relays their output and their errors.
"""

import os
import pickle
import sys
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch
from accelerate.utils import check_cuda_p2p_ib_support

from ..._utils import disk_folder
from . import job_files
from .forking import server_for
from .messages import WorkerSpec
from .supervision import Sink, WorkerHandle, supervise

LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"


def launch(
    train: Callable[..., object],
    settings: list[Callable[[], object]],
    *,
    count: int,
    device: torch.device,
    timeout: float,
    sink: Sink,
    weights_on_disk: bool = False,
) -> Any:
    """Call `train` in `count` new processes, and return the result of the first.

    Parameters
    ----------
    train
        It is called with a function that sends to `sink`.
    settings
        Functions that apply this process's global settings in a worker, before `train` is loaded.
    count
        The number of workers.
    device
        The kind of device of which each worker gets one.
    timeout
        Seconds that a worker may keep the other workers waiting.
    sink
        Called in this process with each message that the training function sends.
    weights_on_disk
        Whether the weights in `train` and in its result are to stay mapped from files.
    """
    if os.name != "posix":
        raise NotImplementedError("num_processes needs Linux or macOS. Use accelerate launch.")

    with ExitStack() as cleanup:
        parent = None
        if weights_on_disk:
            parent = disk_folder.own_folder()
            cleanup.callback(disk_folder.remove_abandoned)  # The workers end by being killed.
        directory = tempfile.TemporaryDirectory(prefix="skorch-workers-", dir=parent)
        folder = Path(cleanup.enter_context(directory))
        _write_job(train, settings, folder, count)

        server = server_for(worker_environment(count, device))
        workers = []
        for rank in range(count):
            spec = WorkerSpec(
                rank,
                world_size=count,
                folder=folder,
                timeout=timeout,
                cwd=Path.cwd(),
                weights_on_disk=weights_on_disk,
            )
            worker = WorkerHandle(server, spec)
            cleanup.callback(worker.end)
            workers.append(worker)

        supervise(workers, timeout, sink)
        return job_files.load(folder / job_files.RESULT, weights_on_disk=weights_on_disk)


def worker_environment(n_workers: int, device: torch.device) -> dict[str, str]:
    """Return the environment variables that all workers of a fit have in common."""
    environment = dict(os.environ)
    environment["PYTHONPATH"] = os.pathsep.join(os.path.abspath(path) for path in sys.path)
    environment["GLOO_SOCKET_IFNAME"] = LOOPBACK
    environment["NCCL_SOCKET_IFNAME"] = LOOPBACK

    n_threads = max(1, torch.get_num_threads() // n_workers)
    environment["OMP_NUM_THREADS"] = str(n_threads)
    environment["MKL_NUM_THREADS"] = str(n_threads)

    environment.pop("ACCELERATE_TORCH_DEVICE", None)  # It would put all workers on one device.
    environment["ACCELERATE_USE_CPU"] = str(device.type == "cpu")
    environment["KERAS_TORCH_DEVICE"] = device.type

    # No launcher has set the version for an FSDP plugin that was given in code.
    environment.setdefault("FSDP_VERSION", "2")
    if device.type == "cuda" and not check_cuda_p2p_ib_support():
        # Without these, accelerate refuses RTX 40 cards with an old driver. Its launchers set them.
        environment.setdefault("NCCL_P2P_DISABLE", "1")
        environment.setdefault("NCCL_IB_DISABLE", "1")
    return environment


def _write_job(train: object, settings: object, folder: Path, n_workers: int) -> None:
    try:
        job_files.dump(settings, folder / job_files.SETTINGS)
        job_files.dump(train, folder / job_files.TRAINING)
    except (pickle.PicklingError, TypeError, AttributeError) as error:
        raise TypeError(
            f"num_processes={n_workers} sends the net, its callbacks and the data to other "
            f"processes, but they cannot be pickled: {error}. Remove what holds an open "
            "resource, or start the script with accelerate launch."
        ) from error
