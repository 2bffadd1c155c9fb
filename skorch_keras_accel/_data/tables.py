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
#: A text column holds ids and no categories if it has at least this many different values, and
#: these make up at least this share of its rows.
FEWEST_IDS = 50
SHARE_OF_IDS = 0.95


def has_text(X: Any) -> bool:
    """Tell whether a data frame has a column of text or of categories."""
    return any(_is_categorical(column) for column in columns_of(X, "X"))


def learn(X: Any) -> Categories:
    """Return the categories of each column of a data frame, or None for a numeric column."""
    categories: Categories = []
    for column in columns_of(X, "X"):
        is_all_missing = len(column) > 0 and column.null_count() == len(column)
        if is_all_missing and not _declared(column):
            raise _empty_column_error(column)
        categories.append(_categories(column) if _is_categorical(column) else None)
    return categories


def _categories(column: Column) -> list[str]:
    """Return the values that a column has or that its dtype declares, in sorted order."""
    values = [name for name in _names(column) if name]
    names = sorted({*values, *_declared(column)})
    if not names:
        raise _empty_column_error(column)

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

    native_dtype = getattr(column.to_native(), "dtype", None)
    categories = getattr(native_dtype, "categories", None)
    # The categories of a polars Categorical are a global pool, which has no `to_list`.
    if categories is None or not hasattr(categories, "to_list"):
        return set()
    return {_name(value) for value in categories.to_list()} - {""}


def _empty_column_error(column: Column) -> ValueError:
    return ValueError(f"The column {column.name!r} of X is empty throughout. Drop it.")


def check_known(X: Any, categories: Categories) -> None:
    """Refuse to train on a category that has no code, and so would be taken for a missing value."""
    for column, known in zip(columns_of(X, "X"), categories, strict=True):
        if known is None:
            continue
        names = _as_known(column, known)
        codes = _codes(names, known)
        pairs = zip(names, codes, strict=True)
        unknown = sorted({name for name, code in pairs if name and code == 0})
        if unknown:
            raise ValueError(
                f"The column {column.name!r} has categories that the model has no weights for, "
                f"such as {unknown[:4]}. Declare all of them in the column's categorical dtype in "
                "the first call, set the new ones to missing, or call fit to start anew."
            )


def n_categories(categories: Categories) -> list[int]:
    """Return the number of codes of each categorical column, including code 0."""
    return [len(known) + 1 for known in categories if known is not None]


def encode(X: Any, categories: Categories, name: str, allow_nan: bool) -> dict[str, np.ndarray]:
    """Return the two inputs of the model: the numeric columns, and the codes of the others."""
    columns = columns_of(X, name)
    pairs = list(zip(columns, categories, strict=True))
    n_rows = len(columns[0]) if columns else 0
    if n_rows == 0:
        raise ValueError(f"{name} has no rows or no columns.")

    numbers = [_numbers(column, name, allow_nan) for column, known in pairs if known is None]
    codes = [
        _codes(_as_known(column, known), known) for column, known in pairs if known is not None
    ]
    # The empty arrays give an input its rows and its dtype if the table has no column for it.
    return {
        "numeric": np.column_stack([np.empty((n_rows, 0)), *numbers]),
        "categorical": np.column_stack([np.empty((n_rows, 0), np.int64), *codes]),
    }


def columns_of(X: Any, name: str) -> list[Column]:
    """Return the columns of a data frame, whose names must differ."""
    repeated = [label for label, count in Counter(column_names(X)).items() if count > 1]
    if repeated:
        raise ValueError(f"{name} has several columns named {repeated[0]!r}. Rename or drop one.")
    return list(nw.from_native(X, eager_only=True).iter_columns())


def _is_categorical(column: Column) -> bool:
    """Tell whether a column holds categories or numbers, and raise if it holds neither."""
    # For pandas these dtypes are a guess from the first values, so all values are looked at.
    if column.dtype in (nw.Object, nw.Unknown, nw.String):
        kinds = set(map(type, column.drop_nulls().to_list()))
        if all(issubclass(kind, str) for kind in kinds):
            return True
        if all(issubclass(kind, Number | np.bool_) for kind in kinds):
            return False
        kind_names = sorted(kind.__name__ for kind in kinds)
        raise _unusable_column_error(column, f"has values of the types {kind_names}")

    if column.dtype in TEXT_DTYPES:
        return True
    if column.dtype.is_numeric() or column.dtype == nw.Boolean:
        return False
    raise _unusable_column_error(column, f"has the type {column.dtype}")


def _unusable_column_error(column: Column, problem: str) -> ValueError:
    return ValueError(
        f"The column {column.name!r} {problem}, so it is neither numeric nor categorical. Convert "
        "it to numbers or to text, such as a date to its day of the year, or drop it."
    )


def _names(column: Column) -> list[str]:
    """Return each value as text, which is empty for a missing one."""
    pairs = zip(column.to_list(), column.is_null().to_list(), strict=True)
    return ["" if is_null else _name(value) for value, is_null in pairs]


def _name(value: object) -> str:
    if not isinstance(value, float):
        return str(value).strip()
    if np.isnan(value):
        return ""
    # One missing value makes floats of a column of integers, so 7.0 is named like 7.
    return str(int(value) if value.is_integer() else value)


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


def _codes(names: list[str], known: list[str]) -> np.ndarray:
    """Return the code of each name. Case is ignored, unless it tells two categories apart."""
    exact_codes = {category: code for code, category in enumerate(known, start=1)}
    n_spellings = Counter(category.casefold() for category in known)
    caseless_codes = {
        category.casefold(): code
        for category, code in exact_codes.items()
        if n_spellings[category.casefold()] == 1
    }

    codes = [exact_codes.get(name) or caseless_codes.get(name.casefold(), 0) for name in names]
    return np.array(codes, np.int64)


def _numbers(column: Column, name: str, allow_nan: bool) -> np.ndarray:
    has_values = column.null_count() < len(column)
    if has_values and _is_categorical(column):
        raise ValueError(f"The column {column.name!r} of {name} has text, but had numbers in fit.")

    values = arrays.as_floats(column)
    column_name = f"{name}[{column.name!r}]"
    return arrays.check_numeric(values, column_name, ensure_2d=False, allow_nan=allow_nan)
