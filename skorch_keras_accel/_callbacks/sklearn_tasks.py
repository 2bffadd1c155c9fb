"""Reports a fit and its epochs to the callbacks of `set_callbacks`, as scikit-learn's tasks."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from numbers import Integral
from typing import Any

import sklearn
from sklearn.callback import CallbackContext, ProgressBar, ScoringMonitor
from skorch import NeuralNet

from .._compat.sklearn_callbacks import CALLBACKS, callbacks_in, set_up, tear_down
from .._fit.arguments import FitCall
from .._storage.contents import restoring_generators
from .._utils.modules import replaced
from .._utils.seeding import seeded
from .._utils.types import Params
from .sklearn_metadata import HookMetadata, take_metadata
from .sklearn_states import CallbackStates
from .traits import EPOCH_HOOKS, OwnCallback, Traits

#: These callbacks of scikit-learn's do nothing to the net that is training.
OBSERVERS = (ProgressBar, ScoringMonitor)


def reporting_tasks(net: NeuralNet, call: FitCall) -> AbstractContextManager[FitCall]:
    """Return the scope of a fit's task. It yields the call without what is for callbacks alone."""
    if CALLBACKS not in vars(net) or net._sklearn_tasks is not None:
        return nullcontext(call)
    return _reporting_tasks(net, call)


@contextmanager
def _reporting_tasks(net: NeuralNet, call: FitCall) -> Iterator[FitCall]:
    callbacks = callbacks_in(vars(net))
    # This precedes `setup`, in which a callback may note what differs on each run, like the time.
    user_states = CallbackStates(
        [callback for callback in callbacks if type(callback) not in OBSERVERS]
    )
    try:
        root = set_up(net, max_subtasks=_planned_epochs(net, call))
        call, metadata = take_metadata(net, call)
        tasks = SklearnTasks(root, callbacks, user_states, call, metadata)
        tasks.check_monitor_has_data()
        with replaced(net, _sklearn_tasks=tasks), tasks.fitting(net):
            yield call
    finally:
        tear_down(net)


def _planned_epochs(net: NeuralNet, call: FitCall) -> int:
    """Return how many epochs a call asks for, or 0 for a value that the fit will refuse."""
    epochs = call.fit_params.get("epochs")
    if epochs is None:
        epochs = net.max_epochs
    return max(int(epochs), 0) if isinstance(epochs, Integral) else 0


class SklearnTasks(OwnCallback):
    """The tasks of one fit: a root named "fit", with a child named "epoch" for each epoch.

    It takes part in the fit as one more skorch callback, which is not among the net's `callbacks_`.
    With `num_processes`, the calling process reports the root, and the first worker reports the
    epochs through a pickle of this object, as a worker of a search would.

    Attributes
    ----------
    user_states
        The callbacks other than the `OBSERVERS`. They may do anything to the net.
    offers_fitted_copy
        Whether a hook is running that may ask for a `fitted_estimator`. scikit-learn makes that
        with `copy.copy(net)`, and only if the hook has such a parameter.
    """

    def __init__(
        self,
        root: CallbackContext,
        callbacks: list[Any],
        user_states: CallbackStates,
        call: FitCall,
        metadata: HookMetadata,
    ) -> None:
        self.root = root
        self.callbacks = callbacks
        self.user_states = user_states
        self.metadata = metadata
        # A callback that read a stream would use it up, or never come to its end.
        is_stream = isinstance(call.X, Iterable) and not isinstance(call.X, Sized)
        self.X = None if is_stream else call.X
        self.y = call.y
        self.config = sklearn.get_config()

        self.offers_fitted_copy = False
        self._n_begun = 0
        self._open_epoch: CallbackContext | None = None

    def check_monitor_has_data(self) -> None:
        """Refuse a `ScoringMonitor` that would log each epoch without a score."""
        has_monitor = any(type(callback) is ScoringMonitor for callback in self.callbacks)
        has_rows = self.X is not None and self.y is not None
        has_validation_rows = "X_val" in (self.metadata.end or {})
        if has_monitor and not (has_rows or has_validation_rows):
            lack = "fit has got no y" if self.y is None else "X is a stream without a length"
            raise ValueError(
                f"ScoringMonitor scores the X and y of fit, but {lack}, so it would log no score. "
                "Pass y, and an X that has a length. Or score the batches as they are read, with "
                "callbacks=[skorch.callbacks.EpochScoring(..., on_train=True)]."
            )

    def get_params(self, deep: bool = True) -> Params:
        """Return what tells this fit from others, for the name of a checkpoint."""
        return {"callbacks": self.user_states.classes_and_settings()}

    def _traits(self, assumed: Traits) -> Traits:
        observing = Traits(
            needs_one_worker=True,
            draws_bar=any(isinstance(callback, ProgressBar) for callback in self.callbacks),
            affects_result=False,
        )
        if self.user_states.callbacks:  # Each hook gets the net itself, and its data.
            return replace(
                observing,
                steers_training=True,
                may_change_data=True,
                needs_weights_in=EPOCH_HOOKS,
                affects_result=True,
            )
        if any(isinstance(callback, ScoringMonitor) for callback in self.callbacks):
            return replace(observing, needs_weights_in=frozenset({"on_epoch_end"}))
        return observing

    # The tasks

    @contextmanager
    def fitting(self, net: NeuralNet) -> Iterator[None]:
        """Span the root task. After an error it ends too, but without a fitted estimator."""
        self._begin(net, self.root)
        try:
            yield
        except BaseException:
            self._end(net, self.root, is_complete=False)
            raise
        self._end(net, self.root, is_complete=True)

    def _skip_epochs(self, net: NeuralNet, count: int) -> None:
        """Give the epochs of an earlier run empty tasks, so that the rest keep their ids."""
        for _ in range(count):
            epoch = self._new_epoch()
            # Any other callback would repeat its work on the net, which the checkpoint holds.
            if not self.user_states.callbacks:
                self._begin(net, epoch)
                self._end(net, epoch, is_complete=False)

    def on_epoch_begin(self, net: NeuralNet, **kwargs: object) -> None:
        self._end_epoch(net, is_complete=False)  # A subclass's loop may have left one unfinished.
        epoch = self._new_epoch()
        self._begin(net, epoch)
        self._open_epoch = epoch

    def _new_epoch(self) -> CallbackContext:
        self._n_begun += 1
        # A subclass may run more epochs than `max_epochs`, which scikit-learn would refuse.
        self.root.max_subtasks = max(self.root.max_subtasks, self._n_begun)
        return self.root.subcontext(task_name="epoch")

    def on_epoch_end(self, net: NeuralNet, **kwargs: object) -> None:
        wants_stop = self._end_epoch(net, is_complete=True)
        if wants_stop:
            raise KeyboardInterrupt  # This is how a skorch callback stops a fit.

    def _after_stop(self, net: NeuralNet) -> None:
        self._end_epoch(net, is_complete=True)

    def _after_fit(self, net: NeuralNet) -> None:
        self._end_epoch(net, is_complete=False)

    def _end_epoch(self, net: NeuralNet, *, is_complete: bool) -> bool:
        """End the task of the current epoch, if there is one. Tell whether to stop the fit."""
        epoch = self._open_epoch
        if epoch is None:
            return False
        self._open_epoch = None
        return self._end(net, epoch, is_complete=is_complete)

    # The hooks

    def _begin(self, net: NeuralNet, task: CallbackContext) -> None:
        # No fitted estimator is offered here. It would repeat the one from the last task's end.
        with self._calling_hooks(net):
            task.call_on_fit_task_begin(estimator=net, **self._data(self.metadata.begin))

    def _end(self, net: NeuralNet, task: CallbackContext, *, is_complete: bool) -> bool:
        with self._calling_hooks(net), replaced(self, offers_fitted_copy=is_complete):
            return task.call_on_fit_task_end(
                estimator=net,
                reconstruction_attributes={} if is_complete else None,
                **self._data(self.metadata.end),
            )

    def _data(self, metadata: Params | None) -> Params:
        # scikit-learn calls any value that is callable, as a dataset may be.
        return {"X": lambda: self.X, "y": lambda: self.y, "metadata": metadata}

    @contextmanager
    def _calling_hooks(self, net: NeuralNet) -> Iterator[None]:
        """Span hooks, whose random numbers must not come from the streams that training uses."""
        is_in_worker = net._worker_link is not None
        with (
            sklearn.config_context(**self.config),  # A worker does not have the caller's.
            seeded(self._n_begun),
            restoring_generators([self.X]),
            _refusing_new_parameters(net) if is_in_worker else nullcontext(),
        ):
            yield


@contextmanager
def _refusing_new_parameters(net: NeuralNet) -> Iterator[None]:
    """Span hooks in the first worker, whose net must stay like those of the other workers."""
    params = net.get_params(deep=False)
    rates = _rates_of(net)
    yield
    changed = [
        name
        for name, value in net.get_params(deep=False).items()
        if name not in params or value is not params[name]
    ]
    if _rates_of(net) != rates:
        changed.append("the optimizer's learning rate")
    if changed:
        raise ValueError(
            f"A callback of set_callbacks has set {changed[0]}, but with num_processes it runs in "
            "the first worker alone. Do that in a skorch or Keras callback, in callbacks=[...]."
        )


def _rates_of(net: NeuralNet) -> list[float]:
    optimizers = net._fitted_model.optimizers()
    groups = [group for optimizer in optimizers for group in optimizer.param_groups]
    return [float(group["lr"]) for group in groups if "lr" in group]
