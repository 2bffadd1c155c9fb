"""From batches to updates: accumulation, loss scaling and closures."""

import math
import traceback
from collections.abc import Callable
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from skorch import NeuralNet
from skorch.dataset import unpack_data
from skorch.utils import TeeGenerator
from torch.overrides import TorchFunctionMode

from .._accumulation import Window, is_summed, n_rows, torch_divisor
from .._runtime import Runtime, Step
from .copies import Copies
from .settings import needs_closure


class _NotFinite(Exception):
    """Leaves an optimizer's `step` before a useless gradient reaches the weights."""


class Updates(Copies):
    """Accumulation, loss scaling and closures around skorch's step methods."""

    def train_step(self, batch: Any, **fit_params: Any) -> Step:
        """Add the gradient of one batch, and update the weights if its window ends here."""
        runtime = self._current_runtime()
        window = runtime.window or Window([batch])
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
            return loss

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
                    joint.step = lambda: update(None)
                    scaler.step(joint)
                    scaler.update()
        except _NotFinite:
            pass
        finally:
            self._zero_grad_optimizer()
        return steps.get_step()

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
