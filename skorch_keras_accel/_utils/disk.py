"""Tensors that are mapped from temporary files, so that a model need not fit into memory.

Such a tensor is an ordinary CPU tensor. The system reads its pages when they are used, and may drop
them again. A file never changes: it is mapped copy-on-write, so a write to the tensor goes to the
memory of the process. Any number of tensors and processes can therefore share one file.

Each tensor has a hard link of its own to its file, which goes when the tensor does.
"""

import errno
import os
import shutil
import uuid
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO, Self

import numpy as np
import torch

from .._compat.libc import drop_pages
from .disk_folder import own_folder

#: The weights of a sharded model go to disk if the large ones have more bytes than this in all.
LARGE_MODEL_BYTES = 2**26
#: A smaller tensor always stays in memory.
LARGE_TENSOR_BYTES = 2**20

#: The attribute of a mapped storage that has the path of its link.
LINK = "link_to_file"


class NoRoomError(OSError):
    """The weights of a large model cannot be written to disk."""

    @classmethod
    def because(cls, reason: str | None, code: int | None = errno.ENOSPC) -> Self:
        return cls(
            code,
            f"The weights of a large model cannot be written to {own_folder().parent}: {reason}. "
            "Make room there, or start Python with TMPDIR set to a folder on another disk.",
        )


def is_large(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is dense, and large enough to be worth a file."""
    return tensor.layout is torch.strided and tensor.nbytes >= LARGE_TENSOR_BYTES


def is_large_model(tensors: Iterable[torch.Tensor]) -> bool:
    """Tell whether some weights are so large in all that they belong on disk."""
    return sum(tensor.nbytes for tensor in tensors if is_large(tensor)) > LARGE_MODEL_BYTES


def is_on_disk(value: object) -> bool:
    """Tell whether a value is a tensor from this module, or a view of one."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, torch.Tensor)
    return is_large(value) and hasattr(value.untyped_storage(), LINK)


def _is_whole_file(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is on disk, and has all bytes of its file in their order."""
    if not is_on_disk(tensor):
        return False
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()


def tensor_behind(array: object) -> torch.Tensor | None:
    """Return the tensor on disk of which an array or a buffer is a view of all bytes, if any."""
    owner = array
    while isinstance(owner, np.ndarray | memoryview):
        owner = owner.base if isinstance(owner, np.ndarray) else owner.obj
    if isinstance(owner, torch.Tensor) and _is_whole_file(owner):
        return owner if owner.nbytes == getattr(array, "nbytes", None) else None
    return None


# Copying


def store(tensor: torch.Tensor) -> torch.Tensor:
    """Return a copy on disk. It shares the file of a tensor that still equals its file."""
    if _is_whole_file(tensor):
        with suppress(OSError):  # The system may have cleaned up its temporary files.
            twin = mapped(path_of(tensor), tensor.dtype, tensor.shape)
            if _are_identical(tensor, twin):
                _release_pages(tensor)
                _release_pages(twin)
                return twin

    raw = as_bytes(tensor.cpu())
    with _new_file() as path:
        if raw.any():
            path.write_bytes(raw.numpy().data)
        else:
            _write_zeros(path, raw.nbytes)
    return _map_own(path, tensor.dtype, tensor.shape)


def zeros_like(tensor: torch.Tensor) -> torch.Tensor:
    """Return zeros in a sparse file, which takes neither memory nor room on disk."""
    with _new_file() as path:
        _write_zeros(path, tensor.nbytes)
    return _map_own(path, tensor.dtype, tensor.shape)


def copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached copy: on disk if the tensor is there, and else on the tensor's device."""
    return store(tensor) if is_on_disk(tensor) else tensor.detach().clone()


def cpu_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached copy: on disk if the tensor is there, and else in RAM."""
    return store(tensor) if is_on_disk(tensor) else tensor.detach().to("cpu", copy=True)


def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """Give a tensor other values. One on disk gets another file, where `copy_` would fill RAM."""
    if is_on_disk(target):
        target.data = store(value.detach().to(target.dtype))
    else:
        target.detach().copy_(value)


def as_bytes(tensor: torch.Tensor) -> torch.Tensor:
    """Return a tensor's values as a flat tensor of bytes. It is a view if that is possible."""
    return tensor.detach().contiguous().reshape(-1).view(torch.uint8)


def _are_identical(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Compare bit by bit, so that NaN equals NaN. Wide integers are the quickest to compare."""
    dtype = torch.int64 if tensor.nbytes % 8 == 0 else torch.uint8
    return torch.equal(as_bytes(tensor).view(dtype), as_bytes(other).view(dtype))


def _release_pages(tensor: torch.Tensor) -> None:
    """Let go of the pages of a tensor that equals its file. Any other would lose its changes."""
    drop_pages(tensor.data_ptr(), tensor.nbytes)


# Files


def path_of(tensor: torch.Tensor) -> Path:
    """Return the file of a tensor on disk. It has the values that the tensor was created with."""
    return getattr(tensor.untyped_storage(), LINK)


def mapped(path: Path, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Map a file that never changes. The tensor outlives `path`, which may be another process's."""
    link = _new_path()
    _link(path, link)
    return _map_own(link, dtype, shape)


def written_by(write: Callable[[BinaryIO], None]) -> torch.Tensor:
    """Return the bytes that a function writes to an open file, as a tensor on disk."""
    with _new_file() as path, path.open("wb") as file:
        write(file)
    return _map_own(path, torch.uint8, shape=[-1])


def check_room(tensors: Iterable[torch.Tensor]) -> None:
    """Raise unless the disk has room for the large ones among some tensors."""
    needed = sum(tensor.nbytes for tensor in tensors if is_large(tensor))
    free = shutil.disk_usage(own_folder()).free
    if needed > free:
        raise NoRoomError.because(
            f"training them needs {needed / 1e6:.0f} MB, and {free / 1e6:.0f} MB are free"
        )


def link_as(tensor: torch.Tensor, path: Path) -> None:
    """Make `path` a file with a tensor's bytes, for `mapped`. Nothing may write to that file."""
    stored = store(tensor)
    _link(path_of(stored), path)


def _link(existing: Path, new: Path) -> None:
    try:
        os.link(existing, new)
    except OSError:  # The paths are on two file systems, or on one without hard links.
        shutil.copyfile(existing, new)


def _map_own(path: Path, dtype: torch.dtype, shape: Sequence[int]) -> torch.Tensor:
    """Map a file, and delete it when the last view of the tensor has gone."""
    n_bytes = path.stat().st_size
    storage: Any = torch.UntypedStorage.from_file(str(path), shared=False, nbytes=n_bytes)
    setattr(storage, LINK, path)
    weakref.finalize(storage, _remove, path, owner=os.getpid())
    return torch.empty(0, dtype=dtype, device="cpu").set_(storage).view(tuple(shape))


def _remove(path: Path, *, owner: int) -> None:
    if os.getpid() == owner:  # A forked child, such as a data loader's, has only inherited it.
        with suppress(OSError):
            path.unlink()


def _write_zeros(path: Path, n_bytes: int) -> None:
    with path.open("wb") as file:
        file.truncate(n_bytes)


@contextmanager
def _new_file() -> Iterator[Path]:
    """Yield a path to write to. If that fails, no file is left."""
    path = _new_path()
    try:
        yield path
    except BaseException as error:
        path.unlink(missing_ok=True)
        if isinstance(error, OSError):
            raise NoRoomError.because(error.strerror, error.errno) from error
        raise


def _new_path() -> Path:
    return own_folder() / uuid.uuid4().hex
