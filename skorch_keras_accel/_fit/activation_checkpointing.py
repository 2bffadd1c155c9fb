"""Decides who honours the `activation_checkpointing` of accelerate's FSDP plugin, or refuses it.

A Keras net checkpoints its own blocks (`_keras/remat.py`). A torch module is left to accelerate.
"""

import torch

from .._compat.accelerate_fsdp import checkpointed_modules
from .accelerator_settings import given_fsdp_plugin
from .settings import Settings

DROPOUT_MODULES = (
    torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.Dropout2d, torch.nn.Dropout3d,
    torch.nn.AlphaDropout, torch.nn.FeatureAlphaDropout,
)  # fmt: skip


def plan_checkpointing(settings: Settings) -> bool:
    """Tell whether the net itself is to checkpoint the blocks of its model."""
    if "activation_checkpointing" not in settings.defaults():
        return False
    if settings.model.can_shard:
        return True

    plugin = given_fsdp_plugin(settings.accelerator)
    if settings.prepared_mode() == "FSDP" and plugin is not None and plugin.fsdp_version == 2:
        for module in settings.model.parts.modules.values():
            _refuse_dropout(checkpointed_modules(plugin, module))
    return False


def _refuse_dropout(blocks: list[torch.nn.Module]) -> None:
    # accelerate does not restore the random generator for the second run of a block.
    for block in blocks:
        if any(_has_dropout(inner) for inner in block.modules()):
            raise ValueError(
                f"The FSDP plugin's activation_checkpointing would give {type(block).__name__} "
                "wrong gradients, since its dropout would draw another mask in the backward pass. "
                "Set the dropout to 0, or remove that option and call torch.utils.checkpoint in "
                "the module, as gradient_checkpointing_enable() of a transformers model does."
            )


def _has_dropout(module: torch.nn.Module) -> bool:
    if isinstance(module, DROPOUT_MODULES):
        return module.p > 0
    # Attention and recurrent modules keep their rate in an attribute.
    rates = [value for name, value in vars(module).items() if "dropout" in name]
    return any(isinstance(rate, float) and rate > 0 for rate in rates)
