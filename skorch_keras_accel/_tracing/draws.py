"""Notices when a step rewinds torch's generator to draw the same numbers again.

A layer with gradient checkpointing does that in its second run. No operator shows the rewinding, so
a replay of both draws would get two different results.
"""

from collections.abc import Hashable
from typing import Any, NamedTuple

import torch
from torch import fx

from .._compat.torch import tree_leaves, without_modes
from .._utils.devices import CPU
from .._utils.seeding import torch_state


class Draw(NamedTuple):
    """A recorded draw: the description of the call, and the node of each tensor that it gave."""

    call: Hashable
    results: list[fx.Node]


def generator_state(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable | None:
    """Return the state of the global generator that a random operator uses, if it uses one."""
    leaves = tree_leaves([args, kwargs])
    if any(isinstance(leaf, torch.Generator) for leaf in leaves):
        return None

    device = kwargs.get("device")
    if device is None:
        tensors = [leaf for leaf in leaves if isinstance(leaf, torch.Tensor)]
        device = tensors[0].device if tensors else CPU
    if device.type == "meta":
        return None

    with without_modes():
        return device.type, torch_state(device).numpy().tobytes()


def describe_call(op: object, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Hashable:
    """Describe a call of a random operator by all but the values of its tensors."""
    leaves = tree_leaves([args, kwargs])
    described = [leaf.shape if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    return op, repr(described)
