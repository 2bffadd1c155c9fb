"""What the recorder produces: an `fx.Graph` of ATen operators, and facts about its tensors.

The `meta` of a node that computes a tensor has these entries:

- "memory": the `Memory` of the tensor's storage, which all views of that storage share.
- "layout" and "device": the tensor's `Layout` and device.

The `meta` of an operator also has these:

- "grad_mode": whether gradients were enabled when the operator ran.
- "has_effect": whether the operator must run even if nothing uses its result.
"""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import fx

aten = torch.ops.aten


class Layout(NamedTuple):
    """How a tensor's values are arranged in its storage."""

    shape: torch.Size
    strides: tuple[int, ...]
    offset: Any
    dtype: torch.dtype


def layout_of(tensor: torch.Tensor) -> Layout:
    return Layout(tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.dtype)


@dataclass(eq=False)
class Memory:
    """What is known about one storage, and so about all tensors that are views of it.

    Attributes
    ----------
    varies
        The values may differ on the next step, as they come from data, variables or random draws.
    external
        The storage existed before the step.
    written
        The step changes the storage in place.
    returned
        The step returns a tensor that uses the storage.
    is_large_fill
        The step fills the storage with one number, and it is too large to be kept as a constant.
    """

    varies: bool
    external: bool = False
    written: bool = False
    returned: bool = False
    is_large_fill: bool = False


@dataclass
class Recording:
    """The operators that one call of a step ran.

    Attributes
    ----------
    graph
        Computes the step's outputs from its inputs and the `captured` tensors.
    captured
        The tensor behind each argument of the graph that is not an input. It either existed before
        the step, as a variable does, or the step made it from Python data.
    constants
        The value of each node whose result is the same on every step, except for large fills.
    fallback_reason
        Why a replay could differ from running the Python, or None if it could not.
    """

    graph: fx.Graph = field(default_factory=fx.Graph)
    captured: dict[fx.Node, torch.Tensor] = field(default_factory=dict)
    constants: dict[fx.Node, torch.Tensor] = field(default_factory=dict)
    fallback_reason: str | None = None

    def variables(self) -> list[torch.Tensor]:
        """Return the tensors, other than the inputs, that existed before the step."""
        return [tensor for node, tensor in self.captured.items() if node not in self.constants]
