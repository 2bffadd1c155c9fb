"""What tells a fit from others that have the same parameters and were called with the same data.

That is the state in which the net starts, and what a dataset reads from its files. The name of a
checkpoint holds neither, so the file does.
"""

from collections.abc import Callable, Iterator, Mapping, Sized
from functools import partial
from itertools import islice
from typing import Any

from skorch.dataset import Dataset
from torch.utils.data import DataLoader, IterableDataset, Subset, TensorDataset

from .._step import ModelAdapter
from .._utils.seeding import seeded
from .._utils.types import Params
from .fingerprint import fingerprint

#: The processes of a fit share the reading of a dataset in blocks of this many items.
BLOCK_ITEMS = 256
#: This many items are read twice, to find the parts that are random.
PROBED_ITEMS = 8


def weight_digests(adapter: ModelAdapter) -> list[str]:
    """Hash each tensor of a net's modules and criteria."""
    parts = map(adapter.part, adapter.module_names + adapter.criterion_names)
    return [_digest(tensor) for part in parts for tensor in part.state_dict().values()]


def describe_start(adapter: ModelAdapter, initial_digests: list[str]) -> Params:
    """Describe the state in which a net starts a fit, given its weights as they were built."""
    digests = weight_digests(adapter)
    initial = set(initial_digests)
    is_initial = [digest in initial for digest in digests]
    optimizers = [adapter.part(name).state_dict() for name in adapter.optimizer_names]
    settings = [adapter.settings_of_parts(), optimizers]
    digest = fingerprint(settings, adapter.hashable, follow_mutable=False)
    return {"weights": digests, "is_initial": is_initial, "settings": digest}


def is_same_fit(ours: Params, theirs: Params, rebuilt_digests: Callable[[], list[str]]) -> bool:
    """Compare two descriptions. Weights may differ only where both are fresh random draws.

    A weight is random if building the module with another seed gives it another value. One that
    the build function loads from a file is not.
    """
    if any(ours[key] != theirs[key] for key in ("settings", "data")):
        return False
    if len(ours["weights"]) != len(theirs["weights"]):
        return False
    for position, digest in enumerate(ours["weights"]):
        if digest != theirs["weights"][position]:
            are_fresh = ours["is_initial"][position] and theirs["is_initial"][position]
            if not are_fresh or digest in rebuilt_digests():
                return False
    return True


def data_digest(dataset: Any, group: Any) -> str | None:
    """Hash all that a dataset gives, unless it only holds arrays. `group` shares the reading."""
    if isinstance(dataset, DataLoader):
        dataset = dataset.dataset
    if _is_in_memory(dataset):
        return None
    is_indexed = hasattr(dataset, "__getitem__") and not isinstance(dataset, IterableDataset)
    if not (is_indexed and isinstance(dataset, Sized)):
        return _items_digest(partial(iter, dataset), _steady_parts(partial(iter, dataset)))

    steady = _steady_parts(partial(_block, dataset, 0))
    starts = range(0, len(dataset), BLOCK_ITEMS)
    own = starts if group is None else starts[group.rank :: group.size]
    digests = [[start, _items_digest(partial(_block, dataset, start), steady)] for start in own]
    if group is not None:
        digests = [each for part in group.exchange("a hash of the data", digests) for each in part]
    return _digest(sorted(digests))


def _is_in_memory(dataset: Any) -> bool:
    if type(dataset) is Subset:
        return _is_in_memory(dataset.dataset)
    return type(dataset) in (Dataset, TensorDataset, list, tuple)


def _block(dataset: Any, start: int) -> Iterator[object]:
    return (dataset[index] for index in range(start, min(start + BLOCK_ITEMS, len(dataset))))


def _parts(item: object) -> list[object]:
    if isinstance(item, Mapping):
        return list(item.values())
    return list(item) if isinstance(item, list | tuple) else [item]


def _steady_parts(read: Callable[[], Iterator[object]]) -> list[int]:
    """Return which parts of an item, such as x and y, are the same whenever they are read.

    The global generators are seeded, so only augmentation with a generator of its own is not.
    """
    passes = []
    for _ in range(2):
        with seeded(0):
            items = [list(map(_digest, _parts(item))) for item in islice(read(), PROBED_ITEMS)]
        passes.append(list(zip(*items, strict=False)))
    pairs = enumerate(zip(*passes, strict=False))
    return [position for position, (first, second) in pairs if first == second]


def _items_digest(read: Callable[[], Iterator[object]], steady: list[int]) -> str:
    digest = ""
    with seeded(0):
        for parts in map(_parts, read()):
            digest = _digest([digest, [parts[position] for position in steady]])
    return digest


def _digest(value: object) -> str:
    return fingerprint(value, lambda part: part, follow_mutable=False)
