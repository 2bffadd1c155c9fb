"""Private API of the standard library, and details of CPython."""

import ctypes
import gc
import random
import sys
import threading
from collections import namedtuple
from collections.abc import Collection
from functools import lru_cache, partial
from typing import Any

#: The classes of a function with `lru_cache`, and of a field in a named tuple.
LRU_CACHE: type = type(lru_cache(len))
TUPLE_FIELD: type = type(vars(namedtuple("Pair", "first"))["first"])

#: Attributes that Python itself sets on a class or a module to describe it.
METADATA = {
    *("__module__", "__qualname__", "__doc__", "__dict__", "__weakref__", "__slots__"),
    *("__slotnames__", "__firstlineno__", "__static_attributes__", "__match_args__"),
    *("__annotations__", "__orig_bases__", "__parameters__", "__type_params__"),
    *("__abstractmethods__", "_abc_impl", "__dataclass_fields__", "__dataclass_params__"),
    *("__name__", "__package__", "__loader__", "__spec__", "__file__", "__cached__"),
    *("__builtins__", "__path__", "__all__", "__warningregistry__"),
}

#: The generator behind the functions of `random`.
_GLOBAL_GENERATOR: Any = random._inst
#: The two methods of a generator on which all its other methods build.
_CORE_METHODS = ("getrandbits", "random")
#: Threads draw from this generator while the global one is reserved for another thread.
_SPARE_GENERATOR = random.Random()

_DICT_VALUES: type = type({}.values())
#: A tuple keeps the addresses of its items in one array, which follows its header.
_TUPLE_HEADER_BYTES = tuple.__basicsize__
_ADDRESS_BYTES = tuple.__itemsize__


def reserve_python_random(thread: int | None) -> None:
    """Reserve the generator of the `random` module for one thread, or release it with None.

    Other threads that call `random.randint` or the like then draw from a spare generator. This
    keeps seeded fits repeatable: Keras seeds weights from `random`, and a Dask worker's event loop
    draws from it all the time. `random.random` and `random.getrandbits` themselves are bound when
    the module is imported, so a direct call of either still draws from the global generator.
    """
    for method in _CORE_METHODS:
        if thread is None:
            vars(_GLOBAL_GENERATOR).pop(method, None)
        else:
            vars(_GLOBAL_GENERATOR)[method] = partial(_draw, thread, method)


def _draw(owner: int, method: str, *args: int) -> float:
    generator = _GLOBAL_GENERATOR if threading.get_ident() == owner else _SPARE_GENERATOR
    return getattr(random.Random, method)(generator, *args)


def running_module(thread: int) -> str | None:
    """Return the name of the module whose code a thread is running, or None if it has ended.

    The name is empty for generated code that belongs to no module.
    """
    frame = sys._current_frames().get(thread)
    if frame is None:
        return None
    return frame.f_globals.get("__name__") or ""


# Telling quickly whether many containers still hold the same objects


def addresses(objects: tuple[object, ...]) -> bytes:
    """Return the ids of some objects as bytes, without making a Python number of each."""
    return ctypes.string_at(id(objects) + _TUPLE_HEADER_BYTES, len(objects) * _ADDRESS_BYTES)


def container_of(view: Collection[object]) -> object | None:
    """Return a container for which `gc.get_referents` lists all items of a view, or None.

    The items may be listed in another order, and among other objects.
    """
    if type(view) is list or type(view) is set:
        return view
    if type(view) is not _DICT_VALUES:
        return None

    (mapping,) = gc.get_referents(view)
    if type(mapping) is not dict:
        return None
    # In Python 3.13, an instance's `__dict__` may leave it to the instance to list its values.
    lists_values = len(gc.get_referents(mapping)) >= len(mapping) > 0
    return mapping if lists_values else None
