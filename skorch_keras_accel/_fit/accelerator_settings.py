"""What an accelerator, or the launcher in its absence, asks of a net, and what a net refuses."""

import os
from collections.abc import Iterator

import torch
from accelerate import Accelerator, ParallelismConfig
from accelerate.utils import FullyShardedDataParallelPlugin, TorchDynamoPlugin, parse_flag_from_env
from torch.amp import GradScaler

from .._utils.types import Params

MODES_OF_LAUNCHER = ("DEEPSPEED", "MEGATRON_LM", "FSDP")


def launcher_defaults() -> Params:
    """Return what `accelerate launch` asks for, in the form of `accelerator_defaults`."""
    found: Params = {}
    if (precision := os.getenv("ACCELERATE_MIXED_PRECISION", "no").lower()) != "no":
        found["mixed_precision"] = precision
    if (steps := int(os.getenv("ACCELERATE_GRADIENT_ACCUMULATION_STEPS", "1"))) != 1:
        found["gradient_accumulation_steps"] = steps
    if "ACCELERATE_DYNAMO_BACKEND" in os.environ:
        found |= _compiling(TorchDynamoPlugin())
    return found


def accelerator_defaults(accelerator: Accelerator) -> Params:
    """Return, as plain data, what a net takes from its accelerator."""
    precision = str(accelerator.mixed_precision)
    scalers = {}
    if accelerator.scaler_handler is not None:
        scalers["fp16"] = GradScaler("cpu", **accelerator.scaler_handler.to_kwargs()).state_dict()
    if accelerator.scaler is not None:
        scalers[precision] = accelerator.scaler.state_dict()
    handler, steps = accelerator.autocast_handler, accelerator.gradient_accumulation_steps
    if accelerator.distributed_type == "DEEPSPEED":  # Its configuration wins, as in `prepare`.
        configured = accelerator.deepspeed_plugin.get_value("gradient_accumulation_steps", "auto")
        steps = steps if configured == "auto" else configured
    return {
        "mixed_precision": precision,
        "gradient_accumulation_steps": steps,
        "scalers": scalers,
        "autocast": {} if handler is None else handler.to_kwargs(),
        "force_cpu": accelerator.device.type == "cpu" and torch.accelerator.is_available(),
        "schedules_each_batch": not accelerator.step_scheduler_with_optimizer,
        **_compiling(accelerator.state.dynamo_plugin),
    }


def _compiling(plugin: TorchDynamoPlugin) -> Params:
    """Return the arguments for `torch.compile` under "compile", or nothing if it is not wanted."""
    if (backend := plugin.backend.value.lower()) == "no" or plugin.disable:
        return {}
    options = {"backend": backend, "mode": plugin.mode, "fullgraph": plugin.fullgraph or None}
    options |= {"dynamic": plugin.dynamic, "options": plugin.options}
    chosen = {k: v for k, v in options.items() if v not in (None, "default", "inductor")}
    return {"compile": chosen}


def prepared_mode(
    accelerator: Accelerator | None, device: torch.device, precision: str
) -> str | None:
    """Name the mode that accelerate is set to, unless that is plain training."""
    # The launcher's variables count too, since accelerate drops a mode that it cannot enter.
    modes = [m for m in MODES_OF_LAUNCHER if parse_flag_from_env(f"ACCELERATE_USE_{m}")]
    modes += [] if accelerator is None else [accelerator.distributed_type.value]
    modes += ["XLA"] * (device.type == "xla") + ["FP8"] * (precision == "fp8")
    return next((each for each in modes if each != "NO" and not each.startswith("MULTI_")), None)


def check_accelerator(accelerator: Accelerator | None) -> None:
    """Refuse the accelerator settings that a net cannot honour."""
    config = _parallelism(accelerator)
    if config and config.total_size > max(config.dp_replicate_size, config.dp_shard_size):
        raise NotImplementedError(
            "The accelerator's parallelism_config is not supported beyond one data-parallel axis. "
            "Give a Keras net a keras.distribution.ModelParallel as its distribution."
        )
    dynamo = TorchDynamoPlugin() if accelerator is None else accelerator.state.dynamo_plugin
    if _compiling(dynamo) and dynamo.use_regional_compilation:
        raise ValueError(
            "use_regional_compilation is not supported: a net compiles its model as a whole. "
            "Remove it from accelerate's settings."
        )
    for setting, why in _refused_loading(accelerator) if accelerator is not None else ():
        raise ValueError(f"{setting} is not supported: {why}. Remove it from the accelerator.")


def _parallelism(accelerator: Accelerator | None) -> ParallelismConfig | None:
    if accelerator is not None:
        return accelerator.parallelism_config
    return ParallelismConfig() if parse_flag_from_env("ACCELERATE_USE_PARALLELISM_CONFIG") else None


def _refused_loading(accelerator: Accelerator) -> Iterator[tuple[str, str]]:
    """Yield each setting about batches that a net cannot honour, with the reason."""
    config = accelerator.dataloader_config
    if not accelerator.gradient_state.sync_with_dataloader:
        yield "sync_with_dataloader=False", "an accumulation window always ends with its epoch"
    if config.dispatch_batches:
        yield "dispatch_batches=True", "each process reads the data itself"
    if config.data_seed is not None:
        yield "data_seed", "the net's random_state seeds the order of the rows"
    if config.use_stateful_dataloader:
        yield "use_stateful_dataloader=True", "a fit resumes at the start of an epoch"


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
