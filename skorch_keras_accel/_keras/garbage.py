"""Frees the discarded models that building new ones leaves behind.

A Keras model is full of reference cycles, and Python's collector counts objects, not bytes. Left to
it, a search would hold the weights of many finished fits.
"""

import gc
from weakref import WeakValueDictionary

import torch

from .._compat.libc import trim_heap
from .._utils import disk
from .._utils.types import Tensors

_weights_by_id: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()


def watch(weights: Tensors) -> None:
    """Take note of a new model's weights."""
    for weight in filter(disk.is_large, weights):
        _weights_by_id[id(weight)] = weight


def collect_if_large() -> None:
    """Run the collector if that may free much memory. It takes too long for a small model."""
    if disk.is_large_model(_living_weights()):
        gc.collect()
        trim_heap()


def _living_weights() -> Tensors:
    weights = [reference() for reference in _weights_by_id.valuerefs()]
    return [weight for weight in weights if weight is not None]
