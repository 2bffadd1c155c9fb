"""Reads the columns of a pandas, polars or pyarrow table, or of an array, as `Column`s."""

import datetime as dt
from collections import Counter
from contextlib import suppress
from decimal import Decimal
from numbers import Real
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .. import arrays
from ..columns import column_names
from . import zones
from .column import TEMPORAL, Column, Kind

# Tables


def as_table(X: Any) -> Any:
    """Return a data frame as it is, and rows of values as a 2-D array. Anything else gives None."""
    if hasattr(X, "columns"):
        return X
    if isinstance(X, list | tuple) and X and _is_row(X[0]):
        with suppress(ValueError):  # The rows have different shapes.
            X = np.array(X, dtype=object)
    is_matrix = isinstance(X, np.ndarray) and X.ndim == 2 and X.dtype.names is None
    return np.asarray(arrays.unmasked(X)) if is_matrix else None


def _is_row(item: object) -> bool:
    """Tell a row of values from an image or the like, whose values must not become objects."""
    sequences = (list, tuple, np.ndarray)
    if not isinstance(item, sequences) or getattr(item, "ndim", 1) != 1:
        return False
    return not any(isinstance(value, sequences) for value in item)


def has_text_or_dates(array: np.ndarray) -> bool:
    """Tell whether an array has text, or any of the temporal kinds."""
    if array.dtype != object:
        return array.dtype.kind in "UTMm"
    kinds = {_kind_of_type(cls) for cls in set(map(type, array.flat))}
    return not kinds.isdisjoint([Kind.TEXT, *TEMPORAL])


def columns_of(frame: Any, name: str) -> list[nw.Series[Any]]:
    """Return the columns of a data frame, whose names must differ."""
    repeated = [label for label, count in Counter(column_names(frame)).items() if count > 1]
    if repeated:
        raise ValueError(f"{name} has several columns named {repeated[0]!r}. Rename or drop one.")
    return list(nw.from_native(frame, eager_only=True).iter_columns())


def read_table(table: Any, name: str) -> list[Column]:
    """Return the columns of a result of `as_table`."""
    if not isinstance(table, np.ndarray):
        return [read_series(series) for series in columns_of(table, name)]

    columns = [read_vector(position, vector) for position, vector in enumerate(table.T)]
    if all(column.kind in (Kind.TEXT, Kind.EMPTY) for column in columns):
        for column in columns:
            column.is_untyped = True
    return columns


# Columns


def read_series(series: nw.Series[Any]) -> Column:
    """Return a column of a data frame."""
    label = series.name
    dtype = series.dtype
    native = series.to_native()
    is_pandas = series.implementation.is_pandas_like()

    if dtype in (nw.Categorical, nw.Enum):
        positions, distinct = _factorize_series(series)
        column = _text_column(label, positions, distinct)
        column.declared = _declared(native)
        column.category_kind = _kind_of_types({type(value) for value in distinct if as_text(value)})
        if column.declared:
            column.kind = Kind.TEXT  # A later `partial_fit` may bring the rows.
        return column
    # For Python objects in pandas, `String` is only a guess from the first values.
    if is_pandas and native.dtype == object:
        return read_vector(label, native.to_numpy())
    if dtype == nw.String:
        return _text_column(label, *_factorize_series(series))
    if is_pandas and str(native.dtype).startswith("period"):
        return read_vector(label, native.dt.start_time.to_numpy())

    is_typed = dtype.is_numeric() or dtype in (nw.Boolean, nw.Date, nw.Datetime, nw.Duration)
    if not is_typed:
        return read_vector(label, np.fromiter(series.to_list(), object))

    is_null = series.is_null()
    present = series.filter(~is_null) if is_null.any() else series
    column = read_vector(label, arrays.numpy_typed(present).to_numpy())
    # In polars and pyarrow, NaN is not null, so more rows may have turned out to be missing.
    rows_read = np.flatnonzero(~is_null.to_numpy())
    is_present = np.zeros(len(series), bool)
    is_present[rows_read] = column.is_present
    column.is_present = is_present

    zone = getattr(dtype, "time_zone", None)
    if zone is not None:
        column.zone = zones.name_of(native.dt.tz if is_pandas else zone, label)
    return column


def read_vector(label: Any, vector: np.ndarray) -> Column:
    """Return a column of an array."""
    if vector.dtype.kind in "UT":
        # NumPy spells a missing number as "nan" when it puts one among strings.
        return _text_column(label, *factorize(np.where(vector == "nan", "", vector).tolist()))

    # Text is the usual content of an array of objects, and its distinct values tell that quickest.
    if vector.dtype == object and any(issubclass(cls, str) for cls in set(map(type, vector))):
        with suppress(TypeError):  # A value such as a list cannot be hashed.
            positions, distinct = factorize(vector.tolist())
            if all(isinstance(value, str) or arrays.is_missing(value) for value in distinct):
                return _text_column(label, positions, distinct)

    is_present = ~arrays.are_missing(vector)
    values = vector[is_present]
    if len(values) == 0:
        return Column(label, Kind.EMPTY, is_present)

    types = set(map(type, values)) if vector.dtype == object else {vector.dtype.type}
    kind = _kind_of_types(types)
    if kind not in TEMPORAL:
        return Column(label, kind, is_present, values)

    zone = None
    if values.dtype == object and kind == Kind.DATES:
        values, zone = _without_zones(values, label)
    return Column(label, kind, is_present, seconds=_seconds(values, kind), zone=zone)


def _kind_of_types(types: set[type]) -> Kind:
    kinds = {_kind_of_type(cls) for cls in types}
    return kinds.pop() if len(kinds) == 1 else Kind.OTHER


def _kind_of_type(cls: type) -> Kind:
    if issubclass(cls, str):
        return Kind.TEXT
    if issubclass(cls, dt.date | np.datetime64) or cls.__name__ == "Period":
        return Kind.DATES
    if issubclass(cls, dt.timedelta | np.timedelta64):  # NumPy counts its own among the integers.
        return Kind.DURATIONS
    if issubclass(cls, dt.time):
        return Kind.TIMES
    if issubclass(cls, Real | Decimal | np.bool_):
        return Kind.NUMBERS
    return Kind.OTHER


# Text


def as_text(value: object) -> str:
    """Return the name of the category that a value stands for. It is empty for a missing one."""
    if arrays.is_missing(value):
        return ""
    # One missing value makes floats of a column of integers, so 7.0 is named like 7.
    if isinstance(value, float) and value.is_integer():
        return str(int(value))
    return str(value).strip()


def factorize(values: list[Any]) -> tuple[np.ndarray, list[Any]]:
    """Return the position of each value among the distinct values, and those."""
    position_of = {value: position for position, value in enumerate(dict.fromkeys(values))}
    positions = np.fromiter(map(position_of.__getitem__, values), np.intp, len(values))
    return positions, list(position_of)


def _factorize_series(series: nw.Series[Any]) -> tuple[np.ndarray, list[Any]]:
    if series.implementation.is_pandas_like():
        positions, distinct = series.to_native().factorize(use_na_sentinel=False)
        return positions, distinct.tolist()
    return factorize(series.to_list())


def _text_column(label: Any, positions: np.ndarray, distinct: list[Any]) -> Column:
    """Return the column of some factorized values. A blank text counts as missing."""
    names = [as_text(value) for value in distinct]
    # The empty text comes first, so that missing values get the position -1.
    new_positions, texts = factorize(["", *names])
    positions = new_positions[1:][positions] - 1
    is_present = positions >= 0

    pairs = zip(distinct, names, strict=True)
    is_padded = any(name and isinstance(value, str) and value != name for value, name in pairs)
    kind = Kind.TEXT if is_present.any() else Kind.EMPTY
    return Column(
        label,
        kind,
        is_present,
        positions=positions[is_present],
        texts=texts[1:],
        is_padded=is_padded,
    )


def _declared(native: Any) -> set[str]:
    """Return the categories of a column's dtype. Only pandas's and an Enum declare any."""
    categories = getattr(getattr(native, "dtype", None), "categories", None)
    # The categories of a polars Categorical are a global pool, which has no `to_list`.
    if categories is None or not hasattr(categories, "to_list"):
        return set()
    return {as_text(value) for value in categories.to_list()} - {""}


# Dates, durations and times of day


def _without_zones(dates: np.ndarray, label: Any) -> tuple[np.ndarray, str | None]:
    """Return date objects without their time zones, in UTC if they had one, and that zone."""
    # A period stands for its start.
    moments: list[Any] = [getattr(date, "start_time", date) for date in dates]
    tzinfos = [getattr(moment, "tzinfo", None) for moment in moments]
    # Some kinds of time zones cannot be hashed.
    distinct = list({id(tzinfo): tzinfo for tzinfo in tzinfos}.values())
    if distinct == [None]:
        return np.array(moments, object), None
    if None in distinct:
        raise ValueError(
            f"The column {label!r} has dates both with and without a time zone. Give all a zone."
        )

    names = {zones.name_of(tzinfo, label) for tzinfo in distinct}
    in_utc = [moment.astimezone(dt.UTC).replace(tzinfo=None) for moment in moments]
    return np.array(in_utc, object), names.pop() if len(names) == 1 else zones.UTC


def _seconds(values: np.ndarray, kind: Kind) -> np.ndarray:
    """Return temporal values as seconds. Going through one unit gives all units the same bits."""
    if kind == Kind.TIMES:
        day = dt.date(1970, 1, 1)
        values = np.array([dt.datetime.combine(day, time, tzinfo=None) for time in values])
    unit = "timedelta64[us]" if kind == Kind.DURATIONS else "datetime64[us]"
    return values.astype(unit).astype(np.int64) / 1e6
