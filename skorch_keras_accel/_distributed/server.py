"""The program that stays between fits with the libraries imported, and forks their workers.

So a later fit starts at once, and yet each worker is a new process: nothing that one fit changes
reaches the next, and the user's own modules are imported afresh.
"""

import importlib
import os
import sys
import time
from multiprocessing.connection import Connection
from multiprocessing.reduction import recv_handle

from . import worker


def serve(caller: Connection, idle_seconds: float) -> None:
    """Answer requests until the caller has gone, or has not needed a worker for a while."""
    caller_id, last_used = os.getppid(), time.monotonic()
    exit_codes: dict[int, int | None] = {}
    while os.getppid() == caller_id and (exit_codes or time.monotonic() < last_used + idle_seconds):
        if not caller.poll(1):
            continue
        request, argument = caller.recv()
        if request == "start":
            descriptor = recv_handle(caller)
            if not (pid := os.fork()):
                caller.close()
                worker.main(descriptor, *argument)
            os.close(descriptor)
            exit_codes[pid] = None
            caller.send(pid)
        else:  # "poll" asks for a worker's exit code, and "wait" also forgets that worker.
            if exit_codes[argument] is None:
                has_ended, status = os.waitpid(argument, os.WNOHANG * (request == "poll"))
                exit_codes[argument] = os.waitstatus_to_exitcode(status) if has_ended else None
            caller.send(exit_codes[argument] if request == "poll" else exit_codes.pop(argument))
        last_used = time.monotonic()


def main() -> None:
    descriptor, idle_seconds, *modules = sys.argv[1:]
    for name in modules:
        importlib.import_module(name)
    try:
        serve(Connection(int(descriptor)), float(idle_seconds))
    finally:
        os._exit(0)  # The caller is gone or knows, and tidying up torch takes a second.


if __name__ == "__main__":
    main()
