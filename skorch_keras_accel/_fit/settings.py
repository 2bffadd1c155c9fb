"""`Settings`: settles a net's parameters against its accelerator's, or its launcher's."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass

import numpy as np
import torch
from accelerate import Accelerator
from skorch.utils import params_for

from .._compat.accelerate import default_device, launched_processes
from .._utils.checks import check_count
from .._utils.devices import CPU, resolved
from .._utils.seeding import Stream, draw_seed, seeded
from .._utils.types import Device, Params
from . import search_workers
from .accelerator_settings import (
    accelerator_defaults,
    check_accelerator,
    launcher_defaults,
    prepared_mode,
)
from .model import FittedModel
from .precision import Precision


@dataclass(slots=True)
class Settings:
    """The parameters of a net for which the accelerator has a say, as the user has given them.

    The methods return what is in force: a parameter of the net wins, and where it is None, the
    accelerator decides. Fits and predictions both ask here.

    Attributes
    ----------
    in_worker
        Whether the net is the copy in a worker of `num_processes`.
    """

    model: FittedModel
    accelerator: Accelerator | None
    given_device: Device | None
    mixed_precision: str | None
    gradient_accumulation_steps: int | None
    num_processes: int | None
    random_state: object
    unwrap_after_train: bool
    in_worker: bool

    def defaults(self) -> Params:
        """Return the accelerator's settings. In a worker they are those of the calling process."""
        if self.in_worker:
            return self.model.accelerator_defaults
        if self.accelerator is None:
            return self.model.accelerator_defaults | launcher_defaults()
        return accelerator_defaults(self.accelerator)

    def check_for_training(self) -> None:
        """Refuse an accelerator whose settings a fit cannot honour."""
        check_accelerator(self.accelerator)
        if self.given_device is not None and getattr(self.accelerator, "device_placement", False):
            raise ValueError(
                "When device placement is performed by the accelerator, set device=None, or create "
                f"the Accelerator with device_placement=False (got device={self.given_device!r})."
            )

    def prepared_mode(self) -> str | None:
        """Name the mode of accelerate for which the model must go through `prepare`, if any."""
        precision = self.precision_name()
        mode = prepared_mode(self.accelerator, self._wanted_device(), precision)
        if mode == "MEGATRON_LM":
            raise NotImplementedError(
                "accelerate is set to its MEGATRON_LM mode, which needs a training loop of its "
                "own. Create the accelerator, or launch the script, without it."
            )

        is_alone = (self.num_processes or launched_processes()) == 1
        if mode == "FSDP" and (self.model.can_shard or is_alone):
            return "FP8" if precision == "fp8" else None
        return mode

    def accumulation(self) -> int:
        steps = self.gradient_accumulation_steps
        if steps is None:
            steps = self.defaults().get("gradient_accumulation_steps", 1)
        return check_count("gradient_accumulation_steps", steps, 1)

    def compile_options(self, params: Params) -> Params | None:
        """Return the arguments for `torch.compile`, or None if nothing asks for compiling."""
        of_accelerator = self.defaults().get("compile")
        if of_accelerator is None and not params["compile"]:
            return None
        return (of_accelerator or {}) | params_for("compile", params)

    # Device

    def device(self) -> torch.device:
        """Return where the net's own model is. Under XLA, only a prepared copy leaves the CPU."""
        device = self._wanted_device()
        return CPU if device.type == "xla" else device

    def _wanted_device(self) -> torch.device:
        device = self._named_device()
        if search_workers.is_worker():
            search_workers.select_gpu(device, self.model)
        return resolved(device)

    def _named_device(self) -> Device:
        """Return the device as the user or the environment names it, perhaps without an index."""
        chosen = self.chosen_device()
        if chosen is not None:
            return chosen
        if self.model.accelerator_defaults.get("force_cpu"):
            return CPU
        return self.model.default_device() or default_device()

    def chosen_device(self) -> Device | None:
        """Return the device that the user has asked this net to use, if any."""
        if self.given_device is not None:
            return self.given_device
        scoped = self.model.scoped_device()
        if scoped is not None or self.accelerator is None:
            return scoped
        if self.accelerator.device_placement:
            return self.accelerator.device
        return self.model.own_device() or self.accelerator.device

    def place(self, move: Callable[[torch.device], None] | None = None) -> None:
        """Move the model to its device, unless it is there. `move` replaces the model's method."""
        device = self.device()
        if device != self.model.placed_on and not self._is_placed_by_hand():
            move = move or self.model.move_to
            move(device)
            self.model.placed_on = device

    def _is_placed_by_hand(self) -> bool:
        if self.accelerator is None or self.accelerator.device_placement:
            return False
        return self.given_device is None and self.model.can_be_placed_by_hand

    # Precision

    def precision_name(self) -> str:
        name = self.mixed_precision
        if name is None:
            name = self.defaults().get("mixed_precision", "no")
            if name == "fp8":  # Only an accelerator can set fp8 up.
                return "fp8"
        if not isinstance(name, str) or name not in ("no", "bf16", "fp16"):
            raise ValueError(f"mixed_precision must be None, 'no', 'bf16' or 'fp16', got {name!r}.")
        return str(name)

    def precision(self, training: bool) -> Precision:
        """Return the precision of a fit or of a prediction, without a loss scaler."""
        name = self.precision_name()
        if not training and self.unwrap_after_train:
            return Precision(self.device(), accelerator=self.accelerator)
        autocast_options = self.defaults().get("autocast", {})
        return Precision(self.device(), name, self.accelerator, autocast_options)

    def for_prediction(self) -> Precision:
        """Move the model to its device, and return the precision that it predicts in."""
        self.place()
        return self.precision(training=False)

    def initial_scaler(self) -> Params:
        accelerator_scalers = self.defaults().get("scalers", {})
        return self.model.initial_scaler(self.precision_name(), accelerator_scalers)

    # Seed

    def seed(self) -> int:
        is_number = isinstance(self.random_state, int | np.integer)
        if is_number or self.model.seed is None:
            return draw_seed(self.random_state)
        return self.model.seed

    @contextmanager
    def building(self) -> Iterator[None]:
        """Seed the weights of the modules that are built in this block, if the net has a seed."""
        if search_workers.is_worker():
            # A constructor may create tensors on "cuda", which must already be this worker's GPU.
            search_workers.select_gpu(self._named_device(), self.model)

        has_seed = self.random_state is not None
        seeding = seeded(self.seed(), Stream.WEIGHTS) if has_seed else nullcontext()
        with seeding, self.model.building():
            yield
