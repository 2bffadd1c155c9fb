"""The calling process's handle on the fork server, which is kept from one fit to the next.

`multiprocessing` has a fork server too, but it does not suit `num_processes`. Its children import
the user's script again, so the script would need a main guard. It also keeps the environment that
it was first started in, has no public way to restart, and never ends for being idle.
"""

import atexit
import os
import subprocess
import sys
import threading
import time
from multiprocessing.connection import Pipe
from multiprocessing.reduction import send_handle
from typing import Any

from .messages import WorkerSpec

#: The server ends once it has had no worker for this many seconds.
IDLE_SECONDS = 300.0

_PACKAGE = __name__.partition(".")[0]
_lock = threading.RLock()
_current_server: "ServerHandle | None" = None


class ServerHandle:
    """Starts `server.py` in a new process, and sends it requests.

    Parameters
    ----------
    environment
        The server's environment variables. Libraries read some of them only as they are imported.
    modules
        The modules that the server imports, so that its workers do not have to.
    """

    def __init__(self, environment: dict[str, str], modules: list[str]) -> None:
        self.environment = environment
        self.modules = modules
        self._owner_pid = os.getpid()
        self._last_used = time.monotonic()

        self._connection, server_end = Pipe()
        with server_end:
            command = [sys.executable, "-P", "-m", f"{__package__}.server"]
            self._process = subprocess.Popen(
                [*command, str(server_end.fileno()), str(IDLE_SECONDS), *modules],
                # The usual test for a GPU would start CUDA, which a forked process cannot use.
                env={**environment, "PYTORCH_NVML_BASED_CUDA_CHECK": "1"},
                stdin=subprocess.DEVNULL,
                pass_fds=[server_end.fileno()],
                start_new_session=True,  # Ctrl-C is for the caller, which then ends the workers.
            )

    def can_serve(self, environment: dict[str, str], modules: list[str]) -> bool:
        """Tell whether the server was set up in this way, runs, and is not about to end."""
        if environment != self.environment or modules != self.modules:
            return False
        if os.getpid() != self._owner_pid:  # A forked process has inherited this handle.
            return False
        idle_seconds = time.monotonic() - self._last_used
        return idle_seconds < 0.9 * IDLE_SECONDS and self._process.poll() is None

    def start_worker(self, spec: WorkerSpec, descriptor: int) -> int:
        """Fork a worker that reports through the pipe `descriptor`, and return its process id."""
        return self._request("start", spec, descriptor)

    def poll_worker(self, pid: int) -> int | None:
        """Return a worker's exit code, or None if the worker still runs."""
        return self._request("poll", pid)

    def wait_for_worker(self, pid: int) -> None:
        """Wait until a worker has ended. The server then forgets that worker."""
        self._request("wait", pid)

    def end(self) -> None:
        """Kill the server, unless it belongs to the process from which this one was forked."""
        if os.getpid() == self._owner_pid:
            self._process.kill()
            self._process.wait()
        self._connection.close()

    def _request(self, action: str, argument: object, descriptor: int | None = None) -> Any:
        with _lock:
            try:
                self._connection.send((action, argument))
                if descriptor is not None:
                    send_handle(self._connection, descriptor, self._process.pid)
                return self._connection.recv()
            except BaseException as error:
                self.end()  # The answer to this request would be taken for that to the next.
                if isinstance(error, EOFError | OSError):
                    raise RuntimeError("The process that starts the workers has ended.") from error
                raise
            finally:
                self._last_used = time.monotonic()


def server_for(environment: dict[str, str]) -> ServerHandle:
    """Return the current server if it has this environment, or else a new one in its place."""
    global _current_server

    modules = ["torch._dynamo", f"{_PACKAGE}.mixin"]
    uses_keras = f"{_PACKAGE}.net" in sys.modules
    if uses_keras:
        modules.append(f"{_PACKAGE}.classifier")

    with _lock:
        if _current_server is None or not _current_server.can_serve(environment, modules):
            end_server()
            _current_server = ServerHandle(environment, modules)
        return _current_server


@atexit.register
def end_server() -> None:
    """End the current server, if there is one."""
    global _current_server
    if _current_server is not None:
        _current_server.end()
    _current_server = None
