"""Tells which data cannot be relied on to end."""

from functools import singledispatch
from typing import Any

from torch.utils.data import DataLoader, IterableDataset

#: A length from here on stands for "endless", as that of grain's `repeat()` does.
ENDLESS_LENGTH = 10**9


@singledispatch
def may_be_endless(data: Any) -> bool:
    """Tell whether a dataset, a sampler or any other iterable may never end. This reads nothing."""
    if isinstance(data, IterableDataset):  # Its length, if it has one, is often a nominal epoch.
        return True
    if isinstance(data, DataLoader):
        return may_be_endless(data.dataset) or has_endless_sampler(data)
    return _lacks_length(data)


def has_endless_sampler(loader: DataLoader[Any]) -> bool:
    """Tell whether a loader may draw rows for ever, however few its dataset has."""
    samplers = [loader.sampler, loader.batch_sampler]
    return any(_lacks_length(sampler) for sampler in samplers if sampler is not None)


def _lacks_length(data: Any) -> bool:
    try:
        return len(data) >= ENDLESS_LENGTH
    except TypeError:
        return True
