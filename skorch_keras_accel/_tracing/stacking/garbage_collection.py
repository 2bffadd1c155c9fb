"""Runs Python's garbage collector seldom during a search.

Left to itself, it would go through the objects of all waiting fits again and again, and through
those of torch's modules, which takes a quarter of the time of a search over small nets.
"""

import gc
import time
from collections.abc import Iterator
from contextlib import contextmanager

#: The collector waits for this many new objects. A small fit makes about 7,000.
NEW_OBJECTS_PER_COLLECTION = 100_000
#: The models and the data of finished fits are freed after at most about this many seconds.
SECONDS_PER_COLLECTION = 5.0


@contextmanager
def collecting_seldom() -> Iterator[None]:
    """Span a search. The objects that exist now are left out of collections until it ends."""
    if gc.get_freeze_count():  # The program has frozen objects itself, and they must stay so.
        yield
        return

    thresholds = gc.get_threshold()
    gc.freeze()
    gc.set_threshold(NEW_OBJECTS_PER_COLLECTION)
    try:
        yield
    finally:
        gc.set_threshold(*thresholds)
        gc.unfreeze()


class FinishedFits:
    """Frees the finished fits from time to time. A Keras model is full of reference cycles."""

    def __init__(self) -> None:
        self._last_collection = time.monotonic()

    def collect_if_due(self) -> None:
        if gc.isenabled() and time.monotonic() > self._last_collection + SECONDS_PER_COLLECTION:
            gc.collect()
            self._last_collection = time.monotonic()
