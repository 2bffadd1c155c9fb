"""Turns the program of one net into a function of many nets at once."""

import copy
import math
import operator
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import fx

from ..._compat.keras import seeded_generator
from ..._utils.types import Params
from ..graph import RESHAPES, Function, Program, as_function, assemble, new_argument, prune
from ..recorder import Args, aten, record

Draw = Callable[[], torch.Tensor]

#: Draws that depend on the shape of a tensor alone. Each net makes them from its own generator.
FILLS = {aten.bernoulli_.float, aten.uniform_.default, aten.normal_.default}
LIKES = {aten.rand_like.default, aten.randn_like.default}
FACTORIES = {aten.rand.default, aten.randn.default}
#: Operators whose number, such as a dropout rate, may as well be a tensor with one for each net.
ARITHMETIC = {
    getattr(getattr(aten, name + suffix), overload): getattr(aten, name + suffix).Tensor
    for name in ("add", "sub", "mul", "div")
    for suffix in ("", "_")
    for overload in ("Tensor", "Scalar")
}
PRODUCTS = {"mm", "bmm", "addmm", "baddbmm", "product"}
#: Operators that loop over the first axis of their first argument for all nets at once, and how
#: many simple operators one round is. oneDNN's LSTM is not among them: `vmap` calls it net by net.
LOOPS, PER_ROUND = {"gru", "gru_backward"}, 8
#: By this many calls, the overhead of `vmap` has cost about as much as recording it will.
CALLS_BEFORE_RECORDING = 40


@dataclass(eq=False)
class Batched:
    """A step as a function of `(*inputs, *variables, *constants, *noise)`, each with a net axis.

    Attributes
    ----------
    key
        Equal for programs that differ only in constants and noise, and so can share a stack.
    draws
        Functions that each draw one of this net's `noise` tensors.
    n_bytes
        The size of all tensors in one net's step.
    work
        The cost of an average operator for one net, as `_work` estimates it.
    fallback_reason
        Why the step cannot run in a stack, if that is known in advance.
    """

    key: Hashable
    function: Function
    constants: list[torch.Tensor]
    draws: list[Draw]
    n_bytes: int
    work: float
    fallback_reason: str | None


_known: WeakKeyDictionary[Program, Batched] = WeakKeyDictionary()


def batched(program: Program, device: torch.device) -> Batched:
    """Return the form of a program that a stack runs."""
    if program in _known:
        return _known[program]
    graph = copy.deepcopy(program.graph)
    _forget_layouts(graph)
    _spell_out_dropout(graph)
    numbers, draws = _lift_numbers(graph, device), _lift_draws(graph, device)
    prune(graph, ())
    numbering = {node: index for index, node in enumerate(graph.nodes)}
    key = []
    for node in graph.nodes:
        target = node.target if node.op == "call_function" else None
        arguments = fx.node.map_arg((node.args, node.kwargs), lambda n: (numbering[n], "node"))
        key.append((target, node.meta.get("layout"), repr(arguments)))
    layouts = [node.meta["layout"] for node in graph.nodes if "layout" in node.meta]
    operators = [node for node in graph.nodes if node.op == "call_function"]
    _known[program] = Batched(
        key=frozenset([(device, *key)]),  # Unlike the long tuple, a frozenset caches its hash.
        function=_Vectorized(as_function(graph)),
        constants=[*program.constants, *numbers],
        draws=draws,
        n_bytes=sum(each.shape.numel() * each.dtype.itemsize for each in layouts),
        work=sum(map(_work, operators)) / sum(map(_count, operators)),
        fallback_reason=next(filter(None, map(_obstacle, operators)), None),
    )
    return _known[program]


def _obstacle(node: fx.Node) -> str | None:
    """Return why an operator cannot run in a stack, or None if it can."""
    if node.target is seeded_generator:
        return "it has a seeded random layer"
    # `as_strided` relies on strides, which are different in a stack.
    return "its step uses as_strided" if "as_strided" in str(node.target) else None


class _Vectorized:
    """Calls `vmap` of a function, or a faster recording of it for a stack size that recurs."""

    def __init__(self, function: Function) -> None:
        self.function = torch.vmap(function)
        self.calls: Counter[int] = Counter()
        self.replays: dict[int, Function] = {}

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        size = len(inputs[0])
        self.calls[size] += 1
        if self.calls[size] != CALLS_BEFORE_RECORDING:
            return self.replays.get(size, self.function)(*inputs)
        outputs, _, recording = record(lambda: (self.function(*inputs), None), inputs, trusted=True)
        if recording.fallback_reason is None:
            self.replays[size] = assemble(recording, None, None)
        return outputs


def _forget_layouts(graph: fx.Graph) -> None:
    """Remove a graph's assumptions about memory layout, because `vmap` changes the layout."""
    for node in graph.nodes:
        if node.kwargs.get("memory_format") in (torch.channels_last, torch.channels_last_3d):
            node.update_kwarg("memory_format", torch.contiguous_format)
        if node.target in RESHAPES and not node.meta["memory"].written:
            node.target = aten.reshape.default


def _spell_out_dropout(graph: fx.Graph) -> None:
    """Rewrite a GPU's fused dropout as a random mask and products, as the CPU computes it."""

    def masked(node: fx.Node, x: fx.Node, mask: fx.Node, scale: float) -> None:
        with graph.inserting_after(node):
            product = graph.call_function(aten.mul.Tensor, (x, mask))
        with graph.inserting_after(product):
            scaled = graph.call_function(aten.mul.Tensor, (product, scale))
        product.meta = scaled.meta = node.meta
        node.replace_all_uses_with(scaled)

    for node in graph.find_nodes(op="call_function", target=aten.native_dropout_backward.default):
        masked(node, *node.args)
    for node in graph.find_nodes(op="call_function", target=aten.native_dropout.default):
        x, rate, training = node.args
        if training is not False and 0 < rate < 1:
            with graph.inserting_after(node):
                mask = graph.call_function(_dropout_mask, (x, rate))
            mask.meta = {"layout": x.meta["layout"]._replace(dtype=torch.bool)}
            for part in list(node.users):
                if part.args[1] == 0:
                    masked(part, x, mask, 1 / (1 - rate))
                else:
                    part.replace_all_uses_with(mask)
            node.meta = {}


def _dropout_mask(like: torch.Tensor, rate: float) -> torch.Tensor:
    return torch.native_dropout(like, rate, True)[1]


def _lift_numbers(graph: fx.Graph, device: torch.device) -> list[torch.Tensor]:
    """Turn Python floats in arithmetic into arguments of the graph, and return their values.

    Nets that differ in such a number, a dropout rate for example, can then share a stack.
    """
    numbers = []
    for node in graph.nodes:
        if node.target in ARITHMETIC and isinstance(node.args[0], fx.Node):
            dtype, number = node.meta["layout"].dtype, node.args[1]
            keeps_type = dtype.is_floating_point and dtype == node.args[0].meta["layout"].dtype
            if type(number) is float and keeps_type and node.meta["layout"].shape:
                wide = torch.promote_types(dtype, torch.float32)
                numbers.append(torch.tensor(number, dtype=wide, device=device))
                node.target = ARITHMETIC[node.target]
                node.update_arg(1, new_argument(graph, "number"))
    return numbers


def _lift_draws(graph: fx.Graph, device: torch.device) -> list[Draw]:
    """Turn random draws into arguments of the graph, and return a function that makes each.

    Each net can then draw from its own random stream, as it would alone.
    """
    draws: list[Draw] = []
    for node in list(graph.nodes):
        fresh = node.target in FILLS and len(node.args[0].users) == 1
        fills_blank = fresh and node.args[0].target is aten.empty_like.default
        if node.kwargs.get("generator") is not None:
            continue
        if node.target in FACTORIES:
            draws.append(partial(node.target, *node.args, **node.kwargs))
        elif fills_blank or node.target in LIKES or node.target is _dropout_mask:
            shape, strides, _, dtype = node.args[0].meta["layout"]
            blank = partial(torch.empty_strided, shape, strides, dtype=dtype, device=device)
            draws.append(partial(_draw, node.target, blank, node.args[1:], node.kwargs))
        else:
            continue
        node.replace_all_uses_with(new_argument(graph, "noise", node))
        graph.erase_node(node)
    return draws


def _draw(op: Callable[..., torch.Tensor], blank: Draw, args: Args, kwargs: Params) -> torch.Tensor:
    return op(blank(), *args, **kwargs)


def _name(node: fx.Node) -> str:
    return getattr(getattr(node.target, "overloadpacket", None), "__name__", "")


def _count(node: Any) -> int:
    """Estimate how many simple operators an operator stands for."""
    return PER_ROUND * node.args[0].meta["layout"].shape[0] if _name(node) in LOOPS else 1


def _work(node: Any) -> float:
    """Estimate what an operator costs, in values written."""
    if node.target is operator.getitem:
        return 0
    results = [node] if "layout" in node.meta else list(node.users)
    size = sum(each.meta["layout"].shape.numel() for each in results if "layout" in each.meta)
    if _name(node) in PRODUCTS:
        return size * (1 + node.args[-1].meta["layout"].shape[-2] / 32)
    if _name(node) in ("convolution", "convolution_backward"):
        kernel = node.args[1 if _name(node) == "convolution" else 2].meta["layout"].shape
        return size * (1 + math.prod(kernel[1:]) / 32)
    return 0 if getattr(node.target, "is_view", False) else size
