"""Refuses a column that only numbers the rows. In a sorted file it would give the target away."""

import re
from typing import Any

import numpy as np

from .column import Column, Kind
from .reading import columns_of, read_series
from .text_checks import FEWEST_IDS

#: What pandas, polars and R call the index that `to_csv` or `write.csv` has saved.
SAVED_INDEX = ("Unnamed: 0", "", "rownames")
#: Names such as "id", "Order ID", "user_id" and "PassengerId", but not "paid" or "LIQUID".
ID_NAME = re.compile(r"(.*[\W_])?(?i:id)|.*[a-z]I[dD]")


def check_no_row_numbers(frame: Any) -> None:
    """Raise if a data frame's column is named like an id, and has a new integer in each row."""
    for series in columns_of(frame, "X"):
        name = str(series.name).strip()
        is_named_so = name in SAVED_INDEX or ID_NAME.fullmatch(name)
        if is_named_so and _has_distinct_integers(read_series(series)):
            what = "the index that was saved with its file" if name in SAVED_INDEX else "an id"
            raise ValueError(
                f"The column {series.name!r} of X has a new whole number in every row, so it seems "
                f"to be {what}. A model would learn from it how the rows were sorted. Drop it, or "
                "rename it if it is a real feature."
            )


def _has_distinct_integers(column: Column) -> bool:
    values = column.values
    if column.kind != Kind.NUMBERS or len(values) < FEWEST_IDS:
        return False
    return bool((values % 1 == 0).all()) and len(np.unique(values)) == len(values)
