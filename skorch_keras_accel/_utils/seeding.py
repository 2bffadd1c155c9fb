"""Scoped seeding of the global random generators.

Python, NumPy and torch each have one generator for all threads. So a thread seeds them only while
it holds a lock, which is called its turn. The state of the generators is saved when the turn passes
to another thread, and restored when the turn comes back.
"""

import random
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from enum import IntEnum
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from .._compat.python import reserve_python_random
from .devices import CPU
from .turn_lock import TurnLock


class Stream(IntEnum):
    """What a net draws random numbers for. The values fix seeded results: never change them."""

    WEIGHTS = 0
    SPLIT = 1
    EPOCH = 2
    RANK = 3
    CYCLE = 4
    CYCLE_OF_RANK = 5
    FIRST_BATCHES = 6


def draw_seed(random_state: object) -> int:
    """Return the seed that `random_state` stands for; None draws from torch's generator."""
    if random_state is None:
        return int(torch.randint(2**31, ()))
    if isinstance(random_state, np.random.RandomState):
        return int(random_state.randint(2**31))
    if isinstance(random_state, int | np.integer) and random_state >= 0:
        return int(random_state)
    raise ValueError(
        "random_state must be None, a non-negative integer or a numpy.random.RandomState, "
        f"got {random_state!r}."
    )


def seed_all(*key: int, device: torch.device = CPU) -> None:
    """Seed Python, NumPy and torch from a key; keys that differ give unrelated streams."""
    _turn.reclaim()
    python_seed, numpy_seed, torch_seed = _seeds(key)

    random.seed(python_seed)
    np.random.seed(numpy_seed)
    torch.default_generator.manual_seed(torch_seed)
    if device.type != "cpu":
        set_torch_state(torch_generator(*key, device=device).get_state(), device)


def torch_generator(*key: int, device: torch.device) -> torch.Generator:
    """Return a new generator in the state that `seed_all` gives to torch's own for a device."""
    _, _, torch_seed = _seeds(key)
    return torch.Generator(device).manual_seed(torch_seed)


@lru_cache(1024)  # The fits of a search often have the same seed.
def _seeds(key: tuple[int, ...]) -> list[int]:
    return np.random.SeedSequence(key).generate_state(3).tolist()


def rng_lock_for_fit() -> AbstractContextManager[None]:
    """Keep nets in other threads from using the global generators, for the length of a fit."""
    return _turn.held(is_fit=True)


def rng_lock() -> AbstractContextManager[None]:
    """Like `rng_lock_for_fit`, for a short job that need not wait for the end of another fit."""
    return _turn.held(is_fit=False)


def share_rng_lock() -> None:
    """Let other threads have a turn. Call this often in a fit, and after any code of the user's."""
    _turn.share()


def with_own_generator(loader: Any, in_group: bool) -> Any:
    """Give a prediction loader its own generator, if other threads or processes may be fitting.

    A `DataLoader` draws a seed for its workers even if it has none. Drawn from the global
    generator, that would shift the random stream of those fits.
    """
    is_plain = type(loader) is DataLoader and loader.generator is None and not loader.num_workers
    is_main_thread = threading.current_thread() is threading.main_thread()
    is_seeded = scope_depth() > 0
    may_disturb_thread = not is_seeded and (not is_main_thread or _turn.is_wanted_by_others())
    if is_plain and (may_disturb_thread or in_group):
        loader.generator = torch.Generator()
    return loader


def torch_state(device: torch.device) -> torch.Tensor:
    """Return the state of the generator that torch's operators use on a device."""
    if device.type == "cpu":
        return torch.default_generator.get_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_torch_state(state: torch.Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class GeneratorStates:
    """A snapshot of the global generators of Python, NumPy and torch, on the CPU and `devices`."""

    def __init__(self, devices: Iterable[torch.device]) -> None:
        self.devices = {CPU, *devices}
        self.thread = threading.get_ident()
        self.save()

    def save(self) -> None:
        """Replace the snapshot with the present state of the generators."""
        self.python = random.getstate()
        self.numpy: Any = np.random.get_state(legacy=False)
        if self.numpy["bit_generator"] == "MT19937":
            # `set_state` reads a list 15 times as fast as an array.
            self.numpy["state"]["key"] = self.numpy["state"]["key"].tolist()
        self.torch = {device: torch_state(device) for device in self.devices}

    def restore(self) -> None:
        """Put the generators in the state of the snapshot."""
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for device, state in self.torch.items():
            set_torch_state(state, device)


#: The states that the open `seeded` blocks will restore, outermost first, for the turn's owner.
_scopes: list[GeneratorStates] = []


def _set_scopes(scopes: list[GeneratorStates]) -> None:
    """Replace the open blocks, and reserve `random` for the thread that has opened them."""
    _scopes[:] = scopes
    reserve_python_random(scopes[-1].thread if scopes else None)


@contextmanager
def seeded(*key: int, device: torch.device = CPU) -> Iterator[None]:
    """Run a block on seeded generators, then restore the state that they had before."""
    with rng_lock():
        saved = GeneratorStates([device])
        try:
            _set_scopes([*_scopes, saved])
            seed_all(*key, device=device)
            yield
        finally:
            try:
                _turn.reclaim()
            finally:
                _set_scopes([scope for scope in _scopes if scope is not saved])
                saved.restore()


class OwnStream:
    """A random stream apart from the fit's main one, such as that of one process's own rows."""

    def __init__(self, *key: int, device: torch.device) -> None:
        with seeded(*key, device=device):
            self.saved = GeneratorStates([device])

    @contextmanager
    def active(self) -> Iterator[None]:
        """Make the global generators draw from this stream inside the block."""
        shared = GeneratorStates(self.saved.devices)
        self.saved.restore()
        try:
            yield
        finally:
            self.saved.save()
            shared.restore()


def scope_depth() -> int:
    """Return how many seeded blocks this thread is in."""
    return len(_scopes) if _turn.reclaim() else 0


@contextmanager
def suspended(depth: int = 0) -> Iterator[None]:
    """Leave all but the outer `depth` seeded blocks for a while.

    Meanwhile, other code draws random numbers as if the inner blocks had ended.
    """
    inner = _scopes[depth:]
    with ExitStack() as stack:
        for scope in reversed(inner):
            # On exit the callbacks run last to first. The scope takes note of what other code has
            # drawn meanwhile, and then the block's own stream goes on.
            stack.callback(GeneratorStates(scope.devices).restore)
            stack.callback(scope.save)
            scope.restore()

        _set_scopes(_scopes[:depth])
        stack.callback(lambda: _set_scopes([*_scopes, *inner]))
        yield


_turn = TurnLock(pause=suspended)
