"""Turns dates, durations and times of day into numbers. `_onnx/dates.py` does the same in a graph.

A date becomes the days since an origin, the day of the year from 1, the weekday from 0 for Monday,
and the hour of the day with its fraction. A duration is in days, and a time of day in hours.
"""

import numpy as np

from ..._utils.types import Params
from . import zones
from .column import Column, Kind
from .zones import DAY

HOUR = 3600
#: The unit of the one number that each of these kinds becomes, in seconds.
UNITS = {Kind.DURATIONS: DAY, Kind.TIMES: HOUR}
#: The first of January 1970 was a Thursday.
FIRST_WEEKDAY = 3


def learn(column: Column) -> Params:
    """Return, as plain data, what it takes to convert later values as those of this column."""
    if column.kind != Kind.DATES:
        return {"kind": column.kind.value}

    # float32 is finest near 0. Unlike the earliest date, the median ignores a stray year 1.
    origin = float(np.median(column.seconds))
    has_hours = bool((_wall_clock(column.seconds, column.zone) % DAY).any())
    return {"kind": column.kind.value, "origin": origin, "zone": column.zone, "hours": has_hours}


def width(conversion: Params) -> int:
    """Return how many numeric columns a column becomes."""
    if conversion["kind"] != Kind.DATES:
        return 1
    return 4 if conversion["hours"] else 3


def convert(column: Column, conversion: Params, name: str) -> list[np.ndarray]:
    """Return the numeric columns for a column of the learnt kind, or for an empty one."""
    if column.kind == Kind.EMPTY:
        return [column.floats()] * width(conversion)
    if column.kind != Kind.DATES:
        return [column.floats() / UNITS[column.kind]]

    _check_zone(column, conversion["zone"], name)
    days, second_of_day = np.divmod(_wall_clock(column.seconds, conversion["zone"]), DAY)
    date = days.astype(np.int64).astype("datetime64[D]")
    parts = [
        (column.seconds - conversion["origin"]) / DAY,
        (date - date.astype("datetime64[Y]")).astype(np.int64) + 1,
        (days + FIRST_WEEKDAY) % 7,
    ]
    if conversion["hours"]:
        parts.append(second_of_day / HOUR)
    return [column.for_all_rows(part, missing=np.nan) for part in parts]


def _wall_clock(seconds: np.ndarray, zone: str | None) -> np.ndarray:
    return seconds if zone is None else seconds + zones.offsets(zone, seconds)


def _check_zone(column: Column, zone_in_fit: str | None, name: str) -> None:
    if column.zone is None and zone_in_fit is not None:
        raise ValueError(
            f"The column {column.label!r} of {name} has no time zone, but had {zone_in_fit} in "
            "fit. Say which zone its dates are in, with dt.tz_localize in pandas or "
            "dt.replace_time_zone in polars."
        )
    if column.zone is not None and zone_in_fit is None:
        raise ValueError(
            f"The column {column.label!r} of {name} has the time zone {column.zone}, but had none "
            "in fit. Convert it to the local time of those dates, and remove the zone with "
            "dt.tz_localize(None) in pandas or dt.replace_time_zone(None) in polars."
        )
