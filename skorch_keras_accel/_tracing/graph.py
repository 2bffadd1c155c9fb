"""The replayable form of a recording.

`assemble` turns a `Recording` into a `Program`, which models of one architecture can share. A
`Replay` is a program together with the variables of one model.
"""

import hashlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, cast

import torch
from torch import fx

from .._compat.torch import below_autograd, memory_id
from .codegen import Function, as_function
from .in_place import with_in_place_operators
from .recording import Recording
from .simplify import simplify
from .worth_compiling import is_worth_compiling

#: A function that is called with the index and the value of each output of a step.
Report = Callable[[int, torch.Tensor], None]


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
    compile_options
        The options of `torch.compile`, or None if `function` is not compiled.
    uses_autograd
        Whether the step is only a forward pass, whose replay autograd is to differentiate.
    """

    graph: fx.Graph
    function: Function
    constants: list[torch.Tensor]
    written: list[bool]
    output_spec: Any
    compile_options: dict[str, Any] | None
    uses_autograd: bool = False

    @cached_property
    def uncompiled(self) -> "Program":
        function = as_function(with_in_place_operators(self.graph))
        return replace(self, function=function, compile_options=None)

    @cached_property
    def reporting_function(self) -> Function:
        """A form of `function` that takes a `Report` as one more argument.

        Each output is reported as soon as the step has finished with it, so the `Report` may change
        the output.
        """
        graph = with_in_place_operators(self.graph)
        report = new_argument(graph, "report")
        end = graph.output_node()

        last_user = {}
        for node in graph.nodes:
            if node is not end:
                for used in (node, *node.all_input_nodes):
                    last_user[used.meta.get("memory")] = node

        outputs = cast("list[fx.Node]", end.args[0])
        for index, output in enumerate(outputs):
            last = last_user[output.meta["memory"]]
            with graph.inserting_before(end if last.op == "placeholder" else last.next):
                graph.call_method("__call__", (report, index, output))
        return as_function(graph)


@dataclass(eq=False)
class Replay:
    """A program bound to the variables of one model. Calling it runs the step."""

    program: Program
    variables: list[torch.Tensor]

    def __post_init__(self) -> None:
        self._written_on_device = [
            variable
            for variable, is_written in zip(self.variables, self.program.written, strict=True)
            if is_written and not variable.is_cpu
        ]

    def uncompiled(self) -> "Replay":
        """Return the same step without the compiler, which may round differently."""
        if self.program.compile_options is None:
            return self
        return Replay(self.program.uncompiled, self.variables)

    def positions(self, tensors: Iterable[torch.Tensor]) -> tuple[int, ...]:
        """Return where each tensor is among the variables, or -1 if the step does not read it."""
        positions = {id(variable): position for position, variable in enumerate(self.variables)}
        return tuple(positions.get(id(tensor), -1) for tensor in tensors)

    def __call__(self, *inputs: torch.Tensor, report: Report | None = None) -> list[torch.Tensor]:
        """Run the step and return its outputs.

        Unless the step is compiled, `report` gets each output as soon as that is ready.
        """
        program = self.program
        if program.uses_autograd:
            return program.function(*inputs, *self.variables, *program.constants)
        if self._written_on_device:
            # `FusedUpdate` notices changes by a tensor's version, which a replay does not advance.
            torch.autograd.graph.increment_version(self._written_on_device)

        # The backward pass is part of the graph, so autograd has nothing to do.
        if program.compile_options is not None:
            with torch.no_grad():
                return program.function(*inputs, *self.variables, *program.constants)
        with below_autograd():
            if report is None:
                return program.function(*inputs, *self.variables, *program.constants)
            return program.reporting_function(*inputs, *self.variables, *program.constants, report)


def any_share_memory(tensors: list[torch.Tensor]) -> bool:
    """Tell whether two of the tensors are views of one storage."""
    storages = {memory_id(tensor) for tensor in tensors}
    return len(storages) < len(tensors)


def assemble(
    recording: Recording, output_spec: object, compile_options: dict[str, Any] | None
) -> Replay:
    """Simplify a recording and turn it into a function of the step's inputs.

    The recording's graph is changed in place, so the recording cannot be used again. With empty
    `compile_options`, the function is compiled only if that can be expected to make it faster.
    """
    graph = recording.graph
    captured = simplify(recording)
    variables, constants = sort_arguments(graph, captured)

    if compile_options == {} and not is_worth_compiling(graph):
        compile_options = None
    if compile_options is None:
        function = as_function(with_in_place_operators(graph))
    else:
        function = as_function(graph, compile_options)
    program = Program(
        graph=graph,
        function=function,
        constants=[captured[node] for node in constants],
        written=[node.meta["memory"].written for node in variables],
        output_spec=output_spec,
        compile_options=compile_options,
    )
    return Replay(program, variables=[captured[node] for node in variables])


def sort_arguments(
    graph: fx.Graph, captured: Mapping[fx.Node, torch.Tensor]
) -> tuple[list[fx.Node], list[fx.Node]]:
    """Give a graph the order of arguments of a `Program`. Return its variables and constants."""
    inputs = []
    variables = []
    constants = []
    for argument in graph.find_nodes(op="placeholder"):
        if argument not in captured:
            inputs.append(argument)
        elif argument.meta["memory"].external:
            variables.append(argument)
        else:
            constants.append(argument)
    _move_to_front(graph, [*inputs, *variables, *constants])
    return variables, constants


def _move_to_front(graph: fx.Graph, arguments: list[fx.Node]) -> None:
    """Put a graph's arguments before its operators, in the given order."""
    first_operator = next(node for node in graph.nodes if node.op != "placeholder")
    for argument in arguments:
        # The generated function names a parameter by its target, and only `name` is unique.
        argument.target = argument.name
        first_operator.prepend(argument)


def new_argument(graph: fx.Graph, name: str, like: fx.Node | None = None) -> fx.Node:
    """Add a last argument to a graph, with the `meta` of `like` if that is given."""
    arguments = [node for node in graph.nodes if node.op == "placeholder"]
    with graph.inserting_after(arguments[-1]):
        argument = graph.placeholder(name)
    argument.target = argument.name
    argument.meta = {} if like is None else like.meta
    return argument


def signature_of(recording: Recording, positions: Mapping[int, int]) -> bytes:
    """Hash what a recording computes: its operators, its literals and which variables it reads.

    `positions` maps the id of a variable to its position among the model's tensors. So the models
    of one architecture get the same signature, whatever their weights.
    """
    digest = hashlib.blake2b()
    for node in recording.graph.nodes:
        call = (node.target, node.args, node.kwargs, node.meta.get("grad_mode"))
        digest.update(repr(call).encode())

    for node, tensor in recording.captured.items():
        if node in recording.constants:
            digest.update(repr((tensor.shape, tensor.dtype)).encode())
            flat = tensor.detach().cpu().reshape(-1)
            digest.update(flat.view(torch.uint8).numpy().tobytes())
        else:
            digest.update(f"variable {positions[id(tensor)]};".encode())
    return digest.digest()
