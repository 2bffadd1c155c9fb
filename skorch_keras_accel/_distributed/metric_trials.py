"""Finds out by trial how the states of a Keras metric on parts of a batch can be merged."""

from collections.abc import Iterator
from enum import Enum, auto
from typing import Any, NamedTuple

import keras
import torch

from .._compat import keras as keras_compat
from .._compat.torch import tree_leaves, tree_map_only
from .._utils.types import Params, Tensors

#: The relative error that rounding may cause in a float32 variable.
TOLERANCE = 1e-4
#: A difference that never counts, such as the epsilon that some metrics start a divisor with.
NEGLIGIBLE = 1e-6
#: A small trial has this many rows. In a large one, the parts of a batch may be much alike.
FEW_ROWS = 6


class Merge(Enum):
    """How the changes that the parts of a batch make to a metric give that of the whole batch."""

    #: They add up, as for a metric that sums over rows.
    SUM = auto()
    #: Each counts by its share of the rows, as for a metric that takes one mean from each batch.
    MEAN = auto()


class Call(NamedTuple):
    """The arguments of one call of `update_state`."""

    args: tuple[Any, ...]
    kwargs: Params

    def n_rows(self) -> int:
        """Return the length of the first tensor that has one, or else 0."""
        tensors = [leaf for leaf in tree_leaves(tuple(self)) if isinstance(leaf, torch.Tensor)]
        return next((len(tensor) for tensor in tensors if tensor.ndim), 0)

    def rows(self, indices: torch.Tensor) -> "Call":
        """Return the call for some of the rows."""
        n_rows = self.n_rows()

        def select(tensor: torch.Tensor) -> torch.Tensor:
            if tensor.shape[:1] != (n_rows,):
                return tensor
            selected = tensor[indices]
            if selected.dtype in (torch.float16, torch.bfloat16):  # Rounding would hide the answer.
                selected = selected.float()
            mask = keras_compat.get_keras_mask(tensor)
            if mask is not None:
                keras_compat.set_keras_mask(selected, mask[indices])
            return selected

        return Call(*tree_map_only(torch.Tensor, select, tuple(self)))


class Finding(NamedTuple):
    """The merges that fit a metric. If its result was zero, other rows may rule out more."""

    merges: set[Merge]
    is_conclusive: bool


@torch.no_grad()
def try_metric(metric: keras.Metric, call: Call) -> Finding:
    """Return which merges give a metric's state for a call. Its variables keep their values."""
    state_before = _state(metric)
    try:
        result = _result_after(metric, call)
        merges = set()
        if _has_only_variables(metric, result) and _only_adds(metric, call):
            merges = _merges(metric, call)
        return Finding(merges, is_conclusive=any(bool(value.any()) for value in result))
    finally:
        _set_state(metric, state_before)


def _has_only_variables(metric: keras.Metric, result: Tensors) -> bool:
    """Tell whether a metric's present result follows from its variables, and from no list."""
    state = _state(metric)
    metric.reset_state()
    _set_state(metric, state)
    try:
        return _are_close(_result(metric), result, TOLERANCE)
    except Exception:  # The user's code has found its own lists empty, and may raise anything.
        return False


def _only_adds(metric: keras.Metric, call: Call) -> bool:
    """Tell whether a call changes the variables by the same amounts, whatever they hold."""
    amounts = _state_after(metric, call)

    # A maximum shows with one sign, and a minimum with the other.
    for sign in (1, -1):
        start = [sign * (2 * amount.abs() + 1) for amount in amounts]
        _set_state(metric, start)
        try:
            metric.update_state(*call.args, **call.kwargs)
        except Exception:  # The user's code takes a variable for something else, such as an index.
            return False
        expected = [first + amount for first, amount in zip(start, amounts, strict=True)]
        if not _are_close(_state(metric), expected, _tolerance(metric)):
            return False
    return True


def _merges(metric: keras.Metric, call: Call) -> set[Merge]:
    n_rows = call.n_rows()
    if not n_rows:
        # The caller has reduced the rows itself. A `Mean` without a weight is given their mean.
        arguments = [value for value in (*call.args, *call.kwargs.values()) if value is not None]
        is_mean = isinstance(metric, keras.metrics.Mean) and len(arguments) == 1
        return {Merge.MEAN if is_mean else Merge.SUM}

    try:
        return _merges_of_rows(metric, call)
    except Exception:  # The user's code cannot take a part of its arguments.
        # If a variable has their length, that counts something other than rows, such as classes.
        is_reduced = any(variable.shape[:1] == (n_rows,) for variable in metric.variables)
        return {Merge.SUM} if is_reduced else set()


def _merges_of_rows(metric: keras.Metric, call: Call) -> set[Merge]:
    merges = {Merge.SUM}
    if all(variable.value.is_floating_point() for variable in metric.variables):
        merges.add(Merge.MEAN)

    for rows in _rows_of_trials(call.n_rows()):
        whole = _state_after(metric, call.rows(rows))
        if not all(value.isfinite().all() for value in whole):
            continue
        cut = len(rows) // 3
        first = _state_after(metric, call.rows(rows[:cut]))
        second = _state_after(metric, call.rows(rows[cut:]))

        share = cut / len(rows)
        for merge, (first_factor, second_factor) in (
            (Merge.SUM, (1.0, 1.0)),
            (Merge.MEAN, (share, 1 - share)),
        ):
            pairs = list(zip(first, second, strict=True))
            merged = [first_factor * one + second_factor * other for one, other in pairs]
            sizes = [one.abs() + other.abs() for one, other in pairs]
            if not _are_close(merged, whole, _tolerance(metric), sizes):
                merges.discard(merge)
    return merges


def _rows_of_trials(n_rows: int) -> Iterator[torch.Tensor]:
    """Yield all rows, and a few from each end. Rows are repeated if there are too few."""
    n_taken = max(n_rows, FEW_ROWS)
    rows = torch.arange(n_taken) * n_rows // n_taken
    yield rows
    if n_taken > FEW_ROWS:
        yield rows[:FEW_ROWS]
        yield rows[-FEW_ROWS:]


# States and results, as float64 tensors on the CPU


def _state(metric: keras.Metric) -> Tensors:
    return [_as_double(variable.value) for variable in metric.variables]


def _set_state(metric: keras.Metric, state: Tensors) -> None:
    for variable, value in zip(metric.variables, state, strict=True):
        variable.value.detach().copy_(value.to(variable.value.dtype))


def _state_after(metric: keras.Metric, call: Call) -> Tensors:
    metric.reset_state()
    metric.update_state(*call.args, **call.kwargs)
    return _state(metric)


def _result(metric: keras.Metric) -> Tensors:
    values = keras.tree.flatten(metric.result())
    return [_as_double(keras.ops.convert_to_tensor(value)) for value in values]


def _result_after(metric: keras.Metric, call: Call) -> Tensors:
    _state_after(metric, call)
    return _result(metric)


def _as_double(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().to(torch.float64, copy=True)


def _tolerance(metric: keras.Metric) -> float:
    tensors = [variable.value for variable in metric.variables]
    steps = [torch.finfo(tensor.dtype).eps for tensor in tensors if tensor.is_floating_point()]
    return max(TOLERANCE, 8 * max(steps, default=0.0))


def _are_close(
    found: Tensors, expected: Tensors, tolerance: float, sizes: Tensors | None = None
) -> bool:
    """Compare tensors, each within a share of the largest value in it or in its item of `sizes`."""
    for value, expected_value, size in zip(found, expected, sizes or expected, strict=True):
        largest = size.nan_to_num(posinf=0.0, neginf=0.0).abs().max() if size.numel() else 0.0
        limit = tolerance * float(largest) + NEGLIGIBLE
        if not torch.allclose(value, expected_value, rtol=0, atol=limit, equal_nan=True):
            return False
    return True
