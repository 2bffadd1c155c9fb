"""A recorded step and its optimizer's update as one function, to compile or to capture."""

import copy
from collections.abc import Generator, Sequence
from functools import partial
from typing import NamedTuple, cast
from weakref import WeakKeyDictionary

import torch
from torch import fx

from .._compat.keras import seeded_generator
from .._compat.torch import GPU_RECURRENT_OPERATORS, compile_for_cpu, mark_static
from .._keras import formulas
from .._keras.fused import FusedUpdate
from .._utils.devices import upload
from .._utils.types import Tensors
from . import cuda_graph
from .graph import NEEDS_GRAD_MODE, Function, Program, Replay, as_function, new_argument

#: Up to this size, most of a step's time goes into calls, which are cheaper from C++. That takes
#: too long to compile for a larger one.
FEW_OPERATORS = 256


class _Update(NamedTuple):
    """All that decides how an update is computed. `positions` are those among the variables."""

    formula: formulas.Formula
    positions: tuple[int, ...]
    decays: tuple[bool, ...]


_known: WeakKeyDictionary[Program, dict[tuple[_Update, bool], Function]] = WeakKeyDictionary()
_graphs: WeakKeyDictionary[Replay, tuple[list[object], Function]] = WeakKeyDictionary()


def can_include_update(replay: Replay, fused: FusedUpdate) -> bool:
    """Tell whether a step is compiled or captured, and reads each weight without aliases."""
    program = replay.program
    is_compiled = program.compile_options is not None
    is_wanted = is_compiled or cuda_graph.applies(program.graph, fused.device)
    if not is_wanted or replay.shares_memory():
        return False
    return -1 not in replay.positions(fused.params)


def whole_steps(
    replay: Replay, fused: FusedUpdate, data: Tensors, wants_outputs: bool
) -> Generator[Tensors, None, None]:
    """Train on each batch in `data`, and yield its loss, followed by the model's outputs if wanted.

    The update must be bare, and nothing else may use the optimizer meanwhile.
    """
    program, optimizer, first = replay.program, fused.optimizer, fused.params[0]
    formula, positions = formulas.formula_for(optimizer), replay.positions(fused.params)
    decays = tuple(bool(each and optimizer.weight_decay) for each in fused.decays)
    state = [each for name in formula.slots for each in fused.slot(name)]
    tensors = [each.detach() for each in (*replay.variables, *program.constants, *state)]
    rate, start, done = fused.rate(), fused.count() + 1, 0
    rows = [formulas.numbers(optimizer, rate, start + step) for step in range(len(data[0]))]
    numbers = upload(torch.tensor(rows, dtype=first.dtype), first.device)
    batches = list(zip(*data, numbers, strict=True))

    functions, update = _known.setdefault(program, {}), _Update(formula, positions, decays)
    if program.compile_options:
        mark_static(tensors)
    with torch.no_grad():
        if (function := functions.get((update, wants_outputs))) is None:
            graph = _with_update(program, len(data), update, wants_outputs)
            function = _compile(graph, program, [*batches[0], *tensors])
            functions[update, wants_outputs] = function
        step: Function = partial(_call, function, tensors)
        if program.compile_options is None:
            step = _graphed(replay, step, [function, *(each.data_ptr() for each in tensors)])
        try:
            for batch in batches:
                results, done = step(*batch), done + 1
                yield results
        finally:
            fused.advance(done)


def _call(function: Function, tensors: Tensors, *batch: torch.Tensor) -> Tensors:
    return function(*batch, *tensors)


def _graphed(replay: Replay, step: Function, key: list[object]) -> Function:
    """Return a step's CUDA graph. That of the last chunk serves if no tensor has moved since."""
    if _graphs.get(replay, (None,))[0] != key:
        _graphs[replay] = key, cuda_graph.GraphedStep(step)
    return _graphs[replay][1]


def _with_update(program: Program, n_inputs: int, update: _Update, wants_outputs: bool) -> fx.Graph:
    """Return a graph of `(*inputs, numbers, *variables, *constants, *state)`."""
    graph = copy.deepcopy(program.graph)
    variables, output = graph.find_nodes(op="placeholder")[n_inputs:], graph.output_node()
    state = [[new_argument(graph, "state") for _ in update.positions] for _ in update.formula.slots]
    variables[0].prepend(numbers := new_argument(graph, "numbers"))
    loss, *rest = cast("list[fx.Node]", output.args[0])
    output.args = ([loss, *rest[len(update.positions) :]] if wants_outputs else [loss],)
    with graph.inserting_before(output):
        for index, (position, decays) in enumerate(zip(*update[1:], strict=True)):
            if decays:
                graph.call_function(formulas.decay, (variables[position], numbers))
            arguments = variables[position], rest[index], numbers, *(each[index] for each in state)
            graph.call_function(update.formula.function, arguments)
    return graph


def _compile(graph: fx.Graph, program: Program, example: Sequence[torch.Tensor]) -> Function:
    """Compile without dynamo where possible: its guards repeat ours, at a third of a small step."""
    uncompiled = {seeded_generator, *NEEDS_GRAD_MODE, *GPU_RECURRENT_OPERATORS}
    needs_dynamo = any(node.target in uncompiled for node in graph.nodes)
    if program.compile_options != {} or needs_dynamo or not all(each.is_cpu for each in example):
        return as_function(graph, program.compile_options)
    module = fx.GraphModule(torch.nn.Module(), graph)
    return compile_for_cpu(module, example, calls_from_cpp=len(graph.nodes) <= FEW_OPERATORS)
