"""Splits a batch among processes, and joins their results again."""

import math
from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from .._compat.torch import tree_leaves, tree_map_only
from .._fit.accumulation import is_keras_batch, n_rows
from .._utils.types import Step, Tensors


class LocalBatch(list[Any]):
    """Stands in the loop for a batch of which this process holds only its own rows.

    As a pair `(x, y)` it is `[None, None]`. Only a callback that keeps y has that gathered.

    Attributes
    ----------
    own
        This process's rows. If it has none, these are the first process's, and count as nothing.
    counts
        How many rows of the batch each data-parallel rank has.
    divisors
        What the loss of the own rows and that of the whole batch are divided by; None for a sum.
    topic
        A name for the batch, by which the processes notice if they have different batches.
    n_rows
        The number of rows in the whole batch.
    """

    measured = True  # The metrics skip this batch, because each process updates them with `own`.

    def __init__(
        self, own: Any, counts: list[int], divisors: tuple[float, float] | None, topic: str
    ) -> None:
        super().__init__([None, None])
        self.own = own
        self.counts = counts
        self.divisors = divisors
        self.topic = topic
        self.n_rows = sum(counts)

    def set_y(self, y: Any) -> None:
        """Make the y of the whole batch available to the callbacks."""
        self[1] = y


# Splitting


def counts_of(n_rows: int, n_processes: int) -> list[int]:
    """Return how many rows of a batch each process takes.

    If rows are few, some processes get none rather than one, because batch norm cannot train on a
    single row.
    """
    n_active = max(1, min(n_processes, n_rows // 2))
    bounds = [math.ceil(n_rows * rank / n_active) for rank in range(n_active + 1)]
    counts = [stop - start for start, stop in pairwise(bounds)]
    return counts + [0] * (n_processes - n_active)


def span(counts: Sequence[int], rank: int) -> slice:
    """Return the rows that a process computes on. If it has none, those are the first process's."""
    if counts[rank] == 0:
        return slice(0, counts[0])
    start = sum(counts[:rank])
    return slice(start, start + counts[rank])


def rows_of(batch: Any, rows: slice) -> Any:
    """Return some rows of a batch."""
    if not is_keras_batch(batch):
        return _slice_rows(batch, rows, n_rows(batch))
    part = batch.rows(rows.start, rows.stop)
    part.measured = batch.measured
    return part


def _slice_rows(data: Any, rows: slice, n_rows: int) -> Any:
    """Return some rows of the tensors, arrays and lists of text in any structure."""
    if data is None:
        return None
    if isinstance(data, Mapping):
        return {key: _slice_rows(value, rows, n_rows) for key, value in data.items()}
    if type(data) in (list, tuple):
        if len(data) == n_rows and _is_text(data):
            return data[rows]
        return type(data)(_slice_rows(item, rows, n_rows) for item in data)
    if isinstance(data, torch.Tensor | np.ndarray) and data.shape[:1] == (n_rows,):
        if isinstance(data, torch.Tensor) and data.is_sparse:  # A sparse tensor has no slices.
            return torch.narrow_copy(data, dim=0, start=rows.start, length=rows.stop - rows.start)
        return data[rows]

    raise ValueError(
        f"A batch of {n_rows} rows cannot be shared among processes, because it holds a "
        f"{type(data).__name__} of shape {getattr(data, 'shape', 'unknown')}. Let batches be "
        "tensors with the rows as their first axis, in dicts or tuples."
    )


# Joining


def to_plain_batch(batch: Any) -> Any:
    """Return a batch as plain containers, from which `join_batches` makes it again."""
    if is_keras_batch(batch):
        return [*batch, batch.target, batch.weight]
    return batch


def join_batches(parts: Sequence[Any], like: Any) -> Any:
    """Return a whole batch, given the plain forms of its parts. `like` is one of those parts."""
    whole = concat_rows(parts, to_plain_batch(like))
    if is_keras_batch(like):
        return type(like)(*whole)
    return whole


def concat_rows(parts: Sequence[Any], like: Any) -> Any:
    """Join the rows of parts that have the structure of `like`, and move them to its devices."""
    if like is None:
        return None
    if isinstance(like, torch.Tensor):
        return torch.cat(list(parts)).to(like.device)

    if isinstance(like, Mapping):
        by_key = {}
        for key, value in like.items():
            by_key[key] = concat_rows([part[key] for part in parts], value)
        return by_key

    if isinstance(like, list | tuple):
        if like and _is_text(like):
            return type(like)(chain.from_iterable(parts))
        items = []
        for position, item in enumerate(like):
            items.append(concat_rows([part[position] for part in parts], item))
        return type(like)(items)

    return np.concatenate(parts)


def tensors_in(step: Step) -> Tensors:
    """Return the tensors in the result of a step, in the order that `join_outputs` expects."""
    return [leaf for leaf in tree_leaves(step) if isinstance(leaf, torch.Tensor)]


def join_outputs(step: Step, parts: Sequence[Tensors], counts: Sequence[int]) -> Step:
    """Return this process's result of a step, with tensors for the rows of all processes.

    `parts` holds each process's `tensors_in`, and `counts` its number of rows. A tensor that has a
    value for each row is concatenated. Any other tensor is taken from the first process.
    """
    # Each item holds one of the step's tensors as all processes have it.
    remaining_versions = zip(*parts, strict=True)
    row_shapes = [(count,) for count in counts]

    def join(own: torch.Tensor) -> torch.Tensor:
        versions = next(remaining_versions)
        is_per_row = [tensor.shape[:1] for tensor in versions] == row_shapes
        whole = torch.cat(versions) if is_per_row else versions[0]
        return whole.to(own.device)

    return tree_map_only(torch.Tensor, join, step)


def _is_text(items: Sequence[object]) -> bool:
    return all(isinstance(item, str) for item in items)
