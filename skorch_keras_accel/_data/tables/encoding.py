"""Learns what each column of a table is, and turns the table into the model's two inputs."""

from typing import Any

import numpy as np

from ..._utils.types import Params
from .. import arrays
from . import categories, dates, file_checks, spellings, text_checks
from .column import TEMPORAL, Column, Kind
from .reading import as_table, columns_of, read_series, read_table

#: What is learnt of a column, as plain data. It is None for numbers, and the categories for text.
#: For any other column it is a "conversion": a dict with its "kind", and what `dates` adds.
Encoding = list[str] | Params | None
Encodings = list[Encoding]


def kind_of(encoding: Encoding) -> Kind:
    """Return what a column held in fit."""
    if encoding is None:
        return Kind.NUMBERS
    return Kind.TEXT if isinstance(encoding, list) else Kind(encoding["kind"])


def n_categories(encodings: Encodings) -> list[int]:
    """Return the number of codes of each categorical column, including code 0."""
    return [len(known) + 1 for known in encodings if isinstance(known, list)]


def has_conversions(encodings: Encodings | None) -> bool:
    """Tell whether a table has columns that are neither numbers nor text."""
    return any(isinstance(encoding, dict) for encoding in encodings or ())


def takes_numeric_array(encodings: Encodings) -> bool:
    """Tell whether an array of numbers can hold all that the model gets of a table."""
    return all(kind_of(encoding) in (Kind.NUMBERS, Kind.EMPTY) for encoding in encodings)


def number_labels(encodings: Encodings, labels: list[Any]) -> list[Any]:
    """Return the label of the table's column that each numeric column comes from."""
    sources = []
    for label, encoding in zip(labels, encodings, strict=True):
        if encoding is None:
            sources.append(label)
        elif isinstance(encoding, dict) and kind_of(encoding) in TEMPORAL:
            sources += [label] * dates.width(encoding)
    return sources


# Learning


def has_only_numbers(frame: Any) -> bool:
    """Tell whether each column of a data frame holds numbers, and none is empty."""
    kinds = (read_series(series).kind for series in columns_of(frame, "X"))
    return all(kind == Kind.NUMBERS for kind in kinds)


def check_file(table: Any, name: str) -> None:
    """Raise if a table has no values, or shows that its file was read wrongly."""
    _checked_columns(table, name)


def _checked_columns(table: Any, name: str) -> list[Column]:
    columns = read_table(table, name)
    _check_shape(columns, name)
    file_checks.check(columns, name)
    file_checks.check_index(table, columns, name)
    return columns


def check_no_new_empty_columns(frame: Any, labels_in_fit: list[str], name: str) -> None:
    """Raise if a data frame has empty columns that it did not have in fit, and no other new one."""
    known = set(labels_in_fit)
    new = [column for column in read_table(frame, name) if str(column.label) not in known]
    if new and all(column.kind == Kind.EMPTY for column in new):
        raise ValueError(
            f"{name} has the empty columns {[column.label for column in new]}, which it did not "
            "have in fit. Separators at the ends of a file's lines leave such columns. Drop them."
        )


def learn(table: Any) -> Encodings:
    """Return the encoding of each column, or raise an error that names a column or a cause."""
    columns = _checked_columns(table, "X")
    if all(column.kind == Kind.EMPTY for column in columns):
        raise file_checks.no_columns_error("X")

    encodings = []
    problems = []
    for column in columns:
        try:
            encodings.append(_learn_column(column))
        except ValueError as error:
            problems.append(str(error))
    if problems:  # All are named at once, so that one round of cleaning will do.
        raise ValueError("\n".join(problems))
    return encodings


def _learn_column(column: Column) -> Encoding:
    column = text_checks.with_numbers_restored(column, keep_codes=True)
    if column.kind == Kind.NUMBERS:
        return None
    if column.kind == Kind.TEXT:
        text_checks.check(column)
        return categories.learn(column)
    if column.kind in TEMPORAL:
        return dates.learn(column)
    if column.kind == Kind.EMPTY:
        return {"kind": column.kind.value}

    types = sorted({type(value).__name__ for value in column.values})
    raise ValueError(
        f"The column {column.label!r} of X has values of the types {types}{_such_as(column)}, so "
        "it is neither numeric nor categorical. Convert it to numbers, text or dates, or drop it."
    )


def _check_shape(columns: list[Column], name: str) -> None:
    if not columns:
        raise file_checks.no_columns_error(name)
    if len(columns[0].is_present) == 0:
        raise ValueError(f"{name} has no rows.")


# Encoding


def encode(table: Any, encodings: Encodings, name: str, allow_nan: bool) -> dict[str, np.ndarray]:
    """Return the two inputs of the model: the numeric columns, and the codes of the others."""
    columns = read_table(table, name)
    _check_shape(columns, name)

    numbers = []
    codes = []
    for column, encoding in zip(columns, encodings, strict=True):
        kind = kind_of(encoding)
        if kind == Kind.EMPTY:
            continue  # The model has learnt nothing of this column.
        if kind == Kind.NUMBERS:
            column = text_checks.with_numbers_restored(column, keep_codes=False)
        _check_kind(column, kind, columns, name)

        if isinstance(encoding, list):
            codes.append(categories.codes(column, encoding, name))
            continue
        if not allow_nan:
            _check_no_empty_rows(column, columns, name)
        parts = [column.floats()] if encoding is None else dates.convert(column, encoding, name)
        for part in parts:
            arrays.check_values(part, f"{name}[{column.label!r}]", allow_nan)
        numbers += parts

    # The empty arrays give an input its rows and its dtype if the table has no column for it.
    n_rows = len(columns[0].is_present)
    return {
        "numeric": np.column_stack([np.empty((n_rows, 0)), *numbers]),
        "categorical": np.column_stack([np.empty((n_rows, 0), np.int64), *codes]),
    }


def check_numbers(frame: Any, name: str, allow_nan: bool) -> None:
    """Raise an error that names the column, unless a data frame has only usable numbers."""
    all_numbers: Encodings = [None] * len(frame.columns)
    encode(frame, all_numbers, name, allow_nan)


def check_known(X: Any, encodings: Encodings) -> None:
    """Refuse to train on a category that has no code, and so would be taken for a missing value."""
    for column, known in zip(read_table(as_table(X), "X"), encodings, strict=True):
        unknown = categories.unknown(column, known) if isinstance(known, list) else []
        if unknown:
            raise ValueError(
                f"The column {column.label!r} has categories that the model has no weights for, "
                f"such as {unknown[:4]}. Declare all of them in the column's categorical dtype in "
                "the first call, set the new ones to missing, or call fit to start anew."
            )


def _may_stand_for(kind: Kind, *, kind_in_fit: Kind) -> bool:
    if kind_in_fit == Kind.TEXT:
        return kind not in TEMPORAL  # A category may come as a number.
    return kind in (kind_in_fit, Kind.EMPTY)


def _check_kind(column: Column, kind_in_fit: Kind, columns: list[Column], name: str) -> None:
    """Raise unless one of a table's columns holds what it held in fit."""
    if _may_stand_for(column.kind, kind_in_fit=kind_in_fit):
        return
    file_checks.check(columns, name)

    held = "text or a categorical dtype" if kind_in_fit == Kind.TEXT else kind_in_fit
    advice = "Read or convert it as you did then."
    has_commas = any("," in text and spellings.NUMBER.fullmatch(text) for text in column.texts)
    if kind_in_fit == Kind.NUMBERS and has_commas:
        advice += f" {text_checks.IF_DECIMAL_COMMAS}"
    raise ValueError(
        f"The column {column.label!r} of {name} has {column.kind}{_such_as(column)}, but had "
        f"{held} in fit. {advice}"
    )


def _such_as(column: Column) -> str:
    """Return a phrase with the text that best shows why a column was not read as numbers."""
    texts = column.texts or [value for value in column.values if isinstance(value, str)]
    return f", such as {arrays.least_like_a_number(texts)[:60]!r}" if texts else ""


def _check_no_empty_rows(column: Column, columns: list[Column], name: str) -> None:
    """Raise if a column misses values because whole rows of its table are empty."""
    if column.is_present.all():
        return
    is_empty = ~np.any([other.is_present for other in columns], axis=0)
    if len(columns) > 1 and is_empty.any():
        raise ValueError(
            f"Input {name} contains NaN, since {is_empty.sum()} of its rows are empty, the first "
            f"at position {is_empty.argmax()}. Drop those rows."
        )
