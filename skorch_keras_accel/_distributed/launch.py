"""Starts the workers of `num_processes`, relays their output, and makes sure that they end."""

import itertools
import mmap
import os
import pickle
import sys
import tempfile
import time
import warnings
from collections.abc import Callable
from contextlib import ExitStack, suppress
from multiprocessing.connection import Pipe, wait
from pathlib import Path
from signal import Signals
from typing import Any

import cloudpickle
import numpy as np
import torch
from accelerate.utils import check_cuda_p2p_ib_support

from .forking import Server, server_for
from .group import PeerError

#: Seconds to wait for the original error, once a worker has reported that another has failed.
GRACE = 3.0
LOOPBACK = "lo0" if sys.platform == "darwin" else "lo"

Sink = Callable[[str], Any]


class WorkerTraceback(Exception):
    """Shows where in a worker an error was raised."""


def launch(job: list[Any], count: int, device: torch.device, timeout: float, sink: Sink) -> Any:
    """Run a job in `count` processes, and return the first one's result.

    `job` has two parts: the functions that apply this process's global settings, and one that
    trains. That is given a function whose messages arrive at `sink` in this process.
    """
    if os.name != "posix":
        raise NotImplementedError("num_processes needs Linux or macOS. Use accelerate launch.")
    with ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="skorch-workers-")))
        try:
            for index, part in enumerate(job):
                dump(part, folder / f"job-{index}")
        except (pickle.PicklingError, TypeError, AttributeError) as error:
            raise TypeError(
                f"num_processes={count} sends the net, its callbacks and the data to other "
                f"processes, but they cannot be pickled: {error}. Remove what holds an open "
                "resource, or start the script with accelerate launch."
            ) from error
        workers, server = [], server_for(_environment(count, device))
        for rank in range(count):
            workers.append(_Worker(server, folder, timeout, rank, count))
            stack.callback(workers[-1].end)
        _supervise(workers, timeout, sink)
        return load(folder / "result")


def _environment(count: int, device: torch.device) -> dict[str, str]:
    threads = max(1, torch.get_num_threads() // count)
    settings = {
        **{"GLOO_SOCKET_IFNAME": LOOPBACK, "NCCL_SOCKET_IFNAME": LOOPBACK},
        **{"OMP_NUM_THREADS": threads, "MKL_NUM_THREADS": threads},
        **{"ACCELERATE_USE_CPU": device.type == "cpu", "KERAS_TORCH_DEVICE": device.type},
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "FSDP_VERSION": os.environ.get("FSDP_VERSION", 2),  # For a plugin that was given in code.
    }
    inherited = {k: v for k, v in os.environ.items() if k != "ACCELERATE_TORCH_DEVICE"}
    if device.type == "cuda" and not check_cuda_p2p_ib_support():
        # Without these, accelerate refuses RTX 40 cards with an old driver. Its launchers set them.
        inherited.setdefault("NCCL_P2P_DISABLE", "1")
        inherited.setdefault("NCCL_IB_DISABLE", "1")
    return {**inherited, **{name: str(value) for name, value in settings.items()}}


class _Worker:
    """The parent's handle on one worker process."""

    def __init__(self, server: Server, folder: Path, timeout: float, rank: int, count: int) -> None:
        self.server, self.rank, self.is_done = server, rank, False
        self.error: BaseException | None = None
        self.connection, theirs = Pipe()
        ranks = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count}
        with theirs:
            self.pid = server.ask("start", (folder, timeout, ranks, Path.cwd()), theirs.fileno())

    @property
    def is_busy(self) -> bool:
        return not self.is_done and self.error is None

    def listen(self, sink: Sink) -> None:
        """Handle all pending messages from the worker, and notice if it has died."""
        code = self.server.ask("poll", self.pid)
        while self.is_busy and self.connection.poll():
            try:
                kind, *details = self.connection.recv()
            except (EOFError, OSError):
                break  # It is ending, and the next poll tells how.
            self._handle(kind, details, sink)
        if code is not None and self.is_busy:
            how = f"was killed by {Signals(-code).name}" if code < 0 else f"exited with {code}"
            hint = " It may have run out of memory." if code == -Signals.SIGKILL else ""
            self.error = RuntimeError(f"Worker {self.rank} {how} in the middle of the fit.{hint}")

    def _handle(self, kind: str, details: list[Any], sink: Sink) -> None:
        if kind in ("stdout", "stderr"):
            print(*details, end="", file=getattr(sys, kind), flush=True)
        elif kind == "log":
            sink(*details)
        elif kind == "warning":
            warnings.warn(_unpickle_error(UserWarning, *details), stacklevel=2)
        elif kind == "error":
            *stored, traceback = details
            self.error = _unpickle_error(RuntimeError, *stored)
            self.error.__cause__ = WorkerTraceback(f"In worker {self.rank}:\n\n{traceback}")
        else:
            self.is_done = True

    def end(self) -> None:
        for kill in (os.kill, os.killpg):  # Its group has its data loaders' workers.
            with suppress(ProcessLookupError, PermissionError):
                kill(self.pid, Signals.SIGKILL)
        with suppress(RuntimeError):
            self.server.ask("wait", self.pid)
        self.connection.close()


def _unpickle_error(fallback: type, pickled: bytes, text: str) -> Any:
    """Return a worker's error or warning, or `fallback(text)` if it cannot be unpickled."""
    with suppress(Exception):
        return pickle.loads(pickled)
    return fallback(text)


def _supervise(workers: list[_Worker], timeout: float, sink: Sink) -> None:
    """Relay messages until all workers are done. Raise the error that ends the fit, if any.

    A `PeerError` is only the effect of another worker's error, so it is raised only if that error
    does not arrive within `GRACE`.
    """
    deadline = float("inf")
    while (busy := [each for each in workers if each.is_busy]) and time.monotonic() < deadline:
        wait([each.connection for each in busy], 0.2)
        for worker in busy:
            worker.listen(sink)
            if worker.error is not None and not isinstance(worker.error, PeerError):
                raise worker.error
            if not worker.is_busy:
                deadline = min(deadline, time.monotonic() + (GRACE if worker.error else timeout))
    error = next((each.error for each in workers if each.error is not None), None)
    if busy:
        raise TimeoutError(
            f"Worker {busy[0].rank} has kept the others waiting for {timeout:g} seconds. If it is "
            "slow and not stuck, give the net an Accelerator with "
            "InitProcessGroupKwargs(timeout=...)."
        ) from error
    if error is not None:
        raise error


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, np.memmap):  # Pickling a memmap would read all of it into memory.
            return np.asarray, (obj.view(np.ndarray),)
        return super().reducer_override(obj)


def dump(value: object, path: Path) -> None:
    """Pickle a value with its large arrays in files of their own, for the workers to share."""
    numbers = itertools.count()

    def store(buffer: pickle.PickleBuffer) -> bool:
        """Write a large buffer to a file. Return True to keep a small one in the pickle."""
        if buffer.raw().nbytes < 2**20:
            return True
        path.with_suffix(f".{next(numbers)}").write_bytes(buffer.raw())
        return False

    main = sys.modules["__main__"]
    with path.open("wb") as file, ExitStack() as stack:
        if main.__name__ == "__mp_main__":  # The script, as `multiprocessing` names it in a child.
            cloudpickle.register_pickle_by_value(main)
            stack.callback(cloudpickle.unregister_pickle_by_value, main)
        _Pickler(file, protocol=5, buffer_callback=store).dump(value)


def load(path: Path) -> Any:
    """Undo `dump`. The large arrays are mapped copy-on-write, so processes share their memory."""
    buffers: list[mmap.mmap] = []
    while (part := path.with_suffix(f".{len(buffers)}")).exists():
        with part.open("rb") as file:
            buffers.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))
    with path.open("rb") as file:
        return pickle.load(file, buffers=buffers)
