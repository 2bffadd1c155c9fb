"""The lock around the global random generators, which a waiting thread can borrow.

Keras seeds weights from Python's global generator, and dropout draws from torch's. Neither takes a
generator as an argument, so a fit holds this lock from start to end. A plain lock would fail in two
ways:

- A long fit would keep every other thread from even pickling a net. So the owner calls `share`
  often, which lets a waiting thread run for a while.
- A callback that waits for a fit in another thread would deadlock. So a waiting thread looks at
  which module the owner is running, and borrows the turn if the owner is only waiting too. A
  timeout alone could not tell such a wait from a slow step, whose random numbers must stay its own.
"""

import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

from .._compat.python import running_module
from .introspection import THIS_PACKAGE

#: Seconds between two checks of whether the owner is stuck.
POLL_INTERVAL = 0.02
#: Seconds for which the owner keeps the turn while other threads wait, before `share` passes it on.
TIME_SLICE = 0.1

#: A thread in one of these modules is training, and keeps the turn however long that takes.
TRAINING_MODULES = ("torch", "keras", "optree", "sympy", THIS_PACKAGE)
#: A thread in one of these modules is waiting for another thread or process.
WAITING_MODULES = (
    "threading",
    "queue",
    "selectors",
    "concurrent.futures",
    "multiprocessing",
    "joblib.parallel",
    "asyncio",
)
#: Seconds after which an owner in one of the `WAITING_MODULES` loses the turn.
WAITING_TIMEOUT = 0.1
#: The same for an owner in any other code, which may be a slow callback or a loop that polls.
OTHER_CODE_TIMEOUT = 15.0


@dataclass(eq=False)
class _Claim:
    """One thread that holds the lock, or wants it.

    Attributes
    ----------
    is_background_fit
        Whether the thread runs a fit and is not the main thread. Such fits run one after another,
        unless one of them is stuck.
    depth
        How many nested `held` blocks the thread is in.
    has_started
        Whether the thread has had the turn at least once.
    paused
        Set while another thread has this thread's turn. Closing it restores this thread's state.
    left_training_at
        When the thread was first seen outside `TRAINING_MODULES`, since it last called `reclaim`.
    """

    thread: int
    is_background_fit: bool
    depth: int = 0
    has_started: bool = False
    paused: ExitStack | None = None
    left_training_at: float = math.inf


class TurnLock:
    """A re-entrant lock around some state that all threads share.

    The block that `pause` returns is entered when a thread loses its turn before it is done, and
    left when that thread gets the turn back. Any thread may be the one to enter or leave it.
    """

    def __init__(self, pause: Callable[[], AbstractContextManager[object]]) -> None:
        self._pause = pause
        self._claims: dict[int, _Claim] = {}
        self._owner: _Claim | None = None
        self._owned_since = 0.0
        self._reset_queue()
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_other_threads)

    def _reset_queue(self) -> None:
        #: The threads that are inside `_wait`, in the order of their arrival.
        self._queue: list[_Claim] = []
        # Methods enter the mutex and not the condition. An owner that is blocked on entering the
        # condition would be running code of `threading`, and so look stuck.
        self._mutex = threading.RLock()
        self._owner_changed = threading.Condition(self._mutex)

    @contextmanager
    def held(self, *, is_fit: bool) -> Iterator[None]:
        """Run a block in this thread's turn."""
        thread = threading.get_ident()
        is_background_fit = is_fit and thread != threading.main_thread().ident
        with self._mutex:
            claim = self._claims.setdefault(thread, _Claim(thread, is_background_fit))
            claim.depth += 1

        try:
            self._wait(claim)
            yield
        finally:
            self._release(claim)

    def is_wanted_by_others(self) -> bool:
        """Tell whether another thread holds the lock or waits for it."""
        n_own_claims = 1 if threading.get_ident() in self._claims else 0
        return len(self._claims) > n_own_claims

    def reclaim(self) -> bool:
        """Wait for the turn if it has been borrowed. Tell whether this thread holds the lock."""
        claim = self._claims.get(threading.get_ident())
        if claim is None:
            return False

        claim.left_training_at = math.inf
        if self._owner is not claim:
            try:
                self._wait(claim)
            except KeyboardInterrupt:
                # The caller's clean-up needs the turn too.
                self._wait(claim)
                raise
        return True

    def share(self) -> None:
        """Let a waiting thread have a turn, if this thread has used up its time slice."""
        if not self.reclaim() or not self._queue:
            return
        if time.monotonic() <= self._owned_since + TIME_SLICE:
            return

        with self._mutex:
            claim = self._next_to_share_with()
            if claim is not None:
                self._hand_over(claim)
        self.reclaim()

    def _next_to_share_with(self) -> _Claim | None:
        """Return the first waiting thread that would not start a second background fit."""
        has_background_fit = any(
            claim.is_background_fit and claim.has_started for claim in self._claims.values()
        )
        for claim in self._queue:
            is_new_background_fit = claim.is_background_fit and not claim.has_started
            if not (is_new_background_fit and has_background_fit):
                return claim
        return None

    def _wait(self, claim: _Claim) -> None:
        """Block until it is the claim's turn. The first in the queue borrows from a stuck owner."""
        with self._mutex:
            if self._owner is None:
                self._hand_over(claim)
            if self._owner is claim:
                return

            self._queue.append(claim)
            try:
                while self._owner is not claim:
                    was_notified = self._owner_changed.wait(POLL_INTERVAL)
                    if not was_notified and self._queue[0] is claim and self._is_owner_stuck():
                        self._hand_over(claim)
            finally:
                self._queue.remove(claim)

    def _release(self, claim: _Claim) -> None:
        """Leave one `held` block. After the outermost one, give the turn to the next thread."""
        try:
            # A paused thread takes its turn back first, which restores its state.
            if claim.has_started and claim.depth == 1:
                self.reclaim()
        finally:
            with self._mutex:
                claim.depth -= 1
                if claim.depth == 0:
                    self._drop(claim)

    def _drop(self, claim: _Claim) -> None:
        del self._claims[claim.thread]
        if self._owner is not claim:
            return

        self._owner = None
        started = [other for other in self._claims.values() if other.has_started]
        # A thread whose turn was borrowed goes first, because it may wake up and go on without
        # asking for the turn again.
        lenders = [other for other in reversed(started) if other not in self._queue]
        candidates = lenders + started + self._queue
        if candidates:
            self._hand_over(candidates[0])

    def _hand_over(self, claim: _Claim) -> None:
        """Pause the owner, if any, and make `claim` the owner. The caller holds the mutex."""
        if self._owner is not None:
            self._owner.paused = ExitStack()
            self._owner.paused.enter_context(self._pause())

        if claim.paused is not None:
            claim.paused.close()
            claim.paused = None

        claim.has_started = True
        self._owner = claim
        self._owned_since = time.monotonic()
        self._owner_changed.notify_all()

    def _is_owner_stuck(self) -> bool:
        """Tell whether the owner has been outside training code for too long to keep the turn."""
        owner = self._owner
        assert owner is not None
        module = running_module(owner.thread)
        if module is None:  # The thread has died.
            return True

        # An owner that is still in the queue has just been given the turn, and is about to wake.
        is_waking = owner in self._queue
        # The code that torch.fx generates belongs to no module.
        is_training = not module or _is_in(module, TRAINING_MODULES)
        if is_waking or is_training:
            owner.left_training_at = math.inf
            return False

        now = time.monotonic()
        owner.left_training_at = min(owner.left_training_at, now)
        timeout = WAITING_TIMEOUT if _is_in(module, WAITING_MODULES) else OTHER_CODE_TIMEOUT
        return now > owner.left_training_at + timeout

    def _forget_other_threads(self) -> None:
        """Reset the lock in a forked child, where only the thread that forked exists."""
        claim = self._claims.get(threading.get_ident())
        self._claims = {} if claim is None else {claim.thread: claim}
        self._owner = claim
        self._reset_queue()


def _is_in(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == package or module.startswith(package + ".") for package in packages)
