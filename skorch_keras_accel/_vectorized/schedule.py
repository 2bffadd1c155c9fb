"""The order in which the fits of a search take turns and meet."""

from collections import deque
from collections.abc import Callable
from typing import Any

from .._engine.stack import Member, Stacker
from .report import Progress, Report
from .turns import Task

#: Further fits start only when others have ended.
MOST_FITS = 64
MOST_BYTES = 2**31
#: A waiting fit holds about this many times the size of its tensors: scikit-learn's copy of the
#: fold and the pipeline's, often in float64, and the optimizer's state.
OVERHEAD = 4


class Fit(Task):
    """One of joblib's tasks, as the nets inside it see it."""

    def __init__(
        self, function: Callable[[], Any], on_done: Callable[[], Any], schedule: "Schedule"
    ) -> None:
        super().__init__(function)
        self.on_done, self.schedule = on_done, schedule
        self.member: Member | None = None
        self.n_bytes, self.progress, self.has_net = 0, 0.0, False

    def offer(self, member: Member, n_bytes: int) -> None:
        """Wait until the member has been trained as far as a stack can take it."""
        self.member, self.n_bytes = member, OVERHEAD * n_bytes
        try:
            self.wait()
        finally:
            self.member = None

    def advance(self, fraction: float) -> None:
        self.has_net = True
        self.schedule.advance(self, fraction)

    def count(self, reason: str | None) -> None:
        """Note that a net has trained: in a stack, or else alone for a reason."""
        self.has_net = True
        if reason is None:
            self.schedule.report.stacked += 1
        else:
            self.schedule.report.unstacked[reason] += 1

    def get(self) -> Any:
        return self.schedule.finish(self)


class Schedule:
    """Runs each fit until it offers a run; when all wait, trains the runs and starts over."""

    def __init__(self, report: Report, progress: Progress) -> None:
        self.report, self.progress, self.stacker = report, progress, Stacker()
        self.new: deque[Fit] = deque()
        #: The fits that have started, and those among them that can go on.
        self.live: list[Fit] = []
        self.ready: deque[Fit] = deque()
        #: What the progress bar has yet to hear of. A call without nets never tells it.
        self.unshown_fits, self.unshown_progress, self.has_nets = 0, 0.0, False

    def add(self, function: Callable[[], Any], on_done: Callable[[], Any]) -> Fit:
        self.new.append(Fit(function, on_done, self))
        self.unshown_fits += 1
        return self.new[-1]

    def finish(self, wanted: Fit) -> Any:
        """Return the result of a fit. Raise at once what any fit raises."""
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

    def advance(self, fit: Fit, fraction: float) -> None:
        fraction = min(fraction, 1 - fit.progress)
        fit.progress += fraction
        self.unshown_progress += fraction
        self.has_nets |= fit.has_net
        if self.has_nets:
            self.progress.advance(self.unshown_fits, self.unshown_progress)
            self.unshown_fits, self.unshown_progress = 0, 0.0

    def _has_room(self) -> bool:
        return len(self.live) < MOST_FITS and sum(fit.n_bytes for fit in self.live) < MOST_BYTES

    def _resume(self, fit: Fit) -> None:
        fit.resume()
        if fit.dead:
            self.live.remove(fit)
            self.report.other_tasks += not fit.has_net
            self.advance(fit, 1)
            fit.on_done()
