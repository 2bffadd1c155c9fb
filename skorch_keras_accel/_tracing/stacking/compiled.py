"""Compiles the step of a stack, for nets with `compile=True`."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import fx

from ..codegen import Function, as_function

#: How many compiled steps are kept.
MAX_STEPS = 32

_functions: dict[Hashable, Function] = {}


def compiled_step(key: Hashable, graph: fx.Graph, options: dict[str, Any], n_nets: int) -> Function:
    """Return the compiled `vmap` of one net's graph. Graphs with the same `key` share it."""
    if (key, n_nets) not in _functions:
        if len(_functions) == MAX_STEPS:
            del _functions[next(iter(_functions))]
        _functions[key, n_nets] = as_function(_calling_vmap(graph), options)
    return _functions[key, n_nets]


def _calling_vmap(graph: fx.Graph) -> fx.Graph:
    """Return a graph whose one operator is `vmap` of another graph.

    torch compiles one Python function only a few times, and all results of `vmap` count as one.
    """
    step = fx.GraphModule(torch.nn.Module(), graph).forward

    def vmapped(*inputs: torch.Tensor) -> list[torch.Tensor]:
        return torch.vmap(step)(*inputs)

    outer = fx.Graph()
    inputs = [outer.placeholder(node.name) for node in graph.find_nodes(op="placeholder")]
    outer.output(outer.call_function(vmapped, tuple(inputs)))
    return outer
