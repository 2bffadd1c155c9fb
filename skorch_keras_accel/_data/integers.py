"""Keeps integers, such as ids, exact on their way into a model, or reports that it cannot."""

import numpy as np
from numpy.typing import DTypeLike


def exact_limit(dtype: DTypeLike) -> int:
    """Return the number up to which a floating-point type holds every integer."""
    return 2 ** (np.finfo(dtype).nmant + 1)


def as_integers(array: np.ndarray, dtype: DTypeLike, name: str) -> np.ndarray:
    """Return numbers as int64 for an input of an integer type, unless that would change them."""
    # The result is int64, so a uint64 input gets no more room than that.
    limits = np.iinfo(np.int64 if np.dtype(dtype) == np.uint64 else dtype)
    always_fits = array.dtype.kind != "f" and np.can_cast(array.dtype, limits.dtype)
    if array.size and not always_fits:
        _check_range(array, limits, name)
    return array.astype(np.int64, copy=False)


def _check_range(array: np.ndarray, limits: np.iinfo, name: str) -> None:
    smallest = array.min().item()
    largest = array.max().item()
    if smallest < limits.min or largest > limits.max:
        raise ValueError(
            f"{name} has values from {smallest} to {largest}, but the model takes it as "
            f"{limits.dtype}. Give the input a wider dtype, or renumber the values."
        )
    if array.dtype == np.float64 and max(-smallest, largest) >= exact_limit(np.float64):
        raise ValueError(
            f"{name} has integers as large as {largest:.0f} among floating-point numbers, which "
            "round them. Pass X as a dict with an integer array for each such input."
        )
