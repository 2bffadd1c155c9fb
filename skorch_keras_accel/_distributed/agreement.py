"""Checks that all processes of a fit were given the same."""

from collections.abc import Callable

from .._storage.fingerprint import fingerprint
from .._utils.types import Params
from .group import Group
from .same_data import sampled_fingerprint

#: Parameters that may differ between processes.
PER_PROCESS = {"verbose", "device", "callbacks__print_log__sink"}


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
        check_same(group, "data", sampled_fingerprint(data, hashable))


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
