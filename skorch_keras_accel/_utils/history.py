"""The figures in a net's history, without its bookkeeping."""

from numbers import Real
from typing import Any

#: One epoch's losses, scores and duration by name, with its number under "epoch".
Figures = dict[str, float]


def is_bookkeeping(key: str) -> bool:
    """Tell whether an entry of an epoch is skorch's own, and no measurement."""
    suffixes = ("_best", "_batch_count", "_batch_size")
    return key == "batches" or key.startswith("event_") or key.endswith(suffixes)


def keras_name(key: str) -> str:
    """Return Keras's name for an entry of an epoch, such as val_loss for valid_loss."""
    return key.removeprefix("train_").replace("valid_", "val_", key.startswith("valid_"))


def figures(epoch: dict[str, Any]) -> Figures:
    """Return the measurements in one epoch of a history."""
    numbers = ((key, value) for key, value in epoch.items() if isinstance(value, Real))
    return {key: float(value) for key, value in numbers if not is_bookkeeping(key)}


def batch_rows(history: list[Any]) -> list[dict[str, Any]]:
    """Return `history[-1]["batches"]`, without copying the list of all epochs as skorch does."""
    return list.__getitem__(history, -1)["batches"]
