"""Checks of a fit's data that need more than one array: the built model, or the other rows."""

from typing import Any

import keras
import numpy as np
from skorch.callbacks import EpochScoring
from skorch.utils import is_skorch_dataset

from .._callbacks.traits import uses_cache
from .._targets import BaseRegression, Reconstruction, Targets, Values, metrics
from .._utils.types import AnyDataset, Arrays, Data
from . import rounding, scales, tables
from .arrays import leaves
from .columns import column_names
from .datasets import Rows
from .inputs import InputSpec
from .reader import TARGETS, Reader


def check_values(
    X: Data, dataset: AnyDataset, inputs: InputSpec, module: keras.Model, is_new: bool
) -> None:
    """Refuse training values that would reach the built model with their meaning lost."""
    if not is_new and inputs.categories is not None and not isinstance(X, dict):
        tables.check_known(X, inputs.categories)
    if isinstance(dataset, Rows):
        rounding.check_ids(inputs, module, dataset.X)
        if is_new:
            rounding.check_spread(inputs, dataset.X, _number_labels(X, inputs))


def _number_labels(X: Data, inputs: InputSpec) -> list[Any] | None:
    """Return the table's column behind each column of numbers, if the model gets those as one."""
    names = column_names(X)
    if inputs.categories is not None:
        return tables.number_labels(inputs.categories, names or list(range(len(inputs.categories))))
    return names if inputs.input_columns is None else None


def check_validation_rows(
    valid: AnyDataset, y_val: Arrays | None, *, train: AnyDataset, targets: Targets, reader: Reader
) -> None:
    """Refuse the rows of `X_val` unless they are of the same kind as the training rows."""
    reproduces_x = isinstance(targets, Reconstruction)
    if y_val is not None:
        targets.check(y_val)  # type: ignore[arg-type]
    elif reader.first_block(train)[TARGETS] is not None and not reproduces_x:
        raise ValueError("X_val needs y_val, since the net trains on y.")

    if isinstance(train, Rows) and isinstance(valid, Rows):
        scales.check_same_scale(train.X, valid.X, "X")
        if isinstance(targets, Values) and not reproduces_x:
            scales.check_same_scale(train.y, valid.y, "y")


def check_missing_targets(
    dataset: AnyDataset, compiled_metrics: list[object], targets: Values, reader: Reader
) -> None:
    """If y has NaN, refuse a metric that cannot leave it out."""
    if not metrics.describe_all(compiled_metrics):
        return
    y = reader.column(dataset, TARGETS)
    if any(np.isnan(array).any() for array in leaves(y)):
        n_targets = y[0].size if isinstance(targets, BaseRegression) else None
        metrics.check_for_missing_targets(compiled_metrics, n_targets)


def check_scorers_get_y(
    callbacks: list[tuple[str, Any]], use_caching: bool | str, train: Any, valid: Any
) -> None:
    """Refuse a scoring callback that needs y, if skorch cannot take that from the dataset.

    `use_caching` is the net's. With the cache, a callback has the targets of the epoch's batches.
    """
    for name, callback in callbacks:
        if type(callback) is not EpochScoring:
            continue
        is_cached = uses_cache(callback, use_caching)
        dataset = train if callback.on_train else valid
        if is_cached or dataset is None or is_skorch_dataset(dataset):
            continue
        # A function of the user's, or the net's own `score`, may read the targets itself.
        scoring = callback.scoring_
        if isinstance(scoring, str) or type(scoring).__module__.startswith("sklearn.metrics"):
            raise ValueError(
                f"The callback {name} needs y, but with use_caching=False skorch finds that only "
                "in arrays and in its own Dataset. Set use_caching=True, which scores the epoch's "
                "batches."
            )
