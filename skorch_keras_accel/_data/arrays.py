"""Checks that turn a user's X, y and weights into arrays, without copying large ones."""

from collections.abc import Callable, Iterator, Mapping, Sized
from contextlib import contextmanager
from decimal import Decimal
from itertools import islice
from os import PathLike
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
import skorch.utils
import torch
from scipy import sparse
from sklearn.utils import assert_all_finite, check_array

FLOAT32_MAX = float(np.finfo(np.float32).max)
NAN_ADVICE = (
    "Drop those rows, fill them with sklearn.impute.SimpleImputer, or set allow_nan=True if the "
    "model or the loss handles them."
)
FILES_ADVICE = "For file names, set dataset= to a class that reads them, given (X, y)."
#: How many rows are searched for the cause of an error.
MOST_ROWS_LOOKED_AT = 1000
#: These types are tested for first, since `isinstance(data, Mapping)` takes longer than most of
#: the functions that `map_arrays` applies.
_ARRAYS = {np.ndarray, torch.Tensor}


def map_arrays(function: Callable[..., Any], data: Any, *others: Any) -> Any:
    """Apply a function to an array, or to each array in a dict or list of them.

    `others` have the same structure as `data`, and their arrays are passed as further arguments.
    """
    if type(data) in _ARRAYS:
        return function(data, *others)
    if data is None:
        return None
    if isinstance(data, Mapping):
        mapped = {}
        for key, value in data.items():
            other_values = [other[key] for other in others]
            mapped[key] = map_arrays(function, value, *other_values)
        return mapped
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
        fields = data.dtype.names
        return {name: data[name] for name in fields} if fields else None
    if isinstance(data, Mapping) and not sparse.issparse(data):  # A DOK matrix is a dict.
        return dict(data.items())
    return None


def from_torch(data: object) -> Any:
    """Convert a tensor to an array, and return anything else as it is."""
    if not isinstance(data, torch.Tensor):
        return data
    data = data.detach().cpu()
    if data.dtype == torch.bfloat16:  # NumPy has no such type.
        data = data.float()
    return data.numpy()


def to_numpy(data: object) -> Any:
    """Do as skorch's `to_numpy`, but without its many tests for the usual output of a model."""
    if type(data) is torch.Tensor and data.is_cpu and not data.requires_grad:
        return data.numpy()
    return skorch.utils.to_numpy(data)


def unmasked(data: Any) -> Any:
    """Put NaN for the hidden values of a masked array. NumPy would take them for data."""
    if not isinstance(data, np.ma.MaskedArray):
        return data
    if not np.ma.is_masked(data):
        return data.data
    if data.dtype.kind not in "biuf":
        raise ValueError("A masked array of text has missing values. Drop those rows.")
    floats = data if data.dtype.kind == "f" else data.astype(float)
    return np.ma.filled(floats, np.nan)


def is_missing(value: object) -> bool:
    """Tell whether a Python object is None, a NaN, or pandas's or NumPy's NA or NaT."""
    if isinstance(value, float | np.generic | Decimal):
        return bool(value != value)
    return value is None or type(value).__name__ in ("NAType", "NaTType")


def are_missing(array: np.ndarray) -> np.ndarray:
    """Tell for each value of an array whether it `is_missing`."""
    if array.dtype != object:
        return array != array
    return np.fromiter(map(is_missing, array.flat), bool, array.size).reshape(array.shape)


def numpy_typed(column: nw.Series[Any]) -> nw.Series[Any]:
    """Cast a column of numbers to a type that NumPy has, which excludes 128-bit integers."""
    if column.dtype not in (nw.Int128, nw.UInt128):
        return column

    present = column.drop_nulls()
    limits = np.iinfo(np.int64)
    fits = present.is_empty() or (limits.min <= present.min() and present.max() <= limits.max)
    return column.cast(nw.Int64 if fits else nw.Float64)


def frame_to_numpy(frame: nw.DataFrame[Any]) -> np.ndarray:
    """Like `frame.to_numpy()`, but also for a frame with 128-bit integers."""
    wide = [name for name, dtype in frame.schema.items() if dtype in (nw.Int128, nw.UInt128)]
    if wide:
        frame = frame.with_columns(numpy_typed(frame.get_column(name)) for name in wide)
    return frame.to_numpy()


def from_column(data: Any) -> Any:
    """Return a column of polars or pyarrow as an array, and anything else as it is."""
    column = nw.from_native(data, series_only=True, pass_through=True)
    if not isinstance(column, nw.Series):
        return data
    if column.dtype.is_numeric() and column.null_count():
        return as_floats(column)
    if column.implementation.is_pandas_like():
        return data
    return numpy_typed(column).to_numpy()


def check_numeric(data: Any, name: str, ensure_2d: bool = True, allow_nan: bool = False) -> Any:
    """Return finite numbers as an ndarray or a CSR matrix, in the dtype that they have."""
    # Small float arrays skip `check_array`, which would take longer than the model. This shortcut
    # lets no NaN through, because a NaN fails the comparison with the limit.
    is_plain = type(data) is np.ndarray and data.dtype.char in "fd" and data.ndim > 1
    if is_plain and 0 < data.size < 2**17 and abs(data).max() <= FLOAT32_MAX:
        return data

    frame = nw.from_native(data, eager_only=True, pass_through=True)
    if isinstance(frame, nw.DataFrame):
        data = _frame_values(frame, name, allow_nan)
    data = unmasked(from_column(data))
    if type(data) is np.ndarray and data.dtype == object:
        data = np.where(are_missing(data), np.nan, data)  # pandas's NA cannot become a float.
    with explaining(data, name):
        array = check_array(
            from_torch(data),
            accept_sparse="csr",
            allow_nd=True,
            ensure_2d=ensure_2d,
            ensure_all_finite=False,
            input_name=name,
        )

    values = array.data if sparse.issparse(array) else array
    if values.dtype.kind == "O":  # The data were a list with None in it, which becomes NaN.
        values = values.astype(float)
        array = values
    check_values(values, name, allow_nan)
    return array


def check_values(values: np.ndarray, name: str, allow_nan: bool) -> None:
    """Raise for a value that float32 cannot hold, and for NaN unless it is allowed."""
    check_finite(values, name, allow_nan)
    if values.dtype.kind != "f" or values.dtype.itemsize <= 4 or values.size == 0:
        return
    # Unlike `max` and `min`, `fmax` and `fmin` ignore NaN.
    largest = max(np.fmax.reduce(values, axis=None), -np.fmin.reduce(values, axis=None))
    if largest > FLOAT32_MAX:
        raise ValueError(f"{name} has a value too large for float32, {largest:g}. Scale it.")


def check_finite(values: np.ndarray, name: str, allow_nan: bool) -> None:
    """Raise for an infinite value, and for NaN unless it is allowed."""
    try:
        assert_all_finite(values, allow_nan=allow_nan, input_name=name)
    except ValueError as error:
        # The advice does not hold for sample weights, which `allow_nan` does not cover.
        if "contains NaN" not in str(error) or "weight" in name:
            raise
        raise ValueError(f"Input {name} contains NaN. {NAN_ADVICE}") from None


@contextmanager
def explaining(data: Any, name: str) -> Iterator[None]:
    """If the block fails on text or on rows of different lengths, say so and name the remedy."""
    try:
        yield
    except (ValueError, TypeError) as error:
        rows = _first_rows(data)
        lengths = {len(row) for row in rows if isinstance(row, list | tuple) or np.ndim(row)}
        if len(lengths) > 1 or "inhomogeneous" in str(error):
            raise ValueError(
                f"The rows of {name} have different lengths. Pad them to one, as "
                "keras.utils.pad_sequences does, and mask the padding in the model."
            ) from error
        if name.startswith("X") and any(_has_strings(row) for row in rows):
            raise strings_error(name) from error
        raise


def strings_error(name: str) -> ValueError:
    return ValueError(
        f"{name} has strings, but the model takes numbers. Encode text first, with a "
        "TfidfVectorizer or a tokenizer. A keras-hub task that has a preprocessor takes a list of "
        "strings, if its build function does not name input_shape or n_features_in. For "
        "categories, pass a data frame to a build function that names n_categories. " + FILES_ADVICE
    )


def _first_rows(data: Any) -> list[Any]:
    has_rows = isinstance(data, list | tuple) or getattr(data, "ndim", 0) > 0
    if not has_rows or sparse.issparse(data):
        return []
    return list(islice(data, MOST_ROWS_LOOKED_AT))


def _has_strings(row: Any) -> bool:
    return any(isinstance(value, str | bytes | PathLike) for value in np.ravel(row))


def _frame_values(frame: nw.DataFrame[Any], name: str, allow_nan: bool) -> np.ndarray:
    """Return a frame of numbers as one array, or raise an error that names the bad columns."""
    convertible = (nw.Boolean, nw.Object, nw.Unknown)
    schema = frame.collect_schema().items()
    text = [column for column, dtype in schema if not (dtype.is_numeric() or dtype in convertible)]
    # A reader of files cannot know the type of a column without values, and may take it for text.
    text = [column for column in text if frame.get_column(column).null_count() < len(frame)]
    if text:
        raise ValueError(
            f"{name} has columns that are not numeric: {text}. Let the build function name "
            "n_categories to get codes for them. Or encode or drop them first, for example with a "
            f"ColumnTransformer and a OneHotEncoder. {FILES_ADVICE}"
        )

    gaps = [column.name for column in frame.iter_columns() if column.null_count()]
    if gaps and allow_nan:
        return np.column_stack([as_floats(column) for column in frame.iter_columns()])
    if gaps:
        raise ValueError(
            f"Input {name} contains NaN or missing values in the columns {gaps}. {NAN_ADVICE}"
        )
    return frame_to_numpy(frame) if len(schema) else np.empty((len(frame), 0))


def as_floats(column: Any) -> np.ndarray:
    """Return a column of numbers with NaN for each missing value, however its library marks it."""
    is_missing = column.is_null()
    values = np.full(len(column), np.nan)
    if not is_missing.all():
        values[~is_missing.to_numpy()] = numpy_typed(column).filter(~is_missing).to_numpy()
    return values


def check_features(X: object, name: str = "X", allow_nan: bool = False) -> Any:
    """Return X as one array, or as a dict with an array for each of a model's inputs."""
    named = named_arrays(X)
    if named is None:
        return check_numeric(X, name, ensure_2d=True, allow_nan=allow_nan)
    if not named:
        raise ValueError(f"{name} is an empty dict. Give it an array for each input of the model.")
    return {key: _check_input(data, f"{name}[{key!r}]", allow_nan) for key, data in named.items()}


def _check_input(data: Any, name: str, allow_nan: bool) -> Any:
    """Return one of several inputs as an array. A vector becomes a column."""
    has_no_columns = getattr(data, "shape", ())[1:] == (0,)
    if has_no_columns:  # A raw table may lack numeric columns, or categorical ones.
        return from_torch(data)
    array = check_numeric(data, name, ensure_2d=False, allow_nan=allow_nan)
    return array[:, None] if array.ndim == 1 else array


def check_targets(y: object, name: str = "y", allow_nan: bool | str = False) -> Any:
    """Return numeric targets as one dense array, or as a dict with one for each output.

    `allow_nan` is the net's parameter, which may be "X".
    """
    named = named_arrays(y)
    if named is not None:
        return {
            key: check_targets(targets, f"{name}[{key!r}]", allow_nan)
            for key, targets in named.items()
        }

    try:
        targets = check_numeric(y, name, ensure_2d=False, allow_nan=True)
    except (ValueError, TypeError):
        _refuse_text_targets(y, name)
        raise

    targets = targets.toarray() if sparse.issparse(targets) else targets
    if not allow_nan or allow_nan == "X":
        _refuse_missing_targets(targets, name, is_x_alone_allowed=allow_nan == "X")
    return targets


def _refuse_missing_targets(y: np.ndarray, name: str, *, is_x_alone_allowed: bool) -> None:
    if y.dtype.kind != "f" or not np.isnan(y.min(initial=0)):  # One NaN makes the minimum NaN.
        return
    rows = np.flatnonzero(np.isnan(y).reshape(len(y), -1).any(axis=1))
    other_way = "" if is_x_alone_allowed else ", or set allow_nan=True if the loss handles them"
    raise ValueError(
        f"Input {name} contains NaN: {len(rows)} of its rows are empty or lack a target, the first "
        f"at position {rows[0]}. Drop those rows from both X and y{other_way}."
    )


def _refuse_text_targets(y: Any, name: str) -> None:
    """Raise if targets have text, and show one that is no number if there is any."""
    try:
        values = np.asarray(from_column(y), dtype=object).ravel()
    except (ValueError, TypeError, RuntimeError):
        return
    texts = [value for value in values if isinstance(value, str)]
    if not texts:
        return

    example = least_like_a_number(texts)
    raise ValueError(
        f"{name} has text, such as {example!r}, but the model takes numbers. For decimal commas, "
        "read the file with decimal=',' in pandas or decimal_comma=True in polars. Remove units, "
        "and drop rows that lack a target. For class labels, use a classifier."
    )


def least_like_a_number(texts: list[str]) -> str:
    """Return the first text that is no plain number, or the very first if all are."""
    return min(texts, key=lambda text: text.lstrip("-").replace(".", "", 1).isdecimal())


def check_weights(weights: Any, shape: tuple[int, ...], name: str = "sample_weight") -> np.ndarray:
    """Return a weight for each row, or for each position, of targets with some shape."""
    if np.isscalar(weights):
        weights = np.full(shape[0], weights)
    weights = check_numeric(weights, name, ensure_2d=False)

    if weights.shape != shape[: weights.ndim]:
        raise ValueError(
            f"{name} needs one weight for each of the {shape[0]} rows, or for each position in "
            f"their targets, got shape {weights.shape}."
        )
    if (weights < 0).any():
        raise ValueError(f"{name} has negative values, such as {weights.min()}. Use zero or more.")
    return weights


def refuse_batch_size(weights: object, name: str) -> None:
    """Refuse an integer above 1 as the weight of all rows, since it may be a batch size."""
    if isinstance(weights, int | np.integer) and weights > 1:
        raise ValueError(
            f"{name} needs one weight for each row, got the single value {weights!r}. If that is "
            "a batch size, as the third argument is in Keras, set the net's batch_size instead."
        )


def check_sample_weights(weights: Any, y: Any, X: Any, name: str) -> Any:
    """Return checked weights: one array, or a dict with one for each output that is named."""
    by_output = named_arrays(weights)
    if by_output is None:
        return check_weights(weights, _weighted_shape(y, X), name)

    checked = {}
    for key, values in by_output.items():
        target = y.get(key, y) if isinstance(y, dict) else y
        checked[key] = check_weights(values, _weighted_shape(target, X), f"{name}[{key!r}]")
    return checked


def _weighted_shape(y: Any, X: Any) -> tuple[int, ...]:
    """Return the shape of the first array in y, or in X if there is no y."""
    return leaves([y, X])[0].shape


def broadcastable(weights: Any, ndim: int) -> Any:
    """Give the weights of rows or positions further axes of size 1, up to `ndim` in all."""
    new_axes = (1,) * (ndim - weights.ndim)
    return weights.reshape(*weights.shape, *new_axes)


def count_rows(**named: object) -> int:
    """Return the number of rows, and raise unless all the named data agree on it."""
    distinct = {array.shape[0] for array in leaves(list(named.values()))}
    if len(distinct) > 1:
        found = ", ".join(_row_counts(name, data) for name, data in named.items() if leaves(data))
        raise ValueError(
            f"Found inconsistent numbers of samples: {found} rows. Each needs one row per sample; "
            "pass several inputs or outputs as a dict of arrays, not as a list."
        )
    return distinct.pop()


def count_given_rows(data: Any) -> int:
    """Return the number of rows in unchecked data, or in the first part of a dict."""
    named = named_arrays(data)
    if named:
        return count_given_rows(next(iter(named.values())))
    shape = getattr(data, "shape", None)
    if shape:
        return shape[0]
    return len(data) if isinstance(data, Sized) and shape is None else 1


def are_close(first: np.ndarray, second: np.ndarray) -> bool:
    """Tell whether two arrays have the same values, if perhaps in other precisions."""
    if first.shape != second.shape:
        return False
    if first.dtype.kind == second.dtype.kind == "f":
        return np.allclose(first, second, rtol=1e-6, atol=0, equal_nan=True)
    return np.array_equal(first, second)


def _row_counts(name: str, data: object) -> str:
    """Return a phrase such as "X has 30 and 40"."""
    counts = sorted({array.shape[0] for array in leaves(data)})
    return f"{name} has " + " and ".join(str(count) for count in counts)
