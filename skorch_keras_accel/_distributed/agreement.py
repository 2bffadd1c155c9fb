"""Checks that all processes of a fit were given the same."""

from collections.abc import Callable
from typing import Any

import numpy as np
from torch.utils.data import IterableDataset

from .._storage.fingerprint import fingerprint
from .._utils.introspection import is_installed
from .._utils.seeding import seeded
from .._utils.types import Params
from .group import Group

#: Parameters that may differ between processes.
PER_PROCESS = {"verbose", "device", "callbacks__print_log__sink"}
#: How many rows of a torch dataset are looked at.
SAMPLED_ROWS = 16
#: How many batches of a Keras `PyDataset` are looked at.
SAMPLED_BATCHES = 2


def check_same_parameters(group: Group, params: Params) -> None:
    """Compare those of a net's parameters that are numbers or text."""
    compared = {
        name: params[name]
        for name in sorted(params.keys() - PER_PROCESS)
        if isinstance(params[name], int | float | str)
    }
    check_same(group, "parameters", compared)


def check_same_data(group: Group, data: object, hashable: Callable[..., object]) -> None:
    """Compare exact hashes of the data and, if those differ, a sample of their rows."""
    own_hash = fingerprint(data, hashable, follow_hidden=False)
    if len(set(group.all_gather_object("the hashes of the data", own_hash))) > 1:
        check_same(group, "data", _sampled_fingerprint(data, hashable))


def check_same(group: Group, what: str, value: object) -> None:
    """Raise in all processes unless a value has the same `repr` in each."""
    first, *others = group.all_gather_object(f"the {what}", value)
    differing = [other for other in others if repr(other) != repr(first)]
    if not differing:
        return

    if isinstance(value, dict):
        other = differing[0]
        names = [name for name in other | first if repr(other.get(name)) != repr(first.get(name))]
        what += f" ({', '.join(names)})"
    raise ValueError(
        f"The processes of this fit have different {what}. Each must get the same, and takes "
        "its own rows of every batch. Seed whatever shuffles or samples, such as a search or "
        "its cv."
    )


# A hash of data that ignores what a dataset remembers of the rows that it has read


def _sampled_fingerprint(data: object, simplify: Callable[[object], object]) -> str:
    """Hash data, but a dataset of the user's only by its arrays, its length and some targets.

    Each process reads other rows, so a dataset's cache or log differs although its data do not.
    `simplify` returns what is hashed for any other object.
    """

    def summarize(value: object) -> object:
        return _summarize_dataset(value) if _is_users_dataset(value) else simplify(value)

    with seeded(0):  # A dataset may draw random numbers as it is read.
        return fingerprint(data, summarize, follow_hidden=False)


def _is_users_dataset(value: object) -> bool:
    """Tell whether a value is an indexed dataset whose class is from no installed library."""
    if _base_class_names(value).isdisjoint({"Dataset", "PyDataset"}):
        return False
    if is_installed(type(value)):
        return False
    return hasattr(value, "__len__") and not isinstance(value, IterableDataset)


def _summarize_dataset(dataset: Any) -> list[object]:
    holds_batches = "PyDataset" in _base_class_names(dataset)
    n_samples = min(len(dataset), SAMPLED_BATCHES if holds_batches else SAMPLED_ROWS)
    indices = np.linspace(0, len(dataset) - 1, n_samples, dtype=int).tolist()
    targets = [_without_inputs(dataset[index]) for index in indices]

    attributes = getattr(dataset, "__dict__", {})
    arrays = {name: value for name, value in attributes.items() if hasattr(value, "shape")}
    return [len(dataset), arrays, *targets]


def _without_inputs(item: object) -> object:
    """Return what follows the inputs in a dataset's item, or the whole item if nothing does."""
    if isinstance(item, tuple | list) and len(item) > 1:
        return item[1:]
    return item


def _base_class_names(value: object) -> set[str]:
    """Return the names of a value's classes, which tell a `PyDataset` without importing Keras."""
    return {cls.__name__ for cls in type(value).__mro__}
