"""What each process of `num_processes` runs."""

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
from typing import NoReturn

import cloudpickle
import torch.distributed as dist

from .._compat.accelerate import process_state
from .launch import dump, load

#: Seconds that the workers wait for each other to start, however short their timeout is.
START_UP = 300


class Parent:
    """The connection to the process that started this one."""

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self.lock, self.pid = threading.RLock(), os.getpid()

    def tell(self, *message: object) -> None:
        if os.getpid() == self.pid:  # A forked child, such as a data loader's, must not send.
            with self.lock:
                self.connection.send(message)

    def tell_error(self, kind: str, error: BaseException | str, *more: str) -> None:
        """Send an error or a warning, both pickled and as text in case pickling fails."""
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        self.tell(kind, pickled, f"{type(error).__name__}: {error}", *more)

    def exit_with_parent(self, folder: Path) -> None:
        """Block until the parent has gone, then remove `folder` and kill this process group."""
        with suppress(EOFError, OSError):
            self.connection.recv()  # The parent never sends, so this returns only when it exits.
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


class _Relay(io.TextIOBase):
    """Sends output to the parent to print, as a notebook does not show a worker's streams."""

    encoding = "utf-8"

    def __init__(self, parent: Parent, name: str) -> None:
        self.parent, self.name = parent, name

    def write(self, text: str) -> int:
        self.parent.tell(self.name, text)
        return len(text)

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2


class _Sink:
    """Sends log lines and each epoch's figures to the parent. It is unpickled as `print`."""

    def __init__(self, parent: Parent) -> None:
        self.parent = parent

    def __call__(self, message: object) -> None:
        self.parent.tell("log", message)

    def __reduce__(self) -> tuple[object, ...]:
        return operator.getitem, ((print,), 0)


def _work(parent: Parent, folder: Path, timeout: float) -> None:
    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def show(message: Warning | str, *args: object, **kwargs: object) -> None:
        if rank == 0:  # The others would only repeat it.
            parent.tell_error("warning", message)

    warnings.showwarning = show
    for apply_setting in load(folder / "job-0"):
        apply_setting()
    train = load(folder / "job-1")

    # A file in a private directory is a rendezvous that no other machine or user can join.
    store = dist.FileStore(str(folder / "rendezvous"), size)
    store.set(f"ready-{rank}", "")
    store.wait([f"ready-{each}" for each in range(size)], timedelta(seconds=max(timeout, START_UP)))
    kind = os.environ["KERAS_TORCH_DEVICE"]
    backend = dist.get_default_backend_for_device(kind)
    backend = backend if kind == "cpu" else f"cpu:gloo,{kind}:{backend}"
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    process_state()
    result = train(_Sink(parent))
    if rank == 0:
        dump(result, folder / "result")


def main(
    descriptor: int, folder: Path, timeout: float, ranks: dict[str, int], cwd: Path
) -> NoReturn:
    """Make one fit in a process that the server has just forked."""
    os.setsid()
    os.chdir(cwd)
    os.environ.update({name: str(value) for name, value in ranks.items()})
    importlib.invalidate_caches()
    parent = Parent(descriptor)
    watcher = threading.Thread(target=parent.exit_with_parent, args=[folder], daemon=True)
    watcher.start()
    sys.stdout, sys.stderr = _Relay(parent, "stdout"), _Relay(parent, "stderr")
    try:
        _work(parent, folder, timeout)
        parent.tell("done")
    except BaseException as error:
        with suppress(OSError):
            parent.tell_error("error", error, traceback.format_exc())
    watcher.join()  # Stay alive, as the other workers may still be receiving from this one.
    os._exit(1)
