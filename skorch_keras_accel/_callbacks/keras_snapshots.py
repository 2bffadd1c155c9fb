"""Lets Keras's `EarlyStopping` keep the best epoch without a copy in RAM of every weight."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import keras
import torch

from .._keras import variables
from .._utils import disk
from .._utils.cheap_copies import cheap_copy, is_large_block
from .._utils.modules import replaced

#: An array or a tensor for each of a model's weights.
Snapshot = list[Any]


def cheap_snapshots(model: keras.Model) -> AbstractContextManager[object]:
    """Return a block in which `get_weights` makes cheap copies of frozen weights and those on disk.

    These are tensors, and the others are arrays as usual. `set_weights` takes the result.
    """
    tensors = [variables.tensor_of(weight) for weight in model.weights]
    cheap = {id(tensor) for tensor in tensors if disk.is_on_disk(tensor)}
    frozen = [tensor for tensor in tensors if not tensor.requires_grad and is_large_block(tensor)]
    if frozen and variables.may_share_memory(model):
        cheap.update(map(id, frozen))

    if not cheap:
        return nullcontext()
    return replaced(
        model,
        get_weights=partial(_take, model, cheap),
        set_weights=partial(restore, model, model.set_weights),
    )


def _take(model: keras.Model, cheap: set[int]) -> Snapshot:
    return [
        cheap_copy(weight.value) if id(weight.value) in cheap else weight.numpy()
        for weight in model.weights
    ]


def restore(
    model: keras.Model, set_weights: Callable[[Snapshot], None], snapshot: Snapshot
) -> None:
    """Give a model the weights of a snapshot. `set_weights` is the model's own method."""
    if len(snapshot) != len(model.weights):
        set_weights(snapshot)  # Keras's error says what is wrong.
        return

    for weight, value in zip(model.weights, snapshot, strict=True):
        if isinstance(value, torch.Tensor):
            variables.assign([weight.value], [value], "model")
        else:
            weight.assign(value)
