"""Where and how a net computes: device, precision, loss scaling and seed."""

import functools
import inspect
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from accelerate.utils import convert_to_fp32
from skorch.utils import to_tensor
from torch.amp import GradScaler

from .._checks import check_count
from .._compat.accelerate import default_device
from .._parallel.group import find_group
from .._random import CPU, Stream, draw_seed, seed_all, seeded, without_draw
from .._runtime import (
    Runtime,
    accelerator_defaults,
    check_accelerator,
    check_precision,
    make_scaler,
)

# A mixin has no base of its own, but type checkers must know that it will meet a net.
if TYPE_CHECKING:
    from skorch import NeuralNet as NetBase
else:
    NetBase = object


def needs_closure(optimizer: Any) -> bool:
    return _requires_closure(type(optimizer).step)


@functools.lru_cache(64)
def _requires_closure(step: Any) -> bool:
    closure = inspect.signature(step).parameters.get("closure")
    return closure is not None and closure.default is closure.empty


class Settings(NetBase):
    """Settles the net's parameters against its accelerator's."""

    accelerator: Any
    device: Any
    num_processes: int | None
    scaler_: GradScaler | None = None
    #: The runtime of the fit in progress.
    _runtime: Runtime | None = None
    _placed_on: torch.device | None = None
    _drawn_seed: int | None = None
    #: The accelerator's settings, in a net that has left its accelerator behind in a pickle.
    _inherited: dict[str, Any] = {}  # noqa: RUF012

    def infer(self, x: Any, **fit_params: Any) -> Any:
        """Run the module on one batch, on its device and in its precision."""
        runtime = self._current_runtime()
        with runtime.autocast():
            y_pred = super().infer(to_tensor(x, self._placed_on), **fit_params)
        return y_pred if runtime.precision == "no" else convert_to_fp32(y_pred)

    def get_loss(self, y_pred: Any, y_true: Any, *args: Any, **kwargs: Any) -> torch.Tensor:
        """Return the loss of one batch."""
        return super().get_loss(y_pred, to_tensor(y_true, self._placed_on), *args, **kwargs)

    def _current_runtime(self) -> Runtime:
        if self._runtime is not None:
            return self._runtime
        runtime = self._resolve_runtime(training=False)
        if self.unwrap_after_train:
            runtime.precision = "no"
        return runtime

    def _defaults(self) -> dict[str, Any]:
        return (
            self._inherited if self.accelerator is None else accelerator_defaults(self.accelerator)
        )

    def _resolve_runtime(self, training: bool = True) -> Runtime:
        """Settle the net's settings against the accelerator's, and move it to its device."""
        group = None
        if training:
            self._check_placement()
            group = find_group(self.accelerator, self.num_processes)
        defaults = self._defaults()
        precision, steps = self.mixed_precision, self.gradient_accumulation_steps
        if precision is None:
            precision = defaults.get("mixed_precision", "no")
        if steps is None:
            steps = defaults.get("gradient_accumulation_steps", 1)
        return Runtime(
            precision=check_precision(precision),
            accumulation=check_count("gradient_accumulation_steps", steps, 1),
            device=self._place(),
            accelerator=self.accelerator,
            autocast_options=defaults.get("autocast", {}),
            group=group,
        )

    def _place(self) -> torch.device:
        """Move the net to its device, unless it is there, and return that."""
        device = self._resolve_device()
        by_hand = self.accelerator is not None and not self.accelerator.device_placement
        if device != self._placed_on and not (by_hand and self.device is None):
            self._move_to(device)
            self._placed_on = device
        return device

    def _check_placement(self) -> None:
        check_accelerator(self.accelerator, self._resolve_device())
        if self.device is not None and getattr(self.accelerator, "device_placement", False):
            raise ValueError(
                "When device placement is performed by the accelerator, set device=None, or "
                f"create the Accelerator with device_placement=False (got device={self.device!r})."
            )

    def _resolve_device(self) -> torch.device:
        if self.device is not None:
            return torch.device(self.device)
        if self.accelerator is not None:
            return self.accelerator.device
        if self._inherited.get("force_cpu"):
            return CPU
        return default_device()

    def _torch_modules(self) -> list[torch.nn.Module]:
        parts = (getattr(self, name + "_", None) for name in self._modules + self._criteria)
        return [part for part in parts if isinstance(part, torch.nn.Module)]

    def _all_optimizers(self) -> list[Any]:
        return [getattr(self, name + "_", None) for name in self._optimizers]

    def _move_to(self, device: torch.device) -> None:
        for module in self._torch_modules():
            module.to(device)
        for optimizer in self._all_optimizers():
            if isinstance(optimizer, torch.optim.Optimizer) and optimizer.state:
                optimizer.load_state_dict(optimizer.state_dict())  # Follows the parameters.

    def _scaler_settings(self, precision: str) -> dict[str, Any]:
        """Return the state that a new GradScaler starts from; empty for no scaler."""
        fallback = GradScaler("cpu").state_dict() if precision == "fp16" else {}
        return self._defaults().get("scalers", {}).get(precision, fallback)

    def _resolve_scaler(self, runtime: Runtime) -> GradScaler | None:
        if not (settings := self._scaler_settings(runtime.precision)):
            return None
        for optimizer in self._all_optimizers():
            if needs_closure(optimizer):
                raise ValueError(
                    f"{type(optimizer).__name__} needs a closure, which a GradScaler does not "
                    "support. Use mixed_precision='no' or 'bf16', or another optimizer."
                )
        state = settings if self.scaler_ is None else self.scaler_.state_dict()
        return make_scaler(runtime.device, state)

    def _seed(self) -> int:
        if isinstance(self.random_state, int | np.integer) or self._drawn_seed is None:
            return draw_seed(self.random_state)
        return self._drawn_seed

    def _quiet_loader(self, loader: Any, training: bool | None) -> Any:
        in_group = self._runtime is not None and self._runtime.group is not None
        return loader if training else without_draw(loader, in_group)

    def _seeded_weights(self) -> AbstractContextManager[Any]:
        return nullcontext() if self.random_state is None else seeded(self._seed(), Stream.WEIGHTS)

    def _seed_epoch(self, epoch: int, device: torch.device) -> None:
        seed_all(self._seed(), Stream.EPOCH, epoch, device=device)
