"""Takes whole batches out of a dataset of two arrays, which a `DataLoader` would read by rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import chain
from typing import Any

import numpy as np
import torch
from skorch.dataset import Dataset
from torch.utils.data import DataLoader, Subset


@dataclass(eq=False)
class ArrayRows:
    """A dataset whose index is a list of keys, and whose item is their collated batch.

    Attributes
    ----------
    X, y
        Arrays or tensors.
    rows
        The row of `X` and `y` for each key, if the dataset is a subset of them.
    """

    X: Any
    y: Any
    rows: np.ndarray | None

    def __getitem__(self, keys: Sequence[int]) -> list[torch.Tensor]:
        return [self._take(self.X, keys), self._take(self.y, keys)]

    def targets(self, keys: Sequence[int]) -> torch.Tensor:
        """Return only the y of a batch."""
        return self._take(self.y, keys)

    def _take(self, array: Any, keys: Sequence[int]) -> torch.Tensor:
        rows = np.array(keys) if self.rows is None else self.rows[keys]
        return torch.as_tensor(array[rows]).contiguous()


def array_rows(loader: DataLoader[Any], keys_of_batches: list[list[Any]]) -> ArrayRows | None:
    """Return what gives the batches of a loader with torch's `collate_fn`, if that is certain."""
    dataset: Any = loader.dataset
    rows = None
    if type(dataset) is Subset:  # skorch's split makes these.
        rows = np.asarray(dataset.indices)
        dataset = dataset.dataset

    if loader.num_workers or type(dataset) is not Dataset or "transform" in vars(dataset):
        return None
    if not (_is_plain_array(dataset.X) and _is_plain_array(dataset.y)):
        return None
    if rows is not None and (rows.ndim != 1 or rows.dtype.kind != "i"):
        return None
    if not set(map(type, chain.from_iterable(keys_of_batches))) <= {int, np.int64}:
        return None
    return ArrayRows(dataset.X, dataset.y, rows)


def _is_plain_array(array: Any) -> bool:
    """Tell whether stacking some rows gives the contiguous tensor that indexing them does.

    Images whose channels are last in memory keep that layout when they are stacked.
    """
    if type(array) in (np.ndarray, np.memmap) and array.dtype.kind in "biuf":
        return array.ndim <= 2 or array.flags.c_contiguous
    if type(array) is torch.Tensor and array.layout is torch.strided:
        return array.ndim <= 2 or array.is_contiguous()
    return False
