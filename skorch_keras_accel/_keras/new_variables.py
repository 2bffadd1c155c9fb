"""`WatchingVariables`: notices each large variable that Keras creates or assigns in a block."""

import weakref
from typing import Any

import torch

from .._compat.libc import trim_heap
from .._compat.torch import is_sole_user_of_memory
from .._utils import disk

#: Keras creates a variable in three steps: it converts the initial value to a tensor, wraps that in
#: a parameter, and calls the parameter's `to`. It assigns a variable with `copy_`.
_WRITES = (torch.Tensor.to, torch.Tensor.copy_)


class WatchingVariables(torch.overrides.TorchFunctionMode):
    """A scope that gives freed memory back whenever Keras creates or assigns a large variable.

    The C library would keep about as much as the weights take. A subclass can also give the
    variables other memory.
    """

    def __init__(self) -> None:
        super().__init__()
        #: The storage of the last large tensor that torch has allocated.
        self._newest_storage: weakref.ref[torch.UntypedStorage] | None = None

    def on_created(self, parameter: torch.Tensor) -> None:
        """Take the tensor of a new variable, which has its initial value."""

    def assign(self, parameter: torch.Tensor, value: object) -> bool:
        """Assign a value to a variable's tensor, or return False to leave that to torch."""
        return False

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func in _WRITES and _is_large_parameter(args[0]):
            result = self._call_on_variable(func, args, kwargs or {})
            trim_heap()
        else:
            result = func(*args, **kwargs or {})

        is_large = type(result) is torch.Tensor and result.is_cpu and disk.is_large(result)
        # A view does not count, since it may be one of a weight of the user's.
        if is_large and is_sole_user_of_memory(result):
            self._newest_storage = weakref.ref(result.untyped_storage())
        return result

    def _call_on_variable(self, func: Any, args: Any, kwargs: Any) -> Any:
        parameter = args[0]
        if func is torch.Tensor.to and self._is_new(parameter):
            self._newest_storage = None
            self.on_created(parameter)
        elif func is torch.Tensor.copy_ and len(args) > 1 and self.assign(parameter, args[1]):
            return parameter
        return func(*args, **kwargs)

    def _is_new(self, parameter: torch.Tensor) -> bool:
        """Tell a variable that Keras is creating from one that exists, such as the user's own."""
        newest = self._newest_storage
        return newest is not None and parameter.untyped_storage() is newest()


def _is_large_parameter(tensor: torch.Tensor) -> bool:
    return type(tensor) is torch.nn.Parameter and disk.is_large(tensor)
