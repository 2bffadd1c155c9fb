"""Recorded steps are cached by architecture, so that clones of a net share them."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterable
from types import FunctionType, MethodType, ModuleType
from typing import Any, NamedTuple

import keras
import numpy as np
import torch

from .._keras.object_graph import PLAIN_CONTAINERS, Node, home, is_atom, is_library
from .graph import Program, Replay
from .guards import Guards

#: How many architectures the cache keeps.
MOST_ARCHITECTURES = 32
#: Programs with more constant data are not cached: they would keep much of their model alive.
MOST_CONSTANT_BYTES = 2**22
#: Attributes that differ between clones but do not matter: a step draws from a generator's state.
SEEDS = {"seed", "_init_seed", "_initial_seed"}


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
        description = _describe(guards.nodes)
        self._entries = {} if description is None else _programs((description, guards.settings))

    def get(self, key: Hashable, signature: bytes | None = None) -> Replay | None:
        """Return another net's program, bound to this net's tensors.

        If a signature is given, the program must have been made from a recording that had it too.
        """
        entry = self._entries.get(key)
        if entry is None or signature not in (None, entry.signature):
            return None
        return Replay(entry.program, [self._tensors[position] for position in entry.positions])

    def put(self, key: Hashable, replay: Replay, signature: bytes) -> None:
        """Offer a program to other nets, unless its constants are too large to keep."""
        if sum(constant.nbytes for constant in replay.program.constants) <= MOST_CONSTANT_BYTES:
            positions = [self.positions[id(tensor)] for tensor in replay.variables]
            self._entries[key] = _Entry(replay.program, positions, signature)


@functools.lru_cache(MOST_ARCHITECTURES)
def _programs(description: Hashable) -> dict[Hashable, _Entry]:
    """Return the shared table of programs for one architecture, which starts empty."""
    return {}


def _describe(nodes: Iterable[Node]) -> Hashable | None:
    """Return a hashable description of a graph of objects, or None if that cannot be done.

    Objects appear in it as serial numbers, so the description does not keep the model alive.
    """
    numbers: dict[int, int] = {}

    def name(value: Any) -> Hashable:
        if is_atom(value):
            return value.__class__, repr(value)
        if isinstance(value, type) and is_library(value):
            return value
        return numbers.setdefault(id(value), len(numbers))

    description: list[Hashable] = []
    for _, obj, contents in nodes:
        if (kind := _kind(obj, name)) is None:
            return None
        seeded = isinstance(obj, keras.Initializer | keras.random.SeedGenerator) and is_library(obj)
        held = [
            (key if type(key) is str else name(key), name(value))
            if not (seeded and key in SEEDS)
            else (key, value is None)
            for key, value in contents
        ]
        description.append((name(obj), name(type(obj)), kind, *held))
    return tuple(description)


def _kind(obj: object, name: Callable[[object], Hashable]) -> Hashable | None:
    """Return what an object's contents leave out, such as a tensor's shape; None if unknown."""
    if type(obj) in PLAIN_CONTAINERS:
        return ()
    if isinstance(obj, torch.Tensor):
        if obj.layout is not torch.strided:
            return None
        return obj.shape, obj.stride(), obj.dtype, obj.device, obj.requires_grad
    if isinstance(obj, keras.KerasTensor):
        return obj.shape, obj.dtype
    if isinstance(obj, np.ndarray):
        values = None if obj.dtype.hasobject else hashlib.sha256(np.asarray(obj).tobytes()).digest()
        return obj.shape, obj.strides, obj.dtype, values
    if isinstance(obj, FunctionType):
        if is_library(obj):
            return obj.__code__, home(obj), repr((obj.__defaults__, obj.__kwdefaults__))
        return obj.__code__, obj.__name__
    if isinstance(obj, type):
        return obj.__qualname__, *map(name, obj.__bases__)
    if isinstance(obj, ModuleType):
        return obj.__name__
    if isinstance(obj, np.ufunc) or type(obj) is object:
        return obj
    if inspect.isroutine(obj) and not isinstance(obj, MethodType):
        return home(obj), getattr(obj, "__qualname__", None)
    return (getattr(type(obj), "call", None) if is_library(obj) else None,)
