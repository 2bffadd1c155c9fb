"""Watches the workers of `num_processes`: relays their output, and raises their errors."""

import math
import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Pipe, wait
from signal import Signals
from typing import Any

from ..group import PeerError
from .forking import ServerHandle
from .messages import Message, WorkerSpec

#: Seconds to wait for the original error, once a worker has reported that another has failed.
GRACE_SECONDS = 3.0
#: Seconds between two checks for a worker that has died without a message.
POLL_SECONDS = 0.2

Sink = Callable[[str], Any]


class WorkerTraceback(Exception):
    """Shows where in a worker an error was raised."""


class WorkerHandle:
    """Starts one worker process, and stands for it in the calling process."""

    def __init__(self, server: ServerHandle, spec: WorkerSpec) -> None:
        self.server = server
        self.rank = spec.rank
        self.is_done = False
        self.error: BaseException | None = None

        self.connection, worker_end = Pipe()
        with worker_end:
            self.pid = server.start_worker(spec, worker_end.fileno())

    @property
    def is_busy(self) -> bool:
        return not self.is_done and self.error is None

    def listen(self, sink: Sink) -> None:
        """Handle all pending messages from the worker, and notice if it has died."""
        # The exit code is read first, so that a worker's last messages count before its death.
        exit_code = self.server.poll_worker(self.pid)
        while self.is_busy and self.connection.poll():
            try:
                message = self.connection.recv()
            except (EOFError, OSError):
                break  # The worker is ending, and the next call finds its exit code.
            self._handle(message, sink)

        if exit_code is not None and self.is_busy:
            self.error = RuntimeError(self._describe_death(exit_code))

    def end(self) -> None:
        """Kill the worker, and wait until it has gone."""
        with suppress(ProcessLookupError, PermissionError):
            os.kill(self.pid, Signals.SIGKILL)
        # The worker's process group holds the processes of its data loaders.
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, Signals.SIGKILL)
        with suppress(RuntimeError):  # The server may have ended.
            self.server.wait_for_worker(self.pid)
        self.connection.close()

    def _handle(self, message: Message, sink: Sink) -> None:
        kind, content = message
        if kind == "stdout":
            print(content, end="", file=sys.stdout, flush=True)
        elif kind == "stderr":
            print(content, end="", file=sys.stderr, flush=True)
        elif kind == "log":
            sink(content)
        elif kind == "warning":
            warnings.warn(content.unpack(fallback=UserWarning), stacklevel=2)
        elif kind == "error":
            error = content.unpack(fallback=RuntimeError)
            error.__cause__ = WorkerTraceback(f"In worker {self.rank}:\n\n{content.traceback}")
            self.error = error
        elif kind == "done":
            self.is_done = True

    def _describe_death(self, exit_code: int) -> str:
        if exit_code < 0:
            what_happened = f"was killed by {Signals(-exit_code).name}"
        else:
            what_happened = f"exited with {exit_code}"

        description = f"Worker {self.rank} {what_happened} in the middle of the fit."
        if exit_code == -Signals.SIGKILL:
            description += " It may have run out of memory."
        return description


def supervise(workers: list[WorkerHandle], timeout: float, sink: Sink) -> None:
    """Relay messages until all workers are done. Raise the error that ends the fit, if any.

    Once one worker is done, the other workers have `timeout` seconds to finish. A `PeerError` is
    only the effect of another worker's error, so it is raised only if that error does not arrive
    within `GRACE_SECONDS`.
    """
    deadline = math.inf
    busy_workers = workers
    while busy_workers and time.monotonic() < deadline:
        wait([worker.connection for worker in busy_workers], POLL_SECONDS)
        for worker in busy_workers:
            worker.listen(sink)
            if isinstance(worker.error, PeerError):
                deadline = min(deadline, time.monotonic() + GRACE_SECONDS)
            elif worker.error is not None:
                raise worker.error
            elif worker.is_done:
                deadline = min(deadline, time.monotonic() + timeout)
        busy_workers = [worker for worker in workers if worker.is_busy]

    peer_errors = [worker.error for worker in workers if worker.error is not None]
    peer_error = peer_errors[0] if peer_errors else None
    if busy_workers:
        raise TimeoutError(
            f"Worker {busy_workers[0].rank} has kept the others waiting for {timeout:g} seconds. "
            "If it is slow and not stuck, give the net an Accelerator with "
            "InitProcessGroupKwargs(timeout=...)."
        ) from peer_error
    if peer_error is not None:
        raise peer_error
