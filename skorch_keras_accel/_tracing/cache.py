"""Recorded steps are cached by architecture, so that clones of a net share them.

An architecture is a description of all the objects that the guards have found, without the values
of tensors.
"""

import functools
import hashlib
import inspect
from collections.abc import Hashable, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
import torch

from .._compat.keras import SEED_ATTRIBUTES
from .._keras.object_graph import PLAIN_CONTAINERS, Node, home, is_atom, is_library
from .graph import Program, Replay
from .guards import Guards

#: How many architectures the cache keeps.
MOST_ARCHITECTURES = 32
#: Programs with more constant data are not cached: they would keep much of their model alive.
MOST_CONSTANT_BYTES = 2**22
#: The classes of Keras's objects that hold a seed. Seeds differ between clones but do not matter,
#: because a step draws from a generator's state.
SEEDED_CLASSES = (keras.Initializer, keras.random.SeedGenerator)
#: Equal values of one of these types are the same to any code. That is not so of 0.0 and -0.0.
_EXACT_ATOMS = {type(None), bool, int, str}


class _Entry(NamedTuple):
    """A cached program. `positions` locates its variables among the model's tensors."""

    program: Program
    positions: list[int]
    signature: bytes


class ProgramCache:
    """One net's view of the cache, shared by all nets that differ only in the values of tensors.

    Attributes
    ----------
    positions
        The position of each tensor that the model reaches, by the tensor's id.
    """

    def __init__(self, guards: Guards) -> None:
        self._tensors = guards.tensors
        self.positions = {id(tensor): position for position, tensor in enumerate(self._tensors)}

        # A sparse tensor cannot be described, so a model with one shares no programs.
        self._entries: dict[Hashable, _Entry] = {}
        if all(tensor.layout is torch.strided for tensor in self._tensors):
            architecture = _Describer().describe(guards.nodes)
            self._entries = _programs((architecture, guards.settings))

    def get(self, key: Hashable, signature: bytes | None = None) -> Replay | None:
        """Return another net's program, bound to this net's tensors, or None if there is none.

        If a signature is given, the program must come from a recording with that signature.
        """
        entry = self._entries.get(key)
        if entry is None:
            return None
        if signature is not None and signature != entry.signature:
            return None
        variables = [self._tensors[position] for position in entry.positions]
        return Replay(entry.program, variables)

    def put(self, key: Hashable, replay: Replay, signature: bytes) -> None:
        """Offer a program to other nets, unless its constants are too large to keep."""
        constant_bytes = sum(constant.nbytes for constant in replay.program.constants)
        if constant_bytes <= MOST_CONSTANT_BYTES:
            positions = [self.positions[id(variable)] for variable in replay.variables]
            self._entries[key] = _Entry(replay.program, positions, signature)


def clear() -> None:
    """Forget all programs, so that the next net records its step itself."""
    _programs.cache_clear()


@functools.lru_cache(MOST_ARCHITECTURES)
def _programs(architecture: Hashable) -> dict[Hashable, _Entry]:
    """Return the shared table of programs for one architecture, which starts empty."""
    return {}


class _Describer:
    """Makes a hashable description of the objects that a walk has found.

    Objects appear in the description as serial numbers, so that it does not keep the model alive.
    """

    def __init__(self) -> None:
        self._serial_numbers: dict[int, int] = {}

    def describe(self, nodes: Iterable[Node]) -> Hashable:
        reference = self._reference
        description: list[tuple[object, ...]] = []
        for node in nodes:
            obj = node.obj
            if type(obj) in PLAIN_CONTAINERS and not node.contents:  # Most objects are like this.
                description.append((self._serial_number(obj), type(obj)))
                continue
            entry = [reference(obj), reference(type(obj)), self._details(obj)]

            has_seed = isinstance(obj, SEEDED_CLASSES) and is_library(obj)
            for name, value in node.contents:
                if has_seed and name in SEED_ATTRIBUTES:
                    entry.append((name, value is None))
                elif type(name) is str:
                    entry.append((name, reference(value)))
                else:
                    entry.append((reference(name), reference(value)))
            description.append(tuple(entry))
        return tuple(description)

    def _reference(self, value: Any) -> Hashable:
        """Return what stands for a value wherever the description mentions it."""
        cls: Any = type(value)
        if cls in _EXACT_ATOMS:
            return cls, value
        if cls in PLAIN_CONTAINERS:
            return self._serial_number(value)

        if is_atom(value):
            return value.__class__, repr(value)
        if isinstance(value, type) and is_library(value):
            return value
        return self._serial_number(value)

    def _serial_number(self, obj: object) -> int:
        return self._serial_numbers.setdefault(id(obj), len(self._serial_numbers))

    def _details(self, obj: object) -> Hashable:
        """Return what an object's contents leave out, such as a tensor's shape."""
        if type(obj) in PLAIN_CONTAINERS:
            return ()

        if isinstance(obj, torch.Tensor):
            return obj.shape, obj.stride(), obj.dtype, obj.device, obj.requires_grad
        if isinstance(obj, keras.KerasTensor):
            return obj.shape, obj.dtype
        if isinstance(obj, np.ndarray):
            return obj.shape, obj.strides, obj.dtype, _hash_of_numbers(obj)

        if isinstance(obj, FunctionType):
            if is_library(obj):
                return obj.__code__, home(obj), repr((obj.__defaults__, obj.__kwdefaults__))
            return obj.__code__, obj.__name__
        if isinstance(obj, type):
            return obj.__qualname__, tuple(self._reference(base) for base in obj.__bases__)
        if isinstance(obj, ModuleType):
            return obj.__name__
        if isinstance(obj, np.ufunc) or type(obj) is object:
            return obj
        if inspect.isroutine(obj) and not isinstance(obj, MethodType):
            return home(obj), getattr(obj, "__qualname__", None)

        # The walk does not enter a library's classes, so it would miss a patched `call`.
        return getattr(type(obj), "call", None) if is_library(obj) else None


def _hash_of_numbers(array: np.ndarray) -> bytes | None:
    if array.dtype.hasobject:  # The items of such an array are among its contents.
        return None
    return hashlib.sha256(np.asarray(array).tobytes()).digest()
