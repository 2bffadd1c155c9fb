"""A walk over the Python objects that a model or function can reach.

`contents` lists all that an object holds: its items, its keys and its attributes, whatever its
base class. `is_opaque` tells when that list cannot be complete. `walk` goes from object to object
through their contents.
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
from .._compat.numpy import MEMMAP_BOOKKEEPING
from .._compat.python import LRU_CACHE, METADATA, TUPLE_FIELD
from .._compat.torch import TENSOR_BOOKKEEPING
from .._utils.code_names import bindings_of, closure_of
from .._utils.introspection import THIS_PACKAGE, has_slots, native_base, per_class, slot_values
from .substitutes import Substitute

#: The types of values that cannot change.
ATOMS = (
    type(None), type(...), bool, int, float, complex, str, bytes, range, enum.Enum,
    np.generic, np.dtype, torch.dtype, torch.device, re.Pattern, pathlib.PurePath,
    inspect.Signature,
)  # fmt: skip
COLLECTIONS = (list, tuple, set, frozenset, deque)
CODE = (FunctionType, type, ModuleType)
#: Most objects in a model have one of these exact types, which are checked first for speed.
#: Of these, only an `OrderedDict` can have attributes.
PLAIN_CONTAINERS = {dict, OrderedDict, list, tuple, set}
_PLAIN_ATOMS = {type(None), bool, int, float, str}

#: Packages whose code the walk does not enter.
LIBRARIES = sys.stdlib_module_names | {
    THIS_PACKAGE,
    "keras", "keras_hub", "torch", "numpy", "scipy", "optree", "ml_dtypes",
}  # fmt: skip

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
    LRU_CACHE: (),
    TUPLE_FIELD: (),
    MemberDescriptorType: (),
    GetSetDescriptorType: (),
}
#: A subclass of one of these has a fixed value, but may have attributes and methods too.
_VALUES = {int, float, complex, str, bytes}

#: What an object holds, as pairs of a name or position and a value.
Contents = list[tuple[Any, Any]]


# The walk


class Node(NamedTuple):
    """An object that the walk has reached.

    Attributes
    ----------
    origin
        The node that holds the object, and the object's name there. For a root, these are None and
        the root's position.
    """

    origin: "tuple[Node | None, Any]"
    obj: Any
    contents: Contents

    @property
    def path(self) -> tuple[Any, ...]:
        """The position of a root, followed by the names that lead from that root to the object."""
        names = []
        node: Node | None = self
        while node is not None:
            node, name = node.origin
            names.append(name)
        return tuple(reversed(names))

    @property
    def label(self) -> str:
        """The object's name in messages, such as "dense.activation".

        The label starts at the nearest layer, function or class, or else at a root.
        """
        suffix = ""
        node = self
        while True:
            if isinstance(node.obj, keras.Layer):
                return node.obj.name + suffix
            if isinstance(node.obj, FunctionType | type):
                return node.obj.__name__ + suffix

            holder, name = node.origin
            if holder is None:
                return type(node.obj).__name__ + suffix
            suffix = f".{name}{suffix}"
            node = holder


def walk(
    roots: Iterable[object],
    *,
    code: bool = True,
    wanted: Container[object] = (),
    stop_at: Callable[[object], bool] | None = None,
    follow: Callable[[Node], Contents] | None = None,
) -> Iterator[Node]:
    """Yield each object that the roots can reach, once and nearest first. Atoms are left out.

    From each object, the walk goes on to its contents, and to the classes that it inherits from
    unless those are a library's.

    Parameters
    ----------
    code
        Whether to look inside functions, classes and modules, and so go on to the globals and
        closures that the user's code names.
    wanted
        The bookkeeping attributes to include, as in `contents`.
    stop_at
        Tells whether an object is a dead end. Such an object is yielded without contents.
    follow
        Returns the contents of a node that the walk goes on to. By default, that is all of them.
    """
    # Each object is kept, so that no later object can be given its id.
    seen: dict[int, object] = {}
    queue: deque[tuple[tuple[Node | None, Any], Any]] = deque()
    for position, root in enumerate(roots):
        if not is_atom(root):
            queue.append(((None, position), root))

    while queue:
        origin, obj = queue.popleft()
        if id(obj) in seen:
            continue
        seen[id(obj)] = obj

        # The test for an empty container only saves time, since each layer has two dozen of them.
        is_plain = type(obj) in PLAIN_CONTAINERS
        is_empty = is_plain and not obj and not (type(obj) is OrderedDict and vars(obj))
        if is_empty or (stop_at is not None and stop_at(obj)):
            yield Node(origin, obj, [])
            continue

        is_entered = code or not isinstance(obj, CODE)
        node = Node(origin, obj, contents(obj, wanted) if is_entered else [])
        yield node

        followed = node.contents if follow is None else follow(node)
        for name, value in followed:
            if type(value) not in _PLAIN_ATOMS and not is_atom(value):
                queue.append(((node, name), value))

        if is_plain:
            continue
        classes = (*obj.__bases__, type(obj)) if isinstance(obj, type) else (type(obj),)
        for cls in classes:
            if not is_library(cls):
                queue.append(((node, "<class>"), cls))


# Kinds of objects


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
    if type(obj) in PLAIN_CONTAINERS or type(obj) is weakref.ref:
        return False
    if isinstance(obj, FunctionType | ModuleType):
        return False
    if isinstance(obj, type):
        return not is_library(native_base(obj))
    if isinstance(obj, np.ndarray) and obj.dtype.hasobject and obj.dtype != object:
        return True  # `contents` does not list the objects in the fields of a structured array.

    base = native_base(type(obj))
    if base in _CONTAINERS or base in _FIELDS or base in _VALUES:
        return False
    is_library_function = _is_native_function(obj) and is_library(obj)
    return not (is_library_function or isinstance(obj, np.ufunc))


def _is_native_function(obj: object) -> bool:
    """Tell a function written in C from an object that merely has `__get__`."""
    if not callable(obj) or isinstance(obj, type):
        return False
    return native_base(type(obj)) is not object and inspect.isroutine(obj)


# The contents of one object


def contents(obj: Any, wanted: Container[object] = ()) -> Contents:
    """Return an object's items and attributes, as pairs of a name or position and a value.

    Bookkeeping attributes of Keras and Python are left out, unless they are named in `wanted`.
    """
    if type(obj) in PLAIN_CONTAINERS and type(obj) is not OrderedDict:
        return _items(obj, base=type(obj))
    if isinstance(obj, FunctionType):
        return _function_contents(obj)
    if isinstance(obj, type | ModuleType):
        return _members(obj, wanted)
    if isinstance(obj, keras.KerasTensor):  # A symbolic tensor is only a shape and a dtype.
        return []

    base = native_base(type(obj))
    if base is LRU_CACHE:
        return [("__wrapped__", obj.__wrapped__), *enumerate(_lru_cache_entries(obj))]
    if type(obj) is weakref.ref:  # `torch.nn.LSTM` has a weak reference to each of its weights.
        return [("<target>", obj())]
    if base not in _FIELDS and _is_native_function(obj):
        return [("__self__", getattr(obj, "__self__", None))]

    fields = [(name, getattr(obj, name)) for name in _FIELDS.get(base, ())]
    return _items(obj, base=base) + fields + _attributes(obj, wanted)


def _function_contents(function: FunctionType) -> Contents:
    if is_library(function):
        return list(closure_of(function).items())
    return [
        ("<defaults>", function.__defaults__),
        ("<keyword defaults>", function.__kwdefaults__),
        *vars(function).items(),
        *bindings_of(function).items(),
    ]


def _members(namespace: type | ModuleType, wanted: Container[object]) -> Contents:
    if is_library(namespace):
        return []
    members = vars(namespace).items()
    return [(name, value) for name, value in members if name in wanted or name not in METADATA]


def _attributes(obj: object, wanted: Container[object]) -> Contents:
    bookkeeping = _bookkeeping(type(obj))
    attributes = [*getattr(obj, "__dict__", {}).items(), *slot_values(obj).items()]
    return [
        (name, value)
        for name, value in attributes
        if (name not in bookkeeping or name in wanted) and type(value) is not Substitute
    ]


def _items(obj: Any, *, base: Any) -> Contents:
    """Return a container's items through its native base class, bypassing any overrides."""
    if issubclass(base, dict):
        keys = [("<key>", key) for key in base.keys(obj) if not is_atom(key)]
        return [*base.items(obj), *keys]
    if base in COLLECTIONS:
        return list(enumerate(base.__iter__(obj)))
    if base is np.ndarray and obj.dtype == object:
        return list(enumerate(np.asarray(obj).flat))
    if base in _VALUES:
        return [("<value>", base.__repr__(obj))]
    return []


def _lru_cache_entries(function: Any) -> list[object]:
    """Return the arguments and results that a `functools.lru_cache` keeps.

    An unbounded cache has its results in its table. One with a size limit refers to them directly,
    and its table only points to them.
    """
    held = [obj for obj in gc.get_referents(function) if obj is not vars(function)]
    table = next(obj for obj in held if type(obj) is dict)
    if function.cache_info().maxsize is None:
        held += table.values()

    entries = [obj for obj in held if obj is not table and not isinstance(obj, type)]
    return sorted(entries, key=id)  # The cache's own order changes with each use.


@per_class
def _bookkeeping(cls: type) -> frozenset[str]:
    """Return the attributes of a class's instances that do not affect what a model computes."""
    if issubclass(cls, keras.Model):
        return keras_compat.MODEL_BOOKKEEPING
    if issubclass(cls, keras.Layer):
        return keras_compat.LAYER_BOOKKEEPING
    if issubclass(cls, torch.nn.Module):
        return frozenset({"training"})  # The net sets this flag for each pass.
    if issubclass(cls, torch.Tensor):
        return TENSOR_BOOKKEEPING
    if issubclass(cls, np.memmap):
        return MEMMAP_BOOKKEEPING
    if any(base.__module__.startswith("keras.") for base in cls.__mro__):
        return keras_compat.OBJECT_BOOKKEEPING
    return frozenset()


def live_views(obj: Any) -> list[Collection[object]] | None:
    """Return collections that change whenever an object's contents do, or None if there are none.

    Checking these for changes is cheaper than calling `contents` again. An empty list means that
    the contents cannot change.
    """
    cls = type(obj)
    if cls in PLAIN_CONTAINERS:
        return _views_of_plain_container(obj)
    if isinstance(obj, CODE):
        is_fixed = is_library(obj) and not getattr(obj, "__closure__", None)
        return [] if is_fixed else None
    if cls is MethodType or isinstance(obj, keras.KerasTensor):
        return []
    base = native_base(cls)
    if base not in _CONTAINERS or has_slots(cls):
        return None

    views: list[Collection[object]] = []
    if issubclass(base, dict):
        views.append(base.keys(obj))
        views.append(base.values(obj))
    elif base in (list, set):
        if cls.__iter__ is not base.__iter__ or cls.__len__ is not base.__len__:
            return None
        views.append(obj)

    attributes = getattr(obj, "__dict__", None)
    if attributes is not None:
        # As a view, a dict shows its keys. A library does not rename its objects' attributes.
        if not attributes or not is_library(cls):
            views.append(attributes)
        if attributes:
            views.append(attributes.values())
    return views


def _views_of_plain_container(container: Any) -> list[Collection[object]]:
    cls = type(container)
    if cls is tuple:
        return []
    if cls is dict:
        return _views_of_dict(container)
    if cls is OrderedDict:
        return _views_of_dict(container) + _views_of_dict(vars(container))
    return [container]


def _views_of_dict(mapping: dict[Any, Any]) -> list[Collection[object]]:
    if not mapping:
        return [mapping]  # This view is fastest, and any change makes the dict non-empty.
    return [type(mapping).keys(mapping), type(mapping).values(mapping)]


def own_attributes(obj: object) -> dict[str, Any]:
    """Return the attributes of a Keras object, less those that its base class sets up."""
    ignored = keras_compat.BASE_ATTRIBUTES | _bookkeeping(type(obj))
    if isinstance(obj, keras.Model):
        ignored |= {"compiled", "loss", "steps_per_execution"}

    attributes = {**vars(obj), **keras_compat.submodules(obj)}
    return {
        name: value
        for name, value in attributes.items()
        if name not in ignored and type(value) is not Substitute
    }


def map_container(function: Callable[[Any], Any], value: Any) -> Any:
    """Map over the items of a plain container or of Keras's tracked form of one.

    Any other value is returned as it is.
    """
    if isinstance(value, tuple) and hasattr(value, "_fields") and is_from_keras(value):
        # This is a named tuple, such as a layer's `RematMode`.
        items = [function(item) for item in value]
        return type(value)(*items)

    for container in (OrderedDict, dict, list, tuple, set):
        if type(value) is container or (isinstance(value, container) and is_from_keras(value)):
            if isinstance(value, dict):
                return container((key, function(item)) for key, item in value.items())
            return container(map(function, value))
    return value


def is_from_keras(obj: object) -> bool:
    """Tell whether a function, a class or the class of an object is Keras's own."""
    return home(obj).startswith("keras.")
