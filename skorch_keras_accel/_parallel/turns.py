"""Tasks in threads of their own, of which only one ever runs, so that each can wait in mid-call."""

import contextvars
import ctypes
import threading
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any, Self

import torch

from .._compat import keras as keras_compat
from .._random import suspended

#: Seconds that a blocked thread may take to notice Ctrl-C.
PATIENCE = 0.2

_local = threading.local()


class Cancelled(BaseException):
    """Unwinds a task whose result is no longer wanted."""


class Task:
    """A call that runs from `resume` until it ends or calls `wait`.

    An interrupt may strike either thread anywhere, so neither ever holds a lock.
    """

    def __init__(self, function: Callable[[], Any]) -> None:
        self.function = function
        self.thread: threading.Thread | None = None
        self.result: Any = None
        self.error: BaseException | None = None
        self.running = self.done = self.cancelled = False
        self._resumed: SimpleQueue[None] = SimpleQueue()
        self._stopped: SimpleQueue[None] = SimpleQueue()

    @classmethod
    def current(cls) -> Self | None:
        return getattr(_local, "task", None)

    def resume(self) -> None:
        """Let the task run, and return when it has stopped again."""
        with warnings.catch_warnings():  # The filters are the process's, not a thread's.
            try:
                self.running = True
                self._resumed.put(None)
                if self.thread is None:
                    main = partial(contextvars.copy_context().run, self._main, _thread_settings())
                    self.thread = threading.Thread(target=main, name="vectorized", daemon=True)
                    self.thread.start()
                while self.running:
                    with suppress(Empty):
                        self._stopped.get(timeout=PATIENCE)
                if self.done:
                    self.thread.join()
            except BaseException:
                self.cancel()
                raise

    def wait(self) -> None:
        """From inside the task: hand control back until the next `resume`."""
        with suspended(), warnings.catch_warnings():
            self.running = False
            self._stopped.put(None)
            while not (self.running or self.cancelled):
                self._resumed.get()
        if self.cancelled:
            raise Cancelled

    def cancel(self) -> None:
        """Unwind the task and end its thread. One that is busy is interrupted, as by Ctrl-C."""
        with warnings.catch_warnings():
            busy, self.cancelled = self.running, True
            self._resumed.put(None)
            while self.thread is not None and self.thread.is_alive():
                if busy and not self.done:
                    ident = ctypes.c_ulong(self.thread.ident or 0)
                    ctypes.pythonapi.PyThreadState_SetAsyncExc(ident, ctypes.py_object(Cancelled))
                self.thread.join(5 * PATIENCE)
                busy = True  # It may have swallowed the exception.

    def _main(self, settings: Any) -> None:
        with suppress(Cancelled):
            try:
                _local.task = self
                with settings:
                    self.result = None if self.cancelled else self.function()
            except BaseException as error:
                self.error = error
            self.done, self.running = True, False
            self._stopped.put(None)


def _thread_settings() -> Any:
    """Return a context that gives another thread the settings which this one has for itself."""
    keras_settings, device = keras_compat.thread_settings(), torch.get_default_device()
    has_gradients = torch.is_grad_enabled()
    casts = {
        kind: torch.get_autocast_dtype(kind)
        for kind in ("cpu", "cuda")
        if torch.is_autocast_enabled(kind)
    }
    index = torch.cuda.current_device() if torch.cuda.is_initialized() else None

    @contextmanager
    def adopted() -> Iterator[None]:
        keras_compat.adopt_thread_settings(keras_settings)
        with ExitStack() as stack:
            stack.enter_context(torch.set_grad_enabled(has_gradients))
            if device.type != "cpu":
                stack.enter_context(device)
            if index is not None:
                stack.enter_context(torch.cuda.device(index))
            for kind, dtype in casts.items():
                stack.enter_context(torch.autocast(kind, dtype))
            yield

    return adopted()
