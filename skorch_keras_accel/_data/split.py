"""The choice of validation rows."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split
from torch.utils.data import IterableDataset, Subset

from .._utils.types import Params, Split
from .datasets import SplitPart

AUTO_FRACTION = 0.2
#: Returns the label of each row, if the split is to be stratified.
Strata = Callable[[], np.ndarray] | None


def check_train_split(split: object) -> None:
    is_fraction = isinstance(split, float) and 0 < split < 1
    is_splitter = callable(split) or hasattr(split, "get_n_splits")
    if not (split is None or split is False or split == "auto" or is_fraction or is_splitter):
        raise ValueError(
            "train_split must be 'auto', None, a fraction between 0 and 1, or a splitter such as "
            f"TimeSeriesSplit or skorch.dataset.ValidSplit, got {split!r}."
        )


def check_validation_data(valid: tuple[object, ...], train_split: object, groups: Params) -> None:
    """Check that `X_val`, `y_val` and `sample_weight_val` go with each other and the split."""
    if valid[0] is None and any(each is not None for each in valid):
        raise ValueError("y_val and sample_weight_val need X_val.")
    if valid[0] is not None and (train_split not in ("auto", None, False) or groups):
        raise ValueError(
            "X_val cannot be combined with groups or with a train_split, got train_split="
            f"{train_split!r}. Leave it at 'auto'."
        )


def split_dataset(
    dataset: Any, y: object, train_split: Any, is_needed: bool, strata: Strata, fit_params: Params
) -> Split:
    """Split a dataset, with NumPy's global generator. "auto" does so only if that `is_needed`."""
    is_sklearns = hasattr(train_split, "get_n_splits")
    if fit_params and not (callable(train_split) or is_sklearns):
        raise ValueError(
            f"{', '.join(fit_params)} has no effect with train_split={train_split!r}. "
            "Use a splitter such as GroupKFold()."
        )
    chosen = (is_needed and AUTO_FRACTION) if isinstance(train_split, str) else train_split
    if not chosen:
        return dataset, None
    if isinstance(dataset, IterableDataset) and (hasattr(chosen, "cv") or not callable(chosen)):
        raise ValueError(
            "train_split cannot hold rows out of an IterableDataset, a PyDataset or a DataLoader. "
            "Pass the validation data as X_val."
        )
    if callable(chosen):
        return chosen(dataset, *(() if y is None else (y,)), **fit_params)
    rows, labels = np.arange(len(dataset)), strata and strata()
    if is_sklearns:
        ((train, valid),) = deque(train_split.split(rows[:, None], labels, **fit_params), maxlen=1)
        return Subset(dataset, train), Subset(dataset, valid)
    try:
        parts = train_test_split(rows, test_size=chosen, stratify=labels)
    except ValueError:  # A class has too few rows to appear on both sides.
        parts = train_test_split(rows, test_size=chosen)
    train, valid = (Subset(dataset, np.sort(part)) for part in parts)  # type: ignore[arg-type]
    return train, valid


def as_part(rows: Any, dataset: object, train_split: object) -> Any:
    """Mark a splitter's result as a part of the dataset, if it is one."""
    is_part = type(rows) is Subset and rows.dataset is dataset
    return (
        SplitPart(rows, is_users_choice=not isinstance(train_split, str | float))
        if is_part
        else rows
    )
