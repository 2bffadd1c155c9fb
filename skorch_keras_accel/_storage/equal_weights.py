"""Lets a pickle hold equal weights once, such as a frozen backbone's and those of its copy.

A pickle stores an object once, however often it is referred to. A loaded model copies its stored
values, so two models with one stored tensor do not become aliases.
"""

from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from .._keras.object_graph import map_container
from .._utils import disk
from .._utils.cheap_copies import are_identical
from .._utils.types import Params, Tensors
from .keras_model.serialization import TAG

#: A smaller tensor is not worth a comparison.
FEWEST_BYTES = 2**14
#: Only tensors that agree in about this many bytes, spread over them, are compared in full.
N_SAMPLED_BYTES = 64


def stored_once(stored: Params, callbacks: Iterable[object]) -> Params:
    """Return a serialized net in which the equal values of its models are one tensor.

    That tensor is the one in a callback's snapshot, if there is such a one.
    """
    known: defaultdict[object, Tensors] = defaultdict(list)

    def first_equal(tensor: torch.Tensor) -> torch.Tensor:
        if tensor.layout is not torch.strided or tensor.nbytes < FEWEST_BYTES:
            return tensor
        candidates = known[_summary(tensor)]
        for candidate in candidates:
            if are_identical(candidate, tensor):
                return candidate
        candidates.append(tensor)
        return tensor

    def unified(value: object) -> Any:
        result = map_container(unified, value)
        if type(result) is dict and result.get(TAG) == "model":
            result["values"] = [first_equal(tensor) for tensor in result["values"]]
        return result

    for callback in callbacks:
        for tensor in _snapshot_of(callback):
            first_equal(tensor)
    return unified(stored)


def _summary(tensor: torch.Tensor) -> object:
    step = tensor.nbytes // N_SAMPLED_BYTES | 1  # An odd step meets each byte of a number.
    sample = disk.as_bytes(tensor)[::step]
    return tensor.dtype, tensor.shape, bytes(sample.tolist())


def _snapshot_of(callback: object) -> Tensors:
    """Return the tensors that Keras's `EarlyStopping` keeps. skorch's does not pickle its own."""
    snapshot = vars(callback).get("best_weights")
    if not isinstance(snapshot, list):
        return []
    return [value for value in snapshot if type(value) is torch.Tensor and value.is_cpu]
