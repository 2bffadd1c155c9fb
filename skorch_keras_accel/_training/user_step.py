"""Lets a user's `train_step_single` be written as if there were no accumulation and no scaler."""

import math
import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator

from .._compat.torch import foreach_mul_
from .._step import FitSetup, ModelAdapter, Precision
from .._step.finite import local_part


@contextmanager
def user_step(setup: FitSetup[ModelAdapter], share: float) -> Iterator[None]:
    """Span the user's method. In it, the gradients are unscaled, so that it may clip them."""
    precision, backward = setup.precision, _WeightedBackward(setup, share)
    with precision.autocast(), precision.safe_losses(), backward:
        backward.unscale()
        yield
    backward.rescale()


class _WeightedBackward(torch.overrides.TorchFunctionMode):
    """Gives each `backward` call its share and loss scale.

    A method calls `loss.backward()`, `accelerator.backward(loss)` or ours through `super()`. Each
    applies different factors, and only the call stack tells which it was.
    """

    def __init__(self, setup: FitSetup[ModelAdapter], share: float) -> None:
        super().__init__()
        self.adapter, self.precision, self.share = setup.adapter, setup.precision, share
        #: What `rescale` multiplies by. It is NaN after an overflow, which clipping would hide.
        self.factor: torch.Tensor | None = None

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.backward:
            return func(*args, **kwargs or {})
        loss = args[0]
        callers = {frame.f_code: frame for frame, _ in traceback.walk_stack(None)}
        if Precision.backward.__code__ not in callers:
            if frame := callers.get(Accelerator.backward.__code__):
                loss = loss * frame.f_locals["self"].gradient_accumulation_steps
            loss = self.precision.scale(loss * self.share)
        with self.precision.no_autocast():
            self.rescale()
            func(loss, *args[1:], **kwargs or {})
            self.unscale()

    def unscale(self) -> None:
        if self.precision.scaler is not None:
            scale = self.precision.scale(torch.ones((), device=self.precision.device))
            self.factor = scale
            for gradient in self._gradients():
                self.factor = torch.where(gradient.isfinite().all(), self.factor, math.nan)
                gradient.div_(scale)

    def rescale(self) -> None:
        if self.factor is not None and (gradients := self._gradients()):
            foreach_mul_(gradients, self.factor)

    def _gradients(self) -> list[torch.Tensor]:
        params = [each for each in self.adapter.optimized() if each.grad is not None]
        for param in params:
            if param.grad is not None and param.grad.is_sparse:
                param.grad = param.grad.coalesce()  # So that its values can be changed in place.
        return [local_part(each.grad) for each in params]
