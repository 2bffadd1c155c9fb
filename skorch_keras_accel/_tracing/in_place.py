"""Lets elementwise operators write their result over an operand that is no longer needed."""

import copy

from torch import fx

from .recording import Memory, aten

#: The operators that round exactly as their in-place forms do.
IN_PLACE_FORMS = {
    aten.add.Tensor: aten.add_.Tensor,
    aten.sub.Tensor: aten.sub_.Tensor,
    aten.mul.Tensor: aten.mul_.Tensor,
    aten.div.Tensor: aten.div_.Tensor,
    aten.relu.default: aten.relu_.default,
    aten.neg.default: aten.neg_.default,
}


def with_in_place_operators(graph: fx.Graph) -> fx.Graph:
    """Return a copy of a graph that allocates less, and so stays in the processor's cache more."""
    graph = copy.deepcopy(graph)
    argument_memories = {node.meta["memory"] for node in graph.find_nodes(op="placeholder")}

    last_reader = {}
    for node in graph.nodes:
        for memory in _memories_read_by(node):
            last_reader[memory] = node

    for node in graph.nodes:
        if node.target not in IN_PLACE_FORMS or not isinstance(node.args[0], fx.Node):
            continue
        operand = node.args[0]
        memory = operand.meta["memory"]
        is_needed_later = memory in argument_memories or last_reader[memory] is not node
        # In `x + x.T`, writing to the first operand would change the second.
        is_read_twice = _memories_read_by(node).count(memory) > 1
        if not is_needed_later and not is_read_twice and _result_fits(node, operand=operand):
            node.target = IN_PLACE_FORMS[node.target]
    return graph


def _result_fits(node: fx.Node, *, operand: fx.Node) -> bool:
    """Tell whether an operator's result can be stored in the tensor of its operand."""
    layout = operand.meta["layout"]
    if layout.dtype.is_complex:  # A complex tensor may be a lazy conjugate.
        return False
    # A GPU's operator may be given a number on the CPU, but cannot write to that number.
    return layout == node.meta["layout"] and operand.meta.get("device") == node.meta["device"]


def _memories_read_by(node: fx.Node) -> list[Memory | None]:
    return [source.meta.get("memory") for source in node.all_input_nodes]
