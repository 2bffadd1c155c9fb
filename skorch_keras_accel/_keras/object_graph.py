"""A walk over the Python objects that a model or function can reach.

`contents` lists all that an object holds: its items, its keys and its attributes, whatever its
base class. `is_opaque` tells when that list cannot be complete.
"""

import enum
import functools
import gc
import inspect
import pathlib
import re
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Collection, Container, Iterable, Iterator
from types import FunctionType, GetSetDescriptorType, MemberDescriptorType, MethodType, ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._compat.python import LRU_CACHE, METADATA, TUPLE_FIELD
from .._compat.torch import TENSOR_BOOKKEEPING
from .._storage.keras_model.code_names import bindings_of, closure_of
from .._utils.introspection import has_slots, native_base, per_class, slot_values
from .substitutes import Substitute

#: Values that cannot change.
ATOMS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, enum.Enum),
    *(np.generic, np.dtype, torch.dtype, torch.device, re.Pattern, pathlib.PurePath),
    inspect.Signature,
)
COLLECTIONS = (list, tuple, set, frozenset, deque)
#: Most objects in a model have one of these exact types, which are checked first for speed.
PLAIN_CONTAINERS = {dict, list, tuple, set}

#: Packages whose code the walk does not enter.
LIBRARIES = sys.stdlib_module_names | {
    *("keras", "keras_hub", "torch", "numpy", "scipy", "optree", "ml_dtypes"),
    __name__.partition(".")[0],
}

#: Classes written in C whose state is all in their items and their `__dict__`. The values of
#: a tensor or an array are not Python objects, so they are left to the caller.
_CONTAINERS = {object, dict, OrderedDict, list, tuple, set, frozenset, native_base(torch.Tensor)}
#: Further classes written in C, with the attributes that show the rest of their state.
_FIELDS: dict[type, tuple[str, ...]] = {
    defaultdict: ("default_factory",),
    deque: ("maxlen",),
    slice: ("start", "stop", "step"),
    functools.partial: ("func", "args", "keywords"),
    MethodType: ("__self__", "__func__"),
    staticmethod: ("__func__",),
    classmethod: ("__func__",),
    property: ("fget", "fset", "fdel"),
    np.ndarray: (),
    **dict.fromkeys((LRU_CACHE, TUPLE_FIELD, MemberDescriptorType, GetSetDescriptorType), ()),
}
#: A subclass of one of these has a fixed value, but may have attributes and methods too.
_VALUES = {int, float, complex, str, bytes}
_PLAIN_ATOMS = {type(None), bool, int, float, str}

#: What an object holds, as pairs of a name or position and a value.
Contents = list[tuple[Any, Any]]


class Node(NamedTuple):
    """An object that the walk has reached. `label` names it in messages: "dense.activation"."""

    label: str
    obj: Any
    contents: Contents


def is_atom(obj: object) -> bool:
    """Tell whether an object can never change, and holds nothing that can."""
    cls = type(obj)
    return cls in _PLAIN_ATOMS or (cls not in PLAIN_CONTAINERS and _is_atom_class(cls))


@per_class
def _is_atom_class(cls: type) -> bool:
    return issubclass(cls, ATOMS) and cls is not np.void and is_library(cls)


def home(obj: object) -> str:
    """Return the name of the module that defines a function, a class or an object's class.

    Classes from `make_dataclass` and the like claim to come from `types` or `abc`. They are really
    the user's, so the name is empty for them.
    """
    if isinstance(obj, FunctionType):
        return obj.__globals__.get("__name__", "")
    if isinstance(obj, ModuleType):
        return obj.__name__
    if _is_native_function(obj):
        return str(getattr(obj, "__module__", None) or "builtins")
    cls = obj if isinstance(obj, type) else type(obj)
    module = str(cls.__module__)
    is_generated = module in ("types", "abc") and cls.__name__ not in vars(sys.modules[module])
    return "" if is_generated else module


def is_library(obj: object) -> bool:
    """Tell whether an object comes from one of `LIBRARIES`, as opposed to the user's code."""
    return home(obj).partition(".")[0] in LIBRARIES


def is_opaque(obj: object) -> bool:
    """Tell whether an object may have state that `contents` does not show."""
    if type(obj) in (*PLAIN_CONTAINERS, weakref.ref) or isinstance(obj, FunctionType | ModuleType):
        return False
    if isinstance(obj, type):
        return not is_library(native_base(obj))
    if isinstance(obj, np.ndarray) and obj.dtype.hasobject and obj.dtype != object:
        return True
    base = native_base(type(obj))
    if base in _CONTAINERS or base in _FIELDS or base in _VALUES:
        return False
    return not (isinstance(obj, np.ufunc) or (_is_native_function(obj) and is_library(obj)))


def contents(obj: Any, wanted: Container[object] = ()) -> Contents:
    """Return an object's items and attributes, as pairs of a name or position and a value.

    Bookkeeping attributes of Keras and Python are left out, unless they are named in `wanted`.
    """
    if type(obj) in PLAIN_CONTAINERS:
        return _items(obj, type(obj))
    if isinstance(obj, FunctionType):
        if is_library(obj):
            return list(closure_of(obj).items())
        own = {"<defaults>": obj.__defaults__, "<keyword defaults>": obj.__kwdefaults__}
        return [*own.items(), *vars(obj).items(), *bindings_of(obj).items()]
    if isinstance(obj, type | ModuleType):
        members = () if is_library(obj) else vars(obj).items()
        return [each for each in members if each[0] in wanted or each[0] not in METADATA]
    if isinstance(obj, keras.KerasTensor):  # A symbolic tensor is only a shape and a dtype.
        return []

    base, ignored = native_base(type(obj)), _bookkeeping(type(obj))
    if base is LRU_CACHE:
        return [("__wrapped__", obj.__wrapped__), *enumerate(_cache_entries(obj))]
    if type(obj) is weakref.ref:  # `torch.nn.LSTM` has one for each of its weights.
        return [("<target>", obj())]
    if base not in _FIELDS and _is_native_function(obj):
        return [("__self__", getattr(obj, "__self__", None))]
    attributes = [*getattr(obj, "__dict__", {}).items(), *slot_values(obj).items()]
    fields = [(name, getattr(obj, name)) for name in _FIELDS.get(base, ())]
    shown = [each for each in attributes if each[0] not in ignored or each[0] in wanted]
    return [*_items(obj, base), *fields, *(e for e in shown if type(e[1]) is not Substitute)]


def live_views(obj: Any) -> list[Collection[object]] | None:
    """Return collections that change whenever the object's contents do; None if it has none.

    Checking these for changes is cheaper than calling `contents` again. An empty dict serves as its
    own view, which is fastest and is enough, since any change makes it non-empty.
    """
    cls = type(obj)
    if isinstance(obj, FunctionType | type | ModuleType):
        return [] if is_library(obj) and not getattr(obj, "__closure__", None) else None
    if cls is MethodType or isinstance(obj, keras.KerasTensor):
        return []
    base = cls if cls in PLAIN_CONTAINERS else native_base(cls)
    if base not in _CONTAINERS or has_slots(cls):
        return None
    views: list[Collection[object]] = []
    if issubclass(base, dict):
        is_empty = cls is base and not obj
        views += [obj] if is_empty else [base.keys(obj), base.values(obj)]
    elif base in (list, set):
        if cls.__iter__ is not base.__iter__ or cls.__len__ is not base.__len__:
            return None
        views.append(obj)
    if (attributes := getattr(obj, "__dict__", None)) is not None:
        views += [attributes] if not attributes or not is_library(cls) else []
        views += [attributes.values()] if attributes else []
    return views


def walk(
    roots: Iterable[object],
    *,
    code: bool = True,
    wanted: Container[object] = (),
    further: Callable[[Node], Iterable[tuple[Any, Any]]] = lambda node: node.contents,
) -> Iterator[Node]:
    """Yield each reachable object once, nearest first.

    With `code`, the walk goes on through the user's classes and functions to the globals and
    closures that they name. `further` chooses where it goes from each object.
    """
    seen: dict[int, object] = {}
    queue = deque((type(root).__name__, root) for root in roots if not is_atom(root))
    while queue:
        label, obj = queue.popleft()
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj
        is_dict = type(obj) is dict or (type(obj) is OrderedDict and not vars(obj))
        if is_dict and not obj:  # A shortcut, since torch gives each layer a dozen empty dicts.
            yield Node(label, obj, [])
            continue
        if isinstance(obj, keras.Layer):
            label = obj.name
        elif isinstance(obj, FunctionType | type):
            label = obj.__name__
        is_entered = code or not isinstance(obj, FunctionType | type | ModuleType)
        node = Node(label, obj, contents(obj, wanted) if is_entered else [])
        yield node
        queue += ((f"{label}.{name}", each) for name, each in further(node) if not is_atom(each))
        classes = (*obj.__bases__, type(obj)) if isinstance(obj, type) else (type(obj),)
        queue += ((label, cls) for cls in classes if not is_library(cls))


def own_attributes(obj: object) -> dict[str, Any]:
    """Return the attributes of a Keras object, less those that its base class sets up."""
    ignored = keras_compat.BASE_ATTRIBUTES | _bookkeeping(type(obj))
    if isinstance(obj, keras.Model):
        ignored |= {"compiled", "loss", "steps_per_execution"}
    found = {**vars(obj), **keras_compat.submodules(obj)}
    return {k: v for k, v in found.items() if k not in ignored and type(v) is not Substitute}


def map_container(function: Callable[[Any], Any], value: Any) -> Any:
    """Map over the items of a plain container or of Keras's tracked form of one.

    Any other value is returned as it is.
    """
    if isinstance(value, tuple) and hasattr(value, "_fields") and home(value).startswith("keras."):
        return type(value)(*map(function, value))  # A named tuple, such as a layer's `RematMode`.
    for kind in (OrderedDict, dict, list, tuple, set):
        if type(value) is kind or (isinstance(value, kind) and home(value).startswith("keras.")):
            if isinstance(value, dict):
                return kind((key, function(item)) for key, item in value.items())
            return kind(map(function, value))
    return value


def _items(obj: Any, base: Any) -> Contents:
    """Return a container's items through its base class, bypassing any overrides."""
    if issubclass(base, dict):
        keys = [("<key>", key) for key in base.keys(obj) if not is_atom(key)]
        return [*base.items(obj), *keys]
    if base in COLLECTIONS:
        return list(enumerate(base.__iter__(obj)))
    if base is np.ndarray and obj.dtype == object:
        return list(enumerate(np.asarray(obj).flat))
    return [("<value>", base.__repr__(obj))] if base in _VALUES else []


def _cache_entries(function: object) -> list[object]:
    """Return the arguments and results that a `functools.lru_cache` keeps.

    An unbounded cache has its results in its table. One with a size limit refers to them directly,
    and its table only points to them.
    """
    held = [each for each in gc.get_referents(function) if each is not vars(function)]
    table = next(each for each in held if type(each) is dict)
    found = [*held, *table.values()] if function.cache_info().maxsize is None else held  # type: ignore[attr-defined]
    entries = (each for each in found if each is not table and not isinstance(each, type))
    return sorted(entries, key=id)


@per_class
def _bookkeeping(cls: type) -> frozenset[str]:
    """Return the attributes of a class's instances that do not affect what a model computes."""
    if issubclass(cls, keras.Model):
        return keras_compat.MODEL_BOOKKEEPING
    if issubclass(cls, keras.Layer):
        return keras_compat.LAYER_BOOKKEEPING
    if issubclass(cls, torch.nn.Module):
        return frozenset({"training"})  # The net sets it for each pass.
    if issubclass(cls, torch.Tensor):
        return TENSOR_BOOKKEEPING
    if issubclass(cls, np.memmap):
        return frozenset({"_mmap"})  # It only holds the array's values.
    if any(each.__module__.startswith("keras.") for each in cls.__mro__):
        return keras_compat.BOOKKEEPING | {"tracker"}
    return frozenset()


def _is_native_function(obj: object) -> bool:
    """Tell a function written in C from an object that merely has `__get__`."""
    is_routine = callable(obj) and not isinstance(obj, type) and inspect.isroutine(obj)
    return is_routine and native_base(type(obj)) is not object
