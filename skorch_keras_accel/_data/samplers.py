"""Lets a sampler that was made for all rows of X draw from one side of a split."""

from collections.abc import Iterator, Sized
from typing import Any

from .._utils.types import Params
from .datasets import SplitPart


def for_part(options: Params, dataset: object) -> Params:
    """Return a loader's options, with any sampler over all rows confined to the dataset's rows."""
    if not isinstance(dataset, SplitPart):
        return options

    options = dict(options)
    for name, wrapper in (("sampler", _RowSampler), ("batch_sampler", _BatchSampler)):
        sampler = options.get(name)
        if sampler is not None and not _is_made_for(dataset, sampler):
            positions = {int(row): position for position, row in enumerate(dataset.indices)}
            options[name] = wrapper(sampler, positions)
    return options


def _is_made_for(part: SplitPart, sampler: Any) -> bool:
    """Tell whether the user has made a sampler for the part's rows, as skorch would need it."""
    sampler = getattr(sampler, "sampler", sampler)  # A batch sampler wraps one of rows.
    for name in ("weights", "data_source"):  # torch's samplers have an entry there for each row.
        if hasattr(sampler, name):
            return len(getattr(sampler, name)) == len(part)

    has_its_length = isinstance(sampler, Sized) and len(sampler) == len(part)
    return has_its_length and part.is_users_choice


class _RowSampler:
    """Yields the position of each drawn row in the part, and skips rows of the other part."""

    def __init__(self, sampler: Any, positions: dict[int, int]) -> None:
        self.sampler = sampler
        self.positions = positions

    def __iter__(self) -> Iterator[int]:
        for row in self.sampler:
            if int(row) in self.positions:
                yield self.positions[int(row)]


class _BatchSampler:
    """Yields each drawn batch as positions in the part, without rows of the other part."""

    def __init__(self, sampler: Any, positions: dict[int, int]) -> None:
        self.sampler = sampler
        self.positions = positions

    def __iter__(self) -> Iterator[list[int]]:
        for rows in self.sampler:
            batch = list(_RowSampler(rows, self.positions))
            if batch:
                yield batch
