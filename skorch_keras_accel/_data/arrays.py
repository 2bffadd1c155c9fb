"""Checks that turn a user's X, y and weights into arrays, without copying large ones."""

from collections.abc import Callable, Mapping
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array

FLOAT32_MAX = float(np.finfo(np.float32).max)
#: Checked first, since `isinstance(data, Mapping)` takes longer than most mapped functions do.
_ARRAYS = {np.ndarray, torch.Tensor}


def map_arrays(function: Callable[..., Any], data: Any, *others: Any) -> Any:
    """Apply a function to an array, or to each array in a dict or list of them."""
    if type(data) in _ARRAYS:
        return function(data, *others)
    if data is None:
        return None
    if isinstance(data, Mapping):
        return {k: map_arrays(function, v, *[each[k] for each in others]) for k, v in data.items()}
    if isinstance(data, list | tuple):
        return [map_arrays(function, *items) for items in zip(data, *others, strict=True)]
    return function(data, *others)


def leaves(data: object) -> list[Any]:
    """Return the arrays in some data, those of a dict in the order of their keys."""
    if type(data) in _ARRAYS:
        return [data]
    if isinstance(data, dict):
        data = [data[key] for key in sorted(data)]
    if isinstance(data, list | tuple):
        return [leaf for item in data for leaf in leaves(item)]
    return [] if data is None else [data]


def named_arrays(data: object) -> dict[Any, Any] | None:
    """Return the arrays of a mapping or the fields of a structured array; None for other data."""
    if isinstance(data, np.ndarray):
        return {name: data[name] for name in data.dtype.names or ()} or None
    return dict(data.items()) if isinstance(data, Mapping) and not sparse.issparse(data) else None


def from_torch(data: object) -> Any:
    """Convert a tensor to an array, and return anything else as it is."""
    if not isinstance(data, torch.Tensor):
        return data
    data = data.detach().cpu()
    return (data.float() if data.dtype == torch.bfloat16 else data).numpy()


def check_numeric(data: Any, name: str, ensure_2d: bool = True) -> Any:
    """Return finite numbers as an ndarray or a CSR matrix, in the dtype that they have.

    Small float arrays skip `check_array`, which would take longer than the model. That shortcut
    lets no NaN through, because a NaN fails the comparison with the limit.
    """
    is_plain = type(data) is np.ndarray and data.dtype.char in "fd" and data.ndim > 1
    if is_plain and 0 < data.size < 2**12 and abs(data).max() <= FLOAT32_MAX:
        return data
    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        data = _frame_values(frame, name)
    array = check_array(
        from_torch(data), accept_sparse="csr", allow_nd=True, ensure_2d=ensure_2d, input_name=name
    )
    values = array.data if sparse.issparse(array) else array
    if values.dtype.kind == "f" and values.dtype.itemsize > 4 and values.size:
        largest = max(values.max(), -values.min())
        if largest > FLOAT32_MAX:
            raise ValueError(f"{name} has a value too large for float32, {largest:g}. Scale it.")
    return array


def _frame_values(frame: nw.DataFrame[Any], name: str) -> np.ndarray:
    convertible = (nw.Boolean, nw.Object, nw.Unknown)
    schema = frame.collect_schema().items()
    text = [column for column, dtype in schema if not (dtype.is_numeric() or dtype in convertible)]
    if text:
        raise ValueError(
            f"{name} has columns that are not numeric: {text}. Encode or drop them first, for "
            "example with a ColumnTransformer and a OneHotEncoder."
        )
    if gaps := [column.name for column in frame.iter_columns() if column.null_count()]:
        raise ValueError(
            f"Input {name} contains NaN or missing values in the columns {gaps}. Drop those rows, "
            "or fill them with sklearn.impute.SimpleImputer."
        )
    return frame.to_numpy() if len(schema) else np.empty((len(frame), 0))


def check_features(X: object, name: str = "X") -> Any:
    """Return X as one array, or as a dict with an array for each of a model's inputs."""
    if (named := named_arrays(X)) is None:
        return check_numeric(X, name)
    if not named:
        raise ValueError(f"{name} is an empty dict. Give it an array for each input of the model.")
    arrays = {key: check_numeric(each, f"{name}[{key!r}]", False) for key, each in named.items()}
    return {key: each[:, None] if each.ndim == 1 else each for key, each in arrays.items()}


def check_targets(y: object, name: str = "y") -> Any:
    """Return numeric targets as one dense array, or as a dict with one for each output."""
    if (named := named_arrays(y)) is not None:
        return {key: check_targets(each, f"{name}[{key!r}]") for key, each in named.items()}
    y = check_numeric(y, name, ensure_2d=False)
    return y.toarray() if sparse.issparse(y) else y


def check_weights(weights: Any, n_rows: int, name: str = "sample_weight") -> np.ndarray:
    if np.isscalar(weights):
        weights = np.full(n_rows, weights)
    weights = check_numeric(weights, name, ensure_2d=False)
    if weights.shape != (n_rows,):
        raise ValueError(
            f"{name} needs one weight for each of the {n_rows} rows, got shape {weights.shape}."
        )
    if (weights < 0).any():
        raise ValueError(f"{name} has negative values, such as {weights.min()}. Use zero or more.")
    return weights


def count_rows(**named: object) -> int:
    """Return the number of rows, and raise unless all the named data agree on it."""
    distinct = {each.shape[0] for data in named.values() for each in leaves(data)}
    if len(distinct) > 1:
        counts = {k: sorted({each.shape[0] for each in leaves(v)}) for k, v in named.items()}
        found = ", ".join(f"{k} has {' and '.join(map(str, n))}" for k, n in counts.items() if n)
        raise ValueError(
            f"Found inconsistent numbers of samples: {found} rows. Each needs one row per sample; "
            "pass several inputs or outputs as a dict of arrays, not as a list."
        )
    return distinct.pop()
