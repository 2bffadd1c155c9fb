"""The state in which a net starts a fit. A checkpoint's name does not say it, so the file does."""

from collections.abc import Callable

from .._fit.adapter import ModelAdapter
from .._utils.types import Params
from .fingerprint import fingerprint, plain_fingerprint


def weight_digests(adapter: ModelAdapter) -> list[str]:
    """Hash each tensor of a net's modules and criteria."""
    parts = map(adapter.part, adapter.module_names + adapter.criterion_names)
    return [plain_fingerprint(tensor) for part in parts for tensor in part.state_dict().values()]


def describe_start(adapter: ModelAdapter, initial_digests: list[str]) -> Params:
    """Describe the state in which a net starts a fit, given its weights as they were built."""
    digests = weight_digests(adapter)
    initial = set(initial_digests)
    is_initial = [digest in initial for digest in digests]
    optimizers = [adapter.part(name).state_dict() for name in adapter.optimizer_names]
    settings = [adapter.settings_of_parts(), optimizers]
    digest = fingerprint(settings, adapter.hashable, follow_mutable=False)
    return {"weights": digests, "is_initial": is_initial, "settings": digest}


def is_same_start(ours: Params, theirs: Params, rebuilt_digests: Callable[[], list[str]]) -> bool:
    """Compare two descriptions. Weights may differ only where both are fresh random draws.

    `rebuilt_digests` hashes the weights of a module that is built with another seed. A weight that
    the build function loads from a file is the same there, and a random one is not.
    """
    if ours["settings"] != theirs["settings"] or len(ours["weights"]) != len(theirs["weights"]):
        return False
    for position, digest in enumerate(ours["weights"]):
        if digest == theirs["weights"][position]:
            continue
        are_fresh = ours["is_initial"][position] and theirs["is_initial"][position]
        is_random = are_fresh and digest not in rebuilt_digests()
        if not is_random:
            return False
    return True
