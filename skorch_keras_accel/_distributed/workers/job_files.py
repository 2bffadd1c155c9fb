"""The files in which the workers of `num_processes` get their job and return its result."""

import itertools
import mmap
import pickle
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import cloudpickle
import numpy as np
import torch

from ..._utils import disk

#: The names of the files. The settings have their own, to be applied before the net is unpickled.
SETTINGS = "settings"
TRAINING = "training"
RESULT = "result"


def dump(value: object, path: Path) -> None:
    """Pickle a value with its large arrays in files of their own, for the workers to share."""
    array_paths = _array_paths(path)

    def store_if_large(buffer: pickle.PickleBuffer) -> bool:
        """Write a large buffer to a file. Return True to keep a small one in the pickle."""
        if buffer.raw().nbytes < disk.LARGE_TENSOR_BYTES:
            return True
        weights = disk.tensor_behind(memoryview(buffer))
        if weights is None:
            next(array_paths).write_bytes(buffer.raw())
        else:
            disk.link_as(weights, next(array_paths))
        return False

    with path.open("wb") as file, _script_pickled_by_value():
        _Pickler(file, protocol=5, buffer_callback=store_if_large).dump(value)


def load(path: Path, *, weights_on_disk: bool = False) -> Any:
    """Undo `dump`. The large arrays are mapped copy-on-write, so processes share their memory.

    A net copies its weights out of those arrays, unless they are to stay on disk.
    """
    buffers: list[Any] = []
    for array_path in _array_paths(path):
        if not array_path.exists():
            break
        if weights_on_disk:
            buffers.append(disk.mapped(array_path, torch.uint8, shape=[-1]).numpy())
            continue
        with array_path.open("rb") as file:
            buffers.append(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_COPY))

    with path.open("rb") as file:
        return pickle.load(file, buffers=buffers)


class _Pickler(cloudpickle.Pickler):
    def reducer_override(self, obj: object) -> Any:
        if isinstance(obj, np.memmap):  # Pickling a memmap would read all of it into memory.
            return np.asarray, (obj.view(np.ndarray),)
        return super().reducer_override(obj)


def _array_paths(pickle_path: Path) -> Iterator[Path]:
    for number in itertools.count():
        yield pickle_path.with_suffix(f".{number}")


@contextmanager
def _script_pickled_by_value() -> Iterator[None]:
    """Have cloudpickle send the script's code, also from a child of `multiprocessing`.

    There the script is named `__mp_main__`, which cloudpickle takes for an importable module.
    """
    script = sys.modules["__main__"]
    if script.__name__ != "__mp_main__":
        yield
        return

    cloudpickle.register_pickle_by_value(script)
    try:
        yield
    finally:
        cloudpickle.unregister_pickle_by_value(script)
