"""`vectorized`: a joblib backend under which scikit-learn's fits train stacked."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from joblib import ParallelBackendBase, parallel_config

from .._compat.joblib import FallbackToBackend
from .report import Progress, Report
from .schedule import MOST_FITS, Fit, Schedule

#: joblib hands over twice as many tasks at once, which tells the progress bar its total.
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
        Show one progress bar for all fits. The nets' own logs are not printed either way.

    Yields
    ------
    report
        Print it to see how many nets stacked and why the others did not, or read its attributes
        `stacked`, `unstacked` and `other_tasks`.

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
    backend = _Entrance(Progress(progress))
    try:
        with parallel_config(backend):
            yield backend.report
    finally:
        for call in list(backend.calls):
            call.terminate()
        backend.progress.close()


class _Entrance(ParallelBackendBase):
    """Gives each `Parallel` a backend of its own, as one may be used inside another's `with`."""

    def __init__(self, progress: Progress) -> None:
        super().__init__(nesting_level=0)
        self.report, self.progress = Report(), progress
        self.calls: set[_Call] = set()
        self.was_asked = False

    @property
    def supports_return_generator(self) -> bool:
        """joblib asks only if it needs to know, and its own refusal would not say what to do."""
        raise ValueError(
            "Parallel(return_as=...) must be 'list' inside vectorized(), whose fits all train "
            "together and so end together. Remove return_as, or move the call out of the block."
        )

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        """Have a bagging cut its work into many tasks. It passes their number on as `n_jobs`."""
        _warn_of(n_jobs)
        self.was_asked = True
        return MOST_FITS

    def configure(self, n_jobs: int | None = 1, *args: Any, **kwargs: Any) -> int:
        _warn_of(None if self.was_asked else n_jobs)
        self.was_asked = False
        raise FallbackToBackend(_Call(self))


class _Call(ParallelBackendBase):
    """Runs the tasks while joblib waits for their results."""

    def __init__(self, entrance: _Entrance) -> None:
        super().__init__(nesting_level=0)
        self.entrance, self.schedule = entrance, Schedule(entrance.report, entrance.progress)

    def effective_n_jobs(self, n_jobs: int | None) -> int:
        return LOOKAHEAD

    def submit(self, func: Callable[[], Any], callback: Any = None) -> Fit:
        self.entrance.calls.add(self)
        return self.schedule.add(func, callback)

    def get_nested_backend(self) -> tuple[Any, None]:
        return "sequential", None  # So that the nets of a nested search stay in their task.

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.terminate()

    def terminate(self) -> None:
        self.schedule.cancel()
        self.entrance.calls.discard(self)


def _warn_of(n_jobs: int | None) -> None:
    if n_jobs not in (None, 1):
        warnings.warn(
            f"n_jobs={n_jobs} has no effect inside vectorized(), which trains in this process. "
            "Remove one of the two.",
            stacklevel=2,
        )
