"""`vectorized`: a joblib backend under which scikit-learn's fits train stacked."""

import gc
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

from joblib import ParallelBackendBase, parallel_config

from ..._compat.joblib import FallbackToBackend
from .report import Progress, Report
from .schedule import MOST_FITS, Schedule, SearchTask

#: The `n_jobs` reported to joblib. It submits twice as many tasks, so the bar knows its total.
LOOKAHEAD = 1024


@contextmanager
def vectorized(progress: bool = True) -> Iterator[Report]:
    """Train the nets of a search, a cross-validation or a bagging together, as one stacked model.

    Nets stack if they have the same architecture, batch size and kind of optimizer. Each ends as
    the ordinary fitted net that it would have been alone, up to rounding. Whatever cannot stack,
    or would be no faster, runs as usual. All of it happens in this process.

    Parameters
    ----------
    progress : bool, default=True
        Show one progress bar for all fits. Nets with `verbose=0` draw it only on a terminal or in
        a notebook. The nets' own logs are not printed either way.

    Yields
    ------
    report : Report
        Filled in as the fits end. Print it to see how many nets stacked and why the others did
        not, or read its attributes `stacked`, `unstacked` and `other_tasks`.

    Raises
    ------
    TypeError
        If `progress` is not a bool.
    ValueError
        If code in the block uses `joblib.Parallel` with a `return_as` other than "list".

    Warns
    -----
    UserWarning
        If code in the block sets `n_jobs`, which has no effect there.

    See Also
    --------
    joblib.parallel_config : Selects a backend that runs fits in other processes instead.

    Notes
    -----
    Only fits that are started through joblib, as scikit-learn's are, can stack. After fitting, a
    net's `engine_` is "stacked" if it did, and `engine_reason_` says why if it did not.

    Examples
    --------
    >>> import keras
    >>> from sklearn.datasets import load_iris
    >>> from sklearn.model_selection import cross_val_score
    >>> from skorch_keras_accel import KerasClassifier
    >>> def build(input_shape, n_outputs):
    ...     return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(n_outputs)])
    >>> net = KerasClassifier(build, batch_size=16)
    >>> with vectorized(progress=False) as report:
    ...     scores = cross_val_score(net, *load_iris(return_X_y=True))
    >>> report
    5 stacked
    """
    if not isinstance(progress, bool):
        raise TypeError(
            f"progress must be True or False, got {progress!r}. Write `with vectorized():` and "
            "call fit inside the block."
        )
    backend = _Dispatcher(Progress(progress))
    try:
        with parallel_config(backend), _sparing_old_objects():
            yield backend.report
    finally:
        for call in list(backend.calls):
            call.terminate()
        backend.progress.close()


@contextmanager
def _sparing_old_objects() -> Iterator[None]:
    """Keep the garbage collector away from the objects that exist now, such as torch's modules.

    The many models of a search set off full collections, which would take a sixth of its time.
    """
    if gc.get_freeze_count():  # The program has frozen objects itself, and they must stay so.
        yield
        return
    gc.freeze()
    try:
        yield
    finally:
        gc.unfreeze()


class _Dispatcher(ParallelBackendBase):
    """The backend that joblib sees. It gives each `Parallel` a `_CallBackend` of its own.

    They cannot share one, because a `Parallel` may be used inside the `with` block of another.
    """

    def __init__(self, progress: Progress) -> None:
        super().__init__(nesting_level=0)
        self.report, self.progress = Report(), progress
        self.calls: set[_CallBackend] = set()
        self.has_suggested_n_jobs = False

    @property
    def supports_return_generator(self) -> bool:
        """Raise a helpful error. joblib reads this only if `return_as` asks for a generator."""
        raise ValueError(
            "Parallel(return_as=...) must be 'list' inside vectorized(), whose fits all train "
            "together and so end together. Remove return_as, or move the call out of the block."
        )

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Report many workers, so that a bagging splits its estimators into many tasks.

        The bagging then passes that number to `Parallel` as `n_jobs`, which must not cause a
        warning.
        """
        _warn_if_n_jobs(n_jobs)
        self.has_suggested_n_jobs = True
        return MOST_FITS

    def configure(self, n_jobs: int | None = 1, *args: object, **kwargs: object) -> int:
        _warn_if_n_jobs(None if self.has_suggested_n_jobs else n_jobs)
        self.has_suggested_n_jobs = False
        raise FallbackToBackend(_CallBackend(self))


class _CallBackend(ParallelBackendBase):
    """Runs the tasks of one `Parallel`, in this thread, while joblib waits for their results."""

    def __init__(self, dispatcher: _Dispatcher) -> None:
        super().__init__(nesting_level=0)
        self.dispatcher = dispatcher
        self.schedule = Schedule(dispatcher.report, dispatcher.progress)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return LOOKAHEAD

    def submit(self, func: Callable[[], object], callback: Any = None) -> SearchTask:
        self.dispatcher.calls.add(self)
        return self.schedule.add(func, callback)

    def get_nested_backend(self) -> tuple[str, None]:
        return "sequential", None  # So that the nets of a nested search stay in their task.

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.terminate()

    def terminate(self) -> None:
        self.schedule.cancel()
        self.dispatcher.calls.discard(self)


def _warn_if_n_jobs(n_jobs: int | None) -> None:
    # scikit-learn hands the number from `effective_n_jobs` on to its helpers as their `n_jobs`.
    if n_jobs not in (None, 1, MOST_FITS):
        warnings.warn(
            f"n_jobs={n_jobs} has no effect inside vectorized(), which trains in this process. "
            "Remove one of the two.",
            stacklevel=2,
        )
