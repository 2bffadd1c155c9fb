"""The caller's handle on the server that forks workers. One is kept for the next fit."""

import atexit
import os
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from typing import Any

#: The server ends once it has had no worker for this many seconds.
IDLE_SECONDS = 300.0

_PACKAGE = __name__.partition(".")[0]
_lock = threading.RLock()
_kept: "Server | None" = None


class Server:
    """A running `server.py`. `key` is all that has decided how its libraries were set up."""

    def __init__(self, key: object, environment: dict[str, str], modules: list[str]) -> None:
        self.key, self.owner, self.last_used = key, os.getpid(), time.monotonic()
        self.connection, theirs = Pipe()
        with theirs:
            arguments = str(theirs.fileno()), str(IDLE_SECONDS), *modules
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", f"{__package__}.server", *arguments],
                # The usual test for a GPU would start CUDA, which a forked process cannot use.
                env={**environment, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller, which then ends the workers.
            )

    def is_ready(self) -> bool:
        """Tell whether the server runs, and is not about to end."""
        is_fresh = time.monotonic() < self.last_used + 0.9 * IDLE_SECONDS
        return self.owner == os.getpid() and is_fresh and self.process.poll() is None

    def ask(self, request: str, argument: object, descriptor: int | None = None) -> Any:
        with _lock:
            try:
                self.connection.send((request, argument))
                if descriptor is not None:
                    send_handle(self.connection, descriptor, self.process.pid)
                return self.connection.recv()
            except BaseException as error:
                self.end()  # Its next answer would be to the wrong question.
                if isinstance(error, EOFError | OSError):
                    raise RuntimeError("The process that starts the workers has ended.") from error
                raise
            finally:
                self.last_used = time.monotonic()

    def end(self) -> None:
        if self.owner == os.getpid():
            self.process.kill()
            self.process.wait()
        self.connection.close()


def server_for(environment: dict[str, str]) -> Server:
    """Return the kept server if it has this environment, or else a new one in its place."""
    global _kept
    modules = ["torch._dynamo", f"{_PACKAGE}.mixin"]
    modules += [f"{_PACKAGE}.classifier"] * (f"{_PACKAGE}.net" in sys.modules)
    with _lock:
        if _kept is None or _kept.key != (environment, modules) or not _kept.is_ready():
            end_server()
            _kept = Server((environment, modules), environment, modules)
        return _kept


@atexit.register
def end_server() -> None:
    global _kept
    if _kept is not None:
        _kept.end()
    _kept = None
