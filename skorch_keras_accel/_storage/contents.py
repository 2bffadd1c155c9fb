"""Hashes the items of a dataset, which may come from files that changed since an earlier run."""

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

#: One hash for each part of a dataset's items, such as x and y.
PartDigests = list[str]


class Contents:
    """The hashes of all that a dataset yields. Creating it reads the dataset once.

    Parameters
    ----------
    dataset
        A dataset, or a `DataLoader` around one.
    group
        The processes that share the reading, or None for a single process.

    Attributes
    ----------
    digests
        The hashes of the whole dataset, one for each part of its items.
    blocks
        The hashes of each block of items, by the index of the block's first item.
    """

    def __init__(self, dataset: Any, group: Any) -> None:
        self.dataset: Any = dataset.dataset if isinstance(dataset, DataLoader) else dataset
        self.is_map_style = _is_map_style(self.dataset)
        self.blocks = self._hash_blocks(group)

        # Each tuple has the hashes of one part, from all blocks.
        digests_by_part = zip_longest(*self.blocks.values())
        self.digests = [plain_fingerprint(digests) for digests in digests_by_part]

    def may_equal(self, earlier: PartDigests) -> bool:
        """Tell whether every part is as in an earlier run, or else is random."""
        if len(earlier) != len(self.digests):
            return False
        changed = [part for part, digest in enumerate(earlier) if digest != self.digests[part]]
        return all(self._is_random(part) for part in changed)

    def _is_random(self, part: int) -> bool:
        """Tell whether a part differs when it is read again, as after augmentation."""
        return any(
            self._hash_block(start)[part] != digests[part] for start, digests in self.blocks.items()
        )

    def _hash_blocks(self, group: Any) -> dict[int, PartDigests]:
        if is_in_memory(self.dataset):  # The checkpoint's name has a hash of its arrays already.
            return {}
        if not self.is_map_style:  # An iterable dataset is a single block.
            return {0: self._hash_block(0)}

        starts = range(0, len(self.dataset), BLOCK_ITEMS)
        if group is None or not starts:
            return {start: self._hash_block(start) for start in starts}

        own_starts = starts[group.rank :: group.size]
        own_blocks = [(start, self._hash_block(start)) for start in own_starts]
        blocks = []
        for blocks_of_rank in group.all_gather_object("a dataset's hash", own_blocks):
            blocks.extend(blocks_of_rank)
        return dict(sorted(blocks))

    def _hash_block(self, start: int) -> PartDigests:
        digests: PartDigests = []
        with seeded(0):
            for item in self._items_of_block(start):
                # Each part is hashed together with that part's hash of the items before.
                pairs = zip_longest(digests, _parts_of(item))
                digests = [plain_fingerprint(pair) for pair in pairs]
        return digests

    def _items_of_block(self, start: int) -> Iterator[object]:
        if not self.is_map_style:
            return iter(self.dataset)
        stop = min(start + BLOCK_ITEMS, len(self.dataset))
        return (self.dataset[index] for index in range(start, stop))


def _is_map_style(dataset: object) -> bool:
    if isinstance(dataset, IterableDataset):
        return False
    return hasattr(dataset, "__getitem__") and isinstance(dataset, Sized)


def is_in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return is_in_memory(dataset.dataset)
    return type(dataset) in (Dataset, TensorDataset, list, tuple)


def _parts_of(item: object) -> list[object]:
    if isinstance(item, Mapping):
        return list(item.values())
    if isinstance(item, list | tuple):
        return list(item)
    return [item]


@contextmanager
def restoring_generators(datasets: list[object]) -> Iterator[None]:
    """Restore the datasets' own random generators after a block.

    Otherwise reading a dataset for its hash would change what training draws from it.
    """
    with ExitStack() as undo:
        for obj in _reachable_from(datasets, depth=SEARCH_DEPTH):
            if isinstance(obj, np.random.Generator):
                undo.callback(setattr, obj.bit_generator, "state", obj.bit_generator.state)
            elif isinstance(obj, np.random.RandomState):
                undo.callback(obj.set_state, obj.get_state(legacy=False))
            elif isinstance(obj, torch.Generator):
                undo.callback(obj.set_state, obj.get_state())
            elif type(obj) is random.Random:
                undo.callback(obj.setstate, obj.getstate())
        yield


def _reachable_from(value: object, depth: int) -> Iterator[Any]:
    """Yield a value, and what its items or attributes lead to in at most `depth` steps."""
    yield value
    if depth == 0 or isinstance(value, type | ModuleType):
        return

    if isinstance(value, list | tuple):
        children = value
    else:
        children = list(getattr(value, "__dict__", {}).values())
    for child in children[:SEARCH_WIDTH]:
        yield from _reachable_from(child, depth - 1)
