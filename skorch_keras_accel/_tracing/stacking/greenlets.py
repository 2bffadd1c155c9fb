"""Tasks that can pause in the middle of a call while others run.

They are greenlets, not threads, so Ctrl-C reaches whichever one is running, and all share one pool
of OpenMP threads.
"""

import contextvars
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, Self

import sklearn
import torch
from greenlet import getcurrent, greenlet
from joblib import parallel_config

from ..._compat import keras as keras_compat
from ..._utils.seeding import scope_depth, share_rng_lock, suspended

Call = Callable[[], Any]


class Task(greenlet):
    """A greenlet that runs a call, from `resume` until the call ends or calls `wait`.

    Attributes
    ----------
    result
        What the call has returned, once the task has ended.
    is_cancelled
        Whether the task is being unwound. Its clean-up code must then not wait again.
    n_outer_scopes
        How many `seeded` blocks enclose the task. When the task waits, it suspends only the blocks
        that it has entered itself.
    """

    def __init__(self, function: Call) -> None:
        super().__init__(function)
        self.gr_context = contextvars.copy_context()
        self.result: Any = None
        self.is_cancelled = False
        self.n_outer_scopes = 0

    @classmethod
    def current(cls) -> Self | None:
        """Return the task that the calling code is in, unless that task has been cancelled."""
        task = getcurrent()
        return task if isinstance(task, cls) and not task.is_cancelled else None

    def resume(self) -> None:
        """Switch to the task until it waits or ends. Its errors are raised here."""
        self.n_outer_scopes = scope_depth()
        with _preserving_settings():
            self.result = self.switch()

    def wait(self) -> None:
        """From inside the task, switch to the parent greenlet until the next `resume`."""
        share_rng_lock()
        with suspended(self.n_outer_scopes), _preserving_settings():
            self.parent.switch()

    def cancel(self) -> None:
        """Unwind a waiting task. Errors from its clean-up are dropped, as they hide the cause."""
        self.is_cancelled = True
        share_rng_lock()
        with _preserving_settings(), suppress(Exception):
            self.throw()


@contextmanager
def _preserving_settings() -> Iterator[None]:
    """Restore the thread's settings after a switch, since other greenlets may change them."""
    with (
        warnings.catch_warnings(),
        sklearn.config_context(),
        parallel_config(),
        keras_compat.own_thread_state(),
        torch.set_grad_enabled(torch.is_grad_enabled()),
    ):
        yield
