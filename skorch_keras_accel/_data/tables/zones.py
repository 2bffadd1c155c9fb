"""Time zones: their names as plain text, and their offsets from UTC for many instants at once."""

import datetime as dt
import re
from bisect import bisect_left
from collections.abc import Iterable
from functools import lru_cache
from typing import Any
from zoneinfo import ZoneInfo

import numpy as np

UTC = "UTC"
DAY = 86_400
#: A zone's changes of offset are searched, and cached, for this many seconds at a time.
SPAN = 365 * DAY
#: Python's dates, from the year 1 to 9999, cover the spans between these two.
FIRST_SPAN = -1969
LAST_SPAN = 8033
EPOCH = dt.datetime(1970, 1, 1, tzinfo=dt.UTC)


def name_of(zone: Any, label: object) -> str:
    """Return the zone of the column `label` by a name such as "Europe/Paris" or "+0200"."""
    # The zones of zoneinfo have a `key`, and those of pytz a `zone`.
    name = zone if isinstance(zone, str) else getattr(zone, "key", getattr(zone, "zone", None))
    if name:
        return str(name)

    fixed_offset = zone.utcoffset(None)
    if fixed_offset is not None:
        return EPOCH.astimezone(dt.timezone(fixed_offset)).strftime("%z")
    dateutil_file = re.fullmatch(r"tzfile\('(?:.*zoneinfo/)?([^/].*)'\)", repr(zone))
    if dateutil_file:
        return dateutil_file[1]
    raise ValueError(
        f"The time zone of the column {label!r}, {zone!r}, has no name to store. Convert the "
        "column to a zone such as 'UTC' or 'Europe/Paris'."
    )


def offsets(zone: str, seconds: np.ndarray) -> np.ndarray:
    """Return how many seconds a zone's clocks are ahead of UTC, at some seconds since 1970."""
    spans = np.unique(np.clip(seconds // SPAN, FIRST_SPAN, LAST_SPAN)).astype(int)
    starts, values = offset_table(zone, spans.tolist())
    positions = np.searchsorted(starts, seconds, side="right") - 1
    return values[positions.clip(min=0)]


def offset_table(zone: str, spans: Iterable[int]) -> tuple[np.ndarray, np.ndarray]:
    """Return the instants in some ascending spans at which an offset starts, and the offsets."""
    changes = np.array([change for span in spans for change in _changes(zone, span)], float)
    starts, values = changes.T
    is_new = np.diff(values, prepend=np.inf) != 0
    return starts[is_new], values[is_new]


@lru_cache(maxsize=4096)
def _changes(zone: str, span: int) -> list[tuple[int, float]]:
    """Return the start of a span and each change in it, with the offset that holds from then on."""
    tzinfo = _tzinfo(zone)

    def offset_at(second: int) -> float:
        offset = (EPOCH + dt.timedelta(seconds=second)).astimezone(tzinfo).utcoffset()
        assert offset is not None
        return offset.total_seconds()

    def has_changed(second: int) -> bool:
        return offset_at(second) != changes[-1][1]

    # `zoneinfo` does not list the changes. No zone has two in a day, so each day's end is probed.
    start = span * SPAN
    changes = [(start, offset_at(start))]
    for day in range(start, start + SPAN, DAY):
        if has_changed(day + DAY):
            second = day + bisect_left(range(day, day + DAY), True, key=has_changed)
            changes.append((second, offset_at(second)))
    return changes


def _tzinfo(zone: str) -> dt.tzinfo | None:
    if zone == UTC:
        return dt.UTC  # This works on a system without a database of zones.
    if zone.startswith(("+", "-")):
        return dt.datetime.strptime(zone, "%z").tzinfo
    return ZoneInfo(zone)
