"""Lets a user's `train_step_single` be written as if there were no accumulation and no scaler."""

import math
import traceback
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from accelerate import Accelerator

from .._compat.torch import foreach_mul_
from .accumulation import GradientSync, Window
from .adapter import ModelAdapter
from .finite import local_part
from .setup import FitSetup


@contextmanager
def user_step(setup: FitSetup[ModelAdapter], window: Window) -> Iterator[None]:
    """Span the user's method. It sees true gradients after a backward pass, and may clip them."""
    precision, outer = setup.precision, window.sync
    window.sync = backward = _WeightedBackward(setup, window.share, outer or GradientSync())
    try:
        with precision.autocast(), precision.safe_losses(), backward:
            backward.unscale()
            yield
        backward.rescale()
    finally:
        window.sync = outer


class _WeightedBackward(torch.overrides.TorchFunctionMode, GradientSync):
    """Gives each backward pass its share and loss scale, and the strategy its say.

    A method calls ours through `super()`, or `loss.backward()`, or `accelerator.backward(loss)`.
    The last divides the loss, and only the call stack tells it from the second.
    """

    def __init__(self, setup: FitSetup[ModelAdapter], share: float, sync: GradientSync) -> None:
        super().__init__()
        self.adapter, self.precision, self.share = setup.adapter, setup.precision, share
        self.sync, self.is_weighted = sync, False
        #: What `rescale` multiplies by. It is NaN after an overflow, which clipping would hide.
        self.factor: torch.Tensor | None = None

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is not torch.Tensor.backward or self.is_weighted:
            return func(*args, **kwargs or {})

        def run(loss: torch.Tensor) -> None:
            with self.precision.no_autocast():
                func(self.precision.scale(loss), *args[1:], **kwargs or {})

        callers = {frame.f_code: frame for frame, _ in traceback.walk_stack(None)}
        if (frame := callers.get(Accelerator.backward.__code__)) is None:
            return self.backward(args[0] * self.share, run)
        if self.sync.accelerates_by is not None:  # The call is already where it must be.
            return run(args[0] * self.share * self.sync.accelerates_by)
        steps = frame.f_locals["self"].gradient_accumulation_steps
        return self.backward(args[0] * self.share * steps, run)

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> None:
        self.rescale()
        self.is_weighted = True
        try:
            self.sync.backward(loss, run)
        finally:
            self.is_weighted = False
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
