"""`CallbackDispatcher`: which callbacks a hook reaches, in which process and in what form."""

import io
from collections.abc import Callable, Iterable, Iterator
from contextlib import (
    AbstractContextManager,
    ExitStack,
    contextmanager,
    nullcontext,
    redirect_stdout,
)
from dataclasses import dataclass
from typing import Any

from accelerate import Accelerator
from skorch import NeuralNet
from skorch.callbacks import Callback, Checkpoint, LRScheduler, PrintLog

from .._distributed.group import Group
from .._fit.interrupts import is_from_signal
from .._fit.model import FittedModel
from .._fit.progress import Progress
from .._fit.worker_link import WorkerLink
from .._utils.modules import replaced
from .._utils.screen import has_screen
from .._utils.seeding import share_rng_lock
from .._utils.types import Params, Tensors
from . import best_checkpoint, directions, mending, states
from .kept_schedules import extend_finished_cosines
from .sklearn_tasks import SklearnTasks
from .traits import BATCH_HOOKS, NamedCallbacks, OwnCallback, Traits, given_object, traits_of


@dataclass(frozen=True)
class Role:
    """What this process does for the callbacks of a fit.

    Attributes
    ----------
    is_first, writes
        Whether this process is the one that logs, and one that writes checkpoints.
    worker
        The link to the calling process, if this one is a worker of `num_processes`.
    """

    is_first: bool
    writes: bool
    worker: WorkerLink | None

    @classmethod
    def of(cls, group: Group | None, worker: WorkerLink | None) -> "Role":
        if group is None:
            return cls(is_first=True, writes=True, worker=worker)
        return cls(is_first=group.rank == 0, writes=group.writes, worker=worker)

    def runs(self, traits: Traits) -> bool:
        """Tell whether a callback with some traits is called in this process."""
        if traits.stays_with_caller and self.worker is not None:
            return False
        if self.is_first:
            return True
        if traits.only_logs or (traits.needs_one_worker and self.worker is not None):
            return False
        return self.writes or not traits.only_writes


@dataclass(eq=False)
class CallbackDispatcher:
    """Calls the callbacks of one fit. skorch's hooks take the net, so the caller passes it in.

    Attributes
    ----------
    of_net
        Returns the net's `callbacks_`, which may be replaced in the middle of a fit.
    tasks
        What reports the epochs to the callbacks of `set_callbacks`, if the net has any.
    is_silent
        Whether to leave out the default log, whatever the net's `verbose` says.
    schedules_each_batch
        Whether a schedule also steps after a batch that has made no update.
    use_caching
        The net's parameter, which may overrule that of each scorer.
    """

    of_net: Callable[[], NamedCallbacks]
    tasks: SklearnTasks | None
    model: FittedModel
    progress: Progress
    role: Role
    is_silent: bool
    schedules_each_batch: bool
    use_caching: bool | str

    def __post_init__(self) -> None:
        # An entry holds its callback too, so that no other can get the same id.
        self._traits: dict[int, tuple[Callback, Traits]] = {}

    def named(self) -> NamedCallbacks:
        """Return the callbacks in the order in which they are called."""
        if self.tasks is None:
            return self.of_net()
        # `ResumeCheckpoint` stays last, since it must not save an epoch that stops the fit.
        callbacks = [*self.of_net(), ("set_callbacks", self.tasks)]
        return sorted(callbacks, key=lambda named: _order_of(named[1]))

    def traits(self, callback: Callback) -> Traits:
        if id(callback) not in self._traits:
            self._traits[id(callback)] = (callback, traits_of(callback, self.use_caching))
        return self._traits[id(callback)][1]

    def traits_by_name(self) -> dict[str, Traits]:
        return {name: self.traits(callback) for name, callback in self.named()}

    def own(self) -> list[OwnCallback]:
        return [callback for _, callback in self.named() if isinstance(callback, OwnCallback)]

    def _own_in_this_process(self) -> list[OwnCallback]:
        return [callback for callback in self.own() if self.role.runs(self.traits(callback))]

    def given_objects(self) -> list[object]:
        return [given_object(callback) for _, callback in self.named()]

    def wants_bar(self, net: NeuralNet) -> bool:
        """Tell whether the default log goes to a screen, and no callback draws a bar there."""
        if self.is_silent or not net.verbose or not self.role.is_first:
            return False
        callbacks = [callback for _, callback in self.named()]
        has_log = any(is_default_log(callback, net.accelerator) for callback in callbacks)
        has_bar = any(self.traits(callback).draws_bar for callback in callbacks)
        caller_has_screen = self.role.worker is not None and self.role.worker.has_screen
        return has_log and not has_bar and (caller_has_screen or has_screen())

    # The start and the end of a fit

    def check_for_endless_data(self) -> None:
        """Refuse a callback that would never finish, given training data that may not end."""
        for name, traits in self.traits_by_name().items():
            if traits.predicts_train_rows:
                raise ValueError(
                    f"The callback {name} would predict all training rows, but with "
                    "steps_per_epoch these data may be endless. Set use_caching=True, which scores "
                    "the epoch's batches."
                )

    def before_fit(self, net: NeuralNet) -> None:
        for callback in self.own():
            callback._before_fit(net)

    def begin_training(self, net: NeuralNet, kwargs: Params) -> None:
        """Call `on_train_begin`, unless a callback would take the worst epoch for the best."""
        directions.check(self.given_objects(), self.model.rising_metrics)
        self.notify(net, "on_train_begin", kwargs)
        if self.progress.resumed_epochs:
            for callback in self._own_in_this_process():
                callback._skip_epochs(net, self.progress.resumed_epochs)
        else:  # The fit may start from its best epoch so far.
            for checkpoint in self._checkpoints_that_load_best():
                best_checkpoint.keep_if_saved(checkpoint, net, on_disk=self.model.is_on_disk())

    def end_last_epoch(self, net: NeuralNet, stop: KeyboardInterrupt) -> None:
        """Report the end of an epoch in which an earlier callback has stopped the fit."""
        if not is_from_signal(stop):
            for callback in self._own_in_this_process():
                callback._after_stop(net)

    def give_best_weights(self, twin: NeuralNet, twin_model: FittedModel) -> None:
        """Give a copy of the net the weights that callbacks would restore if the fit ended now."""
        for _, callback in self.named():
            if isinstance(callback, OwnCallback):
                callback._give_best_weights(twin)
            else:
                mending.give_best_weights(callback, twin, twin_model)

    def restore_states(self) -> None:
        """Give the callbacks back what `on_train_begin` has made them forget."""
        states.restore_all(self.named(), self.model.callback_states)
        extend_finished_cosines(self.named())

    def sklearn_states(self) -> Params:
        """Return what the callbacks of `set_callbacks` have learnt. A net's state lacks that."""
        return {} if self.tasks is None else self.tasks.user_states.states()

    def restore_sklearn_states(self, saved: Params) -> None:
        if self.tasks is not None:
            self.tasks.user_states.restore(saved)

    def after_fit(self, net: NeuralNet) -> None:
        """Note where the schedules stand, and let the callbacks clean up, also after an error."""
        self.model.callback_states = states.schedules(self.named(), self.model.callback_states)
        for checkpoint in self._checkpoints_that_load_best():
            best_checkpoint.forget(checkpoint)
        for callback in self.own():
            callback._after_fit(net)

    def follow_weights(self, weights: Tensors, converters: list[Callable[..., Any]]) -> None:
        """Tell our own callbacks that the weights have been sharded or gathered."""
        for callback in self.own():
            callback._follow(weights, converters)

    def _checkpoints_that_load_best(self) -> list[Checkpoint]:
        return [callback for _, callback in self.named() if self.traits(callback).loads_best]

    @contextmanager
    def muted(self) -> Iterator[None]:
        """In all processes but the first, let callbacks decide without printing or saving."""
        # The builtin `id` takes one argument, does nothing, and can be pickled with the callback.
        do_nothing = id
        with ExitStack() as undo:
            if not self.role.is_first:
                for _, callback in self.named():
                    if "sink" in vars(callback):
                        undo.enter_context(replaced(callback, sink=do_nothing))
                    if isinstance(callback, Checkpoint) and not self.role.writes:
                        undo.enter_context(replaced(callback, save_model=do_nothing))
            yield

    # Hooks

    def notify(self, net: NeuralNet, hook: str, kwargs: Params) -> None:
        """Call a hook on the net, and then on each callback that gets it in this process."""
        getattr(net, hook)(net, **kwargs)
        for name, callback in self._receivers(net, hook):
            share_rng_lock()
            with self._without_output(callback):
                if hook in BATCH_HOOKS:
                    getattr(callback, hook)(net, **kwargs)
                else:
                    mending.call_hook(callback, hook, net, kwargs, name=name, model=self.model)
        share_rng_lock()

    def notify_test(self, hook: str, *args: Params) -> None:
        """Call `on_test_begin` or `on_test_end`, which only Keras's callbacks have."""
        for _, callback in self.named():
            traits = self.traits(callback)
            if traits.has_test_hooks and self.role.runs(traits):
                with self._without_output(callback):
                    getattr(callback, hook)(*args)

    def show_outputs(self, net: NeuralNet, batch: object, y_pred: object, training: bool) -> None:
        """Call `on_batch_end` on those callbacks alone that collect the model's outputs."""
        for _, callback in self.named():
            if self.traits(callback).collects(training):
                callback.on_batch_end(net, batch=batch, training=training, y_pred=y_pred)

    def _receivers(self, net: NeuralNet, hook: str) -> NamedCallbacks:
        receivers = self.named()
        if hook == "on_batch_end" and not (self.progress.updated or self.schedules_each_batch):
            receivers = _without(receivers, lambda callback: isinstance(callback, LRScheduler))
        elif hook == "on_epoch_end" and (self.is_silent or not net.verbose):
            receivers = _without(
                receivers, lambda callback: is_default_log(callback, net.accelerator)
            )

        if self.role.is_first and self.role.worker is None:
            return receivers
        return _without(receivers, lambda callback: not self.role.runs(self.traits(callback)))

    def _without_output(self, callback: Callback) -> AbstractContextManager[object]:
        is_muted = not self.role.is_first and self.traits(callback).is_muted
        return redirect_stdout(io.StringIO()) if is_muted else nullcontext()


def _without(callbacks: NamedCallbacks, is_left_out: Callable[[Callback], bool]) -> NamedCallbacks:
    return [(name, callback) for name, callback in callbacks if not is_left_out(callback)]


def arrange_callbacks(net: NeuralNet, further_names: Iterable[str]) -> None:
    """Check, sort and connect the callbacks that skorch has just built for a net."""
    names = {"print_log", *dict(net.callbacks_), *further_names}
    addressed = {key.partition("__")[0] for key in net.get_params_for("callbacks")}
    unknown = addressed - names
    if unknown:
        raise ValueError(
            f"Trying to set a parameter for callback {min(unknown)} which does not exist. The "
            f"callbacks are named {sorted(names)}. Write callbacks__<name>__<argument>."
        )

    net.callbacks_.sort(key=lambda named: _order_of(named[1]))
    log = dict(net.callbacks_).get("print_log")
    if is_default_log(log, net.accelerator):
        vars(log)["sink"] = getattr(net.accelerator, "print", print)


def _order_of(callback: Callback) -> int:
    return callback._order if isinstance(callback, OwnCallback) else 0


def is_default_log(callback: Callback | None, accelerator: Accelerator | None) -> bool:
    """Tell whether a callback is skorch's table of epochs, printing to the screen."""
    sinks = (print, getattr(accelerator, "print", print))
    return isinstance(callback, PrintLog) and callback.sink in sinks
