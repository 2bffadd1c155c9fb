"""Device, precision and loss scaling of one fit."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from accelerate.utils import FullyShardedDataParallelPlugin, parse_flag_from_env
from torch.amp import GradScaler

from ._accumulation import Window
from ._finite import StepGuard
from ._parallel.group import Group
from ._parallel.shards import Buffers
from ._random import OwnStream

HALF_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16}
#: What a step method returns: "loss", "y_pred", and whatever else callbacks are to get.
Step = dict[str, Any]


def accelerator_defaults(accelerator: Any) -> dict[str, Any]:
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


def check_accelerator(accelerator: Any, device: torch.device) -> None:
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
    if config is not None and config.total_size > max(
        config.dp_replicate_size, config.dp_shard_size
    ):
        raise NotImplementedError(
            "The accelerator's parallelism_config is not supported beyond one data-parallel axis. "
            "Give a Keras net a keras.distribution.ModelParallel as its distribution."
        )
    if accelerator is not None and not accelerator.gradient_state.sync_with_dataloader:
        raise ValueError(
            "sync_with_dataloader=False is not supported: an accumulation window always ends "
            "with its epoch. Remove it from the accelerator's GradientAccumulationPlugin."
        )


def fsdp_plugin(accelerator: Any) -> Any:
    """Return the FSDP settings of an accelerator or a launcher; None if they ask for no FSDP."""
    if accelerator is not None and accelerator.distributed_type.value == "FSDP":
        plugin = accelerator.state.fsdp_plugin
    elif parse_flag_from_env("ACCELERATE_USE_FSDP"):  # All that accelerate keeps of it on a CPU.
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


def check_precision(precision: Any) -> str:
    if not isinstance(precision, str) or precision not in ("no", *HALF_DTYPES):
        raise ValueError(
            f"mixed_precision must be None, 'no', 'bf16' or 'fp16', got {precision!r}."
        )
    return precision


def make_scaler(device: torch.device, state: dict[str, Any]) -> GradScaler:
    scaler = GradScaler(device.type)
    scaler.load_state_dict(state)
    return scaler


@dataclass
class Runtime:
    """The settings of a running fit or prediction, and where its loop stands."""

    device: torch.device
    precision: str = "no"
    accumulation: int = 1
    accelerator: Any = None
    autocast_options: dict[str, Any] = field(default_factory=dict)
    scaler: GradScaler | None = None
    foreign_backward: bool = False

    #: All that the fit was given, and how many epochs it was asked for.
    data: Any = None
    epochs: int = 0
    #: How many of them an earlier run of the same fit has already done.
    resumed_epochs: int = 0
    #: From a seed to the training and the validation dataset, where the net makes those itself.
    split: Callable[[int], tuple[Any, Any]] | None = None

    #: With several processes: who they are, and what this one keeps for its share of each batch.
    group: Group | None = None
    own_stream: OwnStream | None = None
    buffers: Buffers | None = None
    joins_outputs: bool = True
    #: Whether the weights are sharded, so that every process must take part in every step.
    sharded: bool = False
    #: The sums of all processes' metrics, as of the last batch.
    totals: list[torch.Tensor] | None = None

    #: The window of the step that is running, and the guard of this epoch's training steps.
    window: Window | None = None
    guard: StepGuard | None = None
    #: Whether the last training batch ended in an update: not in mid-window, not on overflow.
    updated: bool = True
    n_updates: int = 0
    stopping: bool = False
    interrupt: KeyboardInterrupt | None = None

    def autocast(self, **options: Any) -> AbstractContextManager[Any]:
        if self.precision == "no":
            return nullcontext()
        accelerator = self.accelerator
        # accelerate leaves native_amp off for fp16 on the CPU, where it would do nothing.
        native = accelerator is not None and accelerator.native_amp
        if native and accelerator.mixed_precision == self.precision and not options:
            return accelerator.autocast()
        dtype = HALF_DTYPES[self.precision]
        return torch.autocast(self.device.type, dtype, **{**self.autocast_options, **options})

    def no_autocast(self) -> AbstractContextManager[Any]:
        if torch.is_autocast_enabled(self.device.type):
            return torch.autocast(self.device.type, enabled=False)
        return nullcontext()

    def scale(self, loss: torch.Tensor) -> torch.Tensor:
        return loss if self.scaler is None else self.scaler.scale(loss)

    def backward(self, loss: torch.Tensor) -> None:
        """Add the gradient of `loss`, times the loss scale, to the parameters."""
        accelerator = self.accelerator
        with self.no_autocast():
            if accelerator is None or accelerator.scaler is not None:
                self.scale(loss).backward()
            else:
                # accelerate divides by its own step count; our losses are already weighted.
                accelerator.backward(self.scale(loss) * accelerator.gradient_accumulation_steps)
