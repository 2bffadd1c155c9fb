"""A hash of settings and data that is the same in every process.

`joblib.hash` would not do: it takes a function for its name, whatever its code, and gives equal
tensors different hashes.
"""

import copyreg
import datetime
import dis
import enum
import hashlib
import numbers
import pickle
import random
import sys
from collections.abc import Callable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import PurePath
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import numpy as np
import torch
from scipy import sparse

from .._instances import native_base, slot_values

LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice),
    *(np.generic, np.dtype, torch.dtype, torch.device, PurePath, enum.Enum),
)
#: What counts among the globals of a callback, whose lists and objects tend to be its logs.
CONSTANTS = (
    *(*LITERALS, tuple, frozenset, FunctionType),
    *(numbers.Number, datetime.date, datetime.timedelta),
)
#: Objects from these modules are channels, locks or type hints. None is a setting.
VALUELESS_MODULES = {
    *("io", "_io", "tempfile", "socket", "logging", "queue", "_queue", "threading", "_thread"),
    *("multiprocessing", "concurrent", "asyncio", "weakref", "_weakrefset", "typing", "_abc"),
}
CHUNK_BYTES = 2**24


def fingerprint(
    value: Any,
    simplify: Callable[[Any], Any],
    follow_mutable: bool = True,
    follow_hidden: bool = True,
) -> str:
    """Hash a value, after `simplify` has had the chance to replace each object within it.

    `follow_mutable` includes all the globals that code names. `follow_hidden` includes the state
    that an object keeps outside its `__dict__`, and raises a `TypeError` if that cannot be had.
    """
    hasher = _Hasher(simplify, follow_mutable, follow_hidden)
    hasher.add(value)
    return hasher.digest.hexdigest()


class _Hasher:
    """The hashes name files, so whatever is added for a kind of object must not change others."""

    def __init__(self, simplify: Callable[[Any], Any], follow_mutable: bool, follow_hidden: bool):
        self.simplify = simplify
        self.follow_mutable, self.follow_hidden = follow_mutable, follow_hidden
        self.digest = hashlib.blake2b(digest_size=12)
        #: The objects being hashed, to end cycles, and the hashes of arrays, to read each once.
        self.open: dict[int, Any] = {}
        self.arrays: dict[int, tuple[Any, str]] = {}

    def add(self, value: Any) -> None:
        if isinstance(value, LITERALS):
            self.digest.update(f"{value!r};".encode())
        elif id(value) not in self.open:
            self.open[id(value)] = value
            parts = self.parts(self.simplify(value))
            self.add(len(parts))
            for part in parts:
                self.add(part)
            del self.open[id(value)]

    def parts(self, value: Any) -> list[Any]:
        if sparse.issparse(value):
            matrix = value.tocsr()
            return [matrix.shape, matrix.data, matrix.indices, matrix.indptr]
        if isinstance(value, Mapping):
            return [*sorted(value.items(), key=lambda item: repr(item[0])), *_own_attributes(value)]
        if isinstance(value, list | tuple):
            return [*value, *_own_attributes(value)]
        if isinstance(value, set | frozenset):
            return sorted(map(repr, value))
        if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            return []
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
            return [value.dtype, tuple(value.shape), flat.view(torch.uint8).numpy()]
        if isinstance(value, type | FunctionType | ModuleType | CodeType):
            return self.code_parts(value)
        if isinstance(value, np.ndarray):
            return [value.dtype, value.shape, self.array_hash(value)]
        if hasattr(value, "__array__"):
            return [list(map(str, getattr(value, "columns", ()))), np.asarray(value)]
        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, MethodType):
            return [value.__func__, value.__self__]
        is_record = isinstance(value, SimpleNamespace) or type(value).__name__ == "Namespace"
        if not is_record and _package(type(value)) in sys.stdlib_module_names:
            return [type(value), getattr(value, "__name__", None), *self.hidden_parts(value)]
        shown = [type(value), getattr(value, "__dict__", None)]
        if native_base(type(value)) is not object:
            return [*shown, *self.hidden_parts(value)]
        return [*shown, *slot_values(value).items()]

    def hidden_parts(self, value: Any) -> list[Any]:
        """Return the state of an object that its attributes do not show, as `pickle` finds it."""
        cls = type(value)
        if not self.follow_hidden or _package(cls) in VALUELESS_MODULES or _is_unseeded(value):
            return []
        if isinstance(value, BuiltinMethodType | MethodWrapperType):
            is_bound = not isinstance(value.__self__, ModuleType | type | None)
            return [value.__self__] if is_bound and self.follow_mutable else []
        if isinstance(value, property | cached_property):
            return [value.fget if isinstance(value, property) else value.func]
        if wrapped := getattr(value, "__wrapped__", None):
            return [] if is_installed(wrapped) else [wrapped]
        if cls is object or hasattr(cls, "__get__"):  # A marker, a slot or a method written in C.
            return []
        try:
            reduced = copyreg.dispatch_table.get(cls, lambda each: each.__reduce_ex__(4))(value)
        except (TypeError, NotImplementedError, RuntimeError, pickle.PicklingError) as error:
            # Datasets and callbacks hold handles of files and services, which are no settings.
            if not self.follow_mutable or any(map(_is_dataset, self.open.values())):
                return []
            raise TypeError(
                f"a {cls.__module__}.{cls.__qualname__} cannot be pickled, and so not hashed"
            ) from error
        if isinstance(reduced, str):  # A global, which is known by its name.
            return [] if reduced in getattr(value, "__dict__", {}).values() else [reduced]
        return [list(each) if isinstance(each, Iterator) else each for each in reduced[1:]]

    def array_hash(self, array: np.ndarray) -> Any:
        if array.dtype.hasobject:
            return array.tolist()
        if id(array) not in self.arrays:
            digest, rows = hashlib.blake2b(), np.atleast_1d(array)
            step = max(1, CHUNK_BYTES // max(1, rows[:1].nbytes))
            for start in range(0, len(rows), step):
                digest.update(rows[start : start + step].tobytes())
            self.arrays[id(array)] = array, digest.hexdigest()
        return self.arrays[id(array)][1]

    def code_parts(self, code: Any) -> list[Any]:
        """Take installed code by its name, and the user's own by what it says."""
        if isinstance(code, ModuleType):
            return [code.__name__]
        if isinstance(code, CodeType):
            return [code.co_code, code.co_names, code.co_consts]
        if is_installed(code):
            return [_package(code), code.__qualname__]
        if isinstance(code, type):
            members = {name: getattr(each, "__func__", each) for name, each in vars(code).items()}
            own = {n: m for n, m in members.items() if isinstance(m, FunctionType) or n[0] != "_"}
            return [code.__name__, code.__bases__, own]
        parts = [code.__code__, code.__defaults__, code.__kwdefaults__]
        outside = [cell.cell_contents for cell in code.__closure__ or () if cell != CellType()]
        outside += [code.__globals__.get(name) for name in _globals(code.__code__)]
        return [*parts, [v for v in outside if self.follow_mutable or isinstance(v, CONSTANTS)]]


def _own_attributes(container: Any) -> list[Any]:
    """Return what a user's subclass of a container holds beside its items."""
    if is_installed(type(container)):
        return []
    return [*getattr(container, "__dict__", {}).items(), *slot_values(container).items()]


def _is_unseeded(value: Any) -> bool:
    """Tell a random generator whose state differs in each run of a script, or that a fit seeds."""
    if isinstance(value, np.random.Generator):
        entropy = getattr(value.bit_generator.seed_seq, "entropy", None)
        return isinstance(entropy, int) and entropy >= 2**64  # NumPy has drawn 128 bits.
    shared = random.random.__self__, np.random.rand.__self__, torch.default_generator  # type: ignore[attr-defined]
    return any(value is each for each in shared)


def _is_dataset(value: Any) -> bool:
    is_keras = any(cls.__name__ == "PyDataset" for cls in type(value).__mro__)
    return is_keras or isinstance(value, torch.utils.data.Dataset | torch.utils.data.DataLoader)


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]


def is_installed(code: Any) -> bool:
    package = _package(code) if hasattr(code, "__module__") else "builtins"
    if package in sys.stdlib_module_names or package == __name__.partition(".")[0]:
        return True
    location = PurePath(getattr(sys.modules.get(package), "__file__", None) or "")
    return package != "__main__" and bool({"site-packages", "dist-packages"} & set(location.parts))


def _globals(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return names + [name for each in nested for name in _globals(each)]
