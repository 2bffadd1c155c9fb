"""Hashes what a dataset gives, since it may read files that have changed since an earlier run."""

import random
from collections.abc import Iterator, Mapping, Sized
from contextlib import ExitStack, contextmanager
from itertools import zip_longest
from types import ModuleType
from typing import Any

import numpy as np
import torch
from skorch.dataset import Dataset
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from .._utils.seeding import seeded
from .fingerprint import plain_fingerprint

#: The processes of a fit share the reading of a dataset in blocks of this many items.
BLOCK_ITEMS = 256
#: How deep in a dataset's attributes, and how far into a list, its generators are looked for.
SEARCH_DEPTH = 5
SEARCH_WIDTH = 64


class Contents:
    """Reads a dataset once. `digests` has a hash for each part of its items, such as x and y.

    `group` holds the processes that share the reading, if there are several.
    """

    def __init__(self, dataset: Any, group: Any) -> None:
        self.dataset = _without_loader(dataset)
        has_index = hasattr(self.dataset, "__getitem__") and isinstance(self.dataset, Sized)
        self.is_indexed = has_index and not isinstance(self.dataset, IterableDataset)

        starts = list(range(0, len(self.dataset), BLOCK_ITEMS)) if self.is_indexed else [0]
        if _is_in_memory(self.dataset):  # The checkpoint's name holds its arrays already.
            starts = []
        is_distributed = group is not None and self.is_indexed and bool(starts)
        own_starts = starts[group.rank :: group.size] if is_distributed else starts
        blocks = [(start, self._read(start)) for start in own_starts]
        if is_distributed:
            blocks = [
                block for part in group.exchange("a dataset's hash", blocks) for block in part
            ]

        self.blocks = dict(sorted(blocks))
        self.digests = [plain_fingerprint(part) for part in zip_longest(*self.blocks.values())]

    def may_equal(self, earlier: list[str]) -> bool:
        """Tell whether all parts are as in an earlier run, but for those that are random."""
        if len(earlier) != len(self.digests):
            return False
        changed = [part for part, digest in enumerate(earlier) if digest != self.digests[part]]
        return all(map(self._is_random, changed))

    def _is_random(self, part: int) -> bool:
        """Tell whether a part differs when it is read again, as after augmentation."""
        return any(self._read(start)[part] != found[part] for start, found in self.blocks.items())

    def _read(self, start: int) -> list[str]:
        """Hash each part of the items in one block. An iterable dataset is a single block."""
        digests: list[str] = []
        with seeded(0):
            for item in self._items(start):
                digests = [plain_fingerprint(pair) for pair in zip_longest(digests, _parts(item))]
        return digests

    def _items(self, start: int) -> Iterator[object]:
        if not self.is_indexed:
            return iter(self.dataset)
        indices = range(start, min(start + BLOCK_ITEMS, len(self.dataset)))
        return (self.dataset[index] for index in indices)


@contextmanager
def generators_unmoved(datasets: list[object]) -> Iterator[None]:
    """Put the datasets' own random generators back after a block, so that training is the same."""
    with ExitStack() as undo:
        for found in _attributes_of(datasets, SEARCH_DEPTH):
            if isinstance(found, np.random.Generator):
                undo.callback(setattr, found.bit_generator, "state", found.bit_generator.state)
            elif isinstance(found, np.random.RandomState):
                undo.callback(found.set_state, found.get_state(legacy=False))
            elif isinstance(found, torch.Generator):
                undo.callback(found.set_state, found.get_state())
            elif type(found) is random.Random:
                undo.callback(found.setstate, found.getstate())
        yield


def _attributes_of(value: object, depth: int) -> Iterator[Any]:
    yield value
    held = value if isinstance(value, list | tuple) else [*getattr(value, "__dict__", {}).values()]
    for item in held[:SEARCH_WIDTH] if depth and not isinstance(value, type | ModuleType) else ():
        yield from _attributes_of(item, depth - 1)


def _without_loader(dataset: Any) -> Any:
    return dataset.dataset if isinstance(dataset, DataLoader) else dataset


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) in (Dataset, TensorDataset, list, tuple)


def _parts(item: object) -> list[object]:
    if isinstance(item, Mapping):
        return list(item.values())
    return list(item) if isinstance(item, list | tuple) else [item]
