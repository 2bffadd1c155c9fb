"""The numeric columns that `_data/tables/dates.py` makes of a column of seconds, in a graph."""

import numpy as np

from .._data.tables import dates, zones
from .._data.tables.column import Kind
from .._data.tables.zones import DAY
from .._utils.types import Params
from .arithmetic import Numbers, searchsorted, take

#: A graph holds the offsets of a time zone from this year up to that one, and a little beyond.
FIRST_YEAR = 1850
LAST_YEAR = 2200
#: The calendar repeats itself after this many years, which have this many days.
YEARS_IN_CYCLE = 400
DAYS_IN_CYCLE = 146_097


def convert(seconds: Numbers, conversion: Params) -> list[Numbers]:
    """Return the numeric columns for dates, durations or times of day. NaN stays NaN."""
    if conversion["kind"] != Kind.DATES:
        return [seconds / dates.UNITS[conversion["kind"]]]

    wall_clock = seconds + _offsets(seconds, conversion["zone"])
    days = (wall_clock / DAY).apply("Floor")
    parts = [
        (seconds - conversion["origin"]) / DAY,
        _day_of_year(days),
        _remainder(days + dates.FIRST_WEEKDAY, 7),
    ]
    if conversion["hours"]:
        parts.append(_remainder(wall_clock, DAY) / dates.HOUR)
    return parts


def _remainder(x: Numbers, divisor: int) -> Numbers:
    """Return Python's `x % divisor`. ONNX's Mod is negative for a negative float."""
    return x - (x / divisor).apply("Floor") * divisor


def _day_of_year(days: Numbers) -> Numbers:
    years = np.arange(YEARS_IN_CYCLE).astype("datetime64[Y]")
    new_years_days = years.astype("datetime64[D]").astype(float)
    day_in_cycle = _remainder(days, DAYS_IN_CYCLE)
    return day_in_cycle - _step_function(day_in_cycle, new_years_days, new_years_days) + 1


def _offsets(seconds: Numbers, zone: str | None) -> Numbers | float:
    """Return how many seconds a zone's clocks are ahead of UTC."""
    if zone is None:
        return 0.0
    spans = range(FIRST_YEAR - 1970 - 1, LAST_YEAR - 1970 + 2)
    starts, offsets = zones.offset_table(zone, spans)
    if len(offsets) == 1:
        return float(offsets[0])

    graph = seconds.graph
    is_outside = graph.add("Or", seconds < starts[0], seconds >= spans.stop * zones.SPAN)
    graph.fail_if_any(is_outside, f"A date in {zone} is not from {FIRST_YEAR} to {LAST_YEAR}")
    return _step_function(seconds, starts, offsets)


def _step_function(x: Numbers, starts: np.ndarray, values: np.ndarray) -> Numbers:
    """Return the value that belongs to the last of the ascending `starts` that x has reached."""
    return take(x.graph, values, searchsorted(x, [starts[1:]]))
