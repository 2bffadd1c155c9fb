"""Scoped seeding of the global random generators."""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from enum import IntEnum
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


class Stream(IntEnum):
    """What a net draws random numbers for. The values fix seeded results: never change them."""

    WEIGHTS = 0
    SPLIT = 1
    EPOCH = 2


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
        state = torch.Generator(device).manual_seed(pytorch).get_state()
        torch.get_device_module(device).set_rng_state(state, device)


@contextmanager
def seeded(*key: int, device: torch.device = CPU) -> Iterator[None]:
    """Run a block on seeded generators, then put the caller's back."""
    python, numpy = random.getstate(), np.random.get_state()
    devices = [] if device.type == "cpu" else [device]
    try:
        with torch.random.fork_rng(devices, device_type=device.type):
            seed_all(*key, device=device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)
