"""Builds a Keras model or optimizer that no process could hold, with its variables on disk.

Keras creates one variable at a time, and `load_weights` and `from_preset` assign one at a time.
Each is written to a file at once. The build function thus runs as it always does, with real values
and the same random numbers, but only the variable that it is working on is in memory.
"""

import weakref
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import keras
import torch

from .._compat.libc import trim_heap
from .._compat.torch import is_sole_user_of_memory
from .._utils import disk
from .._utils.types import Tensors
from . import variables
from .new_variables import WatchingVariables


class VariablesToDisk(WatchingVariables):
    """A scope in which large variables go to disk as they are created, and as they are assigned.

    A variable gets other memory by that, which a view of it would miss. So one that has a view is
    assigned in memory, and goes to disk only as the scope ends.

    Parameters
    ----------
    after_bytes
        Nothing goes to disk unless the new variables have more bytes than this in all.
    is_blank
        Whether the initial values are replaced by zeros, which saves writing them. That is for a
        model which is about to get stored values.
    """

    def __init__(self, *, after_bytes: int = 0, is_blank: bool = False) -> None:
        super().__init__()
        self._bytes_left = after_bytes
        self._is_blank = is_blank
        self._created: list[weakref.ref[torch.Tensor]] = []
        self._in_memory: list[weakref.ref[torch.Tensor]] = []

    def created(self) -> Tensors:
        """Return the tensors of the large variables that were created in the scope."""
        tensors = [reference() for reference in self._created]
        return [tensor for tensor in tensors if tensor is not None]

    def on_created(self, parameter: torch.Tensor) -> None:
        self._bytes_left -= parameter.nbytes
        # The new variable must wait, since Keras still has its initial tensor.
        self._move(despite_views=False)
        self._created.append(weakref.ref(parameter))
        self._in_memory.append(weakref.ref(parameter))

    def assign(self, parameter: torch.Tensor, value: object) -> bool:
        if not isinstance(value, torch.Tensor) or value.shape != parameter.shape:
            return False
        if not disk.is_on_disk(parameter) or not is_sole_user_of_memory(parameter):
            return False
        disk.assign(parameter, value)
        return True

    def __exit__(self, error_type: Any, error: Any, traceback: Any) -> None:
        super().__exit__(error_type, error, traceback)
        if error is None:
            self._move(despite_views=True)

    def _move(self, *, despite_views: bool) -> None:
        """Move the variables that were created so far to disk, if the model is large by now."""
        if self._bytes_left >= 0:
            return

        for reference in self._in_memory:
            tensor = reference()
            if tensor is not None and (despite_views or is_sole_user_of_memory(tensor)):
                tensor.data = disk.zeros_like(tensor) if self._is_blank else disk.store(tensor)
        self._in_memory = [reference for reference in self._in_memory if _is_in_memory(reference())]
        trim_heap()


def _is_in_memory(tensor: torch.Tensor | None) -> bool:
    return tensor is not None and not disk.is_on_disk(tensor)


def building(*, to_disk: bool) -> AbstractContextManager[object]:
    """Return the scope in which a net builds its model. Only a large model goes to disk."""
    return VariablesToDisk(after_bytes=disk.LARGE_MODEL_BYTES) if to_disk else nullcontext()


def writing_like(model: keras.Model) -> AbstractContextManager[object]:
    """Return a scope in which new values go to disk, if a model's weights are there."""
    is_on_disk = any(disk.is_on_disk(variables.tensor_of(weight)) for weight in model.weights)
    return VariablesToDisk() if is_on_disk else nullcontext()


def move_to_disk(tensors: Tensors) -> None:
    """Move the large ones among some tensors to disk, in place."""
    for tensor in tensors:
        if disk.is_large(tensor) and not disk.is_on_disk(tensor):
            tensor.data = disk.store(tensor)
            trim_heap()


def move_to_memory(tensors: Tensors) -> None:
    """Read those of some tensors that are on disk into memory, in place."""
    for tensor in tensors:
        if disk.is_on_disk(tensor):
            tensor.data = tensor.data.clone()


def all_tensors(model: keras.Model) -> Tensors:
    """Return the tensors of a model and of its Keras optimizer."""
    slots = [] if model.optimizer is None else model.optimizer.variables
    return [*variables.tensors(model), *(slot.value for slot in slots)]
