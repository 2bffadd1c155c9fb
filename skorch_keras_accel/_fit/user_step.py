"""Lets a user's `train_step_single` be written as if there were no accumulation and no scaler."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from .._compat.accelerate import accelerator_in_backward
from .._compat.torch import foreach_mul_
from .._utils.tensors import local_part
from .accumulation import GradientSync, Window
from .model import FittedModel
from .precision import Precision


@contextmanager
def user_step(window: Window, precision: Precision, model: FittedModel) -> Iterator[None]:
    """Span the user's method. It sees true gradients after a backward pass, and may clip them."""
    strategy_sync = window.sync
    is_whole_loss = window.share == 1 and strategy_sync is None
    is_plain_precision = precision.name == "no" and precision.scaler is None
    if is_whole_loss and is_plain_precision and precision.accelerator is None:
        # A backward pass needs no help, and the mode would slow down each torch call in the method.
        with precision.safe_losses():
            yield
        return

    backward = _WeightedBackward(model, precision, window.share, strategy_sync or GradientSync())
    window.sync = backward
    try:
        with precision.autocast(), precision.safe_losses(), backward:
            backward.unscale()
            yield
        backward.rescale()
    finally:
        window.sync = strategy_sync


class _WeightedBackward(torch.overrides.TorchFunctionMode, GradientSync):
    """Gives each backward pass its share and its loss scale, and lets the strategy take part.

    The user's method may call ours through `super()`, which reaches `backward` with a weighted
    loss. Or it calls `loss.backward()` or `accelerator.backward(loss)`, which this mode intercepts.
    """

    def __init__(
        self, model: FittedModel, precision: Precision, share: float, sync: GradientSync
    ) -> None:
        super().__init__()
        self.model = model
        self.precision = precision
        self.share = share
        self.sync = sync
        #: Whether the backward pass that is running has got its share already.
        self.is_weighted = False
        #: What `rescale` multiplies by. It is NaN after an overflow, which clipping would hide.
        self.factor: torch.Tensor | None = None

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func is not torch.Tensor.backward or self.is_weighted:
            return func(*args, **kwargs)

        def run(loss: torch.Tensor) -> None:
            with self.precision.no_autocast():
                func(self.precision.scale(loss), *args[1:], **kwargs)

        weighted_loss = args[0] * self.share
        accelerator = accelerator_in_backward()
        if accelerator is None:
            return self.backward(weighted_loss, run)
        # `accelerator.backward` has divided the loss, which the share must replace.
        if self.sync.loss_factor is not None:  # The strategy would only call it again.
            return run(weighted_loss * self.sync.loss_factor)
        return self.backward(weighted_loss * accelerator.gradient_accumulation_steps, run)

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> None:
        self.rescale()
        self.is_weighted = True
        try:
            self.sync.backward(loss, run)
        finally:
            self.is_weighted = False
        self.unscale()

    def unscale(self) -> None:
        """Divide the gradients by the loss scale, for the user's code to see."""
        if self.precision.scaler is None:
            return
        scale = self.precision.scale(torch.ones((), device=self.precision.device))
        self.factor = scale
        for gradient in self._gradients():
            self.factor = torch.where(gradient.isfinite().all(), self.factor, math.nan)
            gradient.div_(scale)

    def rescale(self) -> None:
        """Undo `unscale`, since the scaler expects scaled gradients."""
        if self.factor is None:
            return
        gradients = self._gradients()
        if gradients:
            foreach_mul_(gradients, self.factor)

    def _gradients(self) -> list[torch.Tensor]:
        gradients = []
        for param in self.model.optimized():
            if param.grad is None:
                continue
            if param.grad.is_sparse:
                param.grad = param.grad.coalesce()  # So that its values can be changed in place.
            gradients.append(local_part(param.grad))
        return gradients
