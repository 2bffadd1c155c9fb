"""From batches to an update: accumulation, loss scaling, closures, and undoing a bad step."""

import math
from collections.abc import Callable, Sequence
from contextlib import nullcontext, suppress
from functools import partial

import torch
from skorch.utils import TeeGenerator

from .._utils.types import Params, Step
from .accelerator import in_step
from .accumulation import Window
from .adapter import needs_closure
from .context import FitContext
from .user_step import user_step

Closure = Callable[[], torch.Tensor]
#: A step's result, its loss, and why it was undone if it was.
Outcome = tuple[Step, float, str | None]


class _NotFinite(Exception):
    """Leaves an optimizer's `step` before a useless gradient reaches the weights."""


def train_step(fit: FitContext, batch: object, options: Params) -> Step:
    """Add the gradient of one batch, and update the weights if its window ends here."""
    if (window := fit.progress.window) is None:
        return _lone_train_step(fit, batch, options)
    with in_step(fit.net.accelerator, window.at_end, fit.strategy.is_prepared):
        return _step_in_window(fit, window, batch, options)


def _step_in_window(fit: FitContext, window: Window, batch: object, options: Params) -> Step:
    fit.progress.updated, checks = False, fit.progress.checks_steps
    if not window.at_end:
        return _add_gradient(fit, window, batch, options)
    net, adapter, precision = fit.net, fit.adapter, fit.precision
    steps, calls = net.get_train_step_accumulator(), 0

    def show_gradients() -> None:
        named = TeeGenerator(net.get_all_learnable_params())
        net.notify("on_grad_computed", named_parameters=named, batch=batch, training=True)

    def check_update() -> None:
        gradients = (p.grad for p in adapter.optimized() if p.grad is not None)
        if checks and not fit.guard.allows_update(list(gradients)):
            raise _NotFinite

    def closure() -> torch.Tensor:
        nonlocal calls
        if (calls := calls + 1) > 1:
            _restart_window(fit, window, options)
        steps.store_step(_add_gradient(fit, window, batch, options))
        loss = window.loss()
        if checks and calls == 1 and not math.isfinite(loss.item()):
            raise _NotFinite
        show_gradients()
        if calls == 1:
            check_update()
        return loss

    def update(step_fn: Closure | None = None) -> None:
        with suppress(_NotFinite), precision.no_autocast():
            if step_fn is None:
                check_update()
            adapter.step_optimizers(step_fn)
            fit.progress.updated = True

    try:
        if precision.scaler is None:
            update(closure)
        else:  # A scaler takes no closure, and calls `update` only if no gradient has overflowed.
            steps.store_step(_add_gradient(fit, window, batch, options))
            params = [each for each in adapter.optimized() if each.grad is not None]
            precision.scaled_step(params, show_gradients, update)
    finally:
        adapter.zero_grad()
    return steps.get_step()


def guarded_step(fit: FitContext, step_fn: Callable[[], Step], is_ours: bool) -> Outcome:
    """Make a training step, and undo it if it leaves values that are not finite."""
    guard, progress, has_scaler = fit.guard, fit.progress, fit.precision.scaler is not None
    assert progress.window is not None
    progress.updated = True  # A step that the user has written does not say.
    guard.begin_step(will_ask=is_ours)
    try:
        step = step_fn()
        loss = step["loss"].item()
    except Exception as error:
        guard.undo_step()
        if "input should be between 0 and 1" in str(error):  # Torch's kernel for the CPU says so.
            raise fit.divergence("A probability in the loss became NaN or left [0, 1]") from error
        raise
    # A batch with nothing to count, such as only ignored labels, has a mean of 0 / 0.
    diverged = not math.isfinite(loss) and not has_scaler and progress.window.share != 0
    guard.end_step(diverged, was_skipped=has_scaler and not progress.updated)
    symptom = f"The training loss became {loss}" if diverged else guard.symptom
    if symptom is not None:
        progress.updated = False
        if math.isfinite(loss):  # So that a callback such as TerminateOnNaN learns of it.
            loss, step = math.nan, {**step, "loss": step["loss"].detach() * math.nan}
    return step, loss, symptom


def _lone_train_step(fit: FitContext, batch: object, options: Params) -> Step:
    """Make an update on one batch alone, for a caller other than the loop."""
    batch = fit.adapter.as_batch(batch, training=True)
    with fit.lone_step(batch):
        step = guarded_step(fit, partial(train_step, fit, batch, options), is_ours=True)[0]
        if fit.guard.symptom is not None:
            raise fit.divergence(fit.guard.symptom)
    return step


def step_optimizers(optimizers: Sequence[torch.optim.Optimizer], closure: Closure | None) -> None:
    """Step every optimizer on the same gradient, which the first has the closure compute."""
    for position, optimizer in enumerate(optimizers):
        if closure is not None and (position == 0 or needs_closure(optimizer)):
            optimizer.step(closure)  # type: ignore[arg-type]
        else:
            optimizer.step()


def _add_gradient(fit: FitContext, window: Window, batch: object, options: Params) -> Step:
    def on_rows(rows: object) -> Step:
        own_window = fit.progress.window or window  # With several processes, that of these rows.
        is_users = fit.adapter.overridden(["train_step_single"])
        with user_step(fit.setup, own_window) if is_users else nullcontext():
            step = fit.net.train_step_single(rows, **options)
        if fit.strategy.is_distributed:  # Each process measures its own rows.
            fit.engine.after_step(rows, step)
        return step

    step = fit.strategy.compute(on_rows, batch, window.at_end)
    window.losses.append(step["loss"])
    return step


def _restart_window(fit: FitContext, window: Window, options: Params) -> None:
    """Recompute all but the last batch, for an optimizer that calls its closure again."""
    fit.adapter.zero_grad()
    window.losses.clear()
    for position, batch in enumerate(window.batches[:-1]):
        window.position = position
        _add_gradient(fit, window, batch, options)
    window.position = len(window.batches) - 1
