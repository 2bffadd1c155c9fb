"""`RunningFit`: carries out a plan. The net has one for the length of a fit."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cache, cached_property, partial
from typing import Any, Protocol

import torch
from skorch import NeuralNet

from .._callbacks.dispatch import CallbackDispatcher
from .._callbacks.traits import BATCH_HOOKS
from .._distributed.base import Strategy
from .._engines.base import Engine, Engines
from .._storage.identity import FitIdentity
from .._utils.history import history_class
from .._utils.seeding import Stream, seed_all, seeded
from .._utils.types import Params, Step, StepFunction
from . import reporting
from .accelerator_hooks import in_checkpoints
from .accumulation import Window
from .arguments import FitData
from .divergence import divergence
from .epoch_bar import EpochBar
from .fixed_epochs import FixedEpochs, own_loop_error
from .interrupts import is_from_signal
from .loop import Pass
from .methods import LoopMethods
from .model import FittedModel
from .plan import FitPlan, StepOwner, step_settings
from .precision import Precision
from .progress import Progress
from .update import Updater

#: Takes a plan, and returns it with its engines decided, and those engines.
EngineChooser = Callable[[FitPlan], tuple[FitPlan, Engines]]


def running_fit(net: NeuralNet) -> "RunningFit | None":
    """Return the fit that a net is in the middle of, if any."""
    return getattr(net, "_running_fit", None)


class Search(Protocol):
    """The task that a fit runs in inside `vectorized`, where the fits of a search take turns."""

    def using_callbacks(self, callbacks: list[object]) -> Any: ...

    def advance(self, fraction: float, is_verbose: bool) -> None: ...

    def count(self, engine: str, reason: str | None) -> None: ...


@dataclass(eq=False)
class RunningFit:
    """Takes the model, the strategy, the engines and the callbacks through the events of a fit.

    Attributes
    ----------
    engine
        The engine of the current pass. Outside the epochs it makes plain, eager steps.
    seed
        Returns the net's seed, which changes if the fit resumes an earlier run.
    is_fit
        False if this serves a step or a hook that the user calls outside any fit.
    identity
        What `ResumeCheckpoint` needs to tell this fit from others.
    data
        The checked arguments of the fit. It is None if the user has called `fit_loop` directly.
    resources
        What is entered here is left when the fit ends.
    """

    plan: FitPlan
    model: FittedModel
    precision: Precision
    progress: Progress
    strategy: Strategy
    engine: Engine
    callbacks: CallbackDispatcher
    methods: LoopMethods
    seed: Callable[[], int]
    identity: FitIdentity
    search: Search | None
    is_fit: bool

    def __post_init__(self) -> None:
        self.data: FitData | None = None
        self.resources = ExitStack()
        self.engines: Engines | None = None
        self._choose_engines: EngineChooser | None = None
        self._updater: Updater | None = None

    # The whole fit

    @contextmanager
    def running(self, net: NeuralNet) -> Iterator[None]:
        """Span the whole fit, on seeded generators. Ctrl-C is raised again once it is over."""
        self.model.move_training_state()
        self.methods.zero_grad()
        try:
            with self.resources:
                self._begin(net)
                yield
            self._check_weights()
        finally:
            self.methods.zero_grad()
            if not self.progress.weights_are_lost:  # Else a rollback brings an earlier model back.
                self.model.n_updates += self.progress.n_updates
        if self.progress.interrupt is not None:
            raise self.progress.interrupt

    def _begin(self, net: NeuralNet) -> None:
        enter = self.resources.enter_context
        device = self.plan.step.device
        if self.search is not None:
            enter(self.search.using_callbacks(self.callbacks.given_objects()))

        enter(self.strategy.session(self.seed()))
        enter(self.callbacks.muted())
        self.strategy.synchronize(len(self.methods.history()))

        enter(seeded(self.seed(), Stream.SPLIT, device=device))
        enter(torch.enable_grad())
        self.resources.callback(self.callbacks.after_fit, net)
        self.resources.callback(self.progress.close_bar)
        enter(self.model.computing(device, is_fit=True))
        enter(in_checkpoints(net, writes=self.callbacks.role.writes))
        self.callbacks.before_fit(net)

    def _check_weights(self) -> None:
        if self.progress.stopping or self.progress.interrupt is not None:
            return
        named_params = self.methods.get_all_learnable_params()
        if not all(param.isfinite().all() for _, param in named_params):
            raise divergence(
                "The weights stopped being finite",
                epoch=len(self.methods.history()),
                allow_nan=self.plan.step.allow_nan,
            )

    @contextmanager
    def running_epochs(self) -> Iterator[int]:
        """Span the epochs, and yield how many are left to run."""
        n_epochs = self.progress.epochs - self.progress.resumed_epochs
        self.progress.last_epoch = len(self.methods.history()) + n_epochs
        with self.strategy.epochs():
            try:
                yield n_epochs
            except KeyboardInterrupt as interrupt:
                # skorch swallows the interrupt. That suits a callback's request to stop, but Ctrl-C
                # must also end the search or the pipeline around this fit.
                if is_from_signal(interrupt):
                    self.progress.interrupt = interrupt
                raise

    def in_fixed_epochs(self, batches: Iterable[object]) -> FixedEpochs:
        """Return the training batches in epochs of `steps_per_epoch`."""
        assert self.plan.steps_per_epoch is not None
        epochs = FixedEpochs(
            batches=batches,
            n_steps=self.plan.steps_per_epoch,
            seed=self.seed(),
            first_epoch=len(self.methods.history()) - self.progress.resumed_epochs,
            resumed_epochs=self.progress.resumed_epochs,
        )
        self.resources.callback(epochs.close)
        return epochs

    # The plan and its engines

    @contextmanager
    def using_engines(self, choose: EngineChooser) -> Iterator[None]:
        """Span the epochs, whose engines can only be chosen once the batches are known."""
        plain_engine = self.engine
        plain_engine_plan = self.plan.engine
        self._choose_engines = choose
        try:
            self.choose_engines()
            yield
        finally:
            self._choose_engines = None
            self._updater = None
            self.engines = None
            self.engine = plain_engine
            self.plan = replace(self.plan, engine=plain_engine_plan)

    def choose_engines(self) -> None:
        """Decide on the engines for the plan and the model as they are now."""
        if self._choose_engines is not None:
            self.plan, self.engines = self._choose_engines(self.plan)

    def revise_plan(self, params: Params, overrides: frozenset[str]) -> None:
        """Make a new plan if a callback has changed a parameter, a method or the callbacks."""
        now: Params = {
            "step": step_settings(params, self.precision),
            "overrides": overrides,
            "callbacks": self.callbacks.traits_by_name(),
            "history_class": history_class(self.methods.history()),
        }
        if any(getattr(self.plan, name) != value for name, value in now.items()):
            self.plan = replace(self.plan, **now)
            self.choose_engines()

    @cached_property
    def compile(self) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
        """`torch.compile` with the plan's options. It compiles each function only once."""
        assert self.plan.compile_options is not None
        return cache(torch.compile(**self.plan.compile_options))

    # Passes and steps

    def run_pass(
        self,
        batches: Iterable[object],
        step_fn: StepFunction,
        *,
        training: bool,
        prefix: str,
        is_nets_step: bool,
    ) -> None:
        """Run the training or the validation batches of an epoch, and record their metrics."""
        if self.engines is not None:
            self.engine = self.engines.train if training else self.engines.valid
        elif training and self.plan.steps_per_epoch is not None:
            raise own_loop_error(self.plan.net_name)
        self._updater = None  # Callbacks may have changed the modules since the last pass.
        owner = self.plan.step_owner(training) if is_nets_step else StepOwner.CALLER

        is_replayed = self.engine.outcome.name != "eager"
        self.strategy.begin_pass(self.plan, owner, training=training, is_replayed=is_replayed)
        self.model.begin_pass(training)
        if not training:
            self.callbacks.notify_test("on_test_begin")

        loop = Pass(
            plan=self.plan,
            model=self.model,
            precision=self.precision,
            progress=self.progress,
            strategy=self.strategy,
            engine=self.engine,
            methods=self.methods,
            updater=self.updater,
            training=training,
            prefix=prefix,
            step_fn=step_fn,
            owner=owner,
        )
        loop.run(batches)

        metrics = self.strategy.from_first("the metrics", self.metrics())
        for name, value in metrics.items():
            self.methods.history().record(f"{prefix}_{name}", value)
        if self.plan.sharding is not None:  # Gathering will replace the weights.
            self.engine.forget_weights()
        if not training:
            self._before_hook("on_test_end")
            self.callbacks.notify_test("on_test_end", metrics | loop.mean_loss())

    def metrics(self) -> Params:
        """Return the metrics of the current pass so far, over all processes."""
        return self.strategy.metrics(self.engine.metrics)

    def updater(self) -> Updater:
        """Return the updater of the current pass. Making one walks the model, so that is lazy."""
        if self._updater is None:
            self._updater = Updater(
                plan=self.plan,
                model=self.model,
                precision=self.precision,
                progress=self.progress,
                strategy=self.strategy,
                engine=self.engine,
                methods=self.methods,
            )
        return self._updater

    def train_on_batch(self, batch: object, options: Params) -> Step:
        """Make an update on one batch alone, for a caller other than the loop."""
        batch = self.methods.as_batch(batch, training=True)
        if not self.is_fit:
            self.model.move_training_state()

        with self.own_window(batch):
            updater = self.updater()
            step_fn = partial(updater.train_step, options=options)
            outcome = updater.guarded(step_fn, batch, is_package_step=True)
            if updater.guard.symptom is not None:
                raise updater.divergence(updater.guard.symptom)
        return outcome.step

    @contextmanager
    def own_window(self, batch: object) -> Iterator[None]:
        """Span a step that the loop has not started."""
        self.progress.window = Window([batch])
        try:
            yield
        finally:
            self.progress.window = None
            self._updater = None

    # Hooks

    def notify(self, net: NeuralNet, hook: str, kwargs: Params) -> None:
        """Call a hook on the net and on each callback, with all that must happen around it."""
        if hook not in BATCH_HOOKS:
            self._before_hook(hook)

        if hook == "on_train_begin":
            self._begin_training(net, kwargs)
        elif hook == "on_epoch_begin" and self.is_fit:
            self._begin_epoch(net, kwargs)
        elif hook == "on_epoch_end":
            self._end_epoch(net, kwargs)
        else:
            self.callbacks.notify(net, hook, kwargs)

        if hook != "on_grad_computed":
            self.progress.stopping = self.model.wants_stop()

    def _before_hook(self, hook: str) -> None:
        self.strategy.before_hook(hook, self.plan)
        if hook in ("on_epoch_end", "on_train_end"):
            self.progress.close_bar()

    def _begin_training(self, net: NeuralNet, kwargs: Params) -> None:
        reporting.check_trackers(self.precision.accelerator)
        self.callbacks.begin_training(net, kwargs)
        # A callback may have loaded other weights.
        self.strategy.synchronize(len(self.methods.history()))
        self.callbacks.restore_states()

    def _begin_epoch(self, net: NeuralNet, kwargs: Params) -> None:
        # An epoch's stream depends on its number alone, so a copy trains on like the original.
        seed = self.seed()
        epoch = len(self.methods.history())
        self.progress.seed = seed
        self.progress.epoch = epoch
        seed_all(seed, Stream.EPOCH, epoch, device=self.plan.step.device)
        self.strategy.seed_epoch(seed, epoch)
        self.model.begin_epoch()

        self.callbacks.notify(net, "on_epoch_begin", kwargs)
        if self.callbacks.wants_bar(net):
            self.progress.bar = EpochBar(len(self.methods.history()))

    def _end_epoch(self, net: NeuralNet, kwargs: Params) -> None:
        if self.search is not None and self.is_fit and self.progress.epochs:
            self.search.advance(1 / self.progress.epochs, is_verbose=bool(net.verbose))

        stop = None
        try:
            self.callbacks.notify(net, "on_epoch_end", kwargs)
        except KeyboardInterrupt as interrupt:  # As from early stopping, whose last epoch counts.
            stop = interrupt
        if stop is not None:
            self.callbacks.end_last_epoch(net, stop)

        history = self.methods.history()
        stops_here = stop is not None or self.model.wants_stop()
        stops_anywhere = self.strategy.end_epoch(history, stops=stops_here)
        if stops_anywhere and not stops_here:
            stop = KeyboardInterrupt()
        reporting.report_epoch(history, self.precision.accelerator, self.callbacks.role.worker)
        if stop is not None:
            raise stop
