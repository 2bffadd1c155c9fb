"""Rows that an overridden step method passes to `super()` in place of the loop's batch.

The override may have reordered or dropped rows, and may make several calls. So the output that it
returns is traced back to its rows, before any metric or callback compares it with labels.
"""

from collections import Counter
from collections.abc import Hashable
from typing import Any

import numpy as np
import torch

from .arrays import from_torch, leaves, map_arrays
from .loading import Batch, Replacement


def inherited_weight(batch: Batch, original: Batch) -> Any:
    """Return the sample weights for `(x, y)` that an override has made of the `original`."""
    if original.weight is None or has_same_rows(batch, original):
        return original.weight
    raise ValueError(
        "The batch has sample weights, but a step method passes other rows to super(), so the "
        "weights cannot be matched to them. Pass (x, y, batch.weight[rows]), and give class "
        "weights as sample_weight."
    )


def check_rows(batch: Any) -> None:
    """Refuse a selection of rows that is empty, or whose labels have become a scalar."""
    parts = batch if isinstance(batch, tuple | list) else [batch]
    if any(getattr(array, "shape", ())[:1] == (0,) for array in leaves(parts[0])):
        raise ValueError(
            "A step method passes a batch with no rows to super(), which has no mean loss. Keep at "
            "least one row, or pass all rows as (x, y, weight) with a weight of 0 for the others."
        )
    if len(parts) > 1 and np.isscalar(parts[1]):
        raise ValueError(
            "A step method passes a single label to super(), in place of an array. NumPy "
            "takes a tensor of one index for a number, so write labels[rows.cpu().numpy()]."
        )


def check_weights_apply(original: Batch, x: object, target: object) -> None:
    """Refuse a step method's own call of `get_loss` if it is plainly for other rows.

    `x` is None if the call leaves it out. New values, such as smoothed targets, keep the weights.
    """
    if original.weight is None:
        return
    if x is not None and are_equal(x, original[0]):
        return

    targets = _as_rows(target)
    original_targets = _as_rows(original.target)
    is_other_count = bool(targets and original_targets) and len(targets) != len(original_targets)
    have_targets_moved = is_other_count or _is_new_order(targets, original_targets)
    if have_targets_moved or (x is not None and _have_features_moved(x, original[0])):
        raise ValueError(
            "The batch has sample or class weights, but a step method passes other rows to "
            "get_loss, so the weights cannot be matched to them. Pass (x, y, batch.weight[rows]) "
            "to the step method of super() instead, and give class weights as sample_weight. If "
            "you have changed only the labels, pass the batch's features to get_loss as X."
        )


def has_same_rows(batch: Batch, original: Batch) -> bool:
    """Tell whether a batch differs from the `original` only in x, or only in y."""
    if not are_equal(batch[1], original[1]):
        return are_equal(batch[0], original[0])

    # Equal labels do not prove that no row has moved: there may be no labels, or rows of one class
    # may have changed places. With labels and without weights, such a move changes no result.
    if original[1] is not None and original.weight is None:
        return True
    return not _have_features_moved(batch[0], original[0])


def settle(batch: Batch, y_pred: Any) -> Replacement | None:
    """End a batch's step, and return the replacement that has given `y_pred`, if there is one."""
    found = _source_of(y_pred, batch.replacements)
    batch.replacements = ()

    batch.rows_of_output = None
    if found is not None and not has_same_rows(found, batch):
        batch.rows_of_output = Batch(found[0], found[1], found.target, found.weight)
    return found


def _source_of(y_pred: Any, replacements: tuple[Replacement, ...]) -> Replacement | None:
    for replacement in replacements:
        if replacement.y_pred is y_pred:
            return replacement
    for replacement in replacements:  # The override may have copied or moved the output.
        if are_equal(replacement.y_pred, y_pred):
            return replacement
    return None


def _have_features_moved(x: object, original: object) -> bool:
    """Tell whether some features are more or fewer than the `original` rows, or those reordered."""
    rows = _as_rows(x)
    original_rows = _as_rows(original)
    if len(rows) != len(original_rows):
        return True

    # Where rows repeat, as those of a few binary features do, noise may look like a new order.
    are_distinct = len(set(original_rows)) == len(original_rows)
    return are_distinct and _is_new_order(rows, original_rows)


def _is_new_order(rows: list[Hashable], original_rows: list[Hashable]) -> bool:
    return rows != original_rows and Counter(rows) == Counter(original_rows)


def _as_rows(data: object) -> list[Hashable]:
    """Return a value for each row of some arrays, which is equal for equal rows."""
    rows_of_arrays = []
    for leaf in leaves(data):
        array = np.atleast_1d(from_torch(leaf))
        if array.dtype == object:  # Its bytes would be addresses.
            array = array.astype(str)
        rows_of_arrays.append([row.tobytes() for row in array])
    return list(zip(*rows_of_arrays, strict=False))


def are_equal(first: object, second: object) -> bool:
    first_arrays = leaves(first)
    second_arrays = leaves(second)
    if len(first_arrays) != len(second_arrays):
        return False
    return all(map(_are_equal_arrays, first_arrays, second_arrays))


def _are_equal_arrays(first: Any, second: Any) -> bool:
    if first is second:
        return True
    first = np.asarray(from_torch(first))
    second = np.asarray(from_torch(second))
    are_floats = first.dtype.kind == second.dtype.kind == "f"
    return np.array_equal(first, second, equal_nan=are_floats)


def with_gradients(converted: Any, given: object, name: str) -> Any:
    """Put back those of the `given` tensors that need a gradient, which a conversion cuts off."""
    originals = leaves(given)
    if not any(map(_needs_gradient, originals)):
        return converted

    tensors = leaves(converted)
    if len(tensors) != len(originals):
        raise _lost_gradient(name)

    kept = {}
    for tensor, original in zip(tensors, originals, strict=True):
        if not (_needs_gradient(original) and tensor.is_floating_point()):
            continue
        cast = original.to(tensor.device, tensor.dtype)
        if not _are_equal_arrays(cast.flatten(), tensor.flatten()):
            raise _lost_gradient(name)
        kept[id(tensor)] = cast if cast.shape == tensor.shape else cast.reshape(tensor.shape)
    return map_arrays(lambda tensor: kept.get(id(tensor), tensor), converted)


def _needs_gradient(array: object) -> bool:
    return isinstance(array, torch.Tensor) and array.requires_grad


def _lost_gradient(name: str) -> ValueError:
    return ValueError(
        f"The batch's {name} needs a gradient, but the net has to rearrange it for the model, "
        "which would lose that. Pass it in the form that the model takes, or detach it."
    )
