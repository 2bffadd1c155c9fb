"""`vectorized`: a joblib backend under which scikit-learn's fits train stacked."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

from joblib import ParallelBackendBase, parallel_config

from ..._compat.joblib import FallbackToBackend
from .garbage_collection import collecting_seldom
from .report import Progress, Report
from .schedule import MAX_LIVE_TASKS, Schedule, SearchTask

#: The `n_jobs` reported to joblib. joblib submits twice that many tasks before it asks for a
#: result, so the progress bar knows its total from the start.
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

    Validation is stacked too, but prediction and the refit are not. A dropout rate of zero counts
    as another architecture. A rerun repeats exactly, but stacked kernels can round differently from
    single ones, and unstable training amplifies that.

    These run as usual:

    - Other estimators, including `AccelerateMixin` with a torch module.
    - Nets on the eager engine, such as fits of under 16 steps.
    - Random layers with their own seed: `Dropout(seed=1)`, `GaussianNoise`, `SpatialDropout2D`.
    - Code between batches: `EMA`, `GradientNormClipping`, skorch's `ProgressBar`, a per-batch
      schedule, datasets, `steps_per_epoch`.
    - Other ways to update: accumulation, "fp16", LBFGS, several processes.
    - Callbacks whose file all clones share: `Checkpoint`, `ModelCheckpoint` and `CSVLogger`, but
      not `ResumeCheckpoint`.
    - Callbacks that share a variable with the model or the loss.
    - Frozen weights of over 16 MiB, which a stack would copy for each net.
    - A stack that would be no faster: too few nets or, on a CPU, layers from about 256 wide at
      batch 256, or an `LSTM` over some dozens of steps.

    At most 64 fits are under way at once, and fewer once they hold about 2 GB. They take turns, so
    the calls of their callbacks interleave, and `fit_time` and `dur` include the time that a net
    has waited. One callback object in several nets is refused. Garbage is collected less often, and
    objects that exist when the block starts are left out until it ends.

    A stack makes up to ten epochs in one turn, which is fastest, if all of this holds:

    - The callbacks only record scores or stop early: the default ones, `EarlyStopping` of skorch or
      Keras, and `EpochScoring` of the validation rows with a scorer of scikit-learn's.
    - The optimizer is fused, without clipping, a constraint or a schedule.
    - The data are arrays of up to half a million values, and a model with `metrics` has no code of
      your own.

    The callbacks still see each epoch, with the model as that epoch has left it. The epochs after
    an early stop are thrown away.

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
    backend = _Dispatcher(Progress(is_shown=progress))
    try:
        with parallel_config(backend), collecting_seldom():
            yield backend.report
    finally:
        for call_backend in list(backend.call_backends):
            call_backend.terminate()
        backend.progress.close()


class _Dispatcher(ParallelBackendBase):
    """The backend that joblib sees. It gives each `Parallel` a `_CallBackend` of its own.

    Two of them cannot share a backend, because one may be used inside the other's `with` block.

    Attributes
    ----------
    call_backends
        The backends that have been given tasks and have not been terminated.
    has_suggested_n_jobs
        Whether `effective_n_jobs` has been called since the last `Parallel` started. The `n_jobs`
        of the next one then comes from that answer, not from the user.
    """

    def __init__(self, progress: Progress) -> None:
        super().__init__(nesting_level=0)
        self.report = Report()
        self.progress = progress
        self.call_backends: set[_CallBackend] = set()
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
        return MAX_LIVE_TASKS

    def configure(self, n_jobs: int | None = 1, *args: object, **kwargs: object) -> int:
        """Make the `Parallel` that is starting switch to a new `_CallBackend`."""
        if not self.has_suggested_n_jobs:
            _warn_if_n_jobs(n_jobs)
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
        self.dispatcher.call_backends.add(self)
        return self.schedule.add(func, on_done=callback)

    def get_nested_backend(self) -> tuple[str, None]:
        # The fits of a nested search must stay in the task of the outer one.
        return "sequential", None

    def abort_everything(self, ensure_ready: bool = True) -> None:
        self.terminate()

    def terminate(self) -> None:
        self.schedule.cancel()
        self.dispatcher.call_backends.discard(self)


def _warn_if_n_jobs(n_jobs: int | None) -> None:
    # scikit-learn hands the number from `effective_n_jobs` on to its helpers as their `n_jobs`.
    if n_jobs not in (None, 1, MAX_LIVE_TASKS):
        warnings.warn(
            f"n_jobs={n_jobs} has no effect inside vectorized(), which trains in this process. "
            "Remove one of the two.",
            stacklevel=2,
        )
