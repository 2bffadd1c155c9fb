"""Reports a fit and its epochs to the callbacks of `set_callbacks`, as scikit-learn's tasks."""

from collections.abc import Iterable, Iterator, Sized
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Integral
from typing import Any

import sklearn
from sklearn.callback import CallbackContext, ProgressBar, ScoringMonitor, with_callbacks
from skorch import NeuralNet

from .._compat.sklearn_callbacks import CALLBACKS, callbacks_in
from .._fit.arguments import FitCall
from .._storage.contents import restoring_generators
from .._utils.modules import replaced
from .._utils.seeding import seeded
from .._utils.types import Params
from .sklearn_metadata import HookMetadata, take_metadata
from .traits import EPOCH_HOOKS, OwnCallback, Traits

#: These callbacks of scikit-learn's do nothing to the net that is training.
OBSERVERS = (ProgressBar, ScoringMonitor)

#: `with_callbacks` tears an estimator's callbacks down once the function has returned.
_tear_down = with_callbacks(lambda net: None)


def reporting_tasks(net: NeuralNet, call: FitCall) -> AbstractContextManager[FitCall]:
    """Return the scope of a fit's task. It yields the call without what is for callbacks alone."""
    if CALLBACKS not in vars(net) or net._sklearn_tasks is not None:
        return nullcontext(call)
    return _reporting_tasks(net, call)


@contextmanager
def _reporting_tasks(net: NeuralNet, call: FitCall) -> Iterator[FitCall]:
    try:
        root = net._init_callback_context(max_subtasks=_planned_epochs(net, call))
        call, metadata = take_metadata(net, call)
        tasks = SklearnTasks(root, callbacks_in(vars(net)), call, metadata)
        with replaced(net, _sklearn_tasks=tasks), tasks.fitting(net):
            yield call
    finally:
        _tear_down(net)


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
    is_in_worker
        Whether this is the copy in the first worker.
    offers_fitted_copy
        Whether a hook is running that may ask for a `fitted_estimator`. scikit-learn makes that
        with `copy.copy(net)`, and only if the hook has such a parameter.
    """

    def __init__(
        self, root: CallbackContext, callbacks: list[Any], call: FitCall, metadata: HookMetadata
    ) -> None:
        self.root = root
        self.callbacks = callbacks
        self.metadata = metadata
        # A callback that read a stream would use it up, or never come to its end.
        is_stream = isinstance(call.X, Iterable) and not isinstance(call.X, Sized)
        self.X = None if is_stream else call.X
        self.y = call.y
        self.config = sklearn.get_config()

        self.is_in_worker = False
        self.offers_fitted_copy = False
        self._n_begun = 0
        self._open_epoch: CallbackContext | None = None

    @property
    def draws_bar(self) -> bool:
        return any(isinstance(callback, ProgressBar) for callback in self.callbacks)

    def _traits(self, assumed: Traits) -> Traits:
        classes = {type(callback) for callback in self.callbacks}
        if not classes.issubset(OBSERVERS):  # Each hook gets the net itself, and its data.
            return Traits(steers_training=True, may_change_data=True, needs_weights_in=EPOCH_HOOKS)
        if ScoringMonitor in classes:
            return Traits(needs_weights_in=frozenset({"on_epoch_end"}))
        return Traits()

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

    def skip_epochs(self, net: NeuralNet, count: int) -> None:
        """Report the epochs of an earlier run as empty tasks, so that the rest keep their ids."""
        for _ in range(count):
            self.on_epoch_begin(net)
            self.end_epoch(net, is_complete=False)

    def on_epoch_begin(self, net: NeuralNet, **kwargs: object) -> None:
        self.end_epoch(net, is_complete=False)  # A subclass's loop may have left one unfinished.
        self._n_begun += 1
        # Such a loop may also run more epochs than `max_epochs`, which scikit-learn would refuse.
        self.root.max_subtasks = max(self.root.max_subtasks, self._n_begun)

        epoch = self.root.subcontext(task_name="epoch")
        self._begin(net, epoch)
        self._open_epoch = epoch

    def on_epoch_end(self, net: NeuralNet, **kwargs: object) -> None:
        wants_stop = self.end_epoch(net, is_complete=True)
        if wants_stop:
            raise KeyboardInterrupt  # This is how a skorch callback stops a fit.

    def _after_fit(self, net: NeuralNet) -> None:
        self.end_epoch(net, is_complete=False)

    def end_epoch(self, net: NeuralNet, *, is_complete: bool) -> bool:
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
        with (
            sklearn.config_context(**self.config),  # A worker does not have the caller's.
            seeded(self._n_begun),
            restoring_generators([self.X]),
            _refusing_new_parameters(net) if self.is_in_worker else nullcontext(),
        ):
            yield


@contextmanager
def _refusing_new_parameters(net: NeuralNet) -> Iterator[None]:
    """Span hooks in the first worker, whose net must stay like those of the other workers."""
    before = net.get_params(deep=False)
    yield
    for name, value in net.get_params(deep=False).items():
        if name not in before or value is not before[name]:
            raise ValueError(
                f"A callback of set_callbacks has set {name}, but with num_processes it runs in "
                "the first worker alone. Do that in a skorch or Keras callback, in callbacks=[...]."
            )
