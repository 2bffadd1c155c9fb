"""An X that only names its rows, as file names do, and the net's `dataset` that reads them."""

from collections.abc import Callable
from itertools import islice
from numbers import Number
from os import PathLike
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from skorch.dataset import Dataset
from torch.utils.data import IterableDataset

from .._utils.types import AnyDataset, Params
from .arrays import count_given_rows, from_column, from_torch, leaves, named_arrays
from .datasets import as_dataset

#: How many values of a column or a row are searched for a name.
N_LOOKED_AT = 8


def are_names(X: Any, takes_raw_tables: bool) -> bool:
    """Tell whether X is nothing that a model could take: it has text or paths, or is one column.

    A model that `takes_raw_tables` has its own use for the text in a table.
    """
    is_column = any(isinstance(row, str | bytes | PathLike | Number) for row in _first_rows(X))
    return is_column or (not takes_raw_tables and _has_name(X))


def _has_name(data: Any) -> bool:
    if isinstance(data, str | bytes | PathLike):
        return True

    named = named_arrays(data)
    if named is not None:
        return any(_has_name(part) for part in named.values())
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        columns = [column for column in frame.iter_columns() if not column.dtype.is_numeric()]
        return any(_has_name(column.head(N_LOOKED_AT).to_list()) for column in columns)

    is_numeric = isinstance(data, np.ndarray) and data.dtype.kind in "biuf"
    return not is_numeric and any(_has_name(row) for row in _first_rows(data))


def _first_rows(data: Any) -> list[Any]:
    data = from_column(data)
    if isinstance(data, list | tuple | range) or getattr(data, "ndim", None) == 1:
        return list(islice(from_torch(data), N_LOOKED_AT))
    return list(data[:N_LOOKED_AT]) if isinstance(data, np.ndarray) and data.ndim else []


def open_names(
    make_dataset: Callable[..., Any], options: Params, X: Any, y: Any, suffix: str
) -> AnyDataset:
    """Return the dataset that reads the rows in X. Errors add `suffix` to arguments' names."""
    if isinstance(X, str | bytes | PathLike):
        raise ValueError(f"X{suffix} is one name. Pass a list with a name for each row.")
    n_names = count_given_rows(X)
    if y is not None and count_given_rows(y) != n_names:
        raise ValueError(
            f"X{suffix} has {n_names} rows, but y{suffix} has {count_given_rows(y)}. Each needs "
            "one row per sample."
        )

    if isinstance(make_dataset, type) and issubclass(make_dataset, Dataset):
        # skorch would take each string of a list for a column, and a series for a frame.
        X = _column_as_array(X)
        y = _column_as_array(y)
    elif not hasattr(X, "columns"):  # A frame's index may hold ids, by which y is looked up too.
        X = _renumbered(X)
        y = _renumbered(y)

    made = make_dataset(X, y, **options)
    dataset = as_dataset(made)
    if dataset is None:
        raise TypeError(
            f"dataset must return a torch Dataset or a keras.utils.PyDataset, but has returned a "
            f"{type(made).__name__}. Subclass one of them."
        )
    return dataset


def _column_as_array(data: Any) -> Any:
    is_column = isinstance(data, list | tuple) or getattr(data, "ndim", None) == 1
    return np.asarray(from_torch(data)) if is_column else from_column(data)


def _renumbered(data: Any) -> Any:
    """Let `series[i]` be the row at position i, which it is not after a split or a shuffle."""
    is_series = hasattr(data, "reset_index") and data.ndim == 1
    return data.reset_index(drop=True) if is_series else data


def hands_on_text(dataset: Any) -> bool:
    """Tell whether a dataset gives strings, and so has not read anything by them."""
    item = next(iter(dataset), None) if isinstance(dataset, IterableDataset) else dataset[0]
    features = item[0] if isinstance(item, tuple | list) else item
    return any(isinstance(value, str) for value in leaves(features))
