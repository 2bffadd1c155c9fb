"""Checks of single settings."""

import numpy as np


def check_count(name: str, value: object, minimum: int) -> int:
    """Return a parameter as an `int`, or raise if it is not an integer of at least `minimum`."""
    if isinstance(value, bool) or not isinstance(value, int | np.integer) or value < minimum:
        raise ValueError(f"{name} must be an integer of at least {minimum}, got {value!r}.")
    return int(value)
