"""Joining the results of the transformers in a `ColumnTransformer` or a `FeatureUnion`."""

from typing import Any

import numpy as np

from .arithmetic import Numbers
from .data import Flow, as_arrays
from .graph import Graph
from .provenance import Provenance


def join(graph: Graph, branches: dict[str, Flow], weights: dict[str, float], example: Any) -> Flow:
    """Put the weighted branches side by side. `example` is the result of the union itself."""
    is_frame = hasattr(example, "columns")
    parts = []
    for name, branch in branches.items():
        # Only a data frame can have text beside numbers, and text cannot be weighted.
        if _has_text(branch) and (name in weights or not is_frame):
            raise ValueError(f"its part {name!r} gives text. Encode the text in that part.")
        parts.append(_weighted(branch, weights[name]) if name in weights else branch)

    if is_frame:
        return _join_as_frame(graph, parts, example)
    dtype = np.result_type(*(part.as_array() for part in parts))
    matrix = graph.hstack([part.as_tensor() for part in parts], dtype)
    return Flow.from_tensor(graph, example, matrix, _joined_provenance(parts))


def _join_as_frame(graph: Graph, parts: list[Flow], example: Any) -> Flow:
    """Keep a tensor for each column, so that the columns may differ in type."""
    columns = [column for part in parts for column in part.split_columns()]
    tensors = {}
    for (name, array), (tensor, dtype) in zip(as_arrays(example).items(), columns, strict=True):
        tensors[name] = tensor if dtype == array.dtype else graph.cast(tensor, array.dtype)
    return Flow(graph, example, tensors, _joined_provenance(parts))


def _joined_provenance(parts: list[Flow]) -> Provenance:
    approximate: set[int] = set()
    start = 0
    for part in parts:
        approximate.update(start + column for column in part.provenance.approximate_columns)
        start += part.n_columns

    is_imputed = any(part.provenance.is_imputed and _has_text(part) for part in parts)
    return Provenance(is_imputed=is_imputed, approximate_columns=frozenset(approximate))


def _weighted(branch: Flow, weight: float) -> Flow:
    example = branch.as_array() * weight  # NumPy decides the dtype of the product.
    rounded_weight = np.array(weight, example.dtype)
    product = Numbers.cast(branch.graph, branch.as_tensor()) * rounded_weight
    return Flow.from_tensor(branch.graph, example, product.name, branch.provenance)


def _has_text(flow: Flow) -> bool:
    return any(array.dtype == object for array in flow.arrays.values())
