"""Splits a batch among processes, and joins their results again."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from .._compat.torch import tree_flatten, tree_map_only, tree_unflatten
from .._utils.types import T

#: Buffers up to this size are checked for changes after every step, larger ones once per epoch.
SMALL = 2**16


def shard(n_rows: int, rank: int, size: int) -> slice:
    """Return the rows that one process takes.

    If rows are few, some processes get none rather than one, because batch norm cannot train on a
    single row.
    """
    active = max(1, min(size, n_rows // 2))
    start, stop = (min(n_rows, -(-n_rows * each // active)) for each in (rank, rank + 1))
    return slice(start, stop)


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


def on_cpu(value: T) -> T:
    """Copy the tensors in a structure to the CPU. A view would be pickled with all its storage."""
    return tree_map_only(torch.Tensor, lambda each: each.detach().to("cpu", copy=True), value)


def joined(parts: Sequence[Any], counts: Sequence[int], device: torch.device) -> Any:
    """Concatenate the processes' per-row tensors. Other values come from the first process."""

    def join(*leaves: Any) -> Any:
        if not isinstance(leaves[0], torch.Tensor):
            return leaves[0]
        by_row = [each.shape[:1] for each in leaves] == [(count,) for count in counts]
        return (torch.cat(leaves) if by_row else leaves[0]).to(device)

    flat = [tree_flatten(part) for part in parts]
    return tree_unflatten(list(map(join, *(leaves for leaves, _ in flat))), flat[0][1])


class Buffers:
    """Keeps buffers, such as batch-norm statistics, equal in all processes."""

    def __init__(self, tensors: Sequence[torch.Tensor]) -> None:
        self.watched = {index: each for index, each in enumerate(tensors) if not each.is_sparse}
        self.before: dict[int, torch.Tensor] = {}

    def remember(self) -> None:
        """Copy the buffers before a step."""
        self.before = {index: each.detach().clone() for index, each in self.watched.items()}

    def changes(self) -> dict[int, torch.Tensor]:
        """Return the buffers that have changed since `remember`, by position."""
        pairs = self.watched.items()
        return on_cpu({i: each for i, each in pairs if not torch.equal(each, self.before[i])})

    def settle(self, changes: Sequence[dict[int, torch.Tensor]], counts: Sequence[int]) -> None:
        """Set each changed buffer to the processes' mean, weighted by their numbers of rows.

        Integer buffers, such as counters, take the first process's value. Large buffers that no
        process has changed are not watched any longer.
        """
        changed = {index for each in changes for index in each}
        for index in changed:
            tensor, before = self.watched[index], self.before[index]
            values = [each.get(index, before).to(tensor.device) for each in changes]
            value = values[0]
            if tensor.is_floating_point():
                pairs = zip(values[1:], counts[1:], strict=True)
                value = value + sum((each - value) * (n / sum(counts)) for each, n in pairs)
            tensor.detach().copy_(value)
        kept = self.watched.items()
        self.watched = {i: each for i, each in kept if i in changed or each.numel() <= SMALL}
