"""Private API of the standard library."""

import random
import sys
import threading
from collections import namedtuple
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
