"""Turns the program of one net into a function of many nets at once."""

import copy
from collections import Counter
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from functools import partial
from weakref import WeakKeyDictionary

import torch
from torch import fx

from ..._compat.keras import seeded_generator
from ..codegen import Function, as_function
from ..graph import Program, assemble
from ..recorder import record
from ..simplify import prune
from . import cost, rewrites
from .compiled import compiled_step

#: By this many calls, the overhead of `vmap` has cost about as much as recording it will.
CALLS_BEFORE_RECORDING = 16


@dataclass(eq=False)
class BatchedStep:
    """The step of one net, in the form that a stack runs.

    Attributes
    ----------
    key
        Equal for programs that differ only in constants and noise, and so can share a stack.
    function
        The step as a function of `(*inputs, *variables, *constants, *noise)`. Its arguments and
        its results all have a first axis of nets.
    compiled
        Returns that function compiled for a number of nets. It is None unless the net's step is.
    constants
        This net's constants.
    draws
        Functions that each draw one of this net's `noise` tensors.
    n_bytes
        The size of all tensors in one net's step.
    work
        The estimated cost of an average operator for one net, in values written.
    fallback_reason
        Why the step cannot run in a stack, if that is known in advance.
    """

    key: Hashable
    function: Function
    compiled: Callable[[int], Function] | None
    constants: list[torch.Tensor]
    draws: list[rewrites.NoiseSampler]
    n_bytes: int
    work: float
    fallback_reason: str | None


_batched_steps: WeakKeyDictionary[Program, BatchedStep] = WeakKeyDictionary()


def batched_step(program: Program, device: torch.device) -> BatchedStep:
    """Return the form of a program that a stack runs. It is made once for each program."""
    if program in _batched_steps:
        return _batched_steps[program]

    graph = copy.deepcopy(program.graph)
    rewrites.forget_layouts(graph)
    rewrites.spell_out_dropout(graph)
    numbers = rewrites.lift_numbers(graph, device)
    draws = rewrites.lift_draws(graph, device)
    prune(graph, ())

    work = cost.average_work(graph)
    if device.type == "cpu":
        rewrites.transpose_narrow_matrices(graph)

    options = program.compile_options
    key = (_structure_key(graph, device), repr(options))
    step = BatchedStep(
        key=key,
        function=_VmappedFunction(as_function(graph)),
        compiled=None if options is None else partial(compiled_step, key, graph, options),
        constants=[*program.constants, *numbers],
        draws=draws,
        n_bytes=cost.total_bytes(graph),
        work=work,
        fallback_reason=_fallback_reason(graph),
    )
    _batched_steps[program] = step
    return step


def _structure_key(graph: fx.Graph, device: torch.device) -> Hashable:
    """Describe a graph's operators, layouts and literals, without the names of its nodes."""
    positions = {node: position for position, node in enumerate(graph.nodes)}

    def by_position(node: fx.Node) -> tuple[int, str]:
        return positions[node], "node"

    descriptions = []
    for node in graph.nodes:
        target = node.target if node.op == "call_function" else None
        arguments = fx.node.map_arg((node.args, node.kwargs), by_position)
        descriptions.append((target, node.meta.get("layout"), repr(arguments)))

    # Unlike the long tuple itself, a frozenset around it caches its hash.
    return frozenset([(device, *descriptions)])


def _fallback_reason(graph: fx.Graph) -> str | None:
    """Return why a graph cannot run in a stack, or None if no operator of it is known not to."""
    for node in graph.nodes:
        if node.op != "call_function":
            continue
        if node.target is seeded_generator:
            return "it has a seeded random layer"
        if "as_strided" in str(node.target):  # A tensor has other strides in a stack.
            return "its step uses as_strided"
    return None


class _VmappedFunction:
    """Calls `vmap` of a function, or a faster recording of that for a form of stack that recurs."""

    def __init__(self, function: Function) -> None:
        self.vmapped = torch.vmap(function)
        self.calls_by_form: Counter[Hashable] = Counter()
        self.replays_by_form: dict[Hashable, Function] = {}

    def __call__(self, *inputs: torch.Tensor) -> list[torch.Tensor]:
        # A recording holds for one number of nets, and for one distance between their values.
        form = (len(inputs[0]), *[tensor.stride(0) for tensor in inputs])
        self.calls_by_form[form] += 1
        if self.calls_by_form[form] != CALLS_BEFORE_RECORDING:
            function = self.replays_by_form.get(form, self.vmapped)
            return function(*inputs)

        outputs, _, recording = record(lambda: (self.vmapped(*inputs), None), inputs, trusted=True)
        if recording.fallback_reason is None:
            self.replays_by_form[form] = assemble(recording, output_spec=None, compile_options=None)
        return outputs
