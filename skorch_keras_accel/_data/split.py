"""The choice of validation rows."""

from collections.abc import Iterable
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split
from skorch.callbacks.scoring import ScoringBase
from torch.utils.data import IterableDataset, Subset

AUTO_FRACTION = 0.2


def needs_validation(callback: Any) -> bool:
    """Tell whether a skorch or Keras callback does nothing without validation scores."""
    if isinstance(callback, ScoringBase):
        return not callback.on_train
    if not getattr(callback, "save_best_only", True):
        return False
    monitor = getattr(callback, "monitor", None)
    return isinstance(monitor, str) and monitor.startswith(("val_", "valid_"))


def check_train_split(split: Any) -> None:
    is_fraction = isinstance(split, float) and 0 < split < 1
    if not (split is None or split is False or split == "auto" or is_fraction or callable(split)):
        raise ValueError(
            "train_split must be 'auto', None, a fraction between 0 and 1, or a splitter such as "
            f"skorch.dataset.ValidSplit, got {split!r}."
        )


def check_splittable(dataset: Any) -> None:
    if isinstance(dataset, IterableDataset):
        raise ValueError(
            "train_split cannot hold rows out of an IterableDataset, a PyDataset or a DataLoader. "
            "Pass the validation data as X_val."
        )


def hold_out(dataset: Any, fraction: float, strata: np.ndarray | None) -> Iterable[Subset[Any]]:
    """Split off a fraction of the rows, drawn with NumPy's global generator."""
    rows = np.arange(len(dataset))
    try:
        parts = train_test_split(rows, test_size=fraction, stratify=strata)
    except ValueError:  # A class has too few rows to appear on both sides.
        parts = train_test_split(rows, test_size=fraction)
    return [Subset(dataset, np.sort(part)) for part in parts]  # type: ignore[arg-type]
