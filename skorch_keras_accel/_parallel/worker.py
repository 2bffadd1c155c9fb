"""The program that each process of `num_processes` runs."""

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
from typing import Any

#: Seconds that the workers wait for each other to start, however short their timeout is.
START_UP = 300


class Parent:
    """The line to the process that started this one."""

    def __init__(self, descriptor: int) -> None:
        self.connection = Connection(descriptor)
        self.lock, self.pid = threading.RLock(), os.getpid()

    def tell(self, *message: Any) -> None:
        if os.getpid() == self.pid:  # Not a fork, such as a data loader's.
            with self.lock:
                self.connection.send(message)

    def tell_of(self, kind: str, error: Any, *more: str) -> None:
        import cloudpickle

        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        self.tell(kind, pickled, f"{type(error).__name__}: {error}", *more)

    def die_with(self, folder: Path) -> None:
        with suppress(EOFError, OSError):
            self.connection.recv()  # The parent never speaks, so this ends when it does.
        shutil.rmtree(folder, ignore_errors=True)
        os.killpg(0, signal.SIGKILL)


class _Relay(io.TextIOBase):
    """Output for the parent to print, which in a notebook is not where its descriptors lead."""

    encoding = "utf-8"

    def __init__(self, parent: Parent, name: str) -> None:
        self.parent, self.name = parent, name

    def write(self, text: str) -> int:
        self.parent.tell(self.name, text)
        return len(text)

    def fileno(self) -> int:
        return 1 if self.name == "stdout" else 2


class _Sink:
    """Sends lines of the log, and epochs, to the parent. In a pickle it becomes `print`."""

    def __init__(self, parent: Parent) -> None:
        self.parent = parent

    def __call__(self, message: Any) -> None:
        self.parent.tell("log", message)

    def __reduce__(self) -> tuple[Any, ...]:
        return operator.getitem, ((print,), 0)


def _work(parent: Parent, folder: Path, timeout: float) -> None:
    # Imported only now that the parent is being watched: they take seconds.
    import torch.distributed as dist

    from .._compat.accelerate import process_state
    from .launch import dump, load

    rank, size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])

    def show(message: Any, *args: Any, **kwargs: Any) -> None:
        if rank == 0:  # The others would only repeat it.
            parent.tell_of("warning", message)

    warnings.showwarning = show
    load(folder / "job-0")()
    train = load(folder / "job-1")

    # A file in a private directory is a rendezvous that no other machine or user can join.
    store = dist.FileStore(str(folder / "rendezvous"), size)
    store.set(f"ready-{rank}", "")
    store.wait([f"ready-{each}" for each in range(size)], timedelta(seconds=max(timeout, START_UP)))
    backend = "gloo" if os.environ["ACCELERATE_USE_CPU"] == "True" else "cpu:gloo,cuda:nccl"
    limit = timedelta(seconds=timeout)
    dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=limit)
    process_state()
    result = train(_Sink(parent))
    if rank == 0:
        dump(result, folder / "result")


def main() -> None:
    folder, parent = Path(sys.argv[1]), Parent(int(sys.argv[2]))
    watcher = threading.Thread(target=parent.die_with, args=[folder], daemon=True)
    watcher.start()
    sys.stdout, sys.stderr = _Relay(parent, "stdout"), _Relay(parent, "stderr")
    try:
        _work(parent, folder, float(sys.argv[3]))
        parent.tell("done")
    except BaseException as error:
        with suppress(OSError):
            parent.tell_of("error", error, traceback.format_exc())
    watcher.join()  # Others may still be reading what this one has sent them.


if __name__ == "__main__":
    main()
