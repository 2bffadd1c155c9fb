"""Compiles a recorded step and its optimizer's update into one function."""

import copy
from collections.abc import Generator, Sequence
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import fx

from .._compat.keras import seeded_generator
from .._compat.torch import GPU_RECURRENT_OPERATORS, compile_for_cpu, mark_static
from .._keras.fused import FusedUpdate
from .._keras.update_rules import Formula, decay_formula
from .._utils.devices import upload
from .._utils.types import Tensors
from .codegen import NEEDS_GRAD_MODE, Function, as_function, is_default_compiler
from .graph import Program, Replay, any_share_memory, new_argument

#: In a graph of up to this many nodes, most of the time goes into calls, which are cheaper from
#: C++. For a larger graph, that C++ takes too long to compile.
FEW_OPERATORS = 256
#: A graph with one of these operators has to be compiled through dynamo, which can leave them out.
UNCOMPILED_OPERATORS = {seeded_generator, *NEEDS_GRAD_MODE, *GPU_RECURRENT_OPERATORS}


class _CompileKey(NamedTuple):
    """All that a compiled function depends on, apart from its program.

    Attributes
    ----------
    formula
        The update of one weight.
    n_slots
        How many tensors of optimizer state the formula takes.
    positions
        Where each trained weight is among the step's variables.
    decays
        For each trained weight, whether it decays.
    returns_outputs
        Whether the function returns the model's outputs after the loss.
    """

    formula: Formula
    n_slots: int
    positions: tuple[int, ...]
    decays: tuple[bool, ...]
    returns_outputs: bool


_functions: WeakKeyDictionary[Program, dict[_CompileKey, Function]] = WeakKeyDictionary()


def can_compile_update(replay: Replay, fused: FusedUpdate) -> bool:
    """Tell whether a step is compiled, and reads each trained weight without aliases."""
    if replay.program.compile_options is None or any_share_memory(replay.variables):
        return False
    return -1 not in replay.positions(fused.params)


def compiled_steps(
    replay: Replay, fused: FusedUpdate, data: Tensors, *, wants_outputs: bool
) -> Generator[Tensors, None, None]:
    """Train on each batch in `data`, and yield its loss, followed by the model's outputs if wanted.

    `fused.is_kernels_only()` must hold, and nothing else may use the optimizer meanwhile.
    """
    assert fused.rule is not None
    program = replay.program
    state = fused.operands().state
    has_weight_decay = bool(fused.optimizer.weight_decay)
    key = _CompileKey(
        formula=fused.rule.formula(),
        n_slots=len(state),
        positions=replay.positions(fused.params),
        decays=tuple(has_weight_decay and decays for decays in fused.decays),
        returns_outputs=wants_outputs,
    )

    # The function takes a batch with its coefficients, and then the tensors that all steps share.
    coefficients = _coefficients(fused, n_steps=len(data[0]))
    batches = list(zip(*data, coefficients, strict=True))
    shared = [*replay.variables, *program.constants]
    for slot in state:
        shared += slot
    shared = [tensor.detach() for tensor in shared]
    if not is_default_compiler(program.compile_options):  # A mode may use CUDA graphs.
        mark_static(shared)

    with torch.no_grad():
        functions = _functions.setdefault(program, {})
        if key not in functions:
            graph = _graph_with_update(program, key, n_inputs=len(data))
            functions[key] = _compile(graph, program, example=[*batches[0], *shared])
        function = functions[key]

        n_steps = 0
        try:
            for batch in batches:
                results = function(*batch, *shared)
                n_steps += 1
                yield results
        finally:
            fused.advance(n_steps)


def _coefficients(fused: FusedUpdate, n_steps: int) -> torch.Tensor:
    """Return a row of the formula's coefficients for each of the optimizer's next steps."""
    assert fused.rule is not None
    rate = fused.rate()
    first_count = fused.count() + 1
    counts = range(first_count, first_count + n_steps)
    rows = [fused.rule.coefficients(rate=rate, count=count) for count in counts]
    return upload(torch.tensor(rows, dtype=fused.params[0].dtype), fused.device)


def _graph_with_update(program: Program, key: _CompileKey, n_inputs: int) -> fx.Graph:
    """Return a graph of `(*inputs, coefficients, *variables, *constants, *state)`."""
    graph = copy.deepcopy(program.graph)
    n_weights = len(key.positions)

    variables = graph.find_nodes(op="placeholder")[n_inputs:]
    state = []
    for _ in range(key.n_slots):
        state.append([new_argument(graph, "state") for _ in range(n_weights)])
    coefficients = new_argument(graph, "coefficients")
    variables[0].prepend(coefficients)

    # The update consumes the gradients, so the graph no longer returns them.
    end = graph.output_node()
    loss, *results = cast("list[fx.Node]", end.args[0])
    gradients = results[:n_weights]
    outputs = results[n_weights:] if key.returns_outputs else []
    end.args = ([loss, *outputs],)

    with graph.inserting_before(end):
        for index, position in enumerate(key.positions):
            weight = variables[position]
            if key.decays[index]:
                graph.call_function(decay_formula, (weight, coefficients))
            own_state = [slot[index] for slot in state]
            arguments = (weight, gradients[index], coefficients, *own_state)
            graph.call_function(key.formula, arguments)
    return graph


def _compile(graph: fx.Graph, program: Program, example: Sequence[torch.Tensor]) -> Function:
    """Compile a graph, with inductor alone where that is possible.

    The guards of dynamo only repeat ours, and take a third of the time of a small step.
    """
    needs_dynamo = (
        not is_default_compiler(program.compile_options)
        or any(node.target in UNCOMPILED_OPERATORS for node in graph.nodes)
        or not all(tensor.is_cpu for tensor in example)
    )
    if needs_dynamo:
        return as_function(graph, program.compile_options)

    module = fx.GraphModule(torch.nn.Module(), graph)
    return compile_for_cpu(module, example, calls_from_cpp=len(graph.nodes) <= FEW_OPERATORS)
