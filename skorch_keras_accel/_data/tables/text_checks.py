"""Refuses a text column that holds no categories, but dates, numbers, ids or free text.

As categories, its values would train without an error, and say next to nothing about new rows.
"""

import re
from collections import Counter

import numpy as np

from . import spellings
from .column import Column, Kind

#: A column is of one kind, with strays, if it has this many texts of that kind for each other one.
MATCHES_PER_STRAY = 20
#: From this many different texts on, weaker signs of numbers or dates count too,
FEWEST_FOR_WEAK_SIGNS = 20
#: and measurements may have this many strays, such as "missing" and "<0.5".
MOST_STRAYS = 4
#: Up to this many times of day, such as the starts of shifts, are categories.
MOST_TIMES = 24
#: A column holds ids if it has at least this many different values, and these make up at least
#: this share of its rows.
FEWEST_IDS = 50
SHARE_OF_IDS = 0.95
#: A lower share will do for free text, in which most values have at least this many words.
SHARE_OF_SENTENCES = 0.5
FEWEST_WORDS = 5

IF_DECIMAL_COMMAS = (
    "For decimal commas or thousands separators, read the file with decimal=',' or thousands= in "
    "pandas, or decimal_comma=True in polars."
)
IF_CATEGORIES = "If the values are categories, give the column a categorical dtype."


def check(column: Column) -> None:
    """Raise unless a text column holds categories. One with a categorical dtype always does."""
    if column.declared is None:
        _check_no_dates(column)
        _check_no_numbers(column)
        _check_no_units(column)
        _check_no_mixed_units(column)
        _check_no_ids(column)


def with_numbers_restored(column: Column, *, keep_codes: bool) -> Column:
    """Return a column of an array of strings as numbers, if NumPy has spelled those out.

    `keep_codes` leaves a column as text if it has a value such as "007".
    """
    if not column.is_untyped or column.kind != Kind.TEXT:
        return column
    if not all(map(spellings.PLAIN_NUMBER.fullmatch, column.texts)):
        return column
    if keep_codes and _has_codes(column.texts):
        return column
    numbers = np.array(column.texts, float)[column.positions]
    return Column(column.label, Kind.NUMBERS, column.is_present, numbers)


def _matches(column: Column, pattern: re.Pattern[str]) -> list[str]:
    """Return the texts that match, if all do but for marks of missing values and a few strays."""
    texts = [text for text in column.texts if not spellings.MISSING_MARK.fullmatch(text)]
    matches = list(filter(pattern.fullmatch, texts))
    n_strays = len(texts) - len(matches)
    return matches if n_strays * MATCHES_PER_STRAY <= len(matches) else []


def _many_matches(column: Column, pattern: re.Pattern[str]) -> list[str]:
    """Return the texts that match, if there are many and hardly any others."""
    texts = [text for text in column.texts if not spellings.MISSING_MARK.fullmatch(text)]
    matches = list(filter(pattern.fullmatch, texts))
    most_strays = max(MOST_STRAYS, len(matches) // MATCHES_PER_STRAY)
    has_few_strays = len(texts) - len(matches) <= most_strays
    return matches if len(matches) >= FEWEST_FOR_WEAK_SIGNS and has_few_strays else []


def _is_season(text: str) -> bool:
    """Tell whether a text names two years in a row, as "2009-10" does."""
    years = re.fullmatch(r"(\d{4})[-/](\d\d)", text)
    return years is not None and (int(years[1]) + 1) % 100 == int(years[2])


def _has_codes(texts: list[str]) -> bool:
    return any(map(spellings.ZERO_PADDED.fullmatch, texts))


def _check_no_dates(column: Column) -> None:
    dates = _matches(column, spellings.DATE) or _many_matches(column, spellings.POSSIBLE_DATE)
    if dates and not all(map(_is_season, dates)):
        raise ValueError(
            f"The column {column.label!r} of X has dates that are still text, such as "
            f"{dates[0]!r}. Convert it, with pandas.to_datetime or polars's str.to_datetime, and "
            "give a format if the day comes first. Or put skrub's TableVectorizer before the net. "
            f"{IF_CATEGORIES}"
        )

    times = _matches(column, spellings.TIME)
    if len(times) > MOST_TIMES:
        raise ValueError(
            f"The column {column.label!r} of X has times that are still text, such as "
            f"{times[0]!r}. Convert it, with pandas.to_timedelta or polars's str.to_time. "
            f"{IF_CATEGORIES}"
        )


def _check_no_numbers(column: Column) -> None:
    numbers = _matches(column, spellings.NUMBER) or _measurements(column)
    if not numbers or _has_codes(numbers):
        return

    strays = sorted(set(column.texts) - set(numbers))
    formatted = [text for text in numbers if not spellings.PLAIN_NUMBER.fullmatch(text)]
    if formatted:
        cause = (
            f"such as {formatted[0]!r}. {IF_DECIMAL_COMMAS} Remove currency and percent signs, and "
            "convert the column to numbers."
        )
    elif _only_in_last_row(column) in strays:
        cause = (
            f"because {strays[:4]} are among them. If the last row is a total or a note, drop it "
            "and convert the column. For missing values, read the file with na_values= in pandas "
            "or null_values= in polars."
        )
    elif strays:
        cause = (
            f"because {strays[:4]} are among them. If those stand for missing values, read the "
            "file with na_values= in pandas or null_values= in polars."
        )
    elif column.is_padded:
        cause = "with spaces around them. Strip those, and convert the column to numbers."
    elif not all(map(str.isdecimal, numbers)):
        example = next(text for text in numbers if not text.isdecimal())
        cause = f"such as {example!r}. Convert it to numbers."
    else:
        return  # A reader would have made numbers of bare digits, so they are text on purpose.
    raise ValueError(
        f"The column {column.label!r} of X has numbers that are still text, {cause} {IF_CATEGORIES}"
    )


def _measurements(column: Column) -> list[str]:
    """Return the many numbers among a few strays, unless all are bare digits, as zip codes are."""
    numbers = _many_matches(column, spellings.NUMBER)
    return [] if all(map(str.isdecimal, numbers)) else numbers


def _only_in_last_row(column: Column) -> str | None:
    """Return the text of the last row, if no other row has it."""
    last = column.positions[-1]
    is_only = column.is_present[-1] and np.count_nonzero(column.positions == last) == 1
    return column.texts[last] if is_only else None


def _check_no_units(column: Column) -> None:
    quantities = _many_matches(column, spellings.QUANTITY)
    if not quantities:
        return

    units = Counter(match[1] for match in map(spellings.QUANTITY.fullmatch, quantities) if match)
    unit, count = units.most_common(1)[0]
    # Codes, such as the seats "12A" and "12B", end in various letters.
    if count >= max(FEWEST_FOR_WEAK_SIGNS, len(quantities) - MOST_STRAYS):
        raise ValueError(
            f"The column {column.label!r} of X has numbers that are still text, with the unit "
            f"{unit!r}. Remove the unit, and convert the column to numbers. {IF_CATEGORIES}"
        )


def _check_no_mixed_units(column: Column) -> None:
    texts = _many_matches(column, spellings.NUMBER_OR_MEASURE)
    measures = [text for text in texts if not spellings.NUMBER.fullmatch(text)]
    if len(measures) < FEWEST_FOR_WEAK_SIGNS:
        return

    by_units = {"".join(filter(str.isalpha, text)): text for text in measures}
    raise ValueError(
        f"The column {column.label!r} of X has numbers that are still text, with units as in "
        f"{list(by_units.values())[:4]}. Convert the column to numbers in one unit. {IF_CATEGORIES}"
    )


def _check_no_ids(column: Column) -> None:
    texts = column.texts
    if len(texts) < FEWEST_IDS:
        return

    share = len(texts) / len(column.positions)
    if share >= SHARE_OF_IDS:
        problem = "a new text in nearly every row"
    elif share >= SHARE_OF_SENTENCES and _are_sentences(texts):
        problem = "a new sentence in most rows"
    else:
        return
    raise ValueError(
        f"The column {column.label!r} of X has {problem}, such as {texts[0][:60]!r}, so nothing "
        "learnt of it would apply to other rows. Drop an id, and convert dates or numbers. For "
        f"free text, put skrub's TableVectorizer before the net. {IF_CATEGORIES}"
    )


def _are_sentences(texts: list[str]) -> bool:
    return bool(np.median([len(text.split()) for text in texts]) >= FEWEST_WORDS)
