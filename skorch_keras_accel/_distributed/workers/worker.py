"""What each worker process of `num_processes` runs, from the moment that it is forked."""

import importlib
import io
import operator
import os
import shutil
import signal
import sys
import threading
import traceback
import warnings
from contextlib import suppress
from datetime import timedelta
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Literal, NoReturn

import torch.distributed as dist

from ..._compat.accelerate import process_state
from ..._utils import disk_folder
from . import job_files
from .messages import Message, MessageKind, PackedError, WorkerSpec

#: Seconds that the workers wait for each other to start, however short their timeout is.
START_UP_SECONDS = 300


def main(spec: WorkerSpec, descriptor: int) -> NoReturn:
    """Run one job, and report to the calling process through the pipe `descriptor`."""
    os.setsid()  # In a process group of its own, the worker can be killed with its data loaders.
    os.chdir(spec.cwd)
    os.environ["RANK"] = str(spec.rank)
    os.environ["LOCAL_RANK"] = str(spec.rank)
    os.environ["WORLD_SIZE"] = str(spec.world_size)
    os.environ["LOCAL_WORLD_SIZE"] = str(spec.world_size)
    importlib.invalidate_caches()  # The user may have written modules since the server started.

    caller = Caller(descriptor)
    watcher = threading.Thread(target=caller.exit_when_gone, args=[spec.folder], daemon=True)
    watcher.start()
    sys.stdout = _RelayedStream(caller, "stdout")
    sys.stderr = _RelayedStream(caller, "stderr")

    try:
        _run_job(spec, caller)
        caller.send("done")
    except BaseException as error:
        with suppress(OSError):
            caller.send("error", PackedError.pack(error, traceback.format_exc()))

    watcher.join()  # The worker stays alive, as other workers may still be receiving from it.
    os._exit(1)


class Caller:
    """A worker's connection to the process that has called `fit`."""

    def __init__(self, descriptor: int) -> None:
        self._connection = Connection(descriptor)
        self._lock = threading.RLock()
        self._worker_pid = os.getpid()

    def send(self, kind: MessageKind, content: object = None) -> None:
        if os.getpid() != self._worker_pid:
            return  # A forked child, such as a data loader's, must not write to the same pipe.
        with self._lock:
            self._connection.send(Message(kind, content))

    def exit_when_gone(self, folder: Path) -> None:
        """Block until the caller has gone, then remove `folder` and kill this process group."""
        with suppress(EOFError, OSError):
            self._connection.recv()  # The caller never sends, so this returns only when it exits.
        shutil.rmtree(folder, ignore_errors=True)
        disk_folder.remove_own()
        os.killpg(0, signal.SIGKILL)


class _RelayedStream(io.TextIOBase):
    """Sends output to the caller to print, because a notebook does not show a worker's streams."""

    encoding = "utf-8"

    def __init__(self, caller: Caller, name: Literal["stdout", "stderr"]) -> None:
        self.caller = caller
        self.name = name

    def write(self, text: str) -> int:
        self.caller.send(self.name, text)
        return len(text)

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2


class _RelayedSink:
    """Sends log lines and each epoch's figures to the caller."""

    def __init__(self, caller: Caller) -> None:
        self.caller = caller

    def __call__(self, message: object) -> None:
        self.caller.send("log", message)

    def __reduce__(self) -> tuple[object, ...]:
        # A net that is pickled in a worker cannot take the pipe along, so it gets `print` instead.
        return operator.getitem, ((print,), 0)


def _run_job(spec: WorkerSpec, caller: Caller) -> None:
    def relay_warning(message: Warning | str, *args: object, **kwargs: object) -> None:
        if spec.rank == 0:  # The other workers would only repeat the warning.
            caller.send("warning", PackedError.pack(message))

    warnings.showwarning = relay_warning

    for apply_setting in job_files.load(spec.folder / job_files.SETTINGS):
        apply_setting()
    train = job_files.load(spec.folder / job_files.TRAINING, weights_on_disk=spec.weights_on_disk)

    _join_process_group(spec)
    result = train(_RelayedSink(caller))
    if spec.rank == 0:
        job_files.dump(result, spec.folder / job_files.RESULT)


def _join_process_group(spec: WorkerSpec) -> None:
    """Wait for the other workers, and set up `torch.distributed` and accelerate with them."""
    # A file in a private directory is a rendezvous that no other machine or user can join.
    store = dist.FileStore(str(spec.folder / "rendezvous"), spec.world_size)
    store.set(f"ready-{spec.rank}", "")
    ready_keys = [f"ready-{rank}" for rank in range(spec.world_size)]
    store.wait(ready_keys, timedelta(seconds=max(spec.timeout, START_UP_SECONDS)))

    device_type = os.environ["KERAS_TORCH_DEVICE"]
    backend = dist.get_default_backend_for_device(device_type)
    if device_type != "cpu":
        backend = f"cpu:gloo,{device_type}:{backend}"
    dist.init_process_group(
        backend,
        store=store,
        rank=spec.rank,
        world_size=spec.world_size,
        timeout=timedelta(seconds=spec.timeout),
    )
    process_state()
