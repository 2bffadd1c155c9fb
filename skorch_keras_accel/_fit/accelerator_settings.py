"""Reads the settings of an `Accelerator`, and refuses those that a net cannot honour.

For a net without an accelerator, the settings come from the environment variables that
`accelerate launch` sets.
"""

import os

import torch
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import (
    DistributedDataParallelKwargs,
    FullyShardedDataParallelPlugin,
    TorchDynamoPlugin,
    parse_flag_from_env,
)
from torch.amp import GradScaler

from .._utils.types import Params

#: The launcher turns each of these modes on with a variable named ACCELERATE_USE_<mode>.
LAUNCHER_MODES = ("DEEPSPEED", "MEGATRON_LM", "FSDP")
#: An option of accelerate's dynamo plugin with one of these values leaves torch's default alone.
COMPILE_DEFAULTS = (None, "default")


def launcher_defaults() -> Params:
    """Return what `accelerate launch` asks for, in the form of `accelerator_defaults`."""
    defaults: Params = {}

    precision = os.getenv("ACCELERATE_MIXED_PRECISION", "no").lower()
    if precision != "no":
        defaults["mixed_precision"] = precision

    steps = int(os.getenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1"))
    if steps != 1:
        defaults["gradient_accumulation_steps"] = steps

    if "ACCELERATE_DYNAMO_BACKEND" in os.environ:
        dynamo = TorchDynamoPlugin()
        if _compiles(dynamo):
            defaults["compile"] = _compile_arguments(dynamo)

    if _asks_for_checkpointing(None):
        defaults["activation_checkpointing"] = True
    return defaults


def accelerator_defaults(accelerator: Accelerator) -> Params:
    """Return, as plain data, what a net takes from its accelerator."""
    autocast = accelerator.autocast_handler
    defaults = {
        "mixed_precision": str(accelerator.mixed_precision),
        "gradient_accumulation_steps": _accumulation_steps(accelerator),
        "scalers": _scaler_states(accelerator),
        "autocast": {} if autocast is None else autocast.to_kwargs(),
        "force_cpu": accelerator.device.type == "cpu" and torch.accelerator.is_available(),
        "schedules_each_batch": not accelerator.step_scheduler_with_optimizer,
    }

    dynamo = accelerator.state.dynamo_plugin
    if _compiles(dynamo):
        defaults["compile"] = _compile_arguments(dynamo)
    if _asks_for_checkpointing(accelerator):
        defaults["activation_checkpointing"] = True
    return defaults


def _accumulation_steps(accelerator: Accelerator) -> int:
    # DeepSpeed's configuration wins over the accelerator's, as it does in `Accelerator.prepare`.
    if accelerator.distributed_type == "DEEPSPEED":
        configured = accelerator.deepspeed_plugin.get_value("gradient_accumulation_steps", "auto")
        if configured != "auto":
            return configured
    return accelerator.gradient_accumulation_steps


def _scaler_states(accelerator: Accelerator) -> dict[str, Params]:
    """Return the state of the `GradScaler` that an accelerator asks for, by precision."""
    states = {}
    if accelerator.scaler_handler is not None:
        scaler = GradScaler("cpu", **accelerator.scaler_handler.to_kwargs())
        states["fp16"] = scaler.state_dict()
    if accelerator.scaler is not None:
        states[str(accelerator.mixed_precision)] = accelerator.scaler.state_dict()
    return states


def _compiles(dynamo: TorchDynamoPlugin) -> bool:
    return dynamo.backend.value.lower() != "no" and not dynamo.disable


def _compile_arguments(dynamo: TorchDynamoPlugin) -> Params:
    """Return the backend for `torch.compile`, and the arguments that differ from its defaults."""
    arguments = {
        "backend": dynamo.backend.value.lower(),
        "mode": dynamo.mode,
        "fullgraph": dynamo.fullgraph or None,
        "dynamic": dynamo.dynamic,
        "options": dynamo.options,
    }
    return {name: value for name, value in arguments.items() if value not in COMPILE_DEFAULTS}


def prepared_mode(
    accelerator: Accelerator | None, device: torch.device, precision: str
) -> str | None:
    """Return the special mode that accelerate is set to, such as "DEEPSPEED" or "FP8".

    Plain training gives None, whether it runs in one process or is data-parallel.
    """
    # The launcher's variables count too, since accelerate drops a mode that it cannot enter.
    launched = [mode for mode in LAUNCHER_MODES if parse_flag_from_env(f"ACCELERATE_USE_{mode}")]
    if launched:
        return launched[0]

    if accelerator is not None:
        mode = accelerator.distributed_type.value
        if mode != "NO" and not mode.startswith("MULTI_"):
            return mode
    if device.type == "xla":
        return "XLA"
    if precision == "fp8":
        return "FP8"
    return None


def check_accelerator(accelerator: Accelerator | None) -> None:
    """Refuse the accelerator settings that a net cannot honour."""
    config = _parallelism_config(accelerator)
    if config and config.total_size > max(config.dp_replicate_size, config.dp_shard_size):
        raise NotImplementedError(
            "The accelerator's parallelism_config is not supported beyond one data-parallel axis. "
            "Give a Keras net a keras.distribution.ModelParallel as its distribution."
        )

    dynamo = TorchDynamoPlugin() if accelerator is None else accelerator.state.dynamo_plugin
    if _compiles(dynamo) and dynamo.use_regional_compilation:
        raise ValueError(
            "use_regional_compilation is not supported: a net compiles its model as a whole. "
            "Remove it from accelerate's settings."
        )

    if accelerator is not None:
        _check_data_loading(accelerator)


def _parallelism_config(accelerator: Accelerator | None) -> ParallelismConfig | None:
    if accelerator is not None:
        return accelerator.parallelism_config
    return ParallelismConfig() if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG") else None


def _check_data_loading(accelerator: Accelerator) -> None:
    config = accelerator.dataloader_config
    if not accelerator.gradient_state.sync_with_dataloader:
        raise _unsupported(
            "sync_with_dataloader=False", reason="an accumulation window always ends with its epoch"
        )
    if config.dispatch_batches:
        raise _unsupported("dispatch_batches=True", reason="each process reads the data itself")
    if config.data_seed is not None:
        raise _unsupported("data_seed", reason="the net's random_state seeds the order of the rows")
    if config.use_stateful_dataloader:
        raise _unsupported(
            "use_stateful_dataloader=True", reason="a fit resumes at the start of an epoch"
        )


def _unsupported(setting: str, *, reason: str) -> ValueError:
    return ValueError(f"{setting} is not supported: {reason}. Remove it from the accelerator.")


def _asks_for_checkpointing(accelerator: Accelerator | None) -> bool:
    """Tell whether the FSDP settings of an accelerator or a launcher checkpoint activations."""
    if accelerator is not None and accelerator.distributed_type.value == "FSDP":
        return bool(accelerator.state.fsdp_plugin.activation_checkpointing)
    flags = ("ACCELERATE_USE_FSDP", "FSDP_ACTIVATION_CHECKPOINTING")
    return all(parse_flag_from_env(flag) for flag in flags)


def given_fsdp_plugin(accelerator: Accelerator | None) -> FullyShardedDataParallelPlugin | None:
    """Return the FSDP settings of an accelerator or a launcher; None if they ask for no FSDP."""
    if accelerator is not None and accelerator.distributed_type.value == "FSDP":
        return accelerator.state.fsdp_plugin
    if parse_flag_from_env("ACCELERATE_USE_FSDP"):  # On a CPU, accelerate keeps only this flag.
        version = int(os.environ.get("FSDP_VERSION", 2))
        return FullyShardedDataParallelPlugin(fsdp_version=version)
    return None


def fsdp_plugin(accelerator: Accelerator | None) -> FullyShardedDataParallelPlugin | None:
    """Return the `given_fsdp_plugin`, or refuse one by which a Keras model cannot be sharded."""
    plugin = given_fsdp_plugin(accelerator)
    if plugin is None:
        return None

    unsupported = {
        "fsdp_version=1": plugin.fsdp_version != 2,
        # Of torch's offload policies, only the one that offloads has `pin_memory`.
        "cpu_offload": hasattr(plugin.cpu_offload, "pin_memory"),
        "activation_checkpointing_offload": getattr(plugin, "activation_checkpointing_offload", 0),
        "ignored_modules": plugin.ignored_modules,
    }
    in_use = [setting for setting, is_set in unsupported.items() if is_set]
    if in_use:
        raise NotImplementedError(
            f"An FSDP plugin with {in_use[0]} is not supported. Use fsdp_version=2, without that."
        )
    return plugin


def ddp_settings(accelerator: Accelerator | None) -> DistributedDataParallelKwargs:
    """Return an accelerator's options for `DistributedDataParallel`, or the default ones."""
    settings = getattr(accelerator, "ddp_handler", None) or DistributedDataParallelKwargs()
    if settings.dim or not settings.broadcast_buffers:
        raise ValueError(
            "DistributedDataParallelKwargs with dim or broadcast_buffers=False is not supported: "
            "rows are the first axis, and all processes keep the same buffers. Remove that option."
        )
    return settings
