"""Reads the losses and scores in a net's history, without its bookkeeping."""

import json
import re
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
    if key.startswith("valid_"):
        return "val_" + key.removeprefix("valid_")
    return key.removeprefix("train_")


def figures(epoch: dict[str, Any]) -> Figures:
    """Return the measurements in one epoch of a history."""
    return {
        key: float(value)
        for key, value in epoch.items()
        if isinstance(value, Real) and not is_bookkeeping(key)
    }


def batch_rows(history: list[Any]) -> list[dict[str, Any]]:
    """Return `history[-1]["batches"]`, without copying the list of all epochs as skorch does."""
    return list.__getitem__(history, -1)["batches"]


def rows_of_first_epoch(history: list[dict[str, Any]] | None) -> int:
    """Return how many rows the first epoch has trained and validated on, or 0 if there was none."""
    if not (isinstance(history, list) and history):
        return 0
    batches = list.__getitem__(history, 0).get("batches", ())
    return sum(row.get("train_batch_size", 0) + row.get("valid_batch_size", 0) for row in batches)


def metric_of(key: str) -> str:
    """Return what an entry of an epoch measures, such as "auc" for val_auc or valid_auc_best."""
    return re.sub(r"^(train|valid|val)_|_best$", "", key)


def history_as_json(history: Any) -> str:
    """Return a history as JSON, with any arrays and tensors in it as lists."""
    return json.dumps(history.to_list(), default=_as_list)


def _as_list(value: object) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"The history holds a {type(value).__name__}, which JSON cannot store.")
    return value.tolist()
