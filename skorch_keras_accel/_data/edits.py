"""Lets a callback or an overridden step method change the loop's batch in place, as in skorch.

The loss of a Keras net reads a batch's encoded `target` and its `weight`, which such a change does
not reach. So the batch is copied before the user's code gets it, and compared afterwards.
"""

from collections.abc import Callable
from typing import Any

import torch

from .arrays import from_torch, map_arrays
from .loading import Batch
from .replacements import are_equal, has_same_rows


def watch(batch: Batch) -> None:
    """Note what a batch is like now."""
    x, y = batch
    # With labels and without weights, the labels show every change that matters.
    needs_features = y is None or batch.weight is not None
    x_before = map_arrays(_copied, x) if needs_features else x
    batch.before_edits = Batch(x_before, map_arrays(_copied, y), weight=batch.weight)


def follow(batch: Batch, encode: Callable[[Any, Any], Any]) -> None:
    """Give a batch the target of its present rows. `encode` makes that from arrays of x and y."""
    before = batch.before_edits
    if before is None:
        return

    x, y = batch
    have_rows_moved = not has_same_rows(batch, before)
    if have_rows_moved and batch.weight is not None:
        raise ValueError(
            "The batch has sample or class weights, but it has been changed in place in a way that "
            "may have moved its rows, so the weights cannot be matched to them. Change only the "
            "values of x, or only y. To move rows in a step method, pass (x[rows], y[rows], "
            "batch.weight[rows]) to super(), and give class weights as sample_weight."
        )
    if have_rows_moved or not are_equal(y, before[1]):
        batch.target = encode(map_arrays(from_torch, x), y)
        watch(batch)


def _copied(array: Any) -> Any:
    return array.detach().clone() if isinstance(array, torch.Tensor) else array.copy()
