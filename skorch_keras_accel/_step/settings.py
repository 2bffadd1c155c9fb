"""Settles a net's parameters against its accelerator's, and refuses what it cannot honour."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils import FullyShardedDataParallelPlugin, parse_flag_from_env
from torch.amp import GradScaler

from .._compat.accelerate import default_device
from .._utils.checks import check_count
from .._utils.seeding import CPU, Stream, draw_seed, seeded
from .._utils.types import Params
from .adapter import ModelAdapter, needs_closure
from .precision import HALF_DTYPES, Precision, make_scaler


class Settings:
    """A parameter of the net wins. Where it is None, the accelerator decides."""

    def __init__(self, adapter: ModelAdapter) -> None:
        self.adapter, self.net, self.state = adapter, adapter.net, adapter.state

    def defaults(self) -> Params:
        """Return the accelerator's settings. In a worker they are those of the calling process."""
        if self.net.accelerator is None or self.state.relay is not None:
            return self.state.accelerator_defaults
        return accelerator_defaults(self.net.accelerator)

    def device(self) -> torch.device:
        net = self.net
        chosen = self.adapter.scoped_device() if net.device is None else net.device
        if chosen is not None:
            device = torch.device(chosen)
        elif net.accelerator is not None:
            device = net.accelerator.device
        else:
            device = CPU if self.state.accelerator_defaults.get("force_cpu") else default_device()
        return CPU if device.type == "cpu" else device  # Keras cannot build on "cpu:0".

    def check_for_training(self) -> None:
        accelerator, device = self.net.accelerator, self.net.device
        check_accelerator(accelerator, self.device())
        if device is not None and getattr(accelerator, "device_placement", False):
            raise ValueError(
                "When device placement is performed by the accelerator, set device=None, or "
                f"create the Accelerator with device_placement=False (got device={device!r})."
            )

    def place(self, move: Callable[[torch.device], None] | None = None) -> torch.device:
        """Move the net to its device, unless it is there, and return that."""
        net, device = self.net, self.device()
        by_hand = net.accelerator is not None and not net.accelerator.device_placement
        if device != self.state.placed_on and not (by_hand and net.device is None):
            (move or self.adapter.move_to)(device)
            self.state.placed_on = device
        return device

    def accumulation(self) -> int:
        steps = self._chosen("gradient_accumulation_steps", 1)
        return check_count("gradient_accumulation_steps", steps, 1)

    def precision_name(self) -> str:
        name = self._chosen("mixed_precision", "no")
        if not isinstance(name, str) or name not in ("no", *HALF_DTYPES):
            raise ValueError(f"mixed_precision must be None, 'no', 'bf16' or 'fp16', got {name!r}.")
        return name

    def precision(self, training: bool) -> Precision:
        """Return the precision for a fit, with a scaler if it needs one, or for a prediction."""
        net, name, device, scaler = self.net, self.precision_name(), self.device(), None
        if not training and net.unwrap_after_train:
            return Precision(device, accelerator=net.accelerator)
        if training and (initial := self.initial_scaler()):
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


def accelerator_defaults(accelerator: Accelerator) -> Params:
    """Return, as plain data, what a net takes from its accelerator."""
    precision = str(accelerator.mixed_precision)
    scalers = {}
    if accelerator.scaler_handler is not None:
        scalers["fp16"] = GradScaler("cpu", **accelerator.scaler_handler.to_kwargs()).state_dict()
    if accelerator.scaler is not None:
        scalers[precision] = accelerator.scaler.state_dict()
    handler = accelerator.autocast_handler
    return {
        "mixed_precision": precision,
        "gradient_accumulation_steps": accelerator.gradient_accumulation_steps,
        "scalers": scalers,
        "autocast": {} if handler is None else handler.to_kwargs(),
        "force_cpu": accelerator.device.type == "cpu" and torch.accelerator.is_available(),
    }


def check_accelerator(accelerator: Accelerator | None, device: torch.device) -> None:
    """Refuse the accelerator settings that a net cannot honour."""
    # Without an accelerator, the launcher's variables are all that tells.
    modes = [m for m in ("DEEPSPEED", "MEGATRON_LM") if parse_flag_from_env(f"ACCELERATE_USE_{m}")]
    modes += [] if accelerator is None else [accelerator.distributed_type.value]
    modes += ["XLA"] if device.type == "xla" else []
    for mode in modes:
        if mode not in ("NO", "FSDP") and not mode.startswith("MULTI_"):
            raise NotImplementedError(
                f"accelerate is set to its {mode} mode, which nets do not support. Create the "
                "accelerator, or launch the script, without it. To shard a Keras model, use "
                "distribution='fsdp'."
            )
    config = getattr(accelerator, "parallelism_config", None)
    if config and config.total_size > max(config.dp_replicate_size, config.dp_shard_size):
        raise NotImplementedError(
            "The accelerator's parallelism_config is not supported beyond one data-parallel axis. "
            "Give a Keras net a keras.distribution.ModelParallel as its distribution."
        )
    if accelerator is not None and not accelerator.gradient_state.sync_with_dataloader:
        raise ValueError(
            "sync_with_dataloader=False is not supported: an accumulation window always ends "
            "with its epoch. Remove it from the accelerator's GradientAccumulationPlugin."
        )


def fsdp_plugin(accelerator: Accelerator | None) -> FullyShardedDataParallelPlugin | None:
    """Return the FSDP settings of an accelerator or a launcher; None if they ask for no FSDP."""
    if accelerator is not None and accelerator.distributed_type.value == "FSDP":
        plugin = accelerator.state.fsdp_plugin
    elif parse_flag_from_env("ACCELERATE_USE_FSDP"):  # On a CPU, accelerate keeps only this flag.
        plugin = FullyShardedDataParallelPlugin(int(os.environ.get("FSDP_VERSION", 2)))
    else:
        return None
    unsupported = {
        "fsdp_version=1": plugin.fsdp_version != 2,
        "cpu_offload": hasattr(plugin.cpu_offload, "pin_memory"),
        "activation_checkpointing": plugin.activation_checkpointing,
        "ignored_modules": plugin.ignored_modules,
    }
    for name in (name for name, applies in unsupported.items() if applies):
        raise NotImplementedError(
            f"An FSDP plugin with {name} is not supported. Use fsdp_version=2, without that."
        )
    return plugin
