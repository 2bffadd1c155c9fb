"""Finds out which operations made a tensor, by walking back through its autograd graph.

An operation is named like its autograd node, without the suffix: "Mm" for `MmBackward0`.
"""

from collections import deque
from collections.abc import Iterator

import torch
from torch.autograd.graph import Node

#: The products that a last layer computes, before its activation.
PRODUCTS = {"Mm", "Addmm", "Bmm", "Baddbmm", "Mv", "Convolution", "Embedding", "Linear"}
#: Operations that only move values around.
MOVES = {
    *("View", "UnsafeView", "Reshape", "ReshapeAlias", "Squeeze", "Unsqueeze", "Expand", "Alias"),
    *("T", "Transpose", "Permute", "Select", "Slice", "Cat", "Stack", "Clone", "ToCopy"),
}
#: Operations that move, scale or add up values.
LINEAR = MOVES | {"Add", "Sub", "Rsub", "Neg", "Mul", "Div", "Sum", "Mean"}


def last_operations(tensor: torch.Tensor, skipping: set[str]) -> set[str]:
    """Return the last operation on each path to a tensor, other than those in `skipping`."""
    nodes = _ancestors(tensor, through=skipping)
    names = {_name(node) for node in nodes if not _is_weight(node)}
    return names - skipping


def has_operation(tensor: torch.Tensor, name: str) -> bool:
    """Tell whether an operation took part in making a tensor, however early."""
    return any(_name(node) == name for node in _ancestors(tensor))


def weights_behind(tensor: torch.Tensor) -> list[torch.Tensor]:
    """Return the weights that a tensor depends on, nearest first."""
    return [node.variable for node in _ancestors(tensor) if hasattr(node, "variable")]


def all_products_have_weights(tensor: torch.Tensor) -> bool:
    """Tell whether each product, of which a tensor is a linear combination, multiplies a weight."""
    nodes = _ancestors(tensor, through=LINEAR)
    return all(_multiplies_weight(node) for node in nodes if _name(node) in PRODUCTS)


def _multiplies_weight(product: Node) -> bool:
    operands = _parents(product)
    while operands:
        node = operands.pop()
        if _is_weight(node):
            return True
        if _name(node) in LINEAR:
            operands += _parents(node)
    return False


def _ancestors(tensor: torch.Tensor, through: set[str] | None = None) -> Iterator[Node]:
    """Yield the autograd nodes behind a tensor, nearest first.

    If `through` is given, the search does not go past a node with another name.
    """
    queue = deque([tensor.grad_fn])
    seen = set()
    while queue:
        node = queue.popleft()
        if node is None or node in seen:
            continue
        seen.add(node)
        yield node
        if through is None or _name(node) in through:
            queue += _parents(node)


def _parents(node: Node) -> list[Node]:
    return [parent for parent, _ in node.next_functions if parent is not None]


def _name(node: Node) -> str:
    return node.name().partition("Backward")[0]


def _is_weight(node: Node) -> bool:
    # The node that accumulates the gradient of a weight holds that weight as `variable`.
    return hasattr(node, "variable")
