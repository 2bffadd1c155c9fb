"""Private API of the standard library."""

import random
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

#: The generator behind the functions of `random`, and its methods that the others build on.
_SHARED: Any = random._inst
_SOURCES = ("getrandbits", "random")

_spare = random.Random()


def reserve_python_random(thread: int | None) -> None:
    """Reserve the generator of the `random` module for one thread, or release it with None.

    Other threads that call `random.randint` or the like then draw from a spare generator. This
    keeps seeded fits repeatable: Keras seeds weights from `random`, and a Dask worker's event loop
    draws from it all the time.
    """
    for name in _SOURCES:
        if thread is None:
            vars(_SHARED).pop(name, None)
        else:
            vars(_SHARED)[name] = partial(_draw, thread, name)


def _draw(owner: int, name: str, *args: int) -> float:
    generator = _SHARED if threading.get_ident() == owner else _spare
    return getattr(random.Random, name)(generator, *args)
