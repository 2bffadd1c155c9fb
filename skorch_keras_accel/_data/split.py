"""The choice of validation rows."""

from collections import deque
from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.model_selection import train_test_split
from torch.utils.data import IterableDataset, Subset

from .._utils.types import Params, Split
from .datasets import SplitPart

#: The share of rows that `train_split="auto"` holds out.
AUTO_FRACTION = 0.2
#: Returns the label of each row, if the split is to be stratified.
Strata = Callable[[], np.ndarray] | None


def check_train_split(split: object) -> None:
    """Raise unless a value is valid for the parameter `train_split`."""
    is_off = split is None or split is False
    is_fraction = isinstance(split, float) and 0 < split < 1
    is_splitter = callable(split) or hasattr(split, "get_n_splits")
    if not (is_off or split == "auto" or is_fraction or is_splitter):
        raise ValueError(
            "train_split must be 'auto', None, a fraction between 0 and 1, or a splitter such as "
            f"TimeSeriesSplit or skorch.dataset.ValidSplit, got {split!r}."
        )


def check_validation_data(valid: tuple[object, ...], train_split: object, groups: Params) -> None:
    """Check that `X_val`, `y_val` and `sample_weight_val` go with each other and the split."""
    has_x_val = valid[0] is not None
    if not has_x_val and any(data is not None for data in valid):
        raise ValueError("y_val and sample_weight_val need X_val.")
    if has_x_val and (train_split not in ("auto", None, False) or groups):
        raise ValueError(
            "X_val cannot be combined with groups or with a train_split, got train_split="
            f"{train_split!r}. Leave it at 'auto'."
        )


def split_dataset(
    dataset: Any, y: object, train_split: Any, is_needed: bool, strata: Strata, fit_params: Params
) -> Split:
    """Split a dataset, with NumPy's global generator. "auto" does so only if that `is_needed`."""
    is_cross_validator = hasattr(train_split, "get_n_splits")
    if fit_params and not (callable(train_split) or is_cross_validator):
        raise ValueError(
            f"{', '.join(fit_params)} has no effect with train_split={train_split!r}. "
            "Use a splitter such as GroupKFold()."
        )

    is_automatic = isinstance(train_split, str)
    if is_automatic:
        train_split = AUTO_FRACTION if is_needed else None
    if not train_split:
        return dataset, None

    # A `ValidSplit`, which has `cv`, picks rows. Other callables may bring their own dataset.
    picks_rows = hasattr(train_split, "cv") or not callable(train_split)
    if picks_rows and isinstance(dataset, IterableDataset):
        cause = "A callback needs validation scores, but " if is_automatic else ""
        raise ValueError(
            f"{cause}train_split cannot hold rows out of a generator, an IterableDataset, a "
            "PyDataset or a DataLoader. Pass the validation data as X_val."
        )

    if callable(train_split):
        if y is None:
            return train_split(dataset, **fit_params)
        return train_split(dataset, y, **fit_params)

    rows = np.arange(len(dataset))
    labels = None if strata is None else strata()
    if is_cross_validator:
        train, valid = _last_fold(train_split, rows, labels, fit_params)
    else:
        train, valid = _random_split(rows, labels, valid_fraction=train_split)
    return Subset(dataset, train), Subset(dataset, valid)


def _last_fold(
    cross_validator: Any, rows: np.ndarray, labels: np.ndarray | None, fit_params: Params
) -> tuple[Any, Any]:
    """Return the training and the validation rows of a scikit-learn splitter's last fold."""
    folds = cross_validator.split(rows[:, None], labels, **fit_params)
    (last,) = deque(folds, maxlen=1)  # The earlier folds are not kept in memory.
    return last


def _random_split(
    rows: np.ndarray, labels: np.ndarray | None, valid_fraction: float
) -> tuple[Any, Any]:
    """Return sorted training and validation rows, stratified by the labels where possible."""
    try:
        train, valid = train_test_split(rows, test_size=valid_fraction, stratify=labels)
    except ValueError:  # A class has too few rows to appear on both sides.
        train, valid = train_test_split(rows, test_size=valid_fraction)
    return np.sort(train), np.sort(valid)


def as_part(rows: Any, dataset: object, train_split: object) -> Any:
    """Mark a splitter's result as a part of the dataset, if it is one."""
    if type(rows) is not Subset or rows.dataset is not dataset:
        return rows
    return SplitPart(rows, is_users_choice=not isinstance(train_split, str | float))
