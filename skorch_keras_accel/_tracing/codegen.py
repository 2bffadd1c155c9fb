"""Turns a graph of ATen operators into a Python function, plain or compiled."""

import copy
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import fx

from .._compat.torch import GPU_RECURRENT_OPERATORS, below_autograd, set_grad_mode
from .recording import aten
from .simplify import RESHAPES

Function = Callable[..., list[torch.Tensor]]

#: Operators whose function in `torch` takes the same arguments, at half the cost of a call.
FUNCTIONS = {
    "add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "exp", "log", "clamp",
    "eq", "ne", "ge", "gt", "le", "lt", "where", "sum", "mean", "relu", "sigmoid", "tanh",
    "_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data",
    "mm", "bmm", "addmm", "t", "transpose", "permute", "unsqueeze", "select", "cat", "stack",
    "gather", "scatter_add", "squeeze", "var", "clone", "empty_like", "lerp", "native_batch_norm",
}  # fmt: skip
#: Operators whose method on a tensor takes the same arguments, and is also cheaper to call.
METHODS = {
    "add_", "sub_", "mul_", "div_", "neg_", "relu_", "rsqrt_", "copy_", "bernoulli_", "expand",
}  # fmt: skip
#: Operators known to give other results without grad mode, which is off in compiled code.
NEEDS_GRAD_MODE = {aten.mkldnn_rnn_layer.default}


def as_function(graph: fx.Graph, compile_options: dict[str, Any] | None = None) -> Function:
    """Generate a Python function from a graph, without changing the graph.

    Unless `compile_options` is None, the function goes through `torch.compile` with those options.
    """
    graph = copy.deepcopy(graph)  # The copies of the nodes share the objects in their `meta`.
    if compile_options is None:
        return _plain_function(graph)
    return _compiled_function(graph, compile_options)


def as_differentiable_function(graph: fx.Graph) -> Function:
    """Like `as_function`, for a plain function that autograd follows. This changes the graph."""
    for node in graph.nodes:
        if _aten_name(node) in FUNCTIONS:
            _use_torch_function(node)
    return _generate_with_grad_modes(graph)


def is_default_compiler(compile_options: dict[str, Any] | None) -> bool:
    """Tell whether options of `torch.compile` select inductor, and leave it as it is."""
    return compile_options in ({}, {"backend": "inductor"})


def _generate(graph: fx.Graph) -> Function:
    return fx.GraphModule(torch.nn.Module(), graph).forward


# Plain functions


def _plain_function(graph: fx.Graph) -> Function:
    for node in graph.nodes:
        _use_cheaper_call(node)
    return _generate_with_grad_modes(graph)


def _generate_with_grad_modes(graph: fx.Graph) -> Function:
    _insert_grad_mode_switches(graph)
    return partial(_call_and_restore_grad_mode, _generate(graph))


def _use_cheaper_call(node: Any) -> None:
    """Replace an ATen operator by the equivalent function or method, which is faster to call."""
    name = _aten_name(node)
    if name is None:
        return

    if name in FUNCTIONS:
        _use_torch_function(node)
    elif name in METHODS:
        _use_method(node, name)
    elif name == "_to_copy" and node.kwargs.keys() <= {"dtype", "device", "layout"}:
        options = {key: value for key, value in node.kwargs.items() if key != "layout"}
        _use_method(node, "to")
        node.kwargs = {**options, "copy": True}
    elif node.target is aten.hardtanh.default and len(node.args) == 3:
        node.target = torch.clamp
    elif node.target in RESHAPES:
        _use_method(node, "view")


def _aten_name(node: Any) -> str | None:
    """Return the name of the ATen operator that a node calls, such as "add", if it calls one."""
    is_aten = getattr(node.target, "namespace", None) == "aten"
    return node.target.overloadpacket.__name__ if is_aten else None


def _use_torch_function(node: Any) -> None:
    # With a number in first place, as in `1 / x`, the function would find no overload.
    if isinstance(node.args[0], fx.Node | list):
        node.target = getattr(torch, node.target.overloadpacket.__name__)


def _use_method(node: fx.Node, name: str) -> None:
    node.op = "call_method"
    node.target = name


def _insert_grad_mode_switches(graph: fx.Graph) -> None:
    """Run each operator in the grad mode that it was recorded in, because some kernels read it."""
    current_mode = None
    for node in graph.nodes:
        mode = node.meta.get("grad_mode", current_mode)
        if node.op != "placeholder" and mode != current_mode:
            with graph.inserting_before(node):
                graph.call_function(set_grad_mode, (mode,))
            current_mode = mode


def _call_and_restore_grad_mode(function: Function, *args: torch.Tensor) -> list[torch.Tensor]:
    callers_mode = torch.is_grad_enabled()
    try:
        return function(*args)
    finally:
        set_grad_mode(callers_mode)


# Compiled functions


def _compiled_function(graph: fx.Graph, compile_options: dict[str, Any]) -> Function:
    for node in graph.nodes:
        if node.target in NEEDS_GRAD_MODE and node.meta["grad_mode"]:
            _call_through(node, _uncompiled_in_grad_mode)
        elif node.target in GPU_RECURRENT_OPERATORS:
            _call_through(node, _uncompiled)

    options: dict[str, Any] = {"dynamic": False, **compile_options}
    compiled = torch.compile(_generate(graph), **options)
    if is_default_compiler(compile_options):  # It uses no CUDA graphs.
        return compiled
    return partial(_call_and_copy_results, compiled)


def _call_through(node: fx.Node, wrapper: Callable[..., object]) -> None:
    """Change a node from `op(*args)` to `wrapper(op, *args)`."""
    op: Any = node.target
    node.args = (op, *node.args)
    node.target = wrapper


@torch.compiler.disable
def _uncompiled(op: Callable[..., object], *args: object) -> object:
    return op(*args)


@torch.compiler.disable
def _uncompiled_in_grad_mode(op: Callable[..., object], *args: object) -> object:
    with torch.enable_grad(), below_autograd():
        return op(*args)


def _call_and_copy_results(function: Function, *args: torch.Tensor) -> list[torch.Tensor]:
    """Copy a function's results, since a mode with CUDA graphs overwrites them on the next call."""
    torch.compiler.cudagraph_mark_step_begin()
    return [result.clone() for result in function(*args)]
