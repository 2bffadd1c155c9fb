"""A hash of settings and data that is the same in every process.

`joblib.hash` would not do: it takes a function for its name, whatever its code, and gives equal
tensors different hashes.
"""

import dis
import enum
import hashlib
import sys
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import PurePath
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
import torch
from scipy import sparse

LITERALS = (
    *(type(None), type(...), bool, int, float, complex, str, bytes, range, slice),
    *(np.generic, np.dtype, torch.dtype, torch.device, PurePath, enum.Enum),
)
CHUNK_BYTES = 2**24


def fingerprint(value: Any, simplify: Callable[[Any], Any], follow_mutable: bool = True) -> str:
    """Hash a value, after `simplify` has had the chance to replace each object within it."""
    hasher = _Hasher(simplify, follow_mutable)
    hasher.add(value)
    return hasher.digest.hexdigest()


class _Hasher:
    def __init__(self, simplify: Callable[[Any], Any], follow_mutable: bool) -> None:
        self.simplify, self.follow_mutable = simplify, follow_mutable
        self.digest = hashlib.blake2b(digest_size=12)
        #: The objects being hashed, to end cycles, and the hashes of arrays, to read each once.
        self.open: set[int] = set()
        self.arrays: dict[int, tuple[Any, str]] = {}

    def add(self, value: Any) -> None:
        if isinstance(value, LITERALS):
            self.digest.update(f"{value!r};".encode())
        elif id(value) not in self.open:
            self.open.add(id(value))
            parts = self.parts(self.simplify(value))
            self.add(len(parts))
            for part in parts:
                self.add(part)
            self.open.remove(id(value))

    def parts(self, value: Any) -> list[Any]:
        if sparse.issparse(value):
            matrix = value.tocsr()
            return [matrix.shape, matrix.data, matrix.indices, matrix.indptr]
        if isinstance(value, Mapping):
            return sorted(value.items(), key=lambda item: repr(item[0]))
        if isinstance(value, list | tuple):
            return list(value)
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
            return [type(value), getattr(value, "__name__", None)]  # A file, a lock, a builtin.
        return [type(value), getattr(value, "__dict__", None)]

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
        constant = (*LITERALS, tuple, FunctionType)
        return [*parts, [v for v in outside if self.follow_mutable or isinstance(v, constant)]]


def _package(code: Any) -> str:
    return str(code.__module__).partition(".")[0]


def is_installed(code: Any) -> bool:
    package = _package(code)
    if package in sys.stdlib_module_names or package == __name__.partition(".")[0]:
        return True
    location = PurePath(getattr(sys.modules.get(package), "__file__", None) or "")
    return package != "__main__" and bool({"site-packages", "dist-packages"} & set(location.parts))


def _globals(code: CodeType) -> list[str]:
    names = [each.argval for each in dis.get_instructions(code) if each.opname == "LOAD_GLOBAL"]
    nested = (each for each in code.co_consts if isinstance(each, CodeType))
    return names + [name for each in nested for name in _globals(each)]
