"""Gets the plain tensors in a model or a loss to the net's device.

A table made with `keras.ops` in a layer's `build` is such a tensor. Unlike variables, these tensors
are not listed anywhere. Those that are made while a net builds its model are the net's own, and
move with it. Any other is the user's and stays where it is; an operator that needs it on another
device gets a copy.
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
MAX_SEARCHED_OBJECTS = 200_000
IN_PLACE_OPERATORS = {
    "__setitem__",
    "__iadd__",
    "__isub__",
    "__imul__",
    "__itruediv__",
    "__iand__",
    "__ior__",
}

#: The keys are the tensors that belong to a net. A weak set would compare them by their values.
_owned_by_nets: Any = WeakIdKeyDictionary()


class CopyAcrossDevices(torch.overrides.TorchFunctionMode):
    """A scope in which an operator that fails on tensors of two devices is repeated on one."""

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        try:
            return func(*args, **kwargs)
        except RuntimeError:
            leaves = tree_leaves((args, kwargs))
            devices = [leaf.device for leaf in leaves if isinstance(leaf, torch.Tensor)]
            if len(set(devices)) < 2:
                raise

        # A write must reach the first tensor itself, and not a copy of it.
        device = devices[0] if _is_in_place(func.__name__) else keras_compat.current_device()
        args, kwargs = tree_map_only(torch.Tensor, lambda tensor: tensor.to(device), (args, kwargs))
        return func(*args, **kwargs)


def _is_in_place(name: str) -> bool:
    return name in IN_PLACE_OPERATORS or (name.endswith("_") and not name.endswith("__"))


class _Adopting(CopyAcrossDevices):
    """A `CopyAcrossDevices` scope that also marks each new tensor as belonging to a net."""

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        result = super().__torch_function__(func, _, args, kwargs)

        outputs = result if isinstance(result, list | tuple) else [result]
        for output in outputs:
            if type(output) is not torch.Tensor:
                continue
            # A function such as `Tensor.to` may return its argument, which can be the user's.
            is_argument = any(output is argument for argument in (*args, *kwargs.values()))
            if not is_argument:
                _owned_by_nets[output] = True
        return result


def adopting() -> AbstractContextManager[object]:
    """Return the scope in which a net builds a model or a loss, and so owns each new tensor."""
    return nullcontext() if accelerator_type() is None else _Adopting()


def move(roots: Iterable[object], device: torch.device) -> bool:
    """Move the net's own tensors that the roots reach. Tell whether others remain elsewhere."""
    if accelerator_type() is None:
        return False

    elsewhere = []
    for node in islice(walk(roots), MAX_SEARCHED_OBJECTS):
        if isinstance(node.obj, torch.Tensor) and node.obj.device != device:
            elsewhere.append(node.obj)

    for tensor in elsewhere:
        if tensor in _owned_by_nets and tensor.grad_fn is None and not tensor.is_meta:
            tensor.data = tensor.data.to(device)
    return any(tensor.device != device for tensor in elsewhere)
