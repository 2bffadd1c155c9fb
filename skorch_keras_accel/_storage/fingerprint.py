"""A hash of settings and data that is the same in every process.

`joblib.hash` is not suitable: it hashes a function by its name and ignores its code, and it gives
equal tensors different hashes.

The hashes name users' files, so the parts that stand for an object, and their order, are a stored
format. Support for a new kind of object must not change the hash of any other. That is why this
module does not build on `_keras/object_graph.py`, which also needs Keras and visits a shared object
only once.
"""

import copyreg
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

from .._compat.torch import read_only
from .._utils.code_names import values_read_by
from .._utils.introspection import is_installed, native_base, package_of, slot_values

#: The types whose values are hashed by their `repr`.
LITERALS = (
    type(None), type(...), bool, int, float, complex, str, bytes, range, slice,
    np.generic, np.dtype, torch.dtype, torch.device, PurePath, enum.Enum,
)  # fmt: skip
#: The globals that are hashed without `follow_mutable`. A callback's other globals tend to be logs.
CONSTANTS = (*LITERALS, tuple, frozenset, FunctionType, numbers.Number, date, timedelta)
#: Objects from these modules are channels, locks or type hints. None is a setting.
VALUELESS_MODULES = {
    "io", "_io", "tempfile", "socket", "logging", "queue", "_queue", "threading", "_thread",
    "multiprocessing", "concurrent", "asyncio", "weakref", "_weakrefset", "typing", "_abc",
}  # fmt: skip
#: An array is read in pieces of this size, so that a large one is never copied whole.
CHUNK_BYTES = 2**24
PICKLE_PROTOCOL = 4

Simplify = Callable[[Any], Any]


def fingerprint(
    value: object, simplify: Simplify, *, follow_mutable: bool = True, follow_hidden: bool = True
) -> str:
    """Hash a value and everything in it.

    Parameters
    ----------
    simplify
        Gets each object within the value, and returns what to hash in its place.
    follow_mutable
        Whether to include all the globals and closure variables that code names, or only constants.
    follow_hidden
        Whether to include the state that an object keeps outside its `__dict__`. If that state
        cannot be read, a `TypeError` is raised.
    """
    hasher = _Hasher(simplify, follow_mutable=follow_mutable, follow_hidden=follow_hidden)
    hasher.add(value)
    return hasher.digest.hexdigest()


def plain_fingerprint(value: object) -> str:
    """Hash a value as it is, without the mutable globals that code in it names."""
    return fingerprint(value, lambda part: part, follow_mutable=False)


class _Hasher:
    """Feeds a value to one digest, by taking it apart until only literals are left.

    Attributes
    ----------
    ancestors
        The objects that are being taken apart at this moment, by id, so that reference cycles end.
    array_hashes
        Each array with its hash, by id, so that an array is read only once.
    """

    def __init__(self, simplify: Simplify, *, follow_mutable: bool, follow_hidden: bool) -> None:
        self.simplify = simplify
        self.follow_mutable = follow_mutable
        self.follow_hidden = follow_hidden
        self.digest = hashlib.blake2b(digest_size=12)
        self.ancestors: dict[int, Any] = {}
        self.array_hashes: dict[int, tuple[np.ndarray, str]] = {}

    def add(self, value: object) -> None:
        if isinstance(value, LITERALS):
            self.digest.update(f"{value!r};".encode())
            return
        if id(value) in self.ancestors:
            return

        self.ancestors[id(value)] = value
        parts = self.parts(self.simplify(value))
        self.add(len(parts))
        for part in parts:
            self.add(part)
        del self.ancestors[id(value)]

    def parts(self, value: Any) -> list[Any]:
        """Return the values that stand for an object in the hash."""
        if sparse.issparse(value):
            matrix = value.tocsr()
            return [matrix.shape, matrix.data, matrix.indices, matrix.indptr]

        if isinstance(value, Mapping):
            items = sorted(value.items(), key=lambda item: repr(item[0]))
            return [*items, *_subclass_attributes(value)]
        if isinstance(value, list | tuple):
            return [*value, *_subclass_attributes(value)]
        if isinstance(value, set | frozenset):
            return sorted(repr(item) for item in value)

        if isinstance(value, torch.nn.UninitializedParameter | torch.nn.UninitializedBuffer):
            return []
        if isinstance(value, torch.Tensor):
            flat = value.detach().cpu().to_dense().reshape(-1).contiguous()
            return [value.dtype, tuple(value.shape), read_only(flat).view(torch.uint8).numpy()]

        # Code comes before arrays, because a class such as `np.ndarray` has `__array__` too.
        if isinstance(value, type | FunctionType | ModuleType | CodeType):
            return self.code_parts(value)

        if isinstance(value, np.ndarray):
            items_or_hash = value.tolist() if value.dtype.hasobject else self.array_hash(value)
            return [value.dtype, value.shape, items_or_hash]
        if hasattr(value, "__array__"):
            column_names = [str(column) for column in getattr(value, "columns", ())]
            return [column_names, np.asarray(value)]

        if isinstance(value, partial):
            return [value.func, value.args, value.keywords]
        if isinstance(value, types.MethodType):
            return [value.__func__, value.__self__]
        return self.instance_parts(value)

    def array_hash(self, array: np.ndarray) -> str:
        if id(array) not in self.array_hashes:
            self.array_hashes[id(array)] = (array, _hash_bytes_of(array))
        _, digest = self.array_hashes[id(array)]
        return digest

    def code_parts(self, code: type | FunctionType | ModuleType | CodeType) -> list[Any]:
        """Identify installed code by its name, and the user's by its bytecode and what it uses."""
        if isinstance(code, ModuleType):
            return [code.__name__]
        if isinstance(code, CodeType):
            return [code.co_code, code.co_names, code.co_consts]
        if is_installed(code):
            return [package_of(code), code.__qualname__]
        if isinstance(code, type):
            return [code.__name__, code.__bases__, _methods_and_public_members(code)]

        used = values_read_by(code)
        if not self.follow_mutable:
            used = [value for value in used if isinstance(value, CONSTANTS)]
        return [code.__code__, code.__defaults__, code.__kwdefaults__, used]

    def instance_parts(self, value: object) -> list[Any]:
        """Identify any other object by its class and its state."""
        cls = type(value)
        is_namespace = isinstance(value, types.SimpleNamespace) or cls.__name__ == "Namespace"
        if not is_namespace and package_of(cls) in sys.stdlib_module_names:
            return [cls, getattr(value, "__name__", None), *self.hidden_parts(value)]

        attributes = getattr(value, "__dict__", None)
        if native_base(cls) is not object:
            return [cls, attributes, *self.hidden_parts(value)]
        return [cls, attributes, *slot_values(value).items()]

    def hidden_parts(self, value: object) -> list[Any]:
        """Return the state of an object that its attributes do not show."""
        cls = type(value)
        if not self.follow_hidden or package_of(cls) in VALUELESS_MODULES or _is_unseeded(value):
            return []

        if isinstance(value, types.BuiltinMethodType | types.MethodWrapperType):
            is_bound = not isinstance(value.__self__, ModuleType | type | None)
            return [value.__self__] if is_bound and self.follow_mutable else []
        if isinstance(value, property):
            return [value.fget]
        if isinstance(value, cached_property):
            return [value.func]

        wrapped = getattr(value, "__wrapped__", None)
        if wrapped:
            return [] if is_installed(wrapped) else [wrapped]
        # A marker, a slot and a method written in C have no state.
        if cls is object or hasattr(cls, "__get__"):
            return []
        return self.pickled_parts(value)

    def pickled_parts(self, value: object) -> list[Any]:
        """Return the state of an object as `pickle` finds it."""
        cls = type(value)
        reducer = copyreg.dispatch_table.get(cls)
        try:
            reduced = value.__reduce_ex__(PICKLE_PROTOCOL) if reducer is None else reducer(value)
        except (TypeError, NotImplementedError, RuntimeError, pickle.PicklingError) as error:
            # Datasets and callbacks may hold handles of files or services. Those are not settings.
            if not self.follow_mutable or any(_is_dataset(obj) for obj in self.ancestors.values()):
                return []
            raise TypeError(
                f"a {cls.__module__}.{cls.__qualname__} cannot be pickled, and so not hashed"
            ) from error

        if isinstance(reduced, str):  # The object is a global, which pickle knows by its name.
            is_hashed_already = reduced in getattr(value, "__dict__", {}).values()
            return [] if is_hashed_already else [reduced]
        state = reduced[1:]  # The first item is only the function that rebuilds the object.
        return [list(part) if isinstance(part, Iterator) else part for part in state]


def _hash_bytes_of(array: np.ndarray) -> str:
    rows = np.atleast_1d(array)
    bytes_per_row = max(1, rows[:1].nbytes)
    rows_per_chunk = max(1, CHUNK_BYTES // bytes_per_row)

    digest = hashlib.blake2b()
    for start in range(0, len(rows), rows_per_chunk):
        digest.update(rows[start : start + rows_per_chunk].tobytes())
    return digest.hexdigest()


def _subclass_attributes(container: object) -> list[Any]:
    """Return what a user's subclass of a container holds beside its items."""
    if is_installed(type(container)):
        return []
    return [*getattr(container, "__dict__", {}).items(), *slot_values(container).items()]


def _methods_and_public_members(cls: type) -> dict[str, object]:
    members = {}
    for name, member in vars(cls).items():
        member = getattr(member, "__func__", member)  # This unwraps a static or class method.
        if isinstance(member, FunctionType) or not name.startswith("_"):
            members[name] = member
    return members


def _is_unseeded(value: object) -> bool:
    """Tell whether a value is an unseeded random generator, or a global one that a fit seeds.

    The state of either may differ each time that a script is run, so it is not hashed.
    """
    if isinstance(value, np.random.Generator):
        entropy = getattr(value.bit_generator.seed_seq, "entropy", None)
        # Without a seed, NumPy draws 128 bits of entropy.
        return isinstance(entropy, int) and entropy >= 2**64

    global_generators = (
        random.random.__self__,  # type: ignore[attr-defined]
        np.random.rand.__self__,  # type: ignore[attr-defined]
        torch.default_generator,
    )
    return any(value is generator for generator in global_generators)


def _is_dataset(value: object) -> bool:
    # Keras's class is recognised by its name, because this module must not import Keras.
    is_keras = any(cls.__name__ == "PyDataset" for cls in type(value).__mro__)
    return is_keras or isinstance(value, torch.utils.data.Dataset | torch.utils.data.DataLoader)
