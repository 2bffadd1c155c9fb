"""A lock that threads take turns with, and that no nesting of threads can deadlock.

A fit holds the lock from start to end, and runs the user's callbacks meanwhile. A callback may wait
for another thread that wants the lock too. So a waiting thread inspects the owner's stack, and
borrows the turn if the owner is only waiting itself.
"""

import math
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass

#: Seconds between two checks on the owner, and seconds that it may keep the turn while others wait.
POLL, SLICE = 0.02, 0.1
#: A thread in one of these modules is waiting for another thread or process.
WAITING_MODULES = (
    *("threading", "queue", "selectors", "concurrent.futures", "multiprocessing"),
    *("joblib.parallel", "asyncio"),
)
#: A thread in one of these is training, however long that takes.
WORKING_MODULES = ("torch", "keras", "optree", "sympy", __name__.partition(".")[0])
#: Seconds after which an owner loses the turn: in a waiting module, in other code that leaves the
#: processor idle, and in other code that is busy, as a loop that polls a flag is.
WAITING_PATIENCE, IDLE_PATIENCE, BUSY_PATIENCE = 0.1, 2.0, 15.0


@dataclass(eq=False)
class _Claim:
    """One thread that holds the lock, or wants it.

    Attributes
    ----------
    is_pooled_fit
        Whether it is a fit outside the main thread. Such fits run one after another if they can.
    depth
        How many nested `held` blocks the thread is in.
    paused
        Set while another thread has its turn. Closing it restores this thread's state.
    away_since
        When it was first seen outside `WORKING_MODULES`, since its last checkpoint.
    """

    thread: int
    is_pooled_fit: bool
    depth: int = 0
    has_started: bool = False
    paused: ExitStack | None = None
    away_since: float = math.inf


class TurnLock:
    """A re-entrant lock around some state that all threads share.

    `pause` is entered when a thread loses its turn before it is done, and left when it gets the
    turn back. It may run in any thread.
    """

    def __init__(self, pause: Callable[[], AbstractContextManager[object]]) -> None:
        self._pause = pause
        self._changed = threading.Condition()
        self._claims: dict[int, _Claim] = {}
        self._queue: list[_Claim] = []
        self._owner: _Claim | None = None
        self._owned_since = 0.0
        if hasattr(os, "register_at_fork"):
            os.register_at_fork(after_in_child=self._forget_other_threads)

    @contextmanager
    def held(self, is_fit: bool = False) -> Iterator[None]:
        """Run a block in this thread's turn."""
        thread = threading.get_ident()
        is_pooled_fit = is_fit and thread != threading.main_thread().ident
        with self._changed:
            claim = self._claims.setdefault(thread, _Claim(thread, is_pooled_fit))
            claim.depth += 1
        try:
            self._wait(claim)
            yield
        finally:
            self._release(claim)

    def is_wanted_by_others(self) -> bool:
        return len(self._claims) > (threading.get_ident() in self._claims)

    def reclaim(self) -> bool:
        """Wait for the turn if it has been borrowed. Tell whether this thread holds the lock."""
        if (claim := self._claims.get(threading.get_ident())) is None:
            return False
        claim.away_since = math.inf
        if self._owner is not claim:
            try:
                self._wait(claim)
            except KeyboardInterrupt:  # The caller's clean-up needs the turn too.
                self._wait(claim)
                raise
        return True

    def checkpoint(self) -> None:
        """Let a waiting thread have a turn, so that a long fit keeps nobody out."""
        if self.reclaim() and self._queue and time.monotonic() > self._owned_since + SLICE:
            with self._changed:
                is_pool_busy = any(c.is_pooled_fit and c.has_started for c in self._claims.values())
                for claim in self._queue:
                    if claim.has_started or not (claim.is_pooled_fit and is_pool_busy):
                        self._hand_over(claim)
                        break
            self.reclaim()

    def _wait(self, claim: _Claim) -> None:
        """Block until it is the claim's turn. The first in the queue borrows from a stuck owner."""
        with self._changed:
            if self._owner is None:
                self._hand_over(claim)
            if self._owner is claim:
                return
            self._queue.append(claim)
            try:
                while self._owner is not claim:
                    used = time.process_time()
                    if not self._changed.wait(POLL) and self._queue[:1] == [claim]:
                        is_idle = time.process_time() - used < POLL / 2
                        if self._is_owner_stuck(is_idle):
                            self._hand_over(claim)
            finally:
                if claim in self._queue:
                    self._queue.remove(claim)

    def _release(self, claim: _Claim) -> None:
        try:
            if claim.has_started and claim.depth == 1:
                self.reclaim()
        finally:
            with self._changed:
                claim.depth -= 1
                if not claim.depth:
                    del self._claims[claim.thread]
                    if self._owner is claim:
                        self._owner = None
                        self._pass_on()

    def _pass_on(self) -> None:
        """Give a free turn to the next thread, if there is one.

        A thread whose turn was borrowed goes first, because it may wake up and go on without asking
        for the turn again.
        """
        started = [each for each in self._claims.values() if each.has_started]
        lenders = [each for each in reversed(started) if each not in self._queue]
        for claim in (*lenders, *started, *self._queue):
            return self._hand_over(claim)

    def _hand_over(self, claim: _Claim) -> None:
        """Pause the owner, if any, and make `claim` the owner. The caller holds `_changed`."""
        if (owner := self._owner) is not None:
            owner.paused = ExitStack()
            owner.paused.enter_context(self._pause())
        if claim.paused is not None:
            claim.paused.close()
        if claim in self._queue:
            self._queue.remove(claim)
        claim.has_started, claim.paused = True, None
        self._owner, self._owned_since = claim, time.monotonic()
        self._changed.notify_all()

    def _is_owner_stuck(self, is_idle: bool) -> bool:
        """Tell whether the owner has been outside training code for too long to keep the turn."""
        assert self._owner is not None
        if (frame := sys._current_frames().get(self._owner.thread)) is None:
            return True
        # An owner in this module's own wait has just been given the turn, and is about to wake.
        callers = (frame, frame.f_back or frame)
        is_waking = any(each.f_globals is globals() for each in callers)
        module = frame.f_globals.get("__name__") or "torch"  # Code that torch.fx has generated.
        if is_waking or _is_among(module, WORKING_MODULES):
            self._owner.away_since = math.inf
            return False
        now = time.monotonic()
        self._owner.away_since = min(self._owner.away_since, now)
        patience = IDLE_PATIENCE if is_idle else BUSY_PATIENCE
        if _is_among(module, WAITING_MODULES):
            patience = WAITING_PATIENCE
        return now > self._owner.away_since + patience

    def _forget_other_threads(self) -> None:
        """Reset the lock in a forked child, where only the thread that forked exists."""
        thread = threading.get_ident()
        self._changed, self._queue = threading.Condition(), []
        self._claims = {key: each for key, each in self._claims.items() if key == thread}
        self._owner = self._claims.get(thread)


def _is_among(module: str, packages: tuple[str, ...]) -> bool:
    return any(module == each or module.startswith(each + ".") for each in packages)
