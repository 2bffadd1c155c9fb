"""One pass over the training or the validation batches of an epoch."""

import math
import operator
from collections.abc import Iterable
from contextlib import nullcontext
from functools import partial

from skorch.history import History

from .._step import Window, n_rows, windows
from .._utils.types import Params, Step, StepFunction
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
        if self.is_nets_step and fit.engine.makes_whole_steps:
            self.step_fn = partial(fit.engine.whole_step, training=training)
            self.is_nets_step = False
        #: Whether each step goes through our `train_step`, which takes care of autocast and guard.
        self.is_ours = training and self.is_nets_step and not fit.adapter.overridden(["train_step"])
        self.losses: list[float] = []
        self.sizes: list[int] = []

    def run(self, batches: Iterable[object]) -> None:
        fit, training = self.fit, self.training
        fit.strategy.begin_pass(training)
        fit.adapter.begin_pass(training)
        if not training:
            fit.hooks.notify_test("on_test_begin")
        fit.engine.begin_pass()
        fit.forget("guard")  # Callbacks may have changed the modules since the last pass.
        if self.is_nets_step:
            batches = fit.engine.run_chunks(batches, training, self._record_chunk)
        self._run_steps(fit.adapter.as_batch(batch, training) for batch in batches)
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

    def _run_steps(self, batches: Iterable[object]) -> None:
        fit, training = self.fit, self.training
        size = fit.setup.accumulation if training else 1
        for window in windows(batches, size, fit.adapter.loss_divisor):
            for position, batch in enumerate(window.batches):
                window.position = position
                self.net.notify("on_batch_begin", batch=batch, training=training)
                fit.engine.before_batch()
                step, loss, symptom = self._step(window, batch)
                fit.engine.after_step(batch, step)
                self._record_batch(loss, n_rows(batch))
                fit.progress.n_updates += training and fit.progress.updated
                self.net.notify("on_batch_end", batch=batch, training=training, **step)
                if fit.adapter.wants_stop(training):
                    return
                if training:
                    self._check_step(window, symptom)

    def _step(self, window: Window, batch: object) -> Outcome:
        fit = self.fit
        fit.progress.window = window
        try:
            # Another step method may update weights between two forward passes.
            with nullcontext() if self.is_ours else fit.precision.autocast(cache_enabled=False):
                if self.training:
                    return guarded_step(fit, partial(self.step_fn, batch), self.is_ours)
                compute = partial(fit.strategy.compute, self._measured)
                is_shared = self.is_nets_step and fit.strategy.is_shared
                step = compute(batch) if is_shared else self.step_fn(batch)
                return step, step["loss"].item(), None
        finally:
            fit.progress.window = None

    def _measured(self, rows: object) -> Step:
        self.fit.engine.after_step(rows, step := self.step_fn(rows))
        return step

    def _record_batch(self, loss: float, size: int) -> None:
        self.losses.append(loss)
        self.sizes.append(size)
        history, figures = self.net.history, self._figures(loss, size)
        if type(history) is History:
            batch_rows(history)[-1].update(figures)
        else:
            for name, value in figures.items():
                history.record_batch(name, value)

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
        needs_ours = fit.precision.scaler or fit.setup.accumulation > 1 or fit.strategy.is_shared
        if needs_ours and not window.losses:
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


def batch_rows(history: History) -> list[Params]:
    """Return `history[-1]["batches"]`, without copying the list of all epochs as that does."""
    return list.__getitem__(history, -1)["batches"]
