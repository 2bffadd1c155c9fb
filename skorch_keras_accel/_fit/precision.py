"""Autocast and loss scaling."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field, replace
from types import SimpleNamespace
from typing import Any

import torch
from accelerate import Accelerator
from torch.amp import GradScaler

from .._utils.types import Params, Tensors
from .accumulation import Window
from .binary_loss import SafeBinaryLoss

Action = Callable[[], None]
HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}


@dataclass(frozen=True)
class Precision:
    """The numeric precision of one fit or prediction."""

    device: torch.device
    name: str = "no"
    accelerator: Accelerator | None = None
    autocast_options: Params = field(default_factory=dict)
    scaler: GradScaler | None = None

    def with_scaler(self, state: Params) -> "Precision":
        return replace(self, scaler=make_scaler(self.device, state))

    def autocast(self, **options: bool) -> AbstractContextManager[object]:
        if self.name == "no":
            return nullcontext()
        if self.accelerator is not None and not options and self._is_that_of(self.accelerator):
            return self.accelerator.autocast()
        dtype = HALF_DTYPES[self.name]
        return torch.autocast(self.device.type, dtype, **(self.autocast_options | options))

    def _is_that_of(self, accelerator: Accelerator) -> bool:
        """Tell whether an accelerator's own `autocast` gives this precision."""
        has_same_name = accelerator.mixed_precision == self.name
        has_same_device = accelerator.device.type == self.device.type
        # accelerate leaves native_amp off for fp16 on the CPU, where it would do nothing.
        return has_same_name and has_same_device and accelerator.native_amp

    def no_autocast(self) -> AbstractContextManager[object]:
        if torch.is_autocast_enabled(self.device.type):
            return torch.autocast(self.device.type, enabled=False)
        return nullcontext()

    def safe_losses(self) -> AbstractContextManager[object]:
        """Span code that may compute a binary cross-entropy, which a GPU is particular about."""
        is_plain = self.device.type == "cpu" and self.name != "fp16"
        return nullcontext() if is_plain else SafeBinaryLoss()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def backward(self, loss: torch.Tensor, window: Window | None) -> None:
        """Add the gradient of a loss, which is already weighted by its share of the window."""
        if window is None or window.sync is None:
            self._scaled_backward(loss)
        else:
            window.sync.backward(loss, self._scaled_backward)

    def _scaled_backward(self, loss: torch.Tensor) -> None:
        accelerator = self.accelerator
        with self.no_autocast():
            if accelerator is None or accelerator.scaler is not None:
                self.scale(loss).backward()
            else:
                # accelerate divides by its own step count; our losses are already weighted.
                accelerator.backward(self.scale(loss) * accelerator.gradient_accumulation_steps)

    def scaled_step(self, params: Tensors, inspect: Action, update: Action) -> None:
        """Unscale the gradients, call `inspect`, and call `update` unless one has overflowed.

        The scaler sees one stand-in for all optimizers. So shared parameters are unscaled once,
        and an overflow anywhere skips the whole update.
        """
        assert self.scaler is not None
        stand_in: Any = SimpleNamespace(param_groups=[{"params": params}], step=update)
        self.scaler.unscale_(stand_in)
        inspect()
        if params:
            self.scaler.step(stand_in)
            self.scaler.update()


def make_scaler(device: torch.device, state: Params) -> GradScaler:
    scaler = GradScaler(device.type)
    scaler.load_state_dict(state)
    return scaler
