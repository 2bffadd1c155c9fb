"""`Pass`: the loop over the training or the validation batches of an epoch, for any net."""

import math
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from skorch.history import History

from .._distributed.base import Strategy
from .._distributed.local_batches import LocalBatch
from .._engines.base import Engine
from .._utils.history import batch_rows, history_class
from .._utils.seeding import share_rng_lock
from .._utils.types import Params, Step
from . import accelerator_hooks
from .accumulation import Window, n_rows, rows_of_output, windows
from .deferred import DeferredSteps
from .methods import LoopMethods
from .model import FittedModel
from .optimizers import needs_closure
from .plan import FitPlan, StepOwner
from .precision import Precision
from .progress import Progress
from .savepoint import Savepoint
from .update import Outcome, Updater


@dataclass(eq=False)
class Pass:
    """skorch's loop over batches, with accumulation windows and a watch for divergence.

    Attributes
    ----------
    updater
        Returns the `Updater` of the pass, which validation and chunks do without.
    prefix
        What the names of the recorded values begin with: "train" or "valid".
    step_fn, owner
        The function that makes the step for a batch, and whose code that is.
    """

    plan: FitPlan
    model: FittedModel
    precision: Precision
    progress: Progress
    strategy: Strategy
    engine: Engine
    methods: LoopMethods
    updater: Callable[[], Updater]
    training: bool
    prefix: str
    step_fn: Callable[[Any], Step]
    owner: StepOwner

    def __post_init__(self) -> None:
        self.losses: list[float] = []
        self.sizes: list[int] = []
        self.uses_net_method = self.owner in (StepOwner.PACKAGE, StepOwner.SUBCLASS)
        self.is_package_train_step = self.training and self.owner is StepOwner.PACKAGE
        collects_outputs = self.plan.collects_outputs(self.training)
        self.notifies_batch_end = self.plan.has_batch_hooks or collects_outputs
        has_user_step = self.owner is StepOwner.CALLER or bool(
            self.plan.overridden("train_step", "train_step_single", "validation_step")
        )
        self.user_gets_batches = self.plan.has_batch_hooks or has_user_step
        if self.owner is StepOwner.MODEL:
            self.step_fn = partial(self.engine.whole_step, training=self.training)
            if self.training:
                self.step_fn = partial(self.strategy.whole_step, self.step_fn)

    def run(self, batches: Iterable[object]) -> None:
        """Make a step for each batch, and record the losses in the history."""
        self.engine.begin_pass()
        if self.progress.bar is not None:
            self.progress.bar.begin_pass(self.prefix, batches)

        self._run_single_steps(self._run_many_steps(batches))

        self.strategy.end_pass()
        self.methods.history().record(self.prefix + "_batch_count", len(self.losses))
        if self.training and not self.progress.stopping:
            self._check_losses()

    def _run_many_steps(self, batches: Iterable[object]) -> Iterable[Window]:
        """Run steps many at once where the plan allows that, and yield the remaining windows.

        This is lazy, so that all batches have their steps in the order of the epoch.
        """
        in_chunks = self.uses_net_method and self.engine.runs_chunks(batches, self.training)
        if in_chunks:
            batches = self.engine.run_chunks(batches, self.training, self._record_chunk)

        size = self.plan.accumulation if self.training else 1
        own_batches = self.strategy.batches(batches, self.training)
        grouped = windows(own_batches, size, self.strategy.loss_divisor)
        if not in_chunks and self._may_defer_checks():
            return self._defer_checks(grouped)
        return grouped

    # Single steps

    def _run_single_steps(self, grouped: Iterable[Window]) -> None:
        for window in grouped:
            for position, batch in enumerate(window.batches):
                window.position = position
                self._begin_batch(batch)
                outcome = self._step(window, batch)
                self.engine.after_step(batch, outcome.step)
                self._end_batch(window, batch, outcome)

                # A callback such as TerminateOnNaN may end the fit before a divergence does.
                if self.model.wants_stop(self.training):
                    return
                if outcome.symptom is not None:
                    raise self.updater().divergence(outcome.symptom)

    def _begin_batch(self, batch: object) -> None:
        if self.user_gets_batches:
            self.engine.watch_batch(batch.own if isinstance(batch, LocalBatch) else batch)
        if self.plan.has_batch_hooks:
            self.methods.notify("on_batch_begin", batch=batch, training=self.training)
            self.engine.follow_edits(batch)
        else:
            batch_rows(self.methods.history()).append({})
        self.engine.before_batch()

    def _step(self, window: Window, batch: object) -> Outcome:
        with self._stepping(window):
            if self.training:
                step_fn = partial(self._training_step, window)
                return self.updater().guarded(
                    step_fn, batch, is_package_step=self.is_package_train_step
                )
            if self.uses_net_method and self.plan.is_distributed:
                step = self.strategy.compute(self._measured_step, batch)
            else:
                step = self.step_fn(batch)
            return Outcome(step, step["loss"].item())

    def _measured_step(self, batch: object) -> Step:
        """Make a step, and update the model's metrics with the same rows."""
        step = self.step_fn(batch)
        self.engine.after_step(batch, step)
        return step

    @contextmanager
    def _stepping(self, window: Window) -> Iterator[None]:
        """Span a step, with the scopes that our own step method would otherwise enter."""
        self.progress.window = window
        try:
            with ExitStack() as scopes:
                if not self.is_package_train_step:
                    # Another step method may update weights between two forward passes.
                    scopes.enter_context(self.precision.autocast(cache_enabled=False))
                if self.owner is not StepOwner.PACKAGE:
                    scopes.enter_context(self.precision.safe_losses())
                if self.training and self.plan.overridden("train_step", "train_step_single"):
                    scopes.enter_context(self.engine.around_user_step())
                yield
        finally:
            self.progress.window = None

    def _end_batch(self, window: Window, batch: object, outcome: Outcome) -> None:
        if not self.training:
            self._record_batch(-1, batch, outcome.step, outcome.loss)
            return

        updated = self.progress.updated
        if updated:
            self.progress.n_updates += 1
        accelerator = self.precision.accelerator
        if accelerator is None:
            self._record_batch(-1, batch, outcome.step, outcome.loss)
            return
        with accelerator_hooks.after_step(accelerator, window.at_end, updated=updated):
            self._record_batch(-1, batch, outcome.step, outcome.loss)

    # Steps on a GPU whose results nobody waits for

    def _may_defer_checks(self) -> bool:
        if not (self.uses_net_method and self.plan.may_defer_checks) or self.progress.stopping:
            return False
        if not self.training:
            return True
        # A scaler and an optimizer with a closure read values in each step.
        if self.plan.has_scaler or any(map(needs_closure, self.model.optimizers())):
            return False
        return self.updater().guard.is_small()

    def _defer_checks(self, grouped: Iterable[Window]) -> Iterable[Window]:
        deferred = DeferredSteps(
            compute=self._unchecked_step,
            record=self._record_batch,
            history_rows=lambda: batch_rows(self.methods.history()),
            progress=self.progress,
            keeps_outputs=self.plan.collects_outputs(self.training),
        )
        if not self.training:
            deferred.validate(grouped)
            return []
        return deferred.train(
            grouped,
            save=self._savepoint,
            zero_grad=self.methods.zero_grad,
            device=self.plan.step.device,
        )

    def _unchecked_step(self, window: Window, batch: object) -> Step:
        self._begin_batch(batch)
        with self._stepping(window):
            return self._measured_step(batch)

    def _savepoint(self) -> Savepoint:
        guard = self.updater().guard
        totals: dict[Hashable, torch.Tensor] = {
            id(total): total for total in self.model.metric_totals()
        }
        return Savepoint(lambda: {**guard.buffers(), **guard.trained(), **totals}, guard.optimizers)

    # The history

    def _record_batch(self, row: int, batch: object, step: Step, loss: float) -> None:
        """Record a batch in its row of the history, and show it to the callbacks."""
        size = n_rows(batch)
        self.losses.append(loss)
        self.sizes.append(size)
        if self.progress.bar is not None:
            self.progress.bar.tick(loss)

        history = self.methods.history()
        figures = self._figures(loss, size)
        if history_class(history) is History:
            batch_rows(history)[row].update(figures)
        else:
            for name, value in figures.items():
                history.record_batch(name, value)
        if self.notifies_batch_end:
            # Scoring callbacks pair the output with the labels of the batch that they are given.
            rows = rows_of_output(batch)
            self.methods.notify("on_batch_end", batch=rows, training=self.training, **step)
        else:
            share_rng_lock()
            self.progress.stopping = self.model.wants_stop()

    def _record_chunk(self, losses: list[float], size: int) -> None:
        self.losses += losses
        self.sizes += [size] * len(losses)
        batch_rows(self.methods.history()).extend(self._figures(loss, size) for loss in losses)
        if self.training:
            self.progress.n_updates += len(losses)

    def _figures(self, loss: float, size: int) -> Params:
        return {self.prefix + "_loss": loss, self.prefix + "_batch_size": size}

    def mean_loss(self) -> Params:
        """Return the mean over the rows so far under "loss", or nothing if there were none."""
        if not any(self.sizes):
            return {}
        total = sum(loss * size for loss, size in zip(self.losses, self.sizes, strict=True))
        return {"loss": total / sum(self.sizes)}

    # Checks of a training pass

    def _training_step(self, window: Window, batch: object) -> Step:
        """Make a step. If it is refused, that happens here, so that the guard undoes it."""
        step = self.step_fn(batch)
        has_bypassed_updater = not window.losses and self.owner is not StepOwner.MODEL
        if has_bypassed_updater:
            self._check_user_update()
        return step

    def _check_user_update(self) -> None:
        refused = list(self.plan.update_settings)
        if self.plan.is_distributed:
            refused.append("several processes")
        if refused:
            raise ValueError(
                f"{self.plan.net_name}.train_step steps the optimizers itself, so it cannot be "
                f"combined with {' or with '.join(refused)}. Override train_step_single instead, "
                "or call super().train_step."
            )

    def _check_losses(self) -> None:
        if not self.losses:
            raise ValueError(
                f"The training data gave no batches in epoch {len(self.methods.history())}. Check "
                "that the dataset can be iterated again, and that drop_last leaves a full batch."
            )
        if not any(map(math.isfinite, self.losses)):
            raise self.updater().divergence("No batch had a finite training loss")
