"""Switches between the greenlets of a search's fits, and stacks the steps that they offer."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from .garbage_collection import FinishedFits
from .greenlets import Call, Task
from .member import Member
from .report import Progress, Report
from .stacker import Stacker

#: Limits on the tasks in progress. Beyond either one, a new task waits until another has ended.
MAX_LIVE_TASKS = 64
MAX_LIVE_BYTES = 2**31
#: A waiting fit holds about this many times the size of its tensors: scikit-learn's copy of the
#: fold and the pipeline's, often in float64, and the optimizer's state.
MEMORY_FACTOR = 4


class SearchTask(Task):
    """One of joblib's tasks, such as fitting and scoring one candidate on one fold.

    A net finds the task that it runs in through `SearchTask.current()`.

    Attributes
    ----------
    on_done
        joblib's callback for the end of the task.
    member
        The steps that the task's net has offered, while the task waits for a stack.
    n_bytes
        An estimate of the memory that the task holds while it waits.
    fraction_done
        How much of the task the progress bar has been told of.
    has_net
        Whether a Keras net has trained in the task.
    """

    def __init__(self, function: Call, *, on_done: Call, schedule: "Schedule") -> None:
        super().__init__(function)
        self.on_done = on_done
        self.schedule = schedule
        self.member: Member | None = None
        self.n_bytes = 0
        self.fraction_done = 0.0
        self.has_net = False

    def offer(self, member: Member, n_bytes: int) -> None:
        """Wait until all fits have offered their steps, and the stacks have made them.

        `n_bytes` is the size of the net's data and variables.
        """
        self.member = member
        self.n_bytes = max(self.n_bytes, MEMORY_FACTOR * n_bytes)
        try:
            self.wait()
        finally:
            self.member = None

    def advance(self, fraction: float, is_verbose: bool) -> None:
        """Move the progress bar by a fraction of this task."""
        self.has_net = True
        if is_verbose:
            self.schedule.progress.has_verbose_net = True
        self.schedule.show_progress(self, fraction)

    def count(self, engine: str, reason: str | None) -> None:
        """Count a trained net in the report, given its `engine_` and `engine_reason_`."""
        self.has_net = True
        report = self.schedule.report
        if engine == "stacked":
            report.stacked += 1
        elif engine == "eager":
            report.unstacked[f"it runs eagerly: {reason}"] += 1
        else:
            report.unstacked[str(reason)] += 1

    @contextmanager
    def using_callbacks(self, callbacks: list[object]) -> Iterator[None]:
        """Reserve a net's callbacks during its fit. Raise if another running fit has any."""
        ids_in_use = self.schedule.callback_ids_in_use
        for callback in callbacks:
            if id(callback) in ids_in_use:
                raise ValueError(
                    f"One {type(callback).__name__} is in several nets, whose fits take turns "
                    "inside vectorized(). Give each net its own, as sklearn.clone does."
                )

        ids = {id(callback) for callback in callbacks}
        ids_in_use.update(ids)
        try:
            yield
        finally:
            ids_in_use.difference_update(ids)

    def get(self) -> Any:
        """Return the task's result. joblib calls this as it would on a future."""
        return self.schedule.run_until_done(self)


class Schedule:
    """Runs the tasks of one `joblib.Parallel` in turns.

    Each task runs until its net offers steps. When all tasks wait, the schedule makes their
    steps in stacks, and then resumes the tasks.

    Attributes
    ----------
    pending
        The tasks that have not started.
    live
        The tasks that have started and not ended.
    ready
        The live tasks that can be resumed.
    unshown_tasks, unshown_progress
        What has not been passed to the progress bar yet. Both are held back until a net trains, so
        that a call without nets shows no bar.
    """

    def __init__(self, report: Report, progress: Progress) -> None:
        self.report = report
        self.progress = progress
        self.stacker = Stacker()
        self.finished_fits = FinishedFits()
        self.callback_ids_in_use: set[int] = set()

        self.pending: deque[SearchTask] = deque()
        self.live: list[SearchTask] = []
        self.ready: deque[SearchTask] = deque()

        self.has_nets = False
        self.unshown_tasks = 0
        self.unshown_progress = 0.0

    def add(self, function: Call, *, on_done: Call) -> SearchTask:
        """Queue a task. Nothing runs until joblib asks for a result."""
        task = SearchTask(function, on_done=on_done, schedule=self)
        self.pending.append(task)
        self.unshown_tasks += 1
        return task

    def run_until_done(self, wanted: SearchTask) -> Any:
        """Run tasks until `wanted` has ended, and return its result. Any task's error is raised."""
        while not wanted.dead:
            if self.ready:
                self._resume(self.ready.popleft())
            elif self.pending and self._has_room():
                self._start(self.pending.popleft())
            else:
                self.stacker.train([task.member for task in self.live if task.member is not None])
                self.ready.extend(self.live)
        return wanted.result

    def cancel(self) -> None:
        """Drop the tasks that have not started, and unwind the live ones, the newest first."""
        self.pending.clear()
        self.ready.clear()
        while self.live:
            self.live[-1].cancel()
            self.live.pop()

    def show_progress(self, task: SearchTask, fraction: float) -> None:
        """Move the progress bar by a fraction of a task, but never by more than one task in all."""
        fraction = min(fraction, 1 - task.fraction_done)
        task.fraction_done += fraction
        self.unshown_progress += fraction

        if task.has_net:
            self.has_nets = True
        if self.has_nets:
            self.progress.advance(new_fits=self.unshown_tasks, done_fits=self.unshown_progress)
            self.unshown_tasks = 0
            self.unshown_progress = 0.0

    def _has_room(self) -> bool:
        if len(self.live) >= MAX_LIVE_TASKS:
            return False
        return sum(task.n_bytes for task in self.live) < MAX_LIVE_BYTES

    def _start(self, task: SearchTask) -> None:
        self.live.append(task)
        self._resume(task)

    def _resume(self, task: SearchTask) -> None:
        task.resume()
        if not task.dead:
            return

        self.live.remove(task)
        if not task.has_net:
            self.report.other_tasks += 1
        self.show_progress(task, 1)
        task.on_done()
        self.finished_fits.collect_if_due()
