"""Lets elementwise operators write their result over an operand that is no longer needed."""

import copy

from torch import fx

from .recorder import Memory, aten

#: Each of these rounds exactly as its in-place form does.
IN_PLACE = {
    **{
        getattr(aten, k).Tensor: getattr(aten, k + "_").Tensor for k in ("add", "sub", "mul", "div")
    },
    **{getattr(aten, k).default: getattr(aten, k + "_").default for k in ("relu", "neg")},
}


def in_place(graph: fx.Graph) -> fx.Graph:
    """Return a copy of a graph that allocates less, and so stays in the processor's cache more."""
    graph = copy.deepcopy(graph)
    arguments = {node.meta["memory"] for node in graph.find_nodes(op="placeholder")}
    last_reader = {memory: node for node in graph.nodes for memory in _read_by(node)}
    for node in graph.nodes:
        if node.target in IN_PLACE and isinstance(first := node.args[0], fx.Node):
            memory = first.meta["memory"]
            is_spare = memory not in arguments and last_reader[memory] is node
            layout = first.meta["layout"]  # A complex tensor may be a lazy conjugate.
            fits = layout == node.meta["layout"] and not layout.dtype.is_complex
            # A GPU's operator may be given a number on the CPU, but cannot write to it.
            fits = fits and first.meta.get("device") == node.meta["device"]
            if is_spare and fits and _read_by(node).count(memory) == 1:
                node.target = IN_PLACE[node.target]
    return graph


def _read_by(node: fx.Node) -> list[Memory | None]:
    return [each.meta.get("memory") for each in node.all_input_nodes]
