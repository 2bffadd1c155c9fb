"""Sums gradients through shared memory, if all processes compute on the CPUs of one machine.

An all-reduce would send them through sockets, and that takes the same cores as the step does.
"""

import math
import mmap
import os
import shutil
import tempfile
from contextlib import ExitStack

import torch

from .._utils.types import Tensors
from .buckets import gradient_kind
from .group import Group

#: A folder whose files are in memory. Only Linux has it.
FOLDER = "/dev/shm"
#: Each process reads the gradients of all. With many processes, an all-reduce moves less data.
MOST_PROCESSES = 4
#: The most memory that a fit may take for this. An all-reduce needs much less.
MOST_BYTES = 2**29
#: The share of the folder's free space that a fit may take. A loader's workers need the rest.
MOST_SPACE = 1 / 4
#: Each gradient starts at a multiple of this many bytes, which suits any dtype.
ALIGNMENT = 64
#: A subclass of these may keep its values in a form of its own.
PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)


class SharedSum:
    """Does what `BucketedSum` does, for any number of steps, in memory that all processes map.

    The memory holds two tables, each with a row of gradients for every process. A process writes
    its row, sends the step's signal, and adds up all rows. So it waits for nothing but that signal.

    The sums use the tables in turn, because a slow process may still be reading the last one. It
    has finished with the one before, or it would not have sent the last signal.

    Attributes
    ----------
    local_kinds
        The kind of gradient that each parameter had in this process when it was sent, by its id.
    """

    def __init__(self, params: Tensors, group: Group, memory: torch.Tensor) -> None:
        self.params = params
        self.rank = group.rank
        self.local_kinds: dict[int, int] = {}
        self._is_sent = False

        first_half, second_half = memory.view(2, group.size, -1)
        self._table = _as_gradients(first_half, params)
        self._last_table = _as_gradients(second_half, params)

    def mark_ready(self, param: torch.Tensor) -> None:
        """Do nothing, since no time is saved by writing a gradient before the step has ended."""

    def send_rest(self) -> None:
        """Write this process's gradients, with zeros for a parameter that has none."""
        for param, gradients in zip(self.params, self._table, strict=True):
            self.local_kinds[id(param)] = gradient_kind(param.grad)
            if param.grad is None:
                gradients[self.rank].zero_()
            else:
                gradients[self.rank].copy_(param.grad.detach().to_dense())
        self._is_sent = True

    def wait(self) -> None:
        """Give each parameter its sum, dense even if it had none.

        The waiting is done by the signal that must come before, so this only adds up the rows.
        """
        if not self._is_sent:
            return
        # All processes add in the same order, so they get the same bits.
        for param, (first, second, *others) in zip(self.params, self._table, strict=True):
            param.grad = None  # The sum can then take the memory of the local gradient.
            total = torch.add(first, second, out=torch.empty_like(param))
            for other in others:
                total.add_(other)
            param.grad = total

        self._is_sent = False
        self._table, self._last_table = self._last_table, self._table


def shared_sum(params: Tensors, group: Group, *, is_allowed: bool) -> SharedSum | None:
    """Return a `SharedSum` in all processes, or None in all if any cannot have one."""
    n_bytes = 2 * group.size * sum(map(_padded_bytes, params))
    are_plain = all(type(param) in PLAIN_TYPES and param.is_cpu for param in params)
    is_small = 0 < n_bytes <= MOST_BYTES and 1 < group.size <= MOST_PROCESSES
    is_wanted = is_allowed and are_plain and is_small

    # The file is deleted once all have mapped it, so a process that is killed later leaves nothing.
    with ExitStack() as cleanup:
        name = _create(n_bytes, cleanup) if is_wanted and group.rank == 0 else None
        name = group.from_first("the shared memory", name)
        memory = _map(name, n_bytes) if is_wanted and name is not None else None
        signals = group.signal("mapping the shared memory", memory is not None)

    if memory is None or not all(has_mapped for (has_mapped,) in signals):
        return None
    return SharedSum(params, group, memory)


def _create(n_bytes: int, cleanup: ExitStack) -> str | None:
    """Make a file in memory that `cleanup` deletes. Return its name, or None without room."""
    try:
        if n_bytes > MOST_SPACE * shutil.disk_usage(FOLDER).free:
            return None
        descriptor, path = tempfile.mkstemp(prefix="skorch-gradients-", dir=FOLDER)
        cleanup.callback(os.unlink, path)
        cleanup.callback(os.close, descriptor)
        # Without this, a folder that fills up later would kill the process that next writes.
        os.posix_fallocate(descriptor, 0, n_bytes)
    except OSError:
        return None
    return os.path.basename(path)


def _map(name: str, n_bytes: int) -> torch.Tensor | None:
    """Return the bytes of the first process's file, or None if that is on another machine."""
    try:
        with open(os.path.join(FOLDER, name), "r+b") as file:
            return torch.frombuffer(mmap.mmap(file.fileno(), n_bytes), dtype=torch.uint8)
    except OSError:
        return None


def _as_gradients(table: torch.Tensor, params: Tensors) -> list[Tensors]:
    """Cut a table of bytes into views: for each parameter, its gradient in each process."""
    gradients = []
    columns_of_params = table.split([_padded_bytes(param) for param in params], dim=1)
    for param, columns in zip(params, columns_of_params, strict=True):
        rows = columns[:, : param.nbytes]
        gradients.append([row.view(param.dtype).view(param.shape) for row in rows])
    return gradients


def _padded_bytes(param: torch.Tensor) -> int:
    return math.ceil(param.nbytes / ALIGNMENT) * ALIGNMENT
