"""What the calling process and the workers of `num_processes` tell each other."""

import pickle
from contextlib import suppress
from pathlib import Path
from typing import Any, Literal, NamedTuple

import cloudpickle

MessageKind = Literal["stdout", "stderr", "log", "warning", "error", "done"]


class WorkerSpec(NamedTuple):
    """What a worker is told as it is forked."""

    rank: int
    world_size: int
    #: The private directory that holds the job, and later the result.
    folder: Path
    #: Seconds that the worker waits for another in a collective call.
    timeout: float
    #: The caller's working directory, which may have changed since the server was started.
    cwd: Path
    #: Whether the weights in the job stay mapped from its files.
    weights_on_disk: bool


class Message(NamedTuple):
    """What a worker sends to the calling process. A warning or an error is a `PackedError`."""

    kind: MessageKind
    content: Any = None


class PackedError(NamedTuple):
    """An exception or a warning, both pickled and as text in case it does not survive pickling."""

    pickled: bytes
    text: str
    traceback: str

    @classmethod
    def pack(cls, error: BaseException | str, traceback: str = "") -> "PackedError":
        pickled = b""
        with suppress(Exception):
            pickled = cloudpickle.dumps(error)
        return cls(pickled, text=f"{type(error).__name__}: {error}", traceback=traceback)

    def unpack(self, fallback: type[Exception]) -> Any:
        """Return the exception or warning, or `fallback(text)` if it cannot be unpickled."""
        try:
            return pickle.loads(self.pickled)
        except Exception:
            return fallback(self.text)
