"""Plain tensors in a model or loss, such as a table made with `keras.ops` in a layer's `build`.

Unlike variables, they are not listed anywhere. Those that are made while a net builds its model are
the net's own, and move with it. Any other is the user's and stays where it is; an operator that
needs it on another device gets a copy.
"""

from collections.abc import Iterable
from contextlib import AbstractContextManager, nullcontext
from itertools import islice
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from .._compat import keras as keras_compat
from .._compat.torch import tree_leaves, tree_map_only
from .._utils.devices import accelerator_type
from .object_graph import walk

#: The search for tensors stops here, since a layer's code may refer to large data.
MOST_OBJECTS = 200_000
IN_PLACE = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__iand__",
    "__ior__",
}

_own: Any = WeakIdKeyDictionary()


class Fetching(torch.overrides.TorchFunctionMode):
    """In this block, an operator that fails on tensors of two devices is repeated on one."""

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        try:
            return func(*args, **kwargs or {})
        except RuntimeError:
            given = [each for each in tree_leaves((args, kwargs)) if isinstance(each, torch.Tensor)]
            if len({each.device for each in given}) < 2:
                raise
        name = func.__name__
        writes = name in IN_PLACE or (name.endswith("_") and not name.endswith("__"))
        device = given[0].device if writes else keras_compat.current_device()
        args, kwargs = tree_map_only(torch.Tensor, lambda each: each.to(device), (args, kwargs))
        return func(*args, **kwargs or {})


class _Adopting(Fetching):
    """Also notes each tensor that is made as a net's own."""

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        result = super().__torch_function__(func, _, args, kwargs)
        for each in result if isinstance(result, list | tuple) else [result]:
            is_tensor = type(each) is torch.Tensor
            if is_tensor and not any(each is x for x in (*args, *(kwargs or {}).values())):
                _own[each] = True
        return result


def adopting() -> AbstractContextManager[object]:
    """Return the scope in which a net builds a model or a loss."""
    return nullcontext() if accelerator_type() is None else _Adopting()


def move(roots: Iterable[object], device: torch.device) -> bool:
    """Move the net's own tensors that the roots reach. Tell whether any other is elsewhere."""
    if accelerator_type() is None:
        return False
    reached = (node.obj for node in islice(walk(roots), MOST_OBJECTS))
    strays = [each for each in reached if isinstance(each, torch.Tensor) and each.device != device]
    for tensor in strays:
        if tensor in _own and tensor.grad_fn is None and not tensor.is_meta:
            tensor.data = tensor.data.to(device)
    return any(each.device != device for each in strays)
