"""Raw tables: a data frame becomes its numbers, and a code for each text or category.

What is learnt of a table is plain data: for each column, its categories, or None if it is numeric.
Code 0 stands for a value that is missing or was not seen in training.
"""

import warnings
from collections import Counter
from contextlib import suppress
from numbers import Number
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from . import arrays
from .columns import column_names

Categories = list[list[str] | None]
Column = nw.Series[Any]
TEXT_DTYPES = (nw.String, nw.Categorical, nw.Enum)
#: A text column with this many values, nearly all different, holds no categories.
FEWEST_IDS = 50
SHARE_OF_IDS = 0.95


def has_text(X: Any) -> bool:
    return any(_is_categorical(column) for column in columns_of(X, "X"))


def learn(X: Any) -> Categories:
    found: Categories = []
    for column in columns_of(X, "X"):
        if column.null_count() == len(column) > 0 and not _declared(column):
            raise _empty(column)
        found.append(_categories(column) if _is_categorical(column) else None)
    return found


def _categories(column: Column) -> list[str]:
    """Return the values that a column has or that its dtype declares, in sorted order."""
    values = [name for name in _names(column) if name]
    names = sorted({*values, *_declared(column)})
    if not names:
        raise _empty(column)

    is_text = column.dtype not in (nw.Categorical, nw.Enum)
    if is_text and len(names) >= max(FEWEST_IDS, SHARE_OF_IDS * len(values)):
        raise ValueError(
            f"The column {column.name!r} of X has a new text in nearly every row, such as "
            f"{values[0]!r}, so nothing learnt of it would apply to other rows. Convert dates to "
            "numbers, encode free text, drop an id, or give the column a categorical dtype."
        )

    spellings = Counter(name.casefold() for name in names)
    alike = [name for name in names if spellings[name.casefold()] > 1]
    if alike:
        warnings.warn(
            f"The column {column.name!r} has categories that differ only in case, such as "
            f"{alike[:4]}. Each gets its own code. If they mean the same, spell them alike.",
            stacklevel=2,
        )
    return names


def _declared(column: Column) -> set[str]:
    """Return the categories of a column's dtype. Only pandas's and an Enum declare any."""
    if column.dtype not in (nw.Categorical, nw.Enum):
        return set()
    categories = getattr(getattr(column.to_native(), "dtype", None), "categories", None)
    # Those of a polars Categorical are a global pool, which is not listed.
    if categories is None or not hasattr(categories, "to_list"):
        return set()
    return {_name(value) for value in categories.to_list()} - {""}


def _empty(column: Column) -> ValueError:
    return ValueError(f"The column {column.name!r} of X is empty throughout. Drop it.")


def check_known(X: Any, categories: Categories) -> None:
    """Refuse to train on a category that has no code, and so would be taken for a missing value."""
    for column, known in zip(columns_of(X, "X"), categories, strict=True):
        if known is None:
            continue
        names = _as_known(column, known)
        codes = codes_of(names, known)
        unknown = sorted({name for name, code in zip(names, codes, strict=True) if not code} - {""})
        if unknown:
            raise ValueError(
                f"The column {column.name!r} has categories that the model has no weights for, "
                f"such as {unknown[:4]}. Declare all of them in the column's categorical dtype in "
                "the first call, set the new ones to missing, or call fit to start anew."
            )


def n_categories(categories: Categories) -> list[int]:
    return [len(each) + 1 for each in categories if each is not None]


def encode(X: Any, categories: Categories, name: str, allow_nan: bool) -> dict[str, np.ndarray]:
    """Return the two inputs of the model."""
    pairs = list(zip(columns_of(X, name), categories, strict=True))
    if not (n_rows := len(pairs[0][0]) if pairs else 0):
        raise ValueError(f"{name} has no rows or no columns.")
    numbers = [_numbers(column, name, allow_nan) for column, known in pairs if known is None]
    codes = [_codes(column, known) for column, known in pairs if known is not None]
    return {
        "numeric": np.column_stack([np.empty((n_rows, 0)), *numbers]),
        "categorical": np.column_stack([np.empty((n_rows, 0), np.int64), *codes]),
    }


def columns_of(X: Any, name: str) -> list[Column]:
    if repeated := [label for label, count in Counter(column_names(X)).items() if count > 1]:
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


def _codes(column: Column, known: list[str]) -> np.ndarray:
    return codes_of(_as_known(column, known), known)


def _as_known(column: Column, known: list[str]) -> list[str]:
    """Return each value as text. A number gets the spelling that it had in fit, such as "007".

    A reader of files makes numbers of a column whenever the rows at hand have only digits.
    """
    names = _names(column)
    if not column.dtype.is_numeric():
        return names

    spellings: dict[str, list[str]] = {}
    for name in known:
        with suppress(ValueError):
            number = int(name) if name.isdecimal() else float(name)
            spellings.setdefault(_name(number), []).append(name)
    for name in set(names) - {""}:
        if len(spellings.get(name, ())) > 1:
            raise ValueError(
                f"The column {column.name!r} had text in fit, but now has numbers, and {name} may "
                f"be any of {spellings[name]}. Read the column as text."
            )
    return [spellings.get(name, [name])[0] if name else "" for name in names]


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
