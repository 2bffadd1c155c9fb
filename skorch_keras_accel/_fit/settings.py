"""Settles a net's parameters against its accelerator's, or its launcher's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch

from .._compat.accelerate import default_device, launched_processes
from .._utils.checks import check_count
from .._utils.devices import resolved
from .._utils.seeding import CPU, Stream, draw_seed, seeded
from .._utils.types import Device, Params
from .accelerator_settings import (
    accelerator_defaults,
    check_accelerator,
    launcher_defaults,
    prepared_mode,
)
from .adapter import ModelAdapter, needs_closure
from .precision import Precision, make_scaler


class Settings:
    """A parameter of the net wins. Where it is None, the accelerator decides."""

    def __init__(self, adapter: ModelAdapter) -> None:
        self.adapter, self.net, self.state = adapter, adapter.net, adapter.state

    def defaults(self) -> Params:
        """Return the accelerator's settings. In a worker they are those of the calling process."""
        if self.state.relay is not None:
            return self.state.accelerator_defaults
        if self.net.accelerator is None:
            return self.state.accelerator_defaults | launcher_defaults()
        return accelerator_defaults(self.net.accelerator)

    def device(self) -> torch.device:
        """Return where the net's own model is. Under XLA, only a prepared copy leaves the CPU."""
        return CPU if (device := self._wanted_device()).type == "xla" else device

    def prepared_mode(self) -> str | None:
        """Name the mode of accelerate for which the model must go through `prepare`, if any."""
        net, precision = self.net, self.precision_name()
        mode = prepared_mode(net.accelerator, self._wanted_device(), precision)
        is_alone = (net.num_processes or launched_processes()) == 1
        if mode == "FSDP" and (self.adapter.can_shard or is_alone):
            return "FP8" if precision == "fp8" else None
        if mode == "MEGATRON_LM":
            raise NotImplementedError(
                "accelerate is set to its MEGATRON_LM mode, which needs a training loop of its "
                "own. Create the accelerator, or launch the script, without it."
            )
        return mode

    def _wanted_device(self) -> torch.device:
        if (chosen := self.chosen_device()) is not None:
            return resolved(chosen)
        if self.state.accelerator_defaults.get("force_cpu"):
            return CPU
        return resolved(self.adapter.default_device() or default_device())

    def chosen_device(self) -> Device | None:
        """Return the device that the user has asked this net to use, if any."""
        net, accelerator = self.net, self.net.accelerator
        chosen = self.adapter.scoped_device() if net.device is None else net.device
        if chosen is not None or accelerator is None:
            return chosen
        by_hand = None if accelerator.device_placement else self.adapter.own_device()
        return by_hand or accelerator.device

    def check_for_training(self) -> None:
        accelerator, device = self.net.accelerator, self.net.device
        check_accelerator(accelerator)
        if device is not None and getattr(accelerator, "device_placement", False):
            raise ValueError(
                "When device placement is performed by the accelerator, set device=None, or "
                f"create the Accelerator with device_placement=False (got device={device!r})."
            )

    def place(self, move: Callable[[torch.device], None] | None = None) -> torch.device:
        """Move the net to its device, unless it is there, and return that."""
        net, device = self.net, self.device()
        by_hand = net.accelerator is not None and not net.accelerator.device_placement
        is_left_alone = by_hand and net.device is None and self.adapter.can_be_placed_by_hand
        if device != self.state.placed_on and not is_left_alone:
            (move or self.adapter.move_to)(device)
            self.state.placed_on = device
        return device

    def accumulation(self) -> int:
        steps = self._chosen("gradient_accumulation_steps", 1)
        return check_count("gradient_accumulation_steps", steps, 1)

    def compile_options(self) -> Params | None:
        """Return the arguments for `torch.compile`, or None if nothing asks for compiling."""
        asked = self.defaults().get("compile")
        if asked is None and not self.net.compile:
            return None
        return (asked or {}) | self.net.get_params_for("compile")

    def precision_name(self) -> str:
        name = self._chosen("mixed_precision", "no")
        is_accelerates = name == "fp8" and self.net.mixed_precision is None
        if not is_accelerates and (not isinstance(name, str) or name not in ("no", "bf16", "fp16")):
            raise ValueError(f"mixed_precision must be None, 'no', 'bf16' or 'fp16', got {name!r}.")
        return str(name)

    def precision(self, training: bool) -> Precision:
        """Return the precision for a fit, with a scaler if it needs one, or for a prediction."""
        net, name, device, scaler = self.net, self.precision_name(), self.device(), None
        if not training and net.unwrap_after_train:
            return Precision(device, accelerator=net.accelerator)
        if training and (initial := self.initial_scaler()) and self.prepared_mode() is None:
            for optimizer in filter(needs_closure, self.adapter.optimizers()):
                raise ValueError(
                    f"{type(optimizer).__name__} needs a closure, which a GradScaler does not "
                    "support. Use mixed_precision='no' or 'bf16', or another optimizer."
                )
            state = initial if net.scaler_ is None else net.scaler_.state_dict()
            scaler = make_scaler(device, state)
        return Precision(device, name, net.accelerator, self.defaults().get("autocast", {}), scaler)

    def for_prediction(self) -> Precision:
        """Move the net to its device, and return the precision that it predicts in."""
        self.place()
        return self.precision(training=False)

    def initial_scaler(self) -> Params:
        of_accelerator = self.defaults().get("scalers", {})
        return self.adapter.initial_scaler(self.precision_name(), of_accelerator)

    def seed(self) -> int:
        random_state, drawn = self.net.random_state, self.state.seed
        is_number = isinstance(random_state, int | np.integer)
        return draw_seed(random_state) if is_number or drawn is None else drawn

    @contextmanager
    def building(self) -> Iterator[None]:
        """Seed the weights of the modules that are built in this block, if the net has a seed."""
        has_seed = self.net.random_state is not None
        seeding = seeded(self.seed(), Stream.WEIGHTS) if has_seed else nullcontext()
        with seeding, self.adapter.building():
            yield

    def _chosen(self, name: str, fallback: object) -> object:
        given = getattr(self.net, name)
        return self.defaults().get(name, fallback) if given is None else given
