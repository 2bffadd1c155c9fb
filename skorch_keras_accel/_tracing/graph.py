"""Turns a recording into a fast function."""

import copy
import hashlib
from collections.abc import Callable, Container, Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import compress
from typing import Any, cast

import torch
from torch import fx

from .._compat.torch import GPU_RECURRENT_OPERATORS, below_autograd, set_grad_mode
from .in_place import in_place
from .recorder import Recording, aten

Function = Callable[..., list[torch.Tensor]]
Report = Callable[[int, torch.Tensor], None]

#: Operators that return their input as it is when shape, strides and type stay the same.
VIEWS = {aten.detach, aten.alias, aten.view, aten._unsafe_view, aten.expand, aten.slice}
RESHAPES = {aten.view.default, aten._unsafe_view.default}
#: Operators whose function in `torch` takes the same arguments, at half the cost of a call.
FUNCTIONS = {
    *("add", "sub", "mul", "div", "neg", "pow", "sqrt", "rsqrt", "exp", "log", "clamp"),
    *("eq", "ne", "ge", "gt", "le", "lt", "where", "sum", "mean", "relu", "sigmoid", "tanh"),
    *("_softmax", "_log_softmax", "_softmax_backward_data", "_log_softmax_backward_data"),
    *("mm", "bmm", "addmm", "t", "transpose", "permute", "unsqueeze", "select", "cat", "stack"),
    *("gather", "scatter_add", "squeeze", "var", "clone", "empty_like"),
}
#: The same for methods of a tensor.
METHODS = {
    "add_",
    "sub_",
    "mul_",
    "div_",
    "neg_",
    "relu_",
    "rsqrt_",
    "copy_",
    "bernoulli_",
    "expand",
}
#: Operators known to give other results without grad mode, which is off in compiled code.
NEEDS_GRAD_MODE = {aten.mkldnn_rnn_layer.default}


@dataclass(eq=False)
class Program:
    """A step as a function of `(*inputs, *variables, *constants)`.

    Variables are arguments, so models of the same architecture can share one program.

    Attributes
    ----------
    written
        For each variable, whether the step changes it, as it does batch-norm statistics.
    output_spec
        Plain data that the recorded step returned to describe its outputs.
    """

    graph: fx.Graph
    function: Function
    constants: list[torch.Tensor]
    written: list[bool]
    output_spec: Any
    compile_options: dict[str, Any] | None

    @cached_property
    def reporting(self) -> Function:
        """Like `function`, but its last argument is called with each output's index and value.

        That happens as soon as the step has done with the output, which may then be changed.
        """
        graph = in_place(self.graph)
        report, end = new_argument(graph, "report"), graph.output_node()
        last_user = {
            each.meta.get("memory"): node
            for node in graph.nodes
            if node is not end
            for each in (node, *node.all_input_nodes)
        }
        for index, node in enumerate(cast("list[fx.Node]", end.args[0])):
            last = last_user[node.meta["memory"]]
            with graph.inserting_before(end if last.op == "placeholder" else last.next):
                graph.call_method("__call__", (report, index, node))
        return as_function(graph)


@dataclass(eq=False)
class Replay:
    """A program bound to the variables of one model."""

    program: Program
    variables: list[torch.Tensor]

    def __post_init__(self) -> None:
        written = compress(self.variables, self.program.written)
        self._written_on_device = [each for each in written if not each.is_cpu]

    def positions(self, tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
        """Return where each tensor is among the variables, or -1 if the step does not read it."""
        found = {id(each): index for index, each in enumerate(self.variables)}
        return tuple(found.get(id(each), -1) for each in tensors)

    def shares_memory(self) -> bool:
        """Tell whether two of the variables are views of one storage."""
        storages = {each.untyped_storage().data_ptr() for each in self.variables}
        return len(storages) < len(self.variables)

    def __call__(self, *inputs: torch.Tensor, report: Report | None = None) -> list[torch.Tensor]:
        """Return the outputs. Unless the step is compiled, `report` gets each when it is ready."""
        program = self.program
        no_autograd: Any = below_autograd if program.compile_options is None else torch.no_grad
        if self._written_on_device:  # `FusedUpdate` goes by versions, which a replay would skip.
            torch.autograd.graph.increment_version(self._written_on_device)
        with no_autograd():  # The backward pass is part of the graph.
            if report is not None and program.compile_options is None:
                return program.reporting(*inputs, *self.variables, *program.constants, report)
            return program.function(*inputs, *self.variables, *program.constants)


def signature_of(recording: Recording, positions: Mapping[int, int]) -> bytes:
    """Hash the operators and literals of a step, and its variables by their positions."""
    digest = hashlib.blake2b()
    for node in recording.graph.nodes:
        call = node.target, node.args, node.kwargs, node.meta.get("grad_mode")
        digest.update(repr(call).encode())
    for node, tensor in recording.captured.items():
        if node in recording.constants:
            digest.update(repr((tensor.shape, tensor.dtype)).encode())
            digest.update(tensor.detach().cpu().reshape(-1).view(torch.uint8).numpy().tobytes())
        else:
            digest.update(f"variable {positions[id(tensor)]};".encode())
    return digest.digest()


def assemble(
    recording: Recording, output_spec: object, compile_options: dict[str, Any] | None
) -> Replay:
    """Simplify a recording and turn it into a function of the step's inputs.

    The recording's graph is changed in place, so the recording cannot be used again.
    """
    graph, captured = recording.graph, dict(recording.captured)
    _fold_constants(recording, captured)
    _remove_aliases(graph)
    prune(graph, captured)
    _merge_sums_with_views(graph)

    arguments = graph.find_nodes(op="placeholder")
    inputs = [node for node in arguments if node not in captured]
    variables = [node for node in arguments if node in captured and node.meta["memory"].external]
    constants = [node for node in arguments if node in captured and node not in variables]
    start = next(node for node in graph.nodes if node.op != "placeholder")
    for node in (*inputs, *variables, *constants):
        node.target = node.name
        start.prepend(node)
    function = as_function(in_place(graph) if compile_options is None else graph, compile_options)
    values = [captured[node] for node in constants]
    written = [node.meta["memory"].written for node in variables]
    program = Program(graph, function, values, written, output_spec, compile_options)
    return Replay(program, [captured[node] for node in variables])


def prune(graph: fx.Graph, optional: Container[fx.Node]) -> None:
    """Remove the operators, and the optional arguments, that nothing depends on."""
    for node in reversed(graph.nodes):
        removable = node.op == "call_function" or node in optional
        if removable and not node.users and not node.meta.get("has_effect"):
            graph.erase_node(node)


def new_argument(graph: fx.Graph, name: str, like: fx.Node | None = None) -> fx.Node:
    """Add a last argument to a graph, with the `meta` of `like` if that is given."""
    last = [node for node in graph.nodes if node.op == "placeholder"][-1]
    with graph.inserting_after(last):
        node = graph.placeholder(name)
    node.target, node.meta = node.name, {} if like is None else like.meta
    return node


def as_function(graph: fx.Graph, compile_options: dict[str, Any] | None = None) -> Function:
    """Generate a Python function from a graph, without changing the graph."""
    copied = copy.deepcopy(graph)  # The copies of the nodes share the objects in their `meta`.
    if compile_options is None:
        _call_directly(copied)
        _follow_grad_mode(copied)
        return partial(_keeping_grad_mode, fx.GraphModule(torch.nn.Module(), copied).forward)
    for node in copied.nodes:
        if node.target in NEEDS_GRAD_MODE and node.meta["grad_mode"]:
            node.target, node.args = _in_grad_mode, (node.target, *node.args)
        elif node.target in GPU_RECURRENT_OPERATORS:
            node.args = (node.target, *node.args)
            node.target = _uncompiled
    function = fx.GraphModule(torch.nn.Module(), copied).forward
    compiled = torch.compile(function, **{"dynamic": False, **compile_options})
    return partial(_with_own_results, compiled) if compile_options else compiled


def _with_own_results(function: Function, *args: torch.Tensor) -> list[torch.Tensor]:
    """Copy a function's results, since a mode with CUDA graphs overwrites them on the next call."""
    torch.compiler.cudagraph_mark_step_begin()
    return [each.clone() for each in function(*args)]


def _follow_grad_mode(graph: fx.Graph) -> None:
    """Run each operator in the grad mode that it was recorded in, because some kernels read it."""
    current = None
    for node in graph.nodes:
        if node.op != "placeholder" and (mode := node.meta.get("grad_mode", current)) != current:
            with graph.inserting_before(node):
                graph.call_function(set_grad_mode, (current := mode,))


def _keeping_grad_mode(function: Function, *args: torch.Tensor) -> list[torch.Tensor]:
    """Call a function that switches the grad mode, and restore the caller's mode afterwards."""
    before = torch.is_grad_enabled()
    try:
        return function(*args)
    finally:
        set_grad_mode(before)


@torch.compiler.disable
def _in_grad_mode(op: Callable[..., object], *args: object) -> object:
    with torch.enable_grad(), below_autograd():
        return op(*args)


@torch.compiler.disable
def _uncompiled(op: Callable[..., object], *args: object) -> object:
    return op(*args)


def _fold_constants(recording: Recording, captured: dict[fx.Node, torch.Tensor]) -> None:
    """Replace results that are the same on every step by constants.

    A result that is later changed in place, or returned to the caller, must still be computed anew.
    """
    for node, value in recording.constants.items():
        memory = node.meta["memory"]
        if node.op == "call_function" and not (memory.written or memory.returned):
            constant = recording.graph.placeholder("constant")
            constant.meta, captured[constant] = node.meta, value.detach()
            node.replace_all_uses_with(constant)


def _call_directly(graph: fx.Graph) -> None:
    """Replace ATen operators by the equivalent functions and methods, which are faster to call."""
    for node in graph.nodes:
        is_aten = getattr(node.target, "namespace", None) == "aten"
        name = node.target.overloadpacket.__name__ if is_aten else ""
        # With a number in first place, as in `1 / x`, the function would find no overload.
        if name in FUNCTIONS and isinstance(node.args[0], fx.Node | list):
            node.target = getattr(torch, name)
        elif name in METHODS:
            node.op, node.target = "call_method", name
        elif name == "_to_copy" and node.kwargs.keys() <= {"dtype", "device", "layout"}:
            place = {key: value for key, value in node.kwargs.items() if key != "layout"}
            node.op, node.target, node.kwargs = "call_method", "to", {**place, "copy": True}
        elif node.target is aten.hardtanh.default and len(node.args) == 3:
            node.target = torch.clamp
        elif node.target in RESHAPES:
            node.op, node.target = "call_method", "view"


def _merge_sums_with_views(graph: fx.Graph) -> None:
    """Turn `sum(keepdim=True)` and a view that drops those axes into one sum.

    The gradient of every bias has this pattern.
    """
    for node in graph.find_nodes(op="call_function", target=aten.sum.dim_IntList):
        view, shape = next(iter(node.users)), node.meta["layout"].shape
        if len(node.users) == 1 and view.target in RESHAPES and node.args[2:] == (True,):
            axes = list(node.args[1] or ())
            leading = axes and axes == list(range(len(axes)))
            if leading and view.meta["layout"].shape == shape[len(axes) :]:
                node.update_arg(2, False)
                node.meta = view.meta
                view.replace_all_uses_with(node)
                graph.erase_node(view)


def _remove_aliases(graph: fx.Graph) -> None:
    """Skip the views that change nothing, and collapse each chain of reshapes into one."""
    for node in graph.nodes:
        packet = getattr(node.target, "overloadpacket", None)
        if packet in VIEWS and not node.meta["memory"].written:
            source = node.args[0]
            while node.target in RESHAPES and source.target in RESHAPES:
                node.update_arg(0, source := source.args[0])
            if node.meta["layout"] == source.meta["layout"]:
                node.replace_all_uses_with(source)
