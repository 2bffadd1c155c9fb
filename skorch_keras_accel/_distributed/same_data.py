"""A hash of data that ignores what a dataset remembers of the rows that it has read."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from .._storage.fingerprint import fingerprint
from .._utils.introspection import is_installed
from .._utils.seeding import seeded

#: How many rows of a dataset are looked at, or how many batches of a PyDataset.
ROWS, BATCHES = 16, 2


def sampled_fingerprint(data: object, simplify: Callable[[object], object]) -> str:
    """Hash a dataset of the user's by its arrays, its length and some of its targets.

    Each process reads other rows, so a dataset's cache or log differs although its data do not.
    """

    def sampled(value: Any) -> object:
        bases = {cls.__name__ for cls in type(value).__mro__}
        is_own = bases & {"Dataset", "PyDataset"} and not is_installed(type(value))
        if not is_own or isinstance(value, IterableDataset) or not hasattr(value, "__len__"):
            return simplify(value)
        count = min(len(value), BATCHES if "PyDataset" in bases else ROWS)
        items = [value[i] for i in np.linspace(0, len(value) - 1, count, dtype=int).tolist()]
        targets = (each[1:] or each if isinstance(each, tuple | list) else each for each in items)
        arrays = {k: v for k, v in getattr(value, "__dict__", {}).items() if hasattr(v, "shape")}
        return [len(value), arrays, *targets]

    with seeded(0):
        return fingerprint(data, sampled, follow_hidden=False)
