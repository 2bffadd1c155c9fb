"""Lets nets that compute the same thing share their recorded steps."""

import functools
import hashlib
import inspect
from collections.abc import Callable, Hashable, Iterable
from types import CodeType, FunctionType, MethodType, ModuleType
from typing import Any

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._keras.reach import PLAIN_CONTAINERS, home, is_atom, is_library, walk
from .graph import Program, Replay
from .watch import SET_UP_METHODS

#: Architectures whose programs are kept.
MOST_SHELVES = 32
#: A program with more constant data than this would keep much of its model alive.
MOST_CONSTANT_BYTES = 2**22
#: Attributes of a model that its code may read, but that the walk does not enter.
UNSEEN = {"optimizer", "history"}
#: Drawn anew for each model. A recorded step draws from a generator's state, never from these.
SEEDS = {"seed", "_init_seed", "_initial_seed"}


class Shelf:
    """The programs of all nets whose Python state is the same, but for the values in tensors."""

    def __init__(self, roots: Iterable[Any]) -> None:
        self.tensors: list[torch.Tensor] = []
        description = _describe(roots, self.tensors)
        self.programs = {} if description is None else _programs(description)

    def take(self, key: Hashable) -> Replay | None:
        """Return a program that another net has left, bound to this net's tensors."""
        if (found := self.programs.get((key, library_settings()))) is None:
            return None
        program, positions = found
        return Replay(program, [self.tensors[position] for position in positions])

    def put(self, key: Hashable, replay: Replay) -> None:
        known = {id(tensor): position for position, tensor in enumerate(self.tensors)}
        positions = [known.get(id(tensor), -1) for tensor in replay.variables]
        size = sum(constant.nbytes for constant in replay.program.constants)
        if -1 not in positions and size <= MOST_CONSTANT_BYTES:
            self.programs[key, library_settings()] = replay.program, positions


@functools.lru_cache(MOST_SHELVES)
def _programs(description: Hashable) -> dict[Hashable, tuple[Program, list[int]]]:
    return {}


def library_settings() -> Hashable:
    """Return the global settings that decide which operators a step runs."""
    cuda = torch.backends.cuda
    return (
        *keras_compat.global_settings(),
        *(torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()),
        *(torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        *(cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


def _describe(roots: Iterable[Any], tensors: list[torch.Tensor]) -> Hashable | None:
    """Describe all that the roots reach, without holding on to it, and collect its tensors."""
    numbers: dict[int, int] = {}

    def name(value: Any) -> Any:
        if is_atom(value):
            return type(value), repr(value)
        if isinstance(value, type) and is_library(value):
            return value
        return numbers.setdefault(id(value), len(numbers))

    description: list[Hashable] = []
    for _, obj, view, items in walk(roots, skipped_methods=SET_UP_METHODS, wiring=True):
        kind = _kind(obj, name)
        if kind is None or view is None or not all(map(_is_plain, items)):
            return None
        if isinstance(obj, torch.Tensor):
            tensors.append(obj)
        seeded = isinstance(obj, keras.Initializer | keras.random.SeedGenerator) and is_library(obj)
        held = [(k, v is None if seeded and k in SEEDS else name(v)) for k, v in items.items()]
        description.append((name(obj), name(type(obj)), kind, *held))
    return tuple(description)


def _kind(obj: Any, name: Callable[[Any], Hashable]) -> Hashable | None:
    """Return what tells objects with equal contents apart; None if that cannot be known."""
    if type(obj) in PLAIN_CONTAINERS:
        return ()
    if isinstance(obj, torch.Tensor):
        return obj.shape, obj.stride(), obj.dtype, obj.device, obj.requires_grad
    if isinstance(obj, keras.KerasTensor):
        return obj.shape, obj.dtype
    if isinstance(obj, np.ndarray):
        if type(obj) is not np.ndarray or obj.dtype.hasobject:
            return None
        return obj.shape, obj.strides, obj.dtype, hashlib.sha256(obj.tobytes()).digest()
    if isinstance(obj, FunctionType):
        if is_library(obj):
            return obj.__code__, home(obj), repr((obj.__defaults__, obj.__kwdefaults__))
        return None if _mentions_unseen(obj.__code__) else (obj.__code__, obj.__name__)
    if isinstance(obj, type):
        return obj.__qualname__, *map(name, obj.__bases__)
    if isinstance(obj, ModuleType):
        return obj.__name__
    if isinstance(obj, np.ufunc) or type(obj) is object:
        return obj
    if inspect.isroutine(obj) and not isinstance(obj, MethodType):
        return home(obj), getattr(obj, "__qualname__", None)
    return (getattr(type(obj), "call", None) if is_library(obj) else None,)


def _mentions_unseen(code: CodeType) -> bool:
    inner = (each for each in code.co_consts if isinstance(each, CodeType))
    names = (*code.co_names, *(each for each in code.co_consts if isinstance(each, str)))
    return not UNSEEN.isdisjoint(names) or any(map(_mentions_unseen, inner))


def _is_plain(key: Any) -> bool:
    return all(map(_is_plain, key)) if type(key) is tuple else is_atom(key)
