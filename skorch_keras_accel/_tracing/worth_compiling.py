"""Estimates from a recorded graph whether compiling it for a CPU can make it faster.

The compiler saves the calls of operators, and merges elementwise operators into one loop. It gains
nothing on products, convolutions, attention and normalization, for which torch has tuned kernels.
Where those work on large tensors, they take most of a step, and the loops that the compiler writes
around them are slower than torch's.

The estimate counts values and measures no time, so a fit has the same result on every run.
"""

from typing import Any

from torch import fx

from .codegen import NEEDS_GRAD_MODE
from .recording import aten
from .simplify import RESHAPES

#: Torch's tuned kernels. Any operator from outside ATen, such as our GRU, counts as one too.
KERNELS = {
    aten.mm,
    aten.addmm,
    aten.bmm,
    aten.baddbmm,
    aten.convolution,
    aten.convolution_backward,
    aten.native_batch_norm,
    aten.native_batch_norm_backward,
    aten.native_layer_norm,
    aten.native_layer_norm_backward,
    aten._scaled_dot_product_flash_attention_for_cpu,
    aten._scaled_dot_product_flash_attention_for_cpu_backward,
}
#: A tensor with more values than this is large: it does not fit into the cache of one core.
MOST_CACHED_VALUES = 2**18
#: Calling an operator takes about as long as an elementwise operator needs for this many values.
VALUES_PER_CALL = 2**15
#: A kernel's value weighs as much as this many values of the operators that the compiler merges.
KERNEL_WEIGHT = 3


def is_worth_compiling(graph: fx.Graph) -> bool:
    """Tell whether a compiled graph can be expected to be faster than its plain replay."""
    if any(node.meta["device"].type != "cpu" for node in graph.nodes if "device" in node.meta):
        return True
    # An LSTM would split the compiled function, which costs more than the rest of a step gains.
    if any(node.target in NEEDS_GRAD_MODE for node in graph.nodes):
        return False

    mergeable_work = 0
    kernel_work = 0
    for node in filter(_computes_values, graph.nodes):
        mergeable_work += VALUES_PER_CALL
        if _is_kernel(node):
            sizes = _sizes([*node.all_input_nodes, *_results(node)])
            kernel_work += sum(size for size in sizes if size > MOST_CACHED_VALUES)
        else:
            mergeable_work += sum(_sizes(_results(node)))
    return mergeable_work >= KERNEL_WEIGHT * kernel_work


def _computes_values(node: fx.Node) -> bool:
    """Tell whether a node is an operator, and does more than make a view."""
    operator: Any = node.target
    if not hasattr(operator, "overloadpacket"):
        return False
    return not operator.is_view and operator not in RESHAPES


def _is_kernel(node: fx.Node) -> bool:
    operator: Any = node.target
    return operator.namespace != "aten" or operator.overloadpacket in KERNELS


def _results(node: fx.Node) -> list[fx.Node]:
    """Return the nodes of an operator's results. Several results are picked out by its users."""
    return [node] if "layout" in node.meta else list(node.users)


def _sizes(nodes: list[fx.Node]) -> list[int]:
    """Return the number of values of each node that is a tensor."""
    return [node.meta["layout"].shape.numel() for node in nodes if "layout" in node.meta]
