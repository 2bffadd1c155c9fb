"""Builds a model or an optimizer that is about to get existing values, without room for its own.

Keras creates one variable at a time. Each large one trades its initial value at once for a cheap
copy of a tensor that is in memory anyway.
"""

import weakref
from collections.abc import Callable

import torch

from .._compat.torch import is_copy_on_write
from .._utils.cheap_copies import are_identical, cheap_copy
from .._utils.types import Tensors
from .new_variables import WatchingVariables


class SharingVariables(WatchingVariables):
    """A scope in which each large new variable becomes a cheap copy of another tensor.

    `find_source` takes the variable's tensor. It returns that other tensor, or None for no change.
    """

    def __init__(self, find_source: Callable[[torch.Tensor], torch.Tensor | None]) -> None:
        super().__init__()
        self._find_source = find_source
        self._replaced: list[weakref.ref[torch.Tensor]] = []

    def replaced(self) -> Tensors:
        """Return the tensors of the variables that have lost their initial values."""
        tensors = [reference() for reference in self._replaced]
        return [tensor for tensor in tensors if tensor is not None]

    def on_created(self, parameter: torch.Tensor) -> None:
        source = self._find_source(parameter)
        if source is not None:
            parameter.data = cheap_copy(source)
            self._replaced.append(weakref.ref(parameter))


def with_placeholders(values: Tensors) -> SharingVariables:
    """Return a scope in which a new variable gets any of some shared values that has its shape."""
    by_kind = {(value.dtype, value.shape): value for value in values if is_copy_on_write(value)}
    return SharingVariables(lambda tensor: by_kind.get((tensor.dtype, tensor.shape)))


def sharing_equal_values() -> SharingVariables:
    """Return a scope in which new variables share memory if they are equal, as most slots are."""
    first_by_kind: dict[object, torch.Tensor] = {}

    def find_equal(tensor: torch.Tensor) -> torch.Tensor | None:
        kind = (tensor.dtype, tensor.shape)
        if kind not in first_by_kind:
            first_by_kind[kind] = tensor.detach().clone()
        return first_by_kind[kind] if are_identical(tensor, first_by_kind[kind]) else None

    return SharingVariables(find_equal)
