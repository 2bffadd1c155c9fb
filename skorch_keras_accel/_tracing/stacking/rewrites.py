"""Changes to the graph of one net's step, after which `torch.vmap` can run it for many nets.

Each function changes its graph in place.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from ..graph import new_argument
from ..recording import aten
from ..simplify import RESHAPES

#: Draws one random tensor from torch's global generator.
NoiseSampler = Callable[[], torch.Tensor]

#: Random operators that take a shape.
RANDOM_FACTORIES = {aten.rand.default, aten.randn.default}
#: Random operators that take a tensor, and use only its shape.
RANDOM_LIKES = {aten.rand_like.default, aten.randn_like.default}
#: Random operators that overwrite a tensor.
RANDOM_FILLS = {aten.bernoulli_.float, aten.uniform_.default, aten.normal_.default}

ARITHMETIC = (aten.add, aten.sub, aten.mul, aten.div, aten.add_, aten.sub_, aten.mul_, aten.div_)
#: For each arithmetic operator that may be given a number, the overload that takes a tensor.
TENSOR_OVERLOADS = {
    **{packet.Scalar: packet.Tensor for packet in ARITHMETIC},
    **{packet.Tensor: packet.Tensor for packet in ARITHMETIC},
}


#: The operators of a softmax over a matrix's rows, and how many matrices each takes.
SOFTMAX_OPERATORS = {
    aten._softmax.default: 1,
    aten._log_softmax.default: 1,
    aten._softmax_backward_data.default: 2,
    aten._log_softmax_backward_data.default: 2,
}
#: A row with fewer values than this does not fill one SIMD vector.
FEWEST_COLUMNS = 16


def forget_layouts(graph: fx.Graph) -> None:
    """Remove a graph's assumptions about memory layout, because `vmap` changes the layout."""
    for node in graph.nodes:
        if node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
            node.update_kwarg("memory_format", torch.contiguous_format)
        if node.target in RESHAPES and not node.meta["memory"].written:
            node.target = aten.reshape.default


def spell_out_dropout(graph: fx.Graph) -> None:
    """Rewrite a GPU's fused dropout as a random mask and products, as the CPU computes it."""
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout_backward.default):
        gradient, mask, scale = node.args
        _replace_by_masking(graph, node, x=gradient, mask=mask, scale=scale)

    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, rate, training = node.args
        if training is False or not 0 < rate < 1:
            continue

        with graph.inserting_after(node):
            mask = graph.call_function(_dropout_mask, (x, rate))
        mask.meta = {"layout": x.meta["layout"]._replace(dtype=torch.bool)}

        # The operator returns `(output, mask)`, and each of its users picks one of the two.
        for getitem in list(node.users):
            if getitem.args[1] == 0:
                _replace_by_masking(graph, getitem, x=x, mask=mask, scale=1 / (1 - rate))
            else:
                getitem.replace_all_uses_with(mask)
        node.meta = {}  # The node no longer counts as having an effect, so it can be pruned.


def _replace_by_masking(
    graph: fx.Graph, node: fx.Node, *, x: fx.Node, mask: fx.Node, scale: float
) -> None:
    """Make the users of `node` use `x * mask * scale` instead."""
    with graph.inserting_after(node):
        masked = graph.call_function(aten.mul.Tensor, (x, mask))
    with graph.inserting_after(masked):
        scaled = graph.call_function(aten.mul.Tensor, (masked, scale))
    masked.meta = node.meta
    scaled.meta = node.meta
    node.replace_all_uses_with(scaled)


def _dropout_mask(like: torch.Tensor, rate: float) -> torch.Tensor:
    _, mask = torch.native_dropout(like, rate, train=True)
    return mask


def transpose_narrow_matrices(graph: fx.Graph) -> None:
    """Compute narrow matrices, such as the scores of ten classes, as their transposes.

    A CPU kernel is vectorized along the rows, so it takes several times as long on short ones.
    """
    for node in graph.nodes:
        if not _is_narrow_matrix(node):
            continue
        if node.target is aten.mm.default:
            node.target = _product_as_transpose
        elif node.target in SOFTMAX_OPERATORS:
            n_matrices = SOFTMAX_OPERATORS[node.target]
            axis, option = node.args[n_matrices:]
            if axis in (1, -1):
                node.args = (node.target, list(node.args[:n_matrices]), option)
                node.target = _softmax_as_transpose


def _is_narrow_matrix(node: fx.Node) -> bool:
    layout = node.meta.get("layout")
    if layout is None or len(layout.shape) != 2 or "memory" not in node.meta:
        return False
    n_rows, n_columns = layout.shape
    # A tensor that is written to may also be viewed in ways that depend on its strides.
    return n_columns < FEWEST_COLUMNS <= n_rows and not node.meta["memory"].written


def _product_as_transpose(left: torch.Tensor, right: torch.Tensor) -> torch.Tensor:
    return torch.mm(right.t(), left.t()).t()


def _softmax_as_transpose(operator: Any, matrices: list[torch.Tensor], option: object) -> Any:
    return operator(*[matrix.t() for matrix in matrices], 0, option).t()


def lift_numbers(graph: fx.Graph, device: torch.device) -> list[torch.Tensor]:
    """Turn Python floats in arithmetic into arguments of the graph, and return their values.

    Nets that differ in such a number, a dropout rate for example, can then share a stack.
    """
    numbers = []
    for node in graph.nodes:
        if not _has_liftable_number(node):
            continue
        dtype = torch.promote_types(node.meta["layout"].dtype, torch.float32)
        numbers.append(torch.tensor(node.args[1], dtype=dtype, device=device))
        node.target = TENSOR_OVERLOADS[node.target]
        node.update_arg(1, new_argument(graph, "number"))
    return numbers


def _has_liftable_number(node: fx.Node) -> bool:
    """Tell whether a node is arithmetic with a float that a scalar tensor can stand in for."""
    if node.target not in TENSOR_OVERLOADS:
        return False
    operand, number = node.args[:2]
    if not isinstance(operand, fx.Node) or type(number) is not float:
        return False

    # Beside an integer tensor or a scalar, a tensor could give another dtype than the float does.
    result = node.meta["layout"]
    keeps_dtype = result.dtype.is_floating_point and result.dtype == operand.meta["layout"].dtype
    return keeps_dtype and len(result.shape) > 0


def lift_draws(graph: fx.Graph, device: torch.device) -> list[NoiseSampler]:
    """Turn random draws into arguments of the graph, and return a function that makes each.

    Each net can then draw from its own random stream, as it would alone.
    """
    draws = []
    for node in list(graph.nodes):
        draw = _as_draw(node, device)
        if draw is not None:
            draws.append(draw)
            node.replace_all_uses_with(new_argument(graph, "noise", node))
            graph.erase_node(node)
    return draws


def _as_draw(node: Any, device: torch.device) -> NoiseSampler | None:
    """Return a function that makes a node's random draw, if that depends on a shape alone."""
    if node.kwargs.get("generator") is not None:
        return None
    if node.target in RANDOM_FACTORIES:
        return partial(node.target, *node.args, **node.kwargs)
    if not (node.target in RANDOM_LIKES or node.target is _dropout_mask or _fills_blank(node)):
        return None

    random_operator = node.target
    like, *args = node.args
    kwargs = node.kwargs
    layout = like.meta["layout"]

    def draw() -> torch.Tensor:
        blank = torch.empty_strided(layout.shape, layout.strides, dtype=layout.dtype, device=device)
        return random_operator(blank, *args, **kwargs)

    return draw


def _fills_blank(node: Any) -> bool:
    """Tell whether a node draws into an empty tensor that nothing else uses."""
    if node.target not in RANDOM_FILLS:
        return False
    filled = node.args[0]
    return filled.target is aten.empty_like.default and len(filled.users) == 1
