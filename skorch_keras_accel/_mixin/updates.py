"""From batches to updates: accumulation, loss scaling and closures."""

import math
import traceback
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from skorch import NeuralNet
from skorch.dataset import unpack_data
from skorch.utils import TeeGenerator
from torch.nn.parameter import is_lazy
from torch.overrides import TorchFunctionMode

from .._accumulation import Window, is_summed, n_rows, torch_divisor
from .._buffers import buffer_holders, buffers_by_place
from .._finite import StepGuard
from .._runtime import Runtime, Step
from .._savepoint import Finder
from .copies import Copies
from .settings import needs_closure


class DivergenceError(ValueError):
    """The loss or the weights are no longer finite."""


class _NotFinite(Exception):
    """Leaves an optimizer's `step` before a useless gradient reaches the weights."""


class Updates(Copies):
    """Accumulation, loss scaling and closures around skorch's step methods."""

    def train_step(self, batch: Any, **fit_params: Any) -> Step:
        """Add the gradient of one batch, and update the weights if its window ends here."""
        runtime = self._current_runtime()
        if (window := runtime.window) is None:
            return self._step_outside_loop(batch, fit_params)
        guard = self._step_guard()
        runtime.updated = False
        if not window.at_end:
            return self._add_gradient(window, batch, fit_params)

        steps = self.get_train_step_accumulator()
        calls = 0
        scaler = runtime.scaler
        # One stand-in for all optimizers: shared parameters are unscaled once, and an overflow
        # anywhere skips the whole update.
        joint: Any = SimpleNamespace()

        def closure() -> torch.Tensor:
            nonlocal calls
            calls += 1
            if calls > 1:
                self._restart_window(window, fit_params)
            steps.store_step(self._add_gradient(window, batch, fit_params))
            loss = window.loss()
            if scaler is not None:
                joint.param_groups = [{"params": self._params_with_gradient()}]
                scaler.unscale_(joint)
            elif calls == 1 and not math.isfinite(loss.item()):
                raise _NotFinite
            named = TeeGenerator(self.get_all_learnable_params())
            self.notify("on_grad_computed", named_parameters=named, batch=batch, training=True)
            if scaler is None and calls == 1 and not is_allowed():
                raise _NotFinite
            return loss

        def is_allowed() -> bool:
            return guard.allows_update(
                [g for each in self._params_with_gradient() if (g := each.grad) is not None]
            )

        def update(step_fn: Callable[[], torch.Tensor] | None) -> None:
            with runtime.no_autocast():
                self._step_optimizer(step_fn)
            runtime.updated = True

        try:
            if scaler is None:
                update(closure)
            else:
                closure()
                if joint.param_groups[0]["params"]:
                    joint.step = lambda: update(None) if is_allowed() else None
                    scaler.step(joint)
                    scaler.update()
        except _NotFinite:
            pass
        finally:
            self._zero_grad_optimizer()
        return steps.get_step()

    def _step_outside_loop(self, batch: Any, fit_params: dict[str, Any]) -> Step:
        """Make an update for a caller other than the epoch's loop, on this batch alone."""
        with self._on_batch(batch) as runtime:
            step_fn = partial(Updates.train_step, self)
            step = self._guarded_step(runtime, step_fn, batch, fit_params, True)[0]
            if runtime.guard is not None and runtime.guard.symptom is not None:
                raise self._divergence(runtime.guard.symptom)
        return step

    @contextmanager
    def _on_batch(self, batch: Any) -> Iterator[Runtime]:
        """Give a step that the epoch's loop has not started a window of its own."""
        outer, runtime = self._runtime, self._current_runtime()
        window, guard = runtime.window, runtime.guard
        self._runtime, runtime.window = runtime, Window([batch])
        try:
            yield runtime
        finally:
            runtime.window, runtime.guard = window, guard
            if outer is None:
                del self._runtime

    def _guarded_step(
        self,
        runtime: Runtime,
        step_fn: Callable[..., Step],
        batch: Any,
        fit_params: dict[str, Any],
        is_ours: bool,
    ) -> tuple[Step, float, str | None]:
        """Make a training step. Return its result, its loss, and why it was undone if it was."""
        assert runtime.window is not None
        guard, runtime.updated = self._step_guard(), True
        guard.begin_step(will_ask=is_ours)
        try:
            step = step_fn(batch, **fit_params)
            loss = step["loss"].item()
        except Exception:
            guard.undo_step()
            raise
        # A batch with nothing to count, such as only ignored labels, has a mean of 0 / 0.
        diverged = not math.isfinite(loss) and runtime.scaler is None and runtime.window.share != 0
        guard.end_step(diverged, was_skipped=runtime.scaler is not None and not runtime.updated)
        symptom = f"The training loss became {loss}" if diverged else guard.symptom
        if symptom is not None:
            runtime.updated = False
            if math.isfinite(loss):  # So that a callback such as TerminateOnNaN learns of it.
                loss, step = math.nan, {**step, "loss": step["loss"].detach() * math.nan}
        return step, loss, symptom

    def _step_guard(self) -> StepGuard:
        runtime = self._current_runtime()
        if runtime.guard is None:
            group = runtime.group if runtime.sharded else None
            runtime.guard = StepGuard(
                self._buffer_finder(),
                self._trained_tensors,
                self._all_optimizers(),
                self._is_constrained(),
                bool if group is None else lambda found: any(group.exchange("an update", found)),
            )
        return runtime.guard

    def _buffer_finder(self) -> Finder:
        """Return a function that finds the tensors which a forward pass may change."""
        return partial(buffers_by_place, buffer_holders(self._torch_modules()))

    def _trained_tensors(self) -> dict[Hashable, torch.Tensor]:
        """Return the tensors that an update changes, beside a torch optimizer's own state."""
        groups = (group for each in self._all_optimizers() for group in each.param_groups)
        params = (param for group in groups for param in group["params"])
        return {id(each): each for each in params if each.requires_grad and not is_lazy(each)}

    def _is_constrained(self) -> bool:
        return False

    def _divergence(self, symptom: str) -> ValueError:
        return DivergenceError(
            f"{symptom} in epoch {len(self.history)}. Likely causes: a learning rate that is too "
            "high, unscaled features or targets, a loss without a derivative at some point, or an "
            "overflow in fp16. Lower lr, scale the data, or clip the gradients."
        )

    def train_step_single(self, batch: Any, **fit_params: Any) -> Step:
        """Compute the loss under autocast, and its gradient."""
        runtime = self._current_runtime()
        inherited = super().train_step_single
        if inherited.__func__ is not NeuralNet.train_step_single:
            with runtime.autocast():
                return inherited(batch, **fit_params)
        self._set_training(True)
        Xi, yi = unpack_data(batch)
        with runtime.autocast():
            y_pred = self.infer(Xi, **fit_params)
            loss = self.get_loss(y_pred, yi, X=Xi, training=True)
        runtime.backward(loss if runtime.window is None else loss * runtime.window.share)
        return {"loss": loss, "y_pred": y_pred}

    def _add_gradient(self, window: Window, batch: Any, fit_params: dict[str, Any]) -> Step:
        runtime = self._current_runtime()
        if runtime.foreign_backward:
            with runtime.autocast(), _WeightedBackward(runtime, window.share):
                step = self.train_step_single(batch, **fit_params)
        else:
            step = self.train_step_single(batch, **fit_params)
        window.losses.append(step["loss"])
        return step

    def _restart_window(self, window: Window, fit_params: dict[str, Any]) -> None:
        """Recompute all but the last batch, for an optimizer that calls its closure again."""
        self._zero_grad_optimizer()
        window.losses.clear()
        for position, batch in enumerate(window.batches[:-1]):
            window.position = position
            self._add_gradient(window, batch, fit_params)
        window.position = len(window.batches) - 1

    def _step_optimizer(self, step_fn: Callable[[], torch.Tensor] | None) -> None:
        """Step every optimizer on the same gradient, as a GradScaler would."""
        first, *others = self._all_optimizers()
        if step_fn is None:
            first.step()
        else:
            first.step(step_fn)
        for optimizer in others:
            if needs_closure(optimizer):
                optimizer.step(step_fn)
            else:
                optimizer.step()

    def _params_with_gradient(self) -> list[torch.Tensor]:
        groups = (group for each in self._all_optimizers() for group in each.param_groups)
        return list({p: None for group in groups for p in group["params"] if p.grad is not None})

    def _loss_divisor(self, batch: Any) -> float | None:
        """Return what the loss of `batch` is divided by, or None if it is a sum."""
        criteria = [getattr(self, name + "_") for name in self._criteria]
        criteria = [getattr(criterion, "_orig_mod", criterion) for criterion in criteria]
        if is_summed(criteria):
            return None
        divisor = torch_divisor(criteria[0], batch[1]) if len(criteria) == 1 else None
        return n_rows(batch) if divisor is None else divisor

    def _has_foreign_backward(self) -> bool:
        """Tell whether a `train_step_single` from outside this package may call `backward`."""
        methods = (vars(cls).get("train_step_single") for cls in type(self).__mro__)
        homes = {method.__module__.partition(".")[0] for method in methods if method}
        return not homes <= {__name__.partition(".")[0], "skorch"}


class _WeightedBackward(TorchFunctionMode):
    """Gives the `backward` call in a user's step method its share and loss scale.

    Such a method calls `loss.backward()`, `accelerator.backward(loss)` or ours through `super()`.
    Each applies different factors, and only the call stack tells which it was.
    """

    def __init__(self, runtime: Runtime, share: float) -> None:
        super().__init__()
        self.runtime, self.share = runtime, share

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.backward:
            return func(*args, **kwargs or {})
        runtime, loss = self.runtime, args[0]
        callers = {frame.f_code: frame for frame, _ in traceback.walk_stack(None)}
        if Runtime.backward.__code__ not in callers:
            if frame := callers.get(Accelerator.backward.__code__):
                accelerator = frame.f_locals["self"]
                loss = loss * accelerator.gradient_accumulation_steps
                if accelerator.scaler is not None:
                    loss = loss / accelerator.scaler.get_scale()
            loss = runtime.scale(loss * self.share)
        with runtime.no_autocast():
            return func(loss, *args[1:], **kwargs or {})
