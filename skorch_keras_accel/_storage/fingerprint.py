"""A hash of settings and data that is the same in every process.

`joblib.hash` is not suitable: it hashes a function by its name and ignores its code, and it gives
equal tensors different hashes.
"""

import copyreg
import dis
import enum
import hashlib
import numbers
import pickle
import random
import sys
import types
from collections.abc import Callable, Iterator, Mapping
from datetime import date, timedelta
from functools import cached_property, partial
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from scipy import sparse

from .._utils.introspection import is_installed, native_base, package_of, slot_values

LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice),
    *(np.generic, np.dtype, torch.dtype, torch.device, PurePath, enum.Enum),
)
#: The globals that are hashed without `follow_mutable`. A callback's other globals tend to be logs.
CONSTANTS = (*LITERALS, tuple, frozenset, FunctionType, numbers.Number, date, timedelta)
#: Objects from these modules are channels, locks or type hints. None is a setting.
VALUELESS_MODULES = {
    *("io", "_io", "tempfile", "socket", "logging", "queue", "_queue", "threading", "_thread"),
    *("multiprocessing", "concurrent", "asyncio", "weakref", "_weakrefset", "typing", "_abc"),
}
CHUNK_BYTES = 2**24
Simplify = Callable[[Any], Any]


def fingerprint(
    value: object, simplify: Simplify, follow_mutable: bool = True, follow_hidden: bool = True
) -> str:
    """Hash a value, after `simplify` has had the chance to replace each object within it.

    `follow_mutable` includes all the globals that code names. `follow_hidden` includes the state
    that an object keeps outside its `__dict__`, and raises a `TypeError` if that cannot be had.
    """
    hasher = _Hasher(simplify, follow_mutable, follow_hidden)
    hasher.add(value)
    return hasher.digest.hexdigest()


def plain_fingerprint(value: object) -> str:
    """Hash a value as it is, without the mutable globals that code in it names."""
    return fingerprint(value, lambda part: part, follow_mutable=False)


class _Hasher:
    """Feeds a value and everything in it to one digest.

    The hashes name users' files, so support for a new kind of object must not change the hash of
    any other.

    Attributes
    ----------
    open
        The objects that are being hashed, by id, so that reference cycles end.
    arrays
        Each array with its hash, by id, so that it is read only once.
    """

    def __init__(self, simplify: Simplify, follow_mutable: bool, follow_hidden: bool) -> None:
        self.simplify = simplify
        self.follow_mutable, self.follow_hidden = follow_mutable, follow_hidden
        self.digest = hashlib.blake2b(digest_size=12)
        self.open: dict[int, Any] = {}
        self.arrays: dict[int, tuple[Any, str]] = {}

    def add(self, value: object) -> None:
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
        """Return the values that stand for an object in the hash."""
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
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        is_record = isinstance(value, types.SimpleNamespace) or type(value).__name__ == "Namespace"
        if not is_record and package_of(type(value)) in sys.stdlib_module_names:
            return [type(value), getattr(value, "__name__", None), *self.hidden_parts(value)]
        shown = [type(value), getattr(value, "__dict__", None)]
        if native_base(type(value)) is not object:
            return [*shown, *self.hidden_parts(value)]
        return [*shown, *slot_values(value).items()]

    def hidden_parts(self, value: object) -> list[Any]:
        """Return the state of an object that its attributes do not show, as `pickle` finds it."""
        cls = type(value)
        if not self.follow_hidden or package_of(cls) in VALUELESS_MODULES or _is_unseeded(value):
            return []
        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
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
            # Datasets and callbacks may hold handles of files or services. Those are not settings.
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

    def code_parts(self, code: type | FunctionType | ModuleType | CodeType) -> list[Any]:
        """Identify installed code by its name, and the user's by its bytecode and what it uses."""
        if isinstance(code, ModuleType):
            return [code.__name__]
        if isinstance(code, CodeType):
            return [code.co_code, code.co_names, code.co_consts]
        if is_installed(code):
            return [package_of(code), code.__qualname__]
        if isinstance(code, type):
            members = {name: getattr(each, "__func__", each) for name, each in vars(code).items()}
            own = {n: m for n, m in members.items() if isinstance(m, FunctionType) or n[0] != "_"}
            return [code.__name__, code.__bases__, own]
        parts = [code.__code__, code.__defaults__, code.__kwdefaults__]
        outside = [c.cell_contents for c in code.__closure__ or () if c != types.CellType()]
        outside += [code.__globals__.get(name) for name in _globals(code.__code__)]
        return [*parts, [v for v in outside if self.follow_mutable or isinstance(v, CONSTANTS)]]


def _own_attributes(container: object) -> list[Any]:
    """Return what a user's subclass of a container holds beside its items."""
    if is_installed(type(container)):
        return []
    return [*getattr(container, "__dict__", {}).items(), *slot_values(container).items()]


def _is_unseeded(value: object) -> bool:
    """Tell whether a value is an unseeded random generator, or a global one that a fit seeds.

    The state of either may differ each time that a script is run, so it is not hashed.
    """
    if isinstance(value, np.random.Generator):
        entropy = getattr(value.bit_generator.seed_seq, "entropy", None)
        # Without a seed, NumPy draws 128 bits of entropy.
        return isinstance(entropy, int) and entropy >= 2**64
    shared = random.random.__self__, np.random.rand.__self__, torch.default_generator  # type: ignore[attr-defined]
    return any(value is each for each in shared)


def _is_dataset(value: object) -> bool:
    is_keras = any(cls.__name__ == "PyDataset" for cls in type(value).__mro__)
    return is_keras or isinstance(value, torch.utils.data.Dataset | torch.utils.data.DataLoader)


def _globals(code: CodeType) -> list[str]:
    """Return the names of the globals that code reads, including in nested functions."""
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return names + [name for each in nested for name in _globals(each)]
