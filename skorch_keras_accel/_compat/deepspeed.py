"""Private API of DeepSpeed: the float32 "master" weights that its optimizer trains.

In half precision, the module has only rounded copies of the master weights.
`make test-deepspeed` tests this module.
"""

import importlib
from typing import Any

import torch
from torch import Tensor


def master_weight(engine: Any, param: Tensor) -> Any:
    """Return a trained parameter's whole master weight. All processes must call this."""
    if engine.zero_optimization():
        return _utils().safe_get_full_fp32_param(param)
    return _unsharded_master(engine, param)


def set_master_weight(engine: Any, param: Any, value: Tensor) -> None:
    """Replace this process's part of a parameter's master weight, given the whole value."""
    if engine.zero_optimization_stage() == 3:
        # This stage pads each weight to equal shards, which its setter for whole values forgets.
        size = param.ds_tensor.ds_numel
        rank = torch.distributed.get_rank(param.ds_process_group)
        shard = value.flatten()[rank * size : (rank + 1) * size]
        padded = torch.nn.functional.pad(shard, (0, size - len(shard)))
        _utils().safe_set_local_fp32_param(param, padded)
    elif engine.zero_optimization():
        _utils().safe_set_full_fp32_param(param, value)
    else:
        master = _unsharded_master(engine, param)
        if master is not None:
            master.copy_(value)


def master_shards(engine: Any, inner: torch.optim.Optimizer, group_index: int) -> list[Tensor]:
    """Return the tensors in which this process has the master weights of a parameter group."""
    if engine.zero_optimization_stage() < 3:
        return list(inner.param_groups[group_index]["params"])

    zero = engine.optimizer
    shards = enumerate(zero.fp32_partitioned_groups_flat)
    return [shard for index, shard in shards if zero.sub_group_to_group_id[index] == group_index]


def has_shards_in_memory(engine: Any) -> bool:
    """Tell whether one optimizer holds all master weights, and none is swapped out to a disk."""
    zero = engine.optimizer
    is_partly_offloaded = getattr(zero, "partial_offload", 1) != 1 and zero.offload_optimizer
    is_on_disk = getattr(zero, "swap_optimizer", False)
    return not (is_partly_offloaded or is_on_disk)


def is_cpu_adam(optimizer: object) -> bool:
    """Tell whether an optimizer is the one that accelerate substitutes for `offload_optimizer`."""
    return type(optimizer).__name__ == "DeepSpeedCPUAdam"


def _unsharded_master(engine: Any, param: Tensor) -> Tensor | None:
    """Return a view of a master weight under stage 0, which DeepSpeed's own functions miss."""
    optimizer = engine.optimizer
    for group_index, group in enumerate(getattr(optimizer, "fp16_groups", ())):
        offset = 0
        for index, member in enumerate(group):
            if member is param and hasattr(optimizer, "fp32_groups"):
                return optimizer.fp32_groups[group_index][index].detach()
            if member is param:
                flat = optimizer.fp32_groups_flat[group_index].detach()
                return flat[offset : offset + param.numel()].view(param.shape)
            offset += member.numel()
    return None


def _utils() -> Any:
    # DeepSpeed is an optional dependency, so it is imported only when it is needed.
    return importlib.import_module("deepspeed.utils")
