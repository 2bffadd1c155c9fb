"""Estimates the memory and the work of a recorded step, which decide whether a stack pays."""

import math
import operator
from typing import Any

from torch import fx

MATRIX_PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "product"}
#: The position of the kernel among the arguments of each convolution operator.
KERNEL_POSITIONS = {"convolution": 1, "convolution_backward": 2}
#: This many multiply-adds take about as long as writing one value.
MULTIPLY_ADDS_PER_VALUE = 32
#: Operators that loop over the first axis of their first argument, for all nets at once. oneDNN's
#: LSTM is not among them, because `vmap` calls it net by net.
LOOPS = {"gru", "gru_backward"}
#: One round of such a loop counts as this many simple operators.
OPERATORS_PER_ROUND = 8


def total_bytes(graph: fx.Graph) -> int:
    """Return the size of all tensors in a graph."""
    layouts = [node.meta["layout"] for node in graph.nodes if "layout" in node.meta]
    return sum(layout.shape.numel() * layout.dtype.itemsize for layout in layouts)


def average_work(graph: fx.Graph) -> float:
    """Estimate what an average operator of a graph costs, in values written."""
    operators = [node for node in graph.nodes if node.op == "call_function"]
    total_work = sum(_work(node) for node in operators)
    return total_work / sum(_n_simple_operators(node) for node in operators)


def _work(node: Any) -> float:
    """Estimate what an operator costs, in values written."""
    if node.target is operator.getitem or getattr(node.target, "is_view", False):
        return 0

    # An operator with several results has no layout. The nodes that pick its results have theirs.
    results = [node] if "layout" in node.meta else node.users
    n_values = sum(_shape(result).numel() for result in results if "layout" in result.meta)
    return n_values * (1 + _multiply_adds(node) / MULTIPLY_ADDS_PER_VALUE)


def _multiply_adds(node: Any) -> int:
    """Return the multiply-adds behind each value of a product or a convolution, else 0."""
    name = _operator_name(node)
    if name in MATRIX_PRODUCTS:
        right_factor = node.args[-1]
        return _shape(right_factor)[-2]
    if name in KERNEL_POSITIONS:
        kernel = node.args[KERNEL_POSITIONS[name]]
        return math.prod(_shape(kernel)[1:])
    return 0


def _n_simple_operators(node: Any) -> int:
    """Estimate how many simple operators an operator stands for."""
    if _operator_name(node) in LOOPS:
        n_rounds = _shape(node.args[0])[0]
        return OPERATORS_PER_ROUND * n_rounds
    return 1


def _operator_name(node: fx.Node) -> str:
    """Return a name such as "mm" for a torch operator, and "" for a Python function."""
    packet = getattr(node.target, "overloadpacket", None)
    return getattr(packet, "__name__", "")


def _shape(node: fx.Node) -> Any:
    return node.meta["layout"].shape
