"""From batches to an update: accumulation, loss scaling, closures, and undoing a bad step."""

import math
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from skorch.utils import TeeGenerator

from .._distributed.base import Strategy
from .._engines.base import Engine
from .._utils.types import Params, Step
from .accelerator_hooks import in_step
from .accumulation import Window
from .divergence import DivergenceError, divergence
from .finite import StepGuard
from .methods import Closure, LoopMethods
from .model import FittedModel
from .plan import FitPlan
from .precision import Precision
from .progress import Progress
from .user_step import user_step


class Outcome(NamedTuple):
    """A step's result, its loss as a number, and why the step was undone if it was."""

    step: Step
    loss: float
    symptom: str | None = None


class _NotFinite(Exception):
    """Leaves an optimizer's `step` before a useless gradient reaches the weights."""


@dataclass(eq=False)
class Updater:
    """Makes the training steps of one pass. The net's `train_step` hands its job to this."""

    plan: FitPlan
    model: FittedModel
    precision: Precision
    progress: Progress
    strategy: Strategy
    engine: Engine
    methods: LoopMethods

    def __post_init__(self) -> None:
        self.guard = StepGuard(
            buffers=self.model.buffer_finder(),
            trained=self.model.trained_tensors,
            optimizers=self.model.optimizers(),
            is_constrained=self.model.is_constrained(),
            in_any_process=self.strategy.any_shard,
        )

    def train_step(self, batch: object, options: Params) -> Step:
        """Add the gradient of one batch, and update the weights if its window ends here."""
        window = self.progress.window
        assert window is not None
        has_had_step = len(window.losses) > window.position
        if has_had_step:
            self._begin_further_update(window)

        self.progress.updated = False
        accelerator = self.precision.accelerator
        if accelerator is None:
            return self._step_in_window(window, batch, options)
        with in_step(accelerator, window.at_end, is_prepared=self.plan.prepared_mode is not None):
            return self._step_in_window(window, batch, options)

    def _begin_further_update(self, window: Window) -> None:
        """Get ready for an override's next call of `super().train_step` on the same batch."""
        if self.plan.accumulation > 1:
            raise ValueError(
                f"{self.plan.net_name}.train_step calls super().train_step more than once for a "
                "batch, so it cannot be combined with gradient_accumulation_steps. To add up "
                "several gradients, call super().train_step_single in train_step_single instead."
            )
        window.losses.clear()
        if self.progress.updated:  # The loop counts only the last update of a batch.
            self.progress.n_updates += 1

    def _step_in_window(self, window: Window, batch: object, options: Params) -> Step:
        if not window.at_end:
            return self._add_gradient(window, batch, options)
        try:
            if self.precision.scaler is None:
                return self._update_with_closure(window, batch, options)
            return self._update_with_scaler(window, batch, options)
        finally:
            self.methods.zero_grad()

    def _update_with_closure(self, window: Window, batch: object, options: Params) -> Step:
        """Let the optimizer compute the gradient through a closure, as often as it needs one."""
        steps = self.methods.get_train_step_accumulator()
        n_calls = 0

        def closure() -> torch.Tensor:
            nonlocal n_calls
            n_calls += 1
            if n_calls > 1:
                self._restart_window(window, options)
            steps.store_step(self._add_gradient(window, batch, options))
            loss = window.loss()

            # Only the first call comes before any change to the weights.
            is_checked = n_calls == 1 and self.progress.checks_steps
            if is_checked and not math.isfinite(loss.item()):
                raise _NotFinite
            self._on_gradients(batch)
            if is_checked:
                self._check_gradients()
            return loss

        self._step_optimizers(closure)
        return steps.get_step()

    def _update_with_scaler(self, window: Window, batch: object, options: Params) -> Step:
        """Compute the gradient first, since a GradScaler takes no closure."""
        steps = self.methods.get_train_step_accumulator()
        steps.store_step(self._add_gradient(window, batch, options))
        self.precision.scaled_step(
            [param for param in self.model.optimized() if param.grad is not None],
            inspect=lambda: self._on_gradients(batch),
            update=lambda: self._step_optimizers(None),
        )
        return steps.get_step()

    def _add_gradient(self, window: Window, batch: object, options: Params) -> Step:
        """Run the net's `train_step_single` on this process's rows of a batch."""

        def on_own_rows(rows: object) -> Step:
            if self.methods.overrides_step_single():
                # With several processes, the strategy has made a window for these rows.
                own_window = self.progress.window or window
                with user_step(own_window, self.precision, self.model):
                    step = self.methods.train_step_single(rows, **options)
            else:
                step = self.methods.train_step_single(rows, **options)
            if self.plan.is_distributed:  # Each process updates the metrics with its own rows.
                self.engine.after_step(rows, step)
            return step

        step = self.strategy.compute(on_own_rows, batch, ends_window=window.at_end)
        window.losses.append(step["loss"])
        return step

    def _restart_window(self, window: Window, options: Params) -> None:
        """Recompute all but the last batch, for an optimizer that calls its closure again."""
        self.methods.zero_grad()
        window.losses.clear()
        for position, batch in enumerate(window.batches[:-1]):
            window.position = position
            self._add_gradient(window, batch, options)
        window.position = len(window.batches) - 1

    def _on_gradients(self, batch: object) -> None:
        """Show callbacks the gradients of a whole window, summed over processes and unscaled.

        The global generators are the same in all processes here. So a random edit keeps whole
        gradients alike, but would repeat itself on each shard of a sharded one.
        """
        if not self.plan.has_batch_hooks:
            return
        named_parameters = TeeGenerator(self.methods.get_all_learnable_params())
        self.methods.notify(
            "on_grad_computed", named_parameters=named_parameters, batch=batch, training=True
        )

    def _check_gradients(self) -> None:
        gradients = [param.grad for param in self.model.optimized() if param.grad is not None]
        if not self.guard.allows_update(gradients):
            raise _NotFinite

    def _step_optimizers(self, closure: Closure | None) -> None:
        with suppress(_NotFinite), self.precision.no_autocast():
            if closure is None and self.progress.checks_steps:
                self._check_gradients()
            self.methods.step_optimizers(closure)
            self.progress.updated = True

    # Undoing a bad step

    def guarded(
        self, step_fn: Callable[[Any], Step], batch: object, *, is_package_step: bool
    ) -> Outcome:
        """Make a training step, and undo it if it leaves values that are not finite.

        `is_package_step` tells that `step_fn` is sure to reach this object's `train_step`.
        """
        guard = self.guard
        progress = self.progress
        assert progress.window is not None
        progress.updated = True  # A step that the user has written does not say.

        guard.begin_step(will_ask=is_package_step)
        try:
            step = step_fn(batch)
            loss = step["loss"].item()
        except Exception as error:
            guard.undo_step()
            if "input should be between 0 and 1" in str(error):  # From torch's kernel for the CPU.
                symptom = "A probability in the loss became NaN or left [0, 1]"
                raise self.divergence(symptom) from error
            raise

        # A GradScaler recovers from an overflow by itself. And a batch with nothing to count, such
        # as only ignored labels, has a mean of 0 / 0.
        has_scaler = self.precision.scaler is not None
        has_diverged = not math.isfinite(loss) and not has_scaler and progress.window.share != 0
        guard.end_step(
            loss_has_diverged=has_diverged, was_skipped=has_scaler and not progress.updated
        )
        if not has_diverged and guard.symptom is None:
            return Outcome(step, loss)

        progress.updated = False
        if has_diverged:
            return Outcome(step, loss, f"The training loss became {loss}")
        if math.isfinite(loss):  # A callback such as TerminateOnNaN looks at the loss alone.
            loss = math.nan
            step = {**step, "loss": step["loss"].detach() * math.nan}
        return Outcome(step, loss, guard.symptom)

    def divergence(self, symptom: str) -> DivergenceError:
        epoch = len(self.methods.history())
        return divergence(symptom, epoch=epoch, allow_nan=self.plan.step.allow_nan)
