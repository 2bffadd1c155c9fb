"""`Column`: one column of a raw table, in the same form whichever library it is from."""

from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any

import numpy as np


class Kind(StrEnum):
    """What a column holds. The values appear in messages and in stored nets."""

    NUMBERS = "numbers"
    TEXT = "text"
    DATES = "dates"
    DURATIONS = "durations"
    TIMES = "times of day"
    EMPTY = "nothing"
    OTHER = "mixed or unusable values"


TEMPORAL = (Kind.DATES, Kind.DURATIONS, Kind.TIMES)


def _no_values() -> np.ndarray:
    return np.empty(0, np.intp)


@dataclass
class Column:
    """One column of a table.

    Its kind decides which one of `values`, `seconds` and `positions` is filled. That array has an
    entry for each present row.

    Attributes
    ----------
    label
        The name of a frame's column, or the position of an array's.
    is_present
        For each row, whether it has a value.
    values
        Numbers, or mixed values, as they came.
    seconds
        Durations, times of day, or dates. Dates count from 1970, in UTC if they have a zone.
    positions
        For text, where each row's text is in `texts`.
    texts
        The distinct texts, without surrounding spaces.
    declared
        The categories that a categorical dtype lists. It is None for any other dtype.
    category_kind
        What the values of a categorical dtype were before they became `texts`.
    is_padded
        Whether some text had surrounding spaces.
    is_untyped
        Whether the column is from an array of nothing but strings, whose numbers are text too.
    zone
        The time zone of dates, if they have one.
    """

    label: Any
    kind: Kind
    is_present: np.ndarray
    values: np.ndarray = field(default_factory=_no_values)
    seconds: np.ndarray = field(default_factory=_no_values)
    positions: np.ndarray = field(default_factory=_no_values)
    texts: list[str] = field(default_factory=list)
    declared: set[str] | None = None
    category_kind: Kind | None = None
    is_padded: bool = False
    is_untyped: bool = False
    zone: str | None = None

    def for_all_rows(self, values: np.ndarray, missing: float) -> np.ndarray:
        """Return values of the present rows, with `missing` put in for the other rows."""
        result = np.full(len(self.is_present), missing)
        result[self.is_present] = values
        return result

    def floats(self) -> np.ndarray:
        """Return the numbers or the seconds of all rows, with NaN for a missing one."""
        present = self.seconds if self.kind in TEMPORAL else self.values
        return self.for_all_rows(present, missing=np.nan)
