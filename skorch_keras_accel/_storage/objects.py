"""Turns a graph of objects into NumPy arrays and plain data, and back.

An object is taken apart as `pickle` would do it, but the parts stay visible to whatever stores
them, so that `skops.io` can list the classes that it must trust. Functions and classes stay as
they are. Shared references, such as an optimizer's to its weights, stay shared.
"""

import copy
import copyreg
import weakref
from collections.abc import Iterable
from types import BuiltinFunctionType, CodeType, FunctionType
from typing import Any

import numpy as np
import torch
from torch.nn.utils.parametrize import is_parametrized

from .._utils.types import Params

TAG = "__stored__"
#: Stands for the object whose state is being encoded, where that state refers back to it.
ROOT = {TAG: "root"}
PRIMITIVES = {type(None), bool, int, float, str, bytes}
#: These are never copied. What stores them finds them by name, or by its own means.
REFERENCES = (type, FunctionType, BuiltinFunctionType, CodeType, property, weakref.ref, np.dtype)


class Encoder:
    """Encodes values that may refer to each other. `substitutes` pairs objects with stand-ins."""

    def __init__(self, substitutes: Iterable[tuple[object, object]]) -> None:
        #: Each object that has been seen, which keeps its id from being used again, and its code.
        self._known: dict[object, tuple[object, Any]] = {id(a): (a, b) for a, b in substitutes}

    def __call__(self, value: Any) -> Any:
        cls = type(value)
        if cls in PRIMITIVES:
            return value
        if id(value) in self._known:
            return self._known[id(value)][1]
        if isinstance(value, REFERENCES):
            return value
        if cls is tuple:
            return tuple(map(self, value))
        is_plain = cls is dict and TAG not in value and PRIMITIVES.issuperset(map(type, value))
        code: Any = [] if cls is list else {}
        self._known[id(value)] = value, code  # Before its parts, which may refer back to it.
        if cls is list:
            code += map(self, value)
        elif is_plain:
            code.update((key, self(item)) for key, item in value.items())
        elif (parts := self._tensor(value) or self._object(value)) is not None:
            code.update(parts)
        else:
            is_elsewhere = isinstance(value, torch.Tensor) and not (value.is_cpu or value.is_meta)
            self._known[id(value)] = value, value.cpu() if is_elsewhere else copy.deepcopy(value)
        return self._known[id(value)][1]

    def _tensor(self, tensor: Any) -> Params | None:
        """Describe an ordinary tensor as a view of the bytes that it may share with others."""
        is_ordinary = type(tensor) in (torch.Tensor, torch.nn.Parameter) and not tensor.is_meta
        if not is_ordinary or tensor.layout is not torch.strided or tensor.is_quantized:
            return None
        values = tensor.detach().resolve_conj().resolve_neg()
        storage = values.untyped_storage()
        if (key := (storage.device, storage.data_ptr())) not in self._known:
            data = values.new_empty(0, dtype=torch.uint8).set_(storage).to("cpu", copy=True)
            self._known[key] = storage, {TAG: "storage", "bytes": data.numpy()}
        return {
            TAG: "parameter" if isinstance(tensor, torch.nn.Parameter) else "tensor",
            "storage": self._known[key][1],
            "dtype": str(tensor.dtype).removeprefix("torch."),
            "view": (values.storage_offset(), tuple(values.shape), values.stride()),
            "requires_grad": tensor.requires_grad and tensor.is_leaf,
            "attributes": self(vars(tensor)),
        }

    def _object(self, obj: Any) -> Params | None:
        """Take an object apart, or return None for one that has its own way of being copied."""
        if isinstance(obj, torch.nn.Module) and is_parametrized(obj):  # It refuses to be reduced.
            return {TAG: "object", "class": type(obj), "args": (), "state": self(vars(obj))}
        is_module = isinstance(obj, torch.nn.Module) and not isinstance(obj, torch.jit.ScriptModule)
        if (hasattr(type(obj), "__deepcopy__") and not is_module) or isinstance(obj, np.generic):
            return None
        reduced = copyreg.dispatch_table.get(type(obj), lambda each: each.__reduce_ex__(4))(obj)
        if isinstance(reduced, str):  # A global, such as `torch.float32`.
            return None
        make, args, *rest = reduced
        state, items, pairs = (*rest, None, None, None)[:3]
        is_new = make is copyreg.__newobj__  # type: ignore[attr-defined]
        parts = {"class": args[0], "args": args[1:]} if is_new else {"function": make, "args": args}
        parts |= {"state": state, "items": list(items or ()), "pairs": list(pairs or ())}
        return {TAG: "object", **{key: self(part) for key, part in parts.items()}}


class Decoder:
    """Undoes an `Encoder`, with new objects. `root` takes the place of `ROOT`.

    `replacements` has the function or class to use for some of those in the code, by their ids.
    """

    def __init__(self, root: object, replacements: dict[int, object] | None = None) -> None:
        self._root = root
        self._replacements = replacements or {}
        self._known: dict[int, Any] = {}

    def __call__(self, code: Any) -> Any:
        if type(code) is tuple:
            return tuple(map(self, code))
        if type(code) not in (list, dict):
            return self._replacements.get(id(code), code)
        if id(code) in self._known:
            return self._known[id(code)]
        if type(code) is dict and code.get(TAG) == ROOT[TAG]:
            return self._root
        value: Any = type(code)()
        self._known[id(code)] = value  # Before its parts, which may refer back to it.
        if type(code) is list:
            value += map(self, code)
        elif TAG not in code:
            value.update((key, self(item)) for key, item in code.items())
        elif code[TAG] == "storage":
            self._known[id(code)] = torch.tensor(code["bytes"], device="cpu").untyped_storage()
        elif code[TAG] == "object":
            self._object(code)
        else:
            self._tensor(code)
        return self._known[id(code)]

    def _tensor(self, code: Params) -> None:
        tensor = torch.empty(0, dtype=getattr(torch, code["dtype"]), device="cpu")
        tensor.set_(self(code["storage"]), *code["view"])
        if code[TAG] == "parameter":
            tensor = torch.nn.Parameter(tensor, requires_grad=False)
        self._known[id(code)] = tensor.requires_grad_(code["requires_grad"])
        vars(tensor).update(self(code["attributes"]))

    def _object(self, code: Params) -> None:
        args, cls = self(code["args"]), self(code.get("class"))
        obj = cls.__new__(cls, *args) if cls is not None else self(code["function"])(*args)
        self._known[id(code)] = obj
        for item in self(code.get("items", ())):
            obj.append(item)
        for key, item in self(code.get("pairs", ())):
            obj[key] = item
        if (state := self(code["state"])) is None:
            return
        if hasattr(obj, "__setstate__"):
            return obj.__setstate__(state)
        attributes, slots = state if isinstance(state, tuple) else (state, None)
        getattr(obj, "__dict__", {}).update(attributes or {})
        for name, value in (slots or {}).items():
            setattr(obj, name, value)
