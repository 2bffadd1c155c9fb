"""Questions about Python objects: where they keep their state, and where their code is from."""

import functools
import struct
import sys
from collections.abc import Callable
from contextlib import suppress
from inspect import currentframe
from pathlib import PurePath
from traceback import walk_stack
from types import MemberDescriptorType, ModuleType
from weakref import WeakKeyDictionary

from .types import T

POINTER_BYTES = struct.calcsize("P")
THIS_PACKAGE = __name__.partition(".")[0]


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
    while cls.__base__ is not None and not _adds_native_state(cls, base=cls.__base__):
        cls = cls.__base__
    return cls


def _adds_native_state(cls: type, *, base: type) -> bool:
    """Tell whether instances of a class have fields in C that those of its base lack."""
    # A class written in Python adds one pointer for each slot, for a dict and for weak references.
    n_pointers = len(_own_slots(cls))
    if cls.__dictoffset__ and not base.__dictoffset__:
        n_pointers += 1
    if cls.__weakrefoffset__ > 0 and not base.__weakrefoffset__:
        n_pointers += 1

    size_if_pure_python = base.__basicsize__ + n_pointers * POINTER_BYTES
    return cls.__basicsize__ > size_if_pure_python or cls.__itemsize__ != base.__itemsize__


@per_class
def has_slots(cls: type) -> bool:
    """Tell whether a class or any of its bases declares `__slots__`."""
    return any(_own_slots(base) for base in cls.__mro__)


def slot_values(obj: object) -> dict[str, object]:
    """Return those `__slots__` of an object that have a value."""
    if not has_slots(type(obj)):
        return {}

    values = {}
    for cls in type(obj).__mro__:
        for slot in _own_slots(cls):
            with suppress(AttributeError):
                values[slot.__name__] = slot.__get__(obj)
    return values


def _own_slots(cls: type) -> list[MemberDescriptorType]:
    if not vars(cls).get("__slots__"):
        return []
    return [member for member in vars(cls).values() if isinstance(member, MemberDescriptorType)]


def package_of(code: object) -> str:
    """Return the name of the top-level package that defines a function or class."""
    return str(code.__module__).partition(".")[0]


def is_installed(code: object) -> bool:
    """Tell whether code is from the standard library, an installed package or this library."""
    package = package_of(code) if hasattr(code, "__module__") else "builtins"
    return _is_installed(package, sys.modules.get(package))


def is_installed_module(module: ModuleType) -> bool:
    """Like `is_installed`, for a module."""
    package = module.__name__.partition(".")[0]
    # A namespace package has no file, and neither has a module that another one makes up.
    has_file = vars(module).get("__file__") is not None
    return _is_installed(package, module if has_file else sys.modules.get(package))


def _is_installed(package: str, module: ModuleType | None) -> bool:
    if package in sys.stdlib_module_names or package == THIS_PACKAGE:
        return True
    if package == "__main__":
        return False

    file = getattr(module, "__file__", None)
    folders = PurePath(file or "").parts
    return "site-packages" in folders or "dist-packages" in folders


def viewed_as(obj: object, cls: type[T]) -> T:
    """Return an instance of another class that shares the `__dict__` of an object."""
    view = object.__new__(cls)
    view.__dict__ = vars(obj)
    return view


def is_called_by(package: str) -> bool:
    """Tell whether a package's code is on the call stack.

    This is how a net learns which library stores or loads it. Every library calls `__reduce_ex__`,
    `__getstate__` or `__setstate__` without saying who it is, and two need other treatment:

    - skops must run no code from a file, so Keras configs are checked, which a pickle's must not
      be. The file cannot say which is needed, since it is not trusted, and skops has no hook.
    - cloudpickle sends nets to workers, which build the model anew and so need the data that the
      build function reads. It also stores a script's code by itself. Its only hook is a table that
      the whole process shares.
    """
    for frame, _ in walk_stack(currentframe()):
        module = frame.f_globals.get("__name__", "")
        if module.partition(".")[0] == package:
            return True
    return False
