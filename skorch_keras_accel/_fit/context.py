"""`FitContext`: all that belongs to one fit, from its start to its end."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import cache, cached_property
from typing import Any

import torch
from skorch import NeuralNet

from .._callbacks import best_checkpoint, directions, traits
from .._callbacks.hooks import Hooks
from .._distributed.base import Strategy
from .._distributed.group import Group, find_group
from .._distributed.select import select_strategy
from .._engines.base import Engine, Engines
from .._storage.callbacks import placing_schedules, restore_all, schedules
from .._utils.checks import check_count
from .._utils.seeding import Stream, seed_all, seeded
from .._utils.types import Params, Split
from . import reporting
from .accelerator import in_checkpoints
from .accumulation import Window
from .adapter import ModelAdapter
from .epoch_bar import EpochBar
from .finite import StepGuard
from .interrupts import is_from_signal
from .progress import Progress
from .settings import Settings
from .setup import FitSetup

#: The fit that each net is in, by the net's id. Being no attribute, it is never copied or stored.
_running: dict[int, "FitContext"] = {}


NAN_HINT = " With allow_nan=True, the model or the loss must itself leave out or replace each NaN."


class DivergenceError(ValueError):
    """The loss or the weights are no longer finite."""


def running_fit(net: NeuralNet) -> "FitContext | None":
    """Return the fit that a net is in the middle of, if any."""
    return _running.get(id(net))


@contextmanager
def shared_reading(net: NeuralNet) -> Iterator[Group | None]:
    """Yield the processes that train a net together, also before their fit has begun."""
    if (fit := running_fit(net)) is not None:
        yield getattr(fit.strategy, "group", None)
        return
    group = find_group(net.accelerator, net.num_processes)
    with nullcontext() if group is None else group.session():
        yield group


class FitContext:
    """Brings the collaborators of one fit together, and takes them through its events.

    Parameters
    ----------
    plain_engine : type
        The `Engine` that computes the steps unless the fit chooses another.
    is_fit : bool
        False makes the context of a step or a hook that the user calls outside any fit. It runs
        in this process alone, in the precision of a prediction.
    is_silent : bool
        Whether to leave out the default log.

    Attributes
    ----------
    data
        All that the fit was given. Its nesting is part of the name of a checkpoint.
    resources
        What is entered here is left when the fit ends.
    split
        From a seed to the training and the validation dataset, where the net makes those itself.
    engines
        The engines that the fit has chosen, if any. `engine` is that of the current pass.
    """

    def __init__(
        self, adapter: ModelAdapter, plain_engine: type, is_fit: bool, is_silent: bool = False
    ) -> None:
        net, settings, group = adapter.net, Settings(adapter), None
        if is_fit:
            settings.check_for_training()
            group = find_group(net.accelerator, net.num_processes)
        self.net, self.adapter, self.settings, self.is_fit = net, adapter, settings, is_fit
        self.progress = Progress(net.max_epochs)
        role = (True, True) if group is None else (group.rank == 0, group.writes)
        each_batch = settings.defaults().get("schedules_each_batch", False)
        self.hooks = Hooks(adapter, self.progress, *role, is_silent, each_batch)
        self.precision = settings.precision(training=is_fit)
        parts = self.precision, settings.accumulation(), self.hooks, self.progress
        self.setup: FitSetup[Any] = FitSetup(adapter, *parts)
        self.strategy = select_strategy(self.setup, group) if is_fit else Strategy(self.setup)
        self.device = settings.place(self.strategy.move_to)
        self._plain_engine = plain_engine
        self.engines: Engines | None = None
        self.data: Any = None
        self.resources = ExitStack()
        self.split: Callable[[int], Split] | None = None

    @cached_property
    def engine(self) -> Engine:
        return self._plain_engine(self.setup)

    @cached_property
    def datasets(self) -> list[object]:
        """The datasets that the fit was given, or that the net makes of what it was given."""
        return self.adapter.datasets_in(self.data[0])

    @cached_property
    def guard(self) -> StepGuard:
        adapter, any_shard = self.adapter, self.strategy.any_shard
        tensors = adapter.buffer_finder(), adapter.trained_tensors
        return StepGuard(*tensors, adapter.optimizers(), adapter.is_constrained(), any_shard)

    @cached_property
    def compiled(self) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """Compiles a torch net's function if the accelerator asks for that, and nobody else has."""
        is_compiled = self.net.compile or self.strategy.is_prepared
        options = None if is_compiled else self.settings.compile_options()
        return (lambda function: function) if options is None else cache(torch.compile(**options))

    def forget(self, name: str) -> None:
        """Have `engine` or `guard` made anew when it is next needed."""
        vars(self).pop(name, None)

    # Scopes

    @contextmanager
    def running(self) -> Iterator["FitContext"]:
        """Span the whole fit, on seeded generators. Ctrl-C is raised again once it is over."""
        adapter, progress = self.adapter, self.progress
        self.net.scaler_ = self.precision.scaler
        adapter.move_training_state()
        adapter.zero_grad()
        _running[id(self.net)] = self
        try:
            with ExitStack() as stack:
                if self.hooks.is_silent:
                    from .._tracing.stacking.schedule import SearchTask  # It imports Keras.

                    task: Any = SearchTask.current()
                    callbacks = [getattr(c, "callback", c) for _, c in self.net.callbacks_]
                    stack.enter_context(task.using_callbacks(callbacks))
                stack.enter_context(self.strategy.session(self.settings.seed()))
                stack.enter_context(seeded(self.settings.seed(), Stream.SPLIT, device=self.device))
                stack.enter_context(torch.enable_grad())
                stack.callback(self._release_callbacks)
                stack.callback(progress.close_bar)
                stack.enter_context(adapter.training(self.device))
                stack.enter_context(in_checkpoints(self.net, self.hooks.writes))
                self.resources = stack
                for callback in self.hooks.own():
                    callback._before_fit(self.net)
                yield self
            finite = (each.isfinite().all() for each in adapter.learnable())
            if not progress.stopping and progress.interrupt is None and not all(finite):
                raise self.divergence("The weights stopped being finite")
        finally:
            adapter.zero_grad()
            del _running[id(self.net)]
            adapter.state.has_trained = progress.n_updates > 0
        if progress.interrupt is not None:
            raise progress.interrupt

    @contextmanager
    def running_epochs(self, epochs: int | None) -> Iterator[int]:
        """Span the epochs, and yield how many are left to run."""
        self._set_epochs(epochs)
        with self.strategy.epochs():
            try:
                yield self.progress.epochs - self.progress.resumed_epochs
            except KeyboardInterrupt as interrupt:
                # skorch swallows it. That suits a callback's request to stop, but Ctrl-C must also
                # end the search or pipeline around this fit.
                if is_from_signal(interrupt):
                    self.progress.interrupt = interrupt
                raise

    @contextmanager
    def lone_step(self, batch: object) -> Iterator[None]:
        """Give a step that the loop has not started a window of its own."""
        is_new = id(self.net) not in _running
        _running.setdefault(id(self.net), self)
        if is_new:
            self.adapter.move_training_state()
        self.progress.window = Window([batch])
        try:
            yield
        finally:
            self.progress.window = None
            self.forget("guard")
            if is_new:
                _running.pop(id(self.net), None)

    @contextmanager
    def in_charge(self) -> Iterator[None]:
        """Let the net's step methods use this context, even in a callback of a running fit."""
        outer, _running[id(self.net)] = running_fit(self.net), self
        try:
            yield
        finally:
            del _running[id(self.net)]
            _running.update({} if outer is None else {id(self.net): outer})

    def take_arguments(self, data: object, classes: object, fit_params: Params) -> None:
        """Note what the fit was given, and check that all its processes were given the same."""
        given = {k: v for k, v in fit_params.items() if k not in ("epochs", "_routing_method")}
        self.data = data, classes, given
        self._set_epochs(fit_params.get("epochs"))
        self.strategy.check_same_fit(self.data)

    def _set_epochs(self, given: int | None) -> None:
        """Take note of the `epochs` argument, which overrides `max_epochs`."""
        epochs = self.net.max_epochs if given is None else check_count("epochs", given, 0)
        self.progress.epochs = epochs

    def divergence(self, symptom: str) -> DivergenceError:
        return DivergenceError(
            f"{symptom} in epoch {len(self.net.history)}. Likely causes: a learning rate that is "
            "too high, unscaled features or targets, a loss without a derivative at some point, or "
            "an overflow in fp16. Lower lr, scale the data, or clip the gradients."
            + (NAN_HINT if getattr(self.net, "allow_nan", False) else "")
        )

    def metrics(self) -> Params:
        """Return the metrics of the current pass so far, over all processes."""
        return self.strategy.metrics(self.engine.metrics)

    # Events

    def notify(self, hook: str, kwargs: Params) -> None:
        """Call a hook on the net and on each callback, with all that must happen around it."""
        if hook not in traits.BATCH_HOOKS:
            self.strategy.before_hook(hook)
        if hook in ("on_epoch_end", "on_train_end"):
            self.progress.close_bar()
        if hook == "on_epoch_begin" and self.is_fit:
            self._seed_epoch()
        if hook == "on_train_begin":
            self._begin_training(kwargs)
        elif hook == "on_epoch_end":
            self._end_epoch(kwargs)
        else:
            self.hooks.notify(hook, kwargs)
        if hook == "on_epoch_begin" and self.is_fit and self.hooks.wants_bar():
            self.progress.bar = EpochBar(len(self.net.history))
        if hook != "on_grad_computed":
            self.progress.stopping = self.adapter.wants_stop()

    def _begin_training(self, kwargs: Params) -> None:
        state = self.adapter.state
        reporting.check_trackers(self.net.accelerator)
        directions.check(self.net, self.adapter.rising_metrics)
        self.hooks.notify("on_train_begin", kwargs, placing_schedules(state))
        for checkpoint in self.hooks.loading_best():
            if not self.progress.resumed_epochs:  # The fit may start from its best epoch so far.
                best_checkpoint.keep_if_saved(checkpoint, self.net)
        self.strategy.begin_training()
        restore_all(self.net.callbacks_, state.callback_states)

    def _seed_epoch(self) -> None:
        # An epoch's stream depends on its number alone, so a copy trains on like the original.
        seed, epoch = self.settings.seed(), len(self.net.history)
        seed_all(seed, Stream.EPOCH, epoch, device=self.device)
        self.strategy.seed_epoch(seed, epoch)
        self.adapter.begin_epoch()

    def _end_epoch(self, kwargs: Params) -> None:
        stop = None
        try:
            self.hooks.notify("on_epoch_end", kwargs)
        except KeyboardInterrupt as interrupt:  # As from early stopping, whose last epoch counts.
            stop = interrupt
        stops = stop is not None or self.adapter.wants_stop()
        if self.strategy.end_epoch(stops) and not stops:
            stop = KeyboardInterrupt()
        reporting.report_epoch(self.adapter)
        if stop is not None:
            raise stop

    def _release_callbacks(self) -> None:
        state = self.adapter.state
        state.callback_states = schedules(self.net.callbacks_, state.callback_states)
        for checkpoint in self.hooks.loading_best():
            best_checkpoint.forget(checkpoint)
        for callback in self.hooks.own():
            callback._after_fit(self.net)
