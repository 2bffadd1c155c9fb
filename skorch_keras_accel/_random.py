"""Scoped seeding of the global random generators."""

import random
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from contextvars import ContextVar
from enum import IntEnum
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from ._compat.python import own_python_random

CPU = torch.device("cpu")
_TURN = threading.RLock()


class Stream(IntEnum):
    """What a net draws random numbers for. The values fix seeded results: never change them."""

    WEIGHTS = 0
    SPLIT = 1
    EPOCH = 2
    RANK = 3


def draw_seed(random_state: Any) -> int:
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
    python, numpy, pytorch = np.random.SeedSequence(key).generate_state(3).tolist()
    random.seed(python)
    np.random.seed(numpy)
    torch.default_generator.manual_seed(pytorch)
    if device.type != "cpu":
        set_torch_state(torch.Generator(device).manual_seed(pytorch).get_state(), device)


def own_turn() -> AbstractContextManager[Any]:
    """Keep the fits of a pool's threads apart, since they all seed the same generators.

    The main thread takes no turn, so that a callback in its fit can wait for such a pool.
    """
    return nullcontext() if threading.current_thread() is threading.main_thread() else _TURN


def without_draw(loader: Any, in_group: bool) -> Any:
    """Keep a loader that predicts from disturbing a fit in other threads or processes.

    A `DataLoader` draws a seed for its workers even if it has none.
    """
    plain = type(loader) is DataLoader and loader.generator is None and not loader.num_workers
    in_pool = not _scopes.get() and threading.current_thread() is not threading.main_thread()
    if plain and (in_pool or in_group):
        loader.generator = torch.Generator()
    return loader


def torch_state(device: torch.device) -> torch.Tensor:
    """Return the position of the generator that torch's operators use on a device."""
    if device.type == "cpu":
        return torch.default_generator.get_state()
    return torch.get_device_module(device).get_rng_state(device)


def set_torch_state(state: torch.Tensor, device: torch.device) -> None:
    if device.type == "cpu":
        torch.default_generator.set_state(state)
    else:
        torch.get_device_module(device).set_rng_state(state, device)


class _Saved:
    """Where the global generators stood."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.save()

    def save(self) -> None:
        self.python = random.getstate()
        self.numpy: Any = np.random.get_state(legacy=False)
        if self.numpy["bit_generator"] == "MT19937":  # Which takes a list back 15 times as fast.
            self.numpy["state"]["key"] = self.numpy["state"]["key"].tolist()
        self.torch = {each: torch_state(each) for each in {CPU, self.device}}

    def restore(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)
        for device, state in self.torch.items():
            set_torch_state(state, device)


#: What each of the seeded blocks around the running code will put back.
_scopes: ContextVar[tuple[_Saved, ...]] = ContextVar("scopes", default=())


@contextmanager
def seeded(*key: int, device: torch.device = CPU) -> Iterator[None]:
    """Run a block on seeded generators, then put the caller's back."""
    outside, saved = _scopes.get(), _Saved(device)
    try:
        _scopes.set((*outside, saved))
        with own_python_random():
            seed_all(*key, device=device)
            yield
    finally:
        _scopes.set(outside)
        saved.restore()


class OwnStream:
    """Random numbers for one process alone, beside those that all processes must draw alike."""

    def __init__(self, *key: int, device: torch.device) -> None:
        with seeded(*key, device=device):
            self.saved = _Saved(device)

    @contextmanager
    def active(self) -> Iterator[None]:
        shared = _Saved(self.saved.device)
        self.saved.restore()
        try:
            yield
        finally:
            self.saved.save()
            shared.restore()


def forget_scopes() -> None:
    """In a new task: the blocks around it are not its own to step out of."""
    _scopes.set(())


@contextmanager
def suspended() -> Iterator[None]:
    """Step out of the seeded blocks, so that other fits draw as if those had ended."""
    with ExitStack() as stack:
        for outer in reversed(_scopes.get()):
            stack.callback(_Saved(outer.device).restore)
            stack.callback(outer.save)
            outer.restore()
        yield
