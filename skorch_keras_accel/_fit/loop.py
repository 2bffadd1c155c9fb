"""One pass over the training or the validation batches of an epoch."""

import math
import operator
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial

from skorch.history import History

from .._utils.history import batch_rows
from .._utils.types import Params, Step, StepFunction
from . import accelerator, unchecked
from .accumulation import Window, n_rows, windows
from .context import FitContext
from .update import Outcome, guarded_step


class Pass:
    """skorch's loop over batches, with accumulation windows and a watch for divergence."""

    def __init__(
        self, fit: FitContext, training: bool, prefix: str, step_fn: StepFunction, options: Params
    ) -> None:
        self.fit, self.net, self.training, self.prefix = fit, fit.net, training, prefix
        if fit.engines is not None:
            fit.engine = fit.engines.train if training else fit.engines.valid
        self.step_fn = partial(step_fn, **options)
        self.is_nets_step = step_fn == (fit.net.train_step if training else fit.net.validation_step)
        self.is_models_step = False
        if self.is_nets_step and fit.engine.makes_whole_steps:
            self.step_fn = partial(fit.engine.whole_step, training=training)
            if training:
                self.step_fn = partial(fit.strategy.whole_step, self.step_fn)
            self.is_nets_step, self.is_models_step = False, training
        #: Whether each step goes through our `train_step`, which takes care of autocast and guard.
        self.is_ours = training and self.is_nets_step and not fit.adapter.overridden(["train_step"])
        methods = ["train_step"] if training else ["validation_step", "get_loss"]
        #: Whether the user's code may compute a loss outside the engine.
        self.is_users = not self.is_nets_step or bool(fit.adapter.overridden(methods))
        own_steps = fit.adapter.overridden(["train_step", "train_step_single"])
        self.has_own_backward = training and bool(own_steps)
        self.losses: list[float] = []
        self.sizes: list[int] = []

    def run(self, batches: Iterable[object]) -> None:
        fit, training = self.fit, self.training
        is_stock = self.is_ours or self.is_models_step if training else self.is_nets_step
        fit.strategy.begin_pass(training, is_stock, fit.engine.outcome[0] != "eager")
        fit.adapter.begin_pass(training)
        if not training:
            fit.hooks.notify_test("on_test_begin")
        fit.engine.begin_pass()
        if fit.progress.bar is not None:
            fit.progress.bar.begin_pass(self.prefix, batches)
        fit.forget("guard")  # Callbacks may have changed the modules since the last pass.
        left = batches
        if self.is_nets_step:
            left = fit.engine.run_chunks(batches, training, self._record_chunk)
        size = fit.setup.accumulation if training else 1
        groups = windows(fit.strategy.batches(left, training), size, fit.strategy.loss_divisor)
        if self.is_nets_step and left is batches and unchecked.is_possible(fit, training):
            groups = unchecked.UncheckedRuns(fit, training, self._unchecked, self._finish)(groups)
        self._run_steps(groups)
        fit.strategy.end_pass()
        self.net.history.record(self.prefix + "_batch_count", len(self.losses))
        if training and not fit.progress.stopping:
            self._check_losses()
        metrics = fit.strategy.from_first("the metrics", fit.metrics())
        for name, value in metrics.items():
            self.net.history.record(f"{self.prefix}_{name}", value)
        if fit.strategy.is_sharded:
            fit.engine.forget_weights()
        if not training:
            fit.strategy.before_hook("on_test_end")
            fit.hooks.notify_test("on_test_end", metrics | self._mean_loss())

    def _run_steps(self, groups: Iterable[Window]) -> None:
        fit, training = self.fit, self.training
        for window in groups:
            for position, batch in enumerate(window.batches):
                window.position = position
                self.net.notify("on_batch_begin", batch=batch, training=training)
                fit.engine.before_batch()
                step, loss, symptom = self._step(window, batch)
                fit.engine.after_step(batch, step)
                fit.progress.n_updates += training and fit.progress.updated
                with (
                    accelerator.after_step(fit.setup, window.at_end) if training else nullcontext()
                ):
                    self._finish(-1, batch, step, loss)
                if fit.adapter.wants_stop(training):
                    return
                if training:
                    self._check_step(window, symptom)

    def _step(self, window: Window, batch: object) -> Outcome:
        fit = self.fit
        with self._stepping(window):
            if self.training:
                return guarded_step(fit, partial(self.step_fn, batch), self.is_ours)
            compute = partial(fit.strategy.compute, self._measured)
            is_distributed = self.is_nets_step and fit.strategy.is_distributed
            step = compute(batch) if is_distributed else self.step_fn(batch)
            return step, step["loss"].item(), None

    def _unchecked(self, window: Window, batch: object) -> Step:
        self.net.notify("on_batch_begin", batch=batch, training=self.training)
        self.fit.engine.before_batch()
        with self._stepping(window):
            return self._measured(batch)

    @contextmanager
    def _stepping(self, window: Window) -> Iterator[None]:
        precision, progress = self.fit.precision, self.fit.progress
        # Another step method may update weights between two forward passes.
        autocast = nullcontext() if self.is_ours else precision.autocast(cache_enabled=False)
        progress.window = window
        try:
            with autocast, ExitStack() as scopes:
                if self.is_users:
                    scopes.enter_context(precision.safe_losses())
                if self.has_own_backward:
                    scopes.enter_context(self.fit.engine.around_own_step())
                yield
        finally:
            progress.window = None

    def _measured(self, rows: object) -> Step:
        self.fit.engine.after_step(rows, step := self.step_fn(rows))
        return step

    def _finish(self, row: int, batch: object, step: Step, loss: float) -> None:
        """Record a batch in its row of the history, and show it to the callbacks."""
        size = n_rows(batch)
        self.losses.append(loss)
        self.sizes.append(size)
        if self.fit.progress.bar is not None:
            self.fit.progress.bar.tick(loss)
        history, figures = self.net.history, self._figures(loss, size)
        if type(history) is History:
            batch_rows(history)[row].update(figures)
        else:
            for name, value in figures.items():
                history.record_batch(name, value)
        self.net.notify("on_batch_end", batch=batch, training=self.training, **step)

    def _record_chunk(self, losses: list[float], size: int) -> None:
        self.losses += losses
        self.sizes += [size] * len(losses)
        batch_rows(self.net.history).extend(self._figures(loss, size) for loss in losses)
        self.fit.progress.n_updates += self.training * len(losses)

    def _mean_loss(self) -> Params:
        total = sum(map(operator.mul, self.losses, self.sizes))
        return {"loss": total / sum(self.sizes)} if any(self.sizes) else {}

    def _figures(self, loss: float, size: int) -> Params:
        return {self.prefix + "_loss": loss, self.prefix + "_batch_size": size}

    def _check_step(self, window: Window, symptom: str | None) -> None:
        fit = self.fit
        needs_ours = (
            fit.precision.scaler or fit.setup.accumulation > 1 or fit.strategy.is_distributed
        )
        if needs_ours and not window.losses and not self.is_models_step:
            raise ValueError(
                f"{type(self.net).__name__}.train_step steps the optimizers itself, so it cannot "
                "be combined with gradient_accumulation_steps, a GradScaler "
                "(mixed_precision='fp16') or several processes. Override train_step_single "
                "instead, or call super().train_step."
            )
        if symptom is not None:
            raise fit.divergence(symptom)

    def _check_losses(self) -> None:
        if not self.losses:
            raise ValueError(
                f"The training data gave no batches in epoch {len(self.net.history)}. Check that "
                "the dataset can be iterated again, and that drop_last leaves a full batch."
            )
        if not any(map(math.isfinite, self.losses)):
            raise self.fit.divergence("No batch had a finite training loss")
