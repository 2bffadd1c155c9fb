"""Refuses a table whose file was read wrongly, which shows in several columns at once."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from . import spellings
from .column import Column, Kind
from .reading import read_vector

#: The names that pandas and polars give to a later column whose cell in the header is blank.
PLACEHOLDER = re.compile(r"Unnamed: [1-9]\d*|_duplicated_\d+")
#: No column's name has one of these by intention,
SURE_SEPARATORS = ";\t"
#: but it may have one of these.
LIKELY_SEPARATORS = ",|"
#: In a table of this many rows, it is hardly chance that only the first has a value of its own.
FEWEST_ROWS_FOR_FIRST = 20

SKIP_TITLE = "skip the lines above the header, with skiprows= in pandas or skip_rows= in polars"


def check(columns: list[Column], name: str) -> None:
    """Raise if the columns show a wrong separator, or a header among the rows."""
    filled = [column for column in columns if column.kind != Kind.EMPTY]
    if len(filled) == 1:
        _check_separator(filled[0], name)
    for column in filled:
        _check_not_joined(column, name)

    # A header among the rows makes text of every column. In a large file, pandas makes text of
    # that part of the rows alone.
    if filled and all(column.kind in (Kind.TEXT, Kind.OTHER) for column in filled):
        _check_no_repeated_header(filled, name)
        _check_no_title(filled, name)
        _check_no_header_in_rows(filled, name)


def check_index(table: Any, columns: list[Column], name: str) -> None:
    """Raise if pandas has moved columns of text into the index, as it does below a bare title."""
    index = getattr(table, "index", None)
    if index is None or any(level_name is not None for level_name in index.names):
        return
    if any(column.kind != Kind.TEXT or column.declared is not None for column in columns):
        return

    # The header's row shares no text with another row.
    is_header = np.all([_is_unrepeated(column) for column in columns], axis=0)
    if not is_header.any():
        return
    levels = [read_vector(i, index.get_level_values(i).to_numpy()) for i in range(index.nlevels)]
    heads_text = _may_head_text(levels, is_header)
    heads_ids = _is_only_row_without_digits(levels[0])
    is_header &= heads_text | heads_ids
    if is_header.any():
        raise ValueError(
            f"The index of {name} seems to hold columns, with {index[is_header.argmax()]!r} as "
            f"their header, so its file seems to have a title. Read it again, and {SKIP_TITLE}. If "
            "the index is as you meant it, give it a name."
        )


def _may_head_text(levels: list[Column], is_candidate: np.ndarray) -> np.ndarray:
    """Tell for each row whether it may be the header of an index that holds columns of text."""
    no_rows = np.zeros_like(is_candidate)
    if any(level.kind != Kind.TEXT for level in levels):
        return no_rows

    # Unlike the names of rows, categories repeat.
    has_categories = any(len(level.texts) < len(level.positions) for level in levels)
    only_first_is_candidate = np.flatnonzero(is_candidate).tolist() == [0]
    if has_categories or (only_first_is_candidate and len(is_candidate) >= FEWEST_ROWS_FOR_FIRST):
        return np.all([_is_unrepeated(level) for level in levels], axis=0)
    return no_rows


def _is_only_row_without_digits(level: Column) -> np.ndarray:
    """Tell for each row whether it alone has no digit, as a word or a blank above ids has none."""
    has_digit = level.is_present.copy()
    if level.kind == Kind.TEXT:
        has_digit[level.is_present] = _have_digits(level.texts)[level.positions]
    elif level.kind == Kind.OTHER:  # In a large file, pandas makes numbers of the later ids.
        has_digit[level.is_present] = _have_digits(level.values)

    is_only = np.count_nonzero(~has_digit) == 1 and np.count_nonzero(has_digit) > 2
    return ~has_digit & is_only


def _have_digits(values: Iterable[object]) -> np.ndarray:
    return np.array([any(map(str.isdigit, str(value))) for value in values], bool)


def _is_unrepeated(column: Column) -> np.ndarray:
    """Tell for each row whether it has a text that no other row has."""
    counts = np.bincount(column.positions)
    return column.for_all_rows(counts[column.positions], missing=0) == 1


def no_columns_error(name: str) -> ValueError:
    return ValueError(
        f"{name} has no columns with values. If it is from a file, check the separator, and "
        f"{SKIP_TITLE}."
    )


def _check_separator(column: Column, name: str) -> None:
    label = str(column.label)
    for separator in SURE_SEPARATORS + LIKELY_SEPARATORS:
        is_in_values = bool(column.texts) and all(separator in text for text in column.texts)
        is_sure = separator in SURE_SEPARATORS or (is_in_values and column.declared is None)
        if separator in label and is_sure:
            raise ValueError(
                f"{name} has the one column {label!r}, so its file was read with the wrong "
                f"separator. Pass sep={separator!r} in pandas or separator={separator!r} in polars."
            )


def _check_not_joined(column: Column, name: str) -> None:
    """Raise if one of several columns has a separator in its name and in all its values."""
    if column.declared is not None or not column.texts:
        return
    for separator in SURE_SEPARATORS:
        if all(separator in text for text in [str(column.label), *column.texts]):
            raise ValueError(
                f"The column {column.label!r} of {name} has {separator!r} in its name and in all "
                f"its values, so the file was read with the wrong separator. Pass "
                f"sep={separator!r} in pandas or separator={separator!r} in polars."
            )


def _check_no_repeated_header(columns: list[Column], name: str) -> None:
    repeating = [column.label for column in columns if _has_own_label(column)]
    if len(repeating) > max(1, len(columns) / 2):
        raise ValueError(
            f"The header of {name} is repeated in its rows, as when files are joined: the column "
            f"{repeating[0]!r} has its own name as a value. Remove those lines, and read the file "
            "again."
        )


def _has_own_label(column: Column) -> bool:
    if not isinstance(column.label, str):
        return False
    texts = column.texts if column.kind == Kind.TEXT else map(str, column.values)
    return column.label.strip() in texts


def _check_no_title(columns: list[Column], name: str) -> None:
    unnamed = [column.label for column in columns if PLACEHOLDER.fullmatch(str(column.label))]
    # The title names one column, and polars names the next one "".
    if unnamed and len(unnamed) >= (len(columns) - 1) / 2:
        raise ValueError(
            f"{name} has columns without names, such as {unnamed[0]!r}, so its file seems to have "
            f"a title above the header. Read it again, and {SKIP_TITLE}."
        )


def _check_no_header_in_rows(columns: list[Column], name: str) -> None:
    """Raise if a row has the only word of each column that otherwise holds numbers."""
    found = [place for place in map(_only_word, columns) if place is not None]
    rows = {row for row, _ in found}
    # In one column alone, such a word may be a category, unless it stands where a header would.
    if len(rows) == 1 and (len(found) > 1 or rows == {0}):
        raise ValueError(
            f"Row {rows.pop()} of {name} has words where the other rows have numbers, such as "
            f"{found[0][1]!r}, so it seems to be a header. If the file has a title, {SKIP_TITLE}. "
            "Else remove that line, and read the file again."
        )


def _only_word(column: Column) -> tuple[int, str] | None:
    """Return the row and the text of the only value that is no number, if there is just one."""
    if column.declared is not None or len(column.texts) < 3:
        return None
    words = [
        position
        for position, text in enumerate(column.texts)
        if not (spellings.NUMBER.fullmatch(text) or spellings.MISSING_MARK.fullmatch(text))
    ]
    if len(words) != 1:
        return None
    rows = np.flatnonzero(column.is_present)[column.positions == words[0]]
    return (int(rows[0]), column.texts[words[0]]) if len(rows) == 1 else None
