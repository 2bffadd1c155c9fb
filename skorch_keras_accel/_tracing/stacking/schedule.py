"""Switches between the greenlets of a search's fits, and stacks the chunks that they offer."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .greenlets import Call, Task
from .report import Progress, Report
from .stack import Member, Stacker

#: Limits on the fits in progress. Beyond either one, a new fit waits until another has ended.
MOST_FITS = 64
MOST_BYTES = 2**31
#: A waiting fit holds about this many times the size of its tensors: scikit-learn's copy of the
#: fold and the pipeline's, often in float64, and the optimizer's state.
OVERHEAD = 4


class SearchTask(Task):
    """One of joblib's tasks. A net finds the one that it runs in through `Fit.current()`."""

    def __init__(self, function: Call, on_done: Call, schedule: "Schedule") -> None:
        super().__init__(function)
        self.on_done, self.schedule = on_done, schedule
        self.member: Member | None = None
        self.n_bytes, self.progress, self.has_net = 0, 0.0, False

    def offer(self, member: Member, n_bytes: int) -> None:
        """Switch away until a stack has trained the member's chunks as far as it can."""
        self.member, self.n_bytes = member, max(self.n_bytes, OVERHEAD * n_bytes)
        try:
            self.wait()
        finally:
            self.member = None

    def advance(self, fraction: float, is_verbose: bool) -> None:
        """Move the progress bar by a fraction of this fit."""
        self.schedule.progress.has_verbose_net |= is_verbose
        self.has_net = True
        self.schedule.advance(self, fraction)

    def count(self, engine: str, reason: str | None) -> None:
        """Count a trained net in the report, given its `engine_` and `engine_reason_`."""
        self.has_net, report = True, self.schedule.report
        if engine == "stacked":
            report.stacked += 1
        else:
            why = f"it runs eagerly: {reason}" if engine == "eager" else str(reason)
            report.unstacked[why] += 1

    @contextmanager
    def using_callbacks(self, callbacks: list[object]) -> Iterator[None]:
        """Span the fit of a net. Refuse it if another running fit has one of its callbacks."""
        in_use = self.schedule.callbacks_in_use
        for callback in callbacks:
            if id(callback) in in_use:
                raise ValueError(
                    f"One {type(callback).__name__} is in several nets, whose fits take turns "
                    "inside vectorized(). Give each net its own, as sklearn.clone does."
                )
        ids = {id(callback) for callback in callbacks}
        in_use.update(ids)
        try:
            yield
        finally:
            in_use.difference_update(ids)

    def get(self) -> Any:
        """Return the task's result. joblib calls this as it would on a future."""
        return self.schedule.finish(self)


class Schedule:
    """Runs each fit until it offers chunks. When all wait, it trains those and resumes the fits.

    Attributes
    ----------
    new
        The fits that have not started.
    live
        The fits that have started and not ended.
    ready
        The live fits that can be resumed.
    unshown_fits, unshown_progress
        What has not been passed to the progress bar yet. It is held back until a net trains, so
        that a call without nets shows no bar.
    """

    def __init__(self, report: Report, progress: Progress) -> None:
        self.report, self.progress, self.stacker = report, progress, Stacker()
        self.new: deque[SearchTask] = deque()
        self.live: list[SearchTask] = []
        self.callbacks_in_use: set[int] = set()
        self.ready: deque[SearchTask] = deque()
        self.unshown_fits, self.unshown_progress, self.has_nets = 0, 0.0, False

    def add(self, function: Call, on_done: Call) -> SearchTask:
        self.new.append(SearchTask(function, on_done, self))
        self.unshown_fits += 1
        return self.new[-1]

    def finish(self, wanted: SearchTask) -> Any:
        """Run fits until `wanted` has ended, and return its result. Any fit's error propagates."""
        while not wanted.dead:
            if self.ready:
                self._resume(self.ready.popleft())
            elif self.new and self._has_room():
                self.live.append(self.new.popleft())
                self._resume(self.live[-1])
            else:
                self.stacker([fit.member for fit in self.live if fit.member is not None])
                self.ready.extend(self.live)
        return wanted.result

    def cancel(self) -> None:
        self.new.clear()
        self.ready.clear()
        while self.live:
            self.live[-1].cancel()
            self.live.pop()

    def advance(self, fit: SearchTask, fraction: float) -> None:
        fraction = min(fraction, 1 - fit.progress)
        fit.progress += fraction
        self.unshown_progress += fraction
        self.has_nets |= fit.has_net
        if self.has_nets:
            self.progress.advance(self.unshown_fits, self.unshown_progress)
            self.unshown_fits, self.unshown_progress = 0, 0.0

    def _has_room(self) -> bool:
        return len(self.live) < MOST_FITS and sum(fit.n_bytes for fit in self.live) < MOST_BYTES

    def _resume(self, fit: SearchTask) -> None:
        fit.resume()
        if fit.dead:
            self.live.remove(fit)
            self.report.other_tasks += not fit.has_net
            self.advance(fit, 1)
            fit.on_done()
