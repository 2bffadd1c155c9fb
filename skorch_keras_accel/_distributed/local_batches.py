"""Splits a batch among processes, and joins their results again."""

from collections.abc import Mapping, Sequence
from itertools import chain, pairwise
from typing import Any

import numpy as np
import torch

from .._compat.torch import tree_leaves, tree_map_only
from .._fit.accumulation import n_rows
from .._utils.types import Step, Tensors


class LocalBatch(list[Any]):
    """Stands in the loop for a batch of which this process holds only its own rows.

    As a pair `(x, y)` it is empty, but for a y that is gathered for a callback that keeps it.

    Attributes
    ----------
    own
        This process's rows. If it has none, these are the first process's, and count as nothing.
    counts
        How many rows of the batch there are for each place.
    divisors
        What the loss of the own rows and that of the whole batch are divided by; None for a sum.
    topic
        Names the batch, so that processes that have different ones notice.
    """

    measured = True  # Each process updates its metrics with `own`.

    def __init__(
        self, own: Any, counts: list[int], divisors: tuple[float, float] | None, topic: str
    ) -> None:
        super().__init__([None, None])
        self.own, self.counts, self.divisors, self.topic = own, counts, divisors, topic
        self.n_rows = sum(counts)


def counts_of(n_rows: int, places: int) -> list[int]:
    """Return how many rows of a batch each process takes.

    If rows are few, some processes get none rather than one, because batch norm cannot train on a
    single row.
    """
    active = max(1, min(places, n_rows // 2))
    ends = [min(n_rows, -(-n_rows * each // active)) for each in range(places + 1)]
    return [stop - start for start, stop in pairwise(ends)]


def span(counts: Sequence[int], place: int) -> slice:
    """Return the rows that one process computes on: the first's, if it has none of its own."""
    start = sum(counts[:place])
    return slice(start, start + counts[place]) if counts[place] else slice(0, counts[0])


def rows_of(batch: Any, rows: slice) -> Any:
    if not hasattr(batch, "measured"):
        return take(batch, rows, n_rows(batch))
    own = batch.rows(rows.start, rows.stop)  # A Keras net's batch has its weights beside it.
    own.measured = batch.measured
    return own


def contents(batch: Any) -> Any:
    """Return a batch as plain containers, from which `rebuilt` makes it again."""
    return [*batch, batch.target, batch.weight] if hasattr(batch, "measured") else batch


def rebuilt(parts: Sequence[Any], like: Any) -> Any:
    """Return the batch whose `contents` have been sent in parts."""
    whole = concatenated(parts, contents(like))
    return type(like)(*whole) if hasattr(like, "measured") else whole


def concatenated(parts: Sequence[Any], like: Any) -> Any:
    """Undo `take`. Each tensor goes to the device of its counterpart in `like`."""
    if isinstance(like, Mapping):
        return {key: concatenated([each[key] for each in parts], like[key]) for key in like}
    if isinstance(like, list | tuple):
        if like and all(isinstance(item, str) for item in like):
            return type(like)(chain.from_iterable(parts))
        return type(like)(map(concatenated, zip(*parts, strict=True), like))
    if isinstance(like, torch.Tensor):
        return torch.cat(list(parts)).to(like.device)
    return None if like is None else np.concatenate(parts)


def take(data: Any, rows: slice, n_rows: int) -> Any:
    """Return some rows of a batch of any structure."""
    if isinstance(data, Mapping):
        return {key: take(value, rows, n_rows) for key, value in data.items()}
    if type(data) in (list, tuple):
        if len(data) == n_rows and all(isinstance(item, str) for item in data):
            return data[rows]
        return type(data)(take(item, rows, n_rows) for item in data)
    if isinstance(data, torch.Tensor | np.ndarray) and data.shape[:1] == (n_rows,):
        if getattr(data, "is_sparse", False):
            return torch.narrow_copy(data, 0, rows.start, rows.stop - rows.start)  # type: ignore[arg-type]
        return data[rows]
    if data is None:
        return None
    raise ValueError(
        f"A batch of {n_rows} rows cannot be shared among processes, because it holds a "
        f"{type(data).__name__} of shape {getattr(data, 'shape', 'unknown')}. Let batches be "
        "tensors with the rows as their first axis, in dicts or tuples."
    )


def tensors_in(step: Step) -> Tensors:
    return [each for each in tree_leaves(step) if isinstance(each, torch.Tensor)]


def joined(step: Step, parts: Sequence[Tensors], counts: Sequence[int]) -> Step:
    """Return a step with the processes' `tensors_in`: concatenated if per row, else the first's."""
    columns = zip(*parts, strict=True)

    def join(own: torch.Tensor) -> torch.Tensor:
        found = next(columns)
        by_row = [each.shape[:1] for each in found] == [(count,) for count in counts]
        return (torch.cat(found) if by_row else found[0]).to(own.device)

    return tree_map_only(torch.Tensor, join, step)
