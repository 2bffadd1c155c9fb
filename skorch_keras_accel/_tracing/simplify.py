"""Removes work from a recorded graph, without changing a bit of its results."""

from collections.abc import Container

import torch
from torch import fx

from .recording import Recording, aten

#: Operators that return their input as it is when shape, strides and type stay the same.
VIEWS = {
    aten.detach,
    aten.alias,
    aten.view,
    aten._unsafe_view,
    aten.expand,
    aten.slice,
    aten.permute,
}
RESHAPES = {aten.view.default, aten._unsafe_view.default}


def simplify(recording: Recording) -> dict[fx.Node, torch.Tensor]:
    """Simplify a recording's graph in place. Return its captured tensors and its new constants."""
    captured = recording.captured | fold_constants(recording)
    _remove_aliases(recording.graph)
    prune(recording.graph, optional=captured)
    _merge_sums_with_views(recording.graph)
    return captured


def prune(graph: fx.Graph, optional: Container[fx.Node]) -> None:
    """Remove the operators, and the `optional` arguments, that nothing depends on."""
    for node in reversed(graph.nodes):
        is_removable = node.op == "call_function" or node in optional
        if is_removable and not node.users and not node.meta.get("has_effect"):
            graph.erase_node(node)


def fold_constants(recording: Recording) -> dict[fx.Node, torch.Tensor]:
    """Replace results that are the same on every step by new arguments, and return their values.

    A result that is later changed in place, or returned to the caller, must still be computed anew.
    """
    values = {}
    for node, value in recording.constants.items():
        memory = node.meta["memory"]
        if node.op == "call_function" and not (memory.written or memory.returned):
            argument = recording.graph.placeholder("constant")
            argument.meta = node.meta
            node.replace_all_uses_with(argument)
            values[argument] = value.detach()
    return values


def _remove_aliases(graph: fx.Graph) -> None:
    """Skip the views that change nothing, and collapse each chain of reshapes into one."""
    for node in graph.nodes:
        is_view = getattr(node.target, "overloadpacket", None) in VIEWS
        if not is_view or node.meta["memory"].written:
            continue

        source = node.args[0]
        while node.target in RESHAPES and source.target in RESHAPES:
            source = source.args[0]
            node.update_arg(0, source)
        if node.meta["layout"] == source.meta["layout"]:
            node.replace_all_uses_with(source)


def _merge_sums_with_views(graph: fx.Graph) -> None:
    """Turn `sum(keepdim=True)` over the leading axes, and a view that drops them, into one sum.

    The gradient of every bias has this pattern.
    """
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        # The operator's arguments are the tensor, the axes and `keepdim`.
        keeps_axes = node.args[2:] == (True,)
        if not keeps_axes or len(node.users) != 1:
            continue
        (user,) = node.users
        axes = list(node.args[1] or ())
        sums_leading_axes = bool(axes) and axes == list(range(len(axes)))
        if not sums_leading_axes or user.target not in RESHAPES:
            continue

        shape_without_axes = node.meta["layout"].shape[len(axes) :]
        if user.meta["layout"].shape == shape_without_axes:
            node.update_arg(2, False)
            node.meta = user.meta
            user.replace_all_uses_with(node)
            graph.erase_node(user)
