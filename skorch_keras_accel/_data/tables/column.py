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


@dataclass
class Column:
    """One column of a table.

    Attributes
    ----------
    label
        The name of a frame's column, or the position of an array's.
    is_present
        For each row, whether it has a value.
    values
        The values of those rows alone. Text is given as positions in `texts`. Dates are seconds
        since 1970, in UTC if they have a zone. Durations and times of day are seconds too.
    texts
        The distinct texts, without surrounding spaces.
    declared
        The categories that a categorical dtype lists. It is None for any other dtype.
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
    values: np.ndarray
    texts: list[str] = field(default_factory=list)
    declared: set[str] | None = None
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
        return self.for_all_rows(self.values, missing=np.nan)
