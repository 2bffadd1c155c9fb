"""The fork server: a program that keeps the libraries imported, and forks the workers of each fit.

So a later fit starts at once, and yet each worker is a new process: nothing that one fit changes
reaches the next, and the user's own modules are imported afresh. `forking.py` starts this program.
"""

import importlib
import os
import sys
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle
from typing import Any

from . import worker
from .messages import WorkerSpec


class ForkServer:
    """Answers the requests of a `ServerHandle` in the calling process."""

    def __init__(self, caller: Connection) -> None:
        self.caller = caller
        #: The exit code of each worker by its process id, or None while the worker runs.
        self.exit_codes: dict[int, int | None] = {}

    def serve(self, idle_seconds: float) -> None:
        """Answer requests until the caller has gone, or has not needed a worker for a while."""
        caller_pid = os.getppid()
        idle_deadline = time.monotonic() + idle_seconds

        while os.getppid() == caller_pid:
            if not self.exit_codes and time.monotonic() >= idle_deadline:
                return
            if self.caller.poll(timeout=1):
                action, argument = self.caller.recv()
                self.caller.send(self.answer(action, argument))
                idle_deadline = time.monotonic() + idle_seconds

    def answer(self, action: str, argument: Any) -> int | None:
        """Carry out one request: "start", "poll" or "wait"."""
        if action == "start":
            return self.start_worker(argument)
        if action == "poll":
            return self.poll_worker(argument)
        self.wait_for_worker(argument)
        return None

    def start_worker(self, spec: WorkerSpec) -> int:
        """Fork a worker, hand it the pipe that the caller sends next, and return its process id."""
        descriptor = recv_handle(self.caller)
        pid = os.fork()
        if pid == 0:
            self.caller.close()
            worker.main(spec, descriptor)  # This never returns.

        os.close(descriptor)
        self.exit_codes[pid] = None
        return pid

    def poll_worker(self, pid: int) -> int | None:
        """Return a worker's exit code, or None if the worker still runs."""
        if self.exit_codes[pid] is None:
            ended_pid, status = os.waitpid(pid, os.WNOHANG)
            if ended_pid == pid:
                self.exit_codes[pid] = os.waitstatus_to_exitcode(status)
        return self.exit_codes[pid]

    def wait_for_worker(self, pid: int) -> None:
        """Wait until a worker has ended, and forget it."""
        exit_code = self.exit_codes.pop(pid)
        if exit_code is None:
            os.waitpid(pid, 0)


def main() -> None:
    descriptor, idle_seconds, *modules = sys.argv[1:]
    for name in modules:
        importlib.import_module(name)

    try:
        server = ForkServer(Connection(int(descriptor)))
        server.serve(float(idle_seconds))
    finally:
        # A normal exit would spend a second on tidying up torch. No error needs printing either,
        # because the caller has gone or notices the closed pipe.
        os._exit(0)


if __name__ == "__main__":
    main()
