"""A walk over the Python objects that a model or function can reach."""

import builtins
import dis
import enum
import functools
import inspect
import pathlib
import re
import sys
from collections import OrderedDict, deque
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat

#: Values that cannot change.
ATOMS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice, enum.Enum),
    *(np.generic, np.dtype, torch.dtype, torch.device, re.Pattern, pathlib.PurePath),
    inspect.Signature,
)
#: Objects that the walk reports but does not enter.
LEAVES = (np.ndarray, torch.Tensor, keras.KerasTensor)
CONTAINERS = (list, tuple, set, frozenset, deque)
#: Most of what a model holds, and quick to tell by their exact type.
PLAIN_CONTAINERS = {dict, OrderedDict, list, tuple, set}

#: Packages whose code is known to keep no state between calls that bears on a result.
LIBRARIES = sys.stdlib_module_names | {
    *("keras", "keras_hub", "torch", "numpy", "scipy", "optree", "ml_dtypes"),
    __name__.partition(".")[0],
}


_PLAIN = {type(None), bool, int, float, str}


def is_atom(obj: Any) -> bool:
    return type(obj) in _PLAIN or issubclass(type(obj), ATOMS)


def home(obj: Any) -> str:
    """Return the name of the module that defines a function, a class or an object's class."""
    if isinstance(obj, FunctionType):
        return obj.__globals__.get("__name__", "")
    if isinstance(obj, ModuleType):
        return obj.__name__
    if isinstance(obj, type) or (callable(obj) and inspect.isroutine(obj)):
        return str(getattr(obj, "__module__", None) or "builtins")
    return str(type(obj).__module__)


def is_library(obj: Any) -> bool:
    return home(obj).partition(".")[0] in LIBRARIES


def parts(obj: Any) -> Collection[Any] | None:
    """Return a live view of what an object holds, or None if Python cannot look inside."""
    if isinstance(obj, (dict, *CONTAINERS)):
        return obj
    if isinstance(obj, FunctionType):
        return _Bindings(obj)
    if isinstance(obj, type | ModuleType):
        return () if is_library(obj) else vars(obj)
    if isinstance(obj, functools.partial):
        return obj.func, obj.args, obj.keywords
    if isinstance(obj, MethodType):
        return obj.__self__, obj.__func__
    if isinstance(obj, staticmethod | classmethod):
        return (obj.__func__,)
    if isinstance(obj, property):
        return (obj.fget,)
    if inspect.isroutine(obj) or isinstance(obj, np.ufunc) or type(obj) is object:
        return (getattr(obj, "__self__", None),)
    return getattr(obj, "__dict__", None)


def contents(obj: Any, view: Collection[Any] | None) -> dict[Any, Any]:
    """Return a view's items by name or position, without those that are mere bookkeeping."""
    if not isinstance(view, Mapping):
        return dict(enumerate(view or ()))
    if isinstance(obj, type | ModuleType):
        return {
            key: value
            for key, value in view.items()
            if isinstance(value, FunctionType) or not key.startswith(("__", "_abc_"))
        }
    ignored = keras_compat.BOOKKEEPING
    if isinstance(obj, keras.Layer):
        is_model = isinstance(obj, keras.Model)
        ignored = keras_compat.MODEL_BOOKKEEPING if is_model else keras_compat.LAYER_BOOKKEEPING
    return {key: value for key, value in view.items() if key not in ignored}


def own_attributes(obj: Any) -> dict[str, Any]:
    """Return the attributes of a Keras object, less those that its base class sets up."""
    ignored = keras_compat.BASE_ATTRIBUTES
    if isinstance(obj, keras.Model):
        ignored |= {"compiled", "loss", "steps_per_execution"}
    found = contents(obj, {**vars(obj), **keras_compat.submodules(obj)})
    return {key: value for key, value in found.items() if key not in ignored}


def map_container(function: Callable[[Any], Any], value: Any) -> Any:
    """Map over a plain container, or one that Keras put in its place. Return all else as it is."""
    for kind in (OrderedDict, dict, list, tuple, set):
        if type(value) is kind or (isinstance(value, kind) and home(value).startswith("keras.")):
            if isinstance(value, dict):
                return kind((key, function(item)) for key, item in value.items())
            return kind(map(function, value))
    return value


def walk(
    roots: Iterable[Any],
    *,
    code: bool = True,
    wiring: bool = False,
    skipped_methods: Collection[str] = (),
) -> Iterator[tuple[str, Any, Collection[Any] | None, dict[Any, Any]]]:
    """Yield each reachable object once: a label for it, the object, its view and its contents.

    With `code`, the walk goes on through the user's classes and functions to the globals and
    closures that they name. With `wiring`, a functional model also holds the calls of its layers.
    """
    seen: dict[int, Any] = {}
    queue = deque((type(root).__name__, root) for root in roots)
    while queue:
        label, obj = queue.popleft()
        if id(obj) in seen or is_atom(obj):
            continue
        seen[id(obj)] = obj
        if type(obj) in PLAIN_CONTAINERS and not obj:  # Torch gives each layer a dozen.
            yield label, obj, obj, {}
            continue
        is_code = isinstance(obj, FunctionType | type | ModuleType)
        view = () if isinstance(obj, LEAVES) or (is_code and not code) else parts(obj)
        items = contents(obj, view)
        if wiring and isinstance(obj, keras.Function):
            items["<wiring>"] = keras_compat.wiring(obj)
        if isinstance(obj, keras.Layer):
            label = obj.name
        elif isinstance(obj, FunctionType | type):
            label = obj.__name__
        yield label, obj, view, items
        for key, value in items.items():
            if not is_atom(value) and not (is_code and key in skipped_methods):
                queue.append((f"{label}.{key}", value))
        classes = obj.__bases__ if isinstance(obj, type) else (type(obj),)
        queue.extend((label, cls) for cls in classes if not is_library(cls))


class _Bindings(Mapping[str, Any]):
    """What the free names of a function mean right now, as in `{"np.random.rand": ...}`."""

    def __init__(self, function: FunctionType) -> None:
        self.function = function
        cells = function.__closure__ or ()
        self.cells = dict(zip(function.__code__.co_freevars, cells, strict=True))
        self.names = dict.fromkeys(self.cells)
        if not is_library(function):
            self.names.update(dict.fromkeys(("<defaults>", "<keyword defaults>", "<attributes>")))
            self.names.update(dict.fromkeys(_free_names(function.__code__, frozenset(self.cells))))

    def __iter__(self) -> Iterator[str]:
        return iter(self.names)

    def __len__(self) -> int:
        return len(self.names)

    def __getitem__(self, name: str) -> Any:
        function = self.function
        if name == "<defaults>":
            return function.__defaults__
        if name == "<keyword defaults>":
            return function.__kwdefaults__
        if name == "<attributes>":
            return vars(function)
        if name.startswith("import "):
            return sys.modules.get(name.removeprefix("import "))
        first, *attributes = name.split(".")
        if first in self.cells:
            try:
                value = self.cells[first].cell_contents
            except ValueError:  # Not assigned yet.
                value = None
        else:
            value = function.__globals__.get(first, getattr(builtins, first, None))
        for attribute in attributes:
            if isinstance(value, ModuleType):
                value = getattr(value, attribute, None)
        return value


@functools.lru_cache(maxsize=1024)
def _free_names(code: CodeType, cells: frozenset[str]) -> tuple[str, ...]:
    names: list[str] = []
    in_chain = False
    for instruction in dis.get_instructions(code):
        operation, name = instruction.opname, instruction.argval
        if operation.endswith("_GLOBAL") or (operation == "LOAD_DEREF" and name in cells):
            names.append(name)
            in_chain = True
        elif in_chain and operation in ("LOAD_ATTR", "LOAD_METHOD"):
            names[-1] += "." + name
        elif operation != "EXTENDED_ARG":
            in_chain = False
            if operation == "IMPORT_NAME":
                names.append("import " + name)
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            names.extend(_free_names(constant, cells))
    return tuple(names)
