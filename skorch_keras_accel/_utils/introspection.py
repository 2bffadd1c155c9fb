"""Questions about Python objects: where they keep their state, and where their code is from."""

import functools
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from inspect import currentframe
from pathlib import PurePath
from traceback import walk_stack
from types import MemberDescriptorType
from weakref import WeakKeyDictionary

from .types import T

POINTER_BYTES = struct.calcsize("P")


def per_class(function: Callable[[type], T]) -> Callable[[type], T]:
    """Cache a function of a class, without keeping the class alive."""
    known: WeakKeyDictionary[type, T] = WeakKeyDictionary()

    @functools.wraps(function)
    def cached(cls: type) -> T:
        if cls not in known:
            known[cls] = function(cls)
        return known[cls]

    return cached


@per_class
def native_base(cls: type) -> type:
    """Return the nearest base class that keeps state in C, such as `dict`; else `object`."""
    while (base := cls.__base__) is not None:
        # A class written in Python only adds room for its slots, its dict and weak references.
        pointers = len(_own_slots(cls))
        pointers += bool(cls.__dictoffset__) and not base.__dictoffset__
        pointers += cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__
        is_larger = cls.__basicsize__ > base.__basicsize__ + pointers * POINTER_BYTES
        if is_larger or cls.__itemsize__ != base.__itemsize__:
            break
        cls = base
    return cls


@per_class
def has_slots(cls: type) -> bool:
    return any(map(_own_slots, cls.__mro__))


def slot_values(obj: object) -> dict[str, object]:
    """Return those `__slots__` of an object that have a value."""
    found = {}
    for cls in type(obj).__mro__ if has_slots(type(obj)) else ():
        for slot in _own_slots(cls):
            with suppress(AttributeError):
                found[slot.__name__] = slot.__get__(obj)
    return found


def _own_slots(cls: type) -> list[MemberDescriptorType]:
    if not vars(cls).get("__slots__"):
        return []
    return [each for each in vars(cls).values() if isinstance(each, MemberDescriptorType)]


def package_of(code: object) -> str:
    """Return the name of the top-level package that defines a function or class."""
    return str(code.__module__).partition(".")[0]


def is_installed(code: object) -> bool:
    """Tell whether code is from the standard library, an installed package or this library."""
    package = package_of(code) if hasattr(code, "__module__") else "builtins"
    if package in sys.stdlib_module_names or package == __name__.partition(".")[0]:
        return True
    location = PurePath(getattr(sys.modules.get(package), "__file__", None) or "")
    return package != "__main__" and bool({"site-packages", "dist-packages"} & set(location.parts))


def viewed_as(obj: object, cls: type[T]) -> T:
    """Return an instance of another class that shares the `__dict__` of an object."""
    view = object.__new__(cls)
    view.__dict__ = vars(obj)
    return view


def is_called_by(package: str) -> bool:
    """Tell whether a package's code is among the callers. Picklers do not say who they are."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in walk_stack(currentframe()))
    return any(module.partition(".")[0] == package for module in modules)
