"""Turns a graph of objects into NumPy arrays and plain data, and back.

An object is taken apart as `pickle` would do it, but the parts stay visible to whatever stores
them, so that `skops.io` can list the classes that it must trust. Functions and classes stay as
they are. Shared references, such as an optimizer's to its weights, stay shared.
"""

import copy
import copyreg
import weakref
from collections.abc import Callable, Iterable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any, NamedTuple

import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from .._compat.torch import memory_id
from .._utils import disk
from .._utils.types import Params

#: An encoded object is a dict whose entry under this key names its kind.
TAG = "__stored__"
#: Stands for the object whose state is being encoded, where that state refers back to it.
ROOT = {TAG: "root"}
PRIMITIVES = {type(None), bool, int, float, str, bytes}
#: These types are never copied. The pickler finds them by name, or by its own means.
REFERENCES = (type, FunctionType, BuiltinFunctionType, CodeType, property, weakref.ref, np.dtype)


class Encoder:
    """A function that encodes values, which may refer to each other.

    `replacements` has pairs of an object and what to store in its place.
    """

    def __init__(self, replacements: Iterable[tuple[object, object]]) -> None:
        #: The result for each object that has been seen, by the object's id.
        self._encoded: dict[int, Any] = {}
        #: The result for each tensor storage, by its device and address.
        self._encoded_storages: dict[tuple[torch.device, int], Params] = {}
        #: These objects must stay alive, or new ones could get their ids and addresses.
        self._kept_alive: list[object] = []

        for obj, replacement in replacements:
            self._remember(obj, replacement)

    def __call__(self, value: Any) -> Any:
        cls = type(value)
        if cls in PRIMITIVES:
            return value
        if id(value) in self._encoded:
            return self._encoded[id(value)]
        if isinstance(value, REFERENCES):
            return value
        if cls is tuple:
            return tuple(map(self, value))

        # The result is remembered while it is still empty, since its parts may refer back to it.
        encoded: Any = [] if cls is list else {}
        self._remember(value, encoded)

        if cls is list:
            encoded.extend(map(self, value))
        elif cls is dict and _has_plain_keys(value):
            for key, item in value.items():
                encoded[key] = self(item)
        elif _is_ordinary_tensor(value):
            encoded.update(self._encode_tensor(value))
        else:
            parts = _take_apart(value)
            if parts is None:
                encoded = _whole_copy(value)
                self._remember(value, encoded)
            else:
                encoded[TAG] = "object"
                for name, part in parts.items():
                    encoded[name] = self(part)
        return encoded

    def _remember(self, obj: object, encoded: object) -> None:
        self._encoded[id(obj)] = encoded
        self._kept_alive.append(obj)

    def _encode_tensor(self, tensor: torch.Tensor) -> Params:
        """Describe a tensor as a view of its storage, which other tensors may share."""
        values = tensor.detach().resolve_conj().resolve_neg()
        return {
            TAG: "parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor",
            "storage": self._encode_storage_of(values),
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "view": (values.storage_offset(), tuple(values.shape), values.stride()),
            "requires_grad": tensor.requires_grad and tensor.is_leaf,
            "attributes": self(vars(tensor)),
        }

    def _encode_storage_of(self, tensor: torch.Tensor) -> Params:
        storage = tensor.untyped_storage()
        key = (storage.device, memory_id(tensor))
        if key not in self._encoded_storages:
            as_bytes = tensor.new_empty(0, dtype=torch.uint8).set_(storage)
            copied = disk.cpu_copy(as_bytes)
            self._encoded_storages[key] = {TAG: "storage", "bytes": copied.numpy()}
            self._kept_alive.append(storage)
        return self._encoded_storages[key]


def _has_plain_keys(value: dict[Any, Any]) -> bool:
    """Tell whether a dict can keep its keys. Otherwise it is taken apart like any other object."""
    return TAG not in value and PRIMITIVES.issuperset(map(type, value))


def _is_ordinary_tensor(value: Any) -> bool:
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    return value.layout is torch.strided and not value.is_meta and not value.is_quantized


class _Reduction(NamedTuple):
    """The tuple that `__reduce_ex__` returns, of which only the first two items are required."""

    function: Callable[..., object]
    args: tuple[Any, ...]
    state: object = None
    list_items: Iterable[object] | None = None
    dict_items: Iterable[tuple[object, object]] | None = None
    state_setter: object = None  # The format has no place for this one.


def _take_apart(obj: Any) -> Params | None:
    """Return the parts that `pickle` would store, or None for an object that must stay whole."""
    if isinstance(obj, torch.nn.Module) and is_parametrized(obj):
        # A parametrized module refuses to be reduced.
        return {"class": type(obj), "args": (), "state": vars(obj)}

    is_module = isinstance(obj, torch.nn.Module) and not isinstance(obj, torch.jit.ScriptModule)
    has_own_way_to_copy = hasattr(type(obj), "__deepcopy__") and not is_module
    if has_own_way_to_copy or isinstance(obj, np.generic):
        return None

    reducer = copyreg.dispatch_table.get(type(obj))
    reduced = obj.__reduce_ex__(4) if reducer is None else reducer(obj)
    if isinstance(reduced, str):  # The object is a global, such as `torch.float32`.
        return None
    reduction = _Reduction(*reduced)

    parts: Params
    if reduction.function is copyreg.__newobj__:  # type: ignore[attr-defined]
        parts = {"class": reduction.args[0], "args": reduction.args[1:]}
    else:
        parts = {"function": reduction.function, "args": reduction.args}
    parts["state"] = reduction.state
    parts["items"] = list(reduction.list_items or ())
    parts["pairs"] = list(reduction.dict_items or ())
    return parts


def _whole_copy(value: object) -> object:
    if isinstance(value, torch.Tensor) and not value.is_cpu and not value.is_meta:
        return value.cpu()
    return copy.deepcopy(value)


class Decoder:
    """A function that undoes an `Encoder`, with new objects. `root` takes the place of `ROOT`.

    `replacements` maps the id of a function or class in the encoded data to the one to use instead.
    """

    def __init__(self, root: object, replacements: dict[int, object] | None = None) -> None:
        self._root = root
        self._replacements = replacements or {}
        #: The result for each encoded list and dict, by its id. A result is entered before it is
        #: filled, since its parts may refer back to it.
        self._decoded: dict[int, Any] = {}

    def __call__(self, encoded: Any) -> Any:
        cls = type(encoded)
        if cls is tuple:
            return tuple(map(self, encoded))
        if cls not in (list, dict):
            return self._replacements.get(id(encoded), encoded)
        if id(encoded) in self._decoded:
            return self._decoded[id(encoded)]

        if cls is list:
            return self._decode_list(encoded)
        if TAG not in encoded:
            return self._decode_dict(encoded)

        kind = encoded[TAG]
        if kind == "root":
            return self._root
        if kind == "storage":
            return self._decode_storage(encoded)
        if kind == "object":
            return self._decode_object(encoded)
        return self._decode_tensor(encoded)

    def _decode_list(self, encoded: list[Any]) -> list[Any]:
        items: list[Any] = []
        self._decoded[id(encoded)] = items
        items.extend(map(self, encoded))
        return items

    def _decode_dict(self, encoded: Params) -> Params:
        items: Params = {}
        self._decoded[id(encoded)] = items
        for key, item in encoded.items():
            items[key] = self(item)
        return items

    def _decode_storage(self, encoded: Params) -> torch.UntypedStorage:
        on_disk = disk.tensor_behind(encoded["bytes"])
        if on_disk is None:
            storage = torch.tensor(encoded["bytes"], device="cpu").untyped_storage()
        else:
            storage = disk.store(on_disk).untyped_storage()
        self._decoded[id(encoded)] = storage
        return storage

    def _decode_tensor(self, encoded: Params) -> torch.Tensor:
        offset, shape, strides = encoded["view"]
        tensor = torch.empty(0, dtype=getattr(torch, encoded["dtype"]), device="cpu")
        tensor.set_(self(encoded["storage"]), offset, shape, strides)
        if encoded[TAG] == "parameter":
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        tensor.requires_grad_(encoded["requires_grad"])

        self._decoded[id(encoded)] = tensor
        vars(tensor).update(self(encoded["attributes"]))
        return tensor

    def _decode_object(self, encoded: Params) -> object:
        """Create and fill an object in the steps that `pickle` would take."""
        if encoded.get("function") is set:
            return self._decode_set(encoded)

        # If an argument refers back to the object, as the owner of a bound method may, decoding
        # the argument creates an equal object.
        args = self(encoded["args"])
        if "class" in encoded:
            cls = self(encoded["class"])
            obj = cls.__new__(cls, *args)
        else:
            function = self(encoded["function"])
            obj = function(*args)
        self._decoded[id(encoded)] = obj

        for item in self(encoded.get("items", ())):
            obj.append(item)
        for key, item in self(encoded.get("pairs", ())):
            obj[key] = item

        state = self(encoded["state"])
        if state is not None:
            _set_state(obj, state)
        return obj

    def _decode_set(self, encoded: Params) -> set[object]:
        """Create a set before its members, which are its argument but may refer back to it."""
        members: set[object] = set()
        self._decoded[id(encoded)] = members
        members.update(*self(encoded["args"]))
        return members


def _set_state(obj: object, state: Any) -> None:
    if hasattr(obj, "__setstate__"):
        obj.__setstate__(state)
        return

    # The state of an object with `__slots__` is a pair of its `__dict__` and its slots.
    slots = None
    if isinstance(state, tuple):
        state, slots = state
    if state and hasattr(obj, "__dict__"):
        obj.__dict__.update(state)
    if slots:
        for name, value in slots.items():
            setattr(obj, name, value)
