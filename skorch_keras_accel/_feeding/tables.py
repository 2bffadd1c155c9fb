"""Raw tables: a data frame becomes its numbers, and a code for each text or category.

What is learnt of a table is plain data: for each column, its categories, or None if it is numeric.
Code 0 stands for a value that is missing or was not seen in training.
"""

import warnings
from collections import Counter
from numbers import Number
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .._data import arrays

Categories = list[list[str] | None]
Column = nw.Series[Any]
TEXT_DTYPES = (nw.String, nw.Categorical, nw.Enum)


def has_text(X: Any) -> bool:
    return any(_is_categorical(column) for column in _columns(X, "X"))


def learn(X: Any) -> Categories:
    found: Categories = []
    for column in _columns(X, "X"):
        names = sorted(set(_names(column)) - {""}) if _is_categorical(column) else None
        if names == [] or column.null_count() == len(column) > 0:
            raise ValueError(f"The column {column.name!r} of X is empty throughout. Drop it.")
        spellings = Counter(each.casefold() for each in names or ())
        if alike := [each for each in names or () if spellings[each.casefold()] > 1]:
            warnings.warn(
                f"The column {column.name!r} has categories that differ only in case, such as "
                f"{alike[:4]}. Each gets its own code. If they mean the same, spell them alike.",
                stacklevel=2,
            )
        found.append(names)
    return found


def n_categories(categories: Categories) -> list[int]:
    return [len(each) + 1 for each in categories if each is not None]


def encode(X: Any, categories: Categories, name: str, allow_nan: bool) -> dict[str, np.ndarray]:
    """Return the two inputs of the model."""
    pairs = list(zip(_columns(X, name), categories, strict=True))
    if not (n_rows := len(pairs[0][0]) if pairs else 0):
        raise ValueError(f"{name} has no rows or no columns.")
    numbers = [_numbers(column, name, allow_nan) for column, known in pairs if known is None]
    codes = [codes_of(_names(column), known) for column, known in pairs if known is not None]
    return {
        "numeric": np.column_stack([np.empty((n_rows, 0)), *numbers]),
        "categorical": np.column_stack([np.empty((n_rows, 0), np.int64), *codes]),
    }


def _columns(X: Any, name: str) -> list[Column]:
    if repeated := [label for label, count in Counter(X.columns).items() if count > 1]:
        raise ValueError(f"{name} has several columns named {repeated[0]!r}. Rename or drop one.")
    return list(nw.from_native(X, eager_only=True).iter_columns())


def _is_categorical(column: Column) -> bool:
    if column.dtype in (nw.Object, nw.Unknown, nw.String):  # pandas guesses from the first values.
        kinds = set(map(type, column.drop_nulls().to_list()))
        are_numbers = {issubclass(kind, Number | np.bool_) for kind in kinds}
        if all(issubclass(kind, str) for kind in kinds) or are_numbers == {True}:
            return are_numbers != {True}
        problem = f"has values of the types {sorted(kind.__name__ for kind in kinds)}"
    elif column.dtype.is_numeric() or column.dtype in (nw.Boolean, *TEXT_DTYPES):
        return column.dtype in TEXT_DTYPES
    else:
        problem = f"has the type {column.dtype}"
    raise ValueError(
        f"The column {column.name!r} {problem}, so it is neither numeric nor categorical. Convert "
        "it to numbers or to text, such as a date to its day of the year, or drop it."
    )


def _names(column: Column) -> list[str]:
    """Return each value as text, which is empty for a missing one."""
    pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return ["" if is_null else _name(value) for value, is_null in pairs]


def _name(value: object) -> str:
    if isinstance(value, float):  # One missing value makes floats of a column of integers.
        return "" if np.isnan(value) else str(int(value) if value.is_integer() else value)
    return str(value).strip()


def codes_of(names: list[str], known: list[str]) -> np.ndarray:
    spellings = Counter(each.casefold() for each in known)
    codes = {each: code for code, each in enumerate(known, 1)}
    any_case = {k.casefold(): code for k, code in codes.items() if spellings[k.casefold()] == 1}
    found = [codes.get(each) or any_case.get(each.casefold(), 0) for each in names]
    return np.array(found, np.int64)


def _numbers(column: Column, name: str, allow_nan: bool) -> np.ndarray:
    if column.null_count() < len(column) and _is_categorical(column):
        raise ValueError(f"The column {column.name!r} of {name} has text, but had numbers in fit.")
    return arrays.check_numeric(
        arrays.as_floats(column), f"{name}[{column.name!r}]", False, allow_nan
    )
