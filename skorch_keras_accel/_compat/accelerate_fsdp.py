"""Private API of accelerate's FSDP2 support."""

import torch
from accelerate.utils import FullyShardedDataParallelPlugin
from accelerate.utils.fsdp_utils import fsdp2_prepare_auto_wrap_policy


def checkpointed_modules(
    plugin: FullyShardedDataParallelPlugin, module: torch.nn.Module
) -> list[torch.nn.Module]:
    """Return the submodules that `prepare` would checkpoint: those that the wrap policy selects."""
    selects = fsdp2_prepare_auto_wrap_policy(plugin, module)
    if selects is None:
        return []
    return [inner for inner in module.modules() if inner is not module and selects(inner)]
