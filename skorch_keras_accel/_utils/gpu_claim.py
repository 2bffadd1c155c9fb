"""`GpuClaim`: spreads processes that know nothing of each other over a machine's GPUs."""

import hashlib
import itertools
import os
import socket
import tempfile
from collections.abc import Iterable
from pathlib import Path

import psutil
from filelock import FileLock, Timeout


class GpuClaim:
    """One process's claim to a GPU, among the processes of a pool on this machine.

    A process locks the first free file of a numbered row, and these slots stand for the GPUs in
    turn. The system releases the lock when the process ends, even if it is killed, so the process
    that replaces it gets the same GPU.

    Only processes with the same `CUDA_VISIBLE_DEVICES` share a row. One that was given a list of
    its own, as by dask-cuda, is alone in its row and so gets the first GPU of that list.
    """

    def __init__(self, pool: str, n_gpus: int) -> None:
        self._n_gpus = n_gpus
        self._folder = _folder_of(pool)
        self._take_first_free(itertools.count())

    @property
    def index(self) -> int:
        """The index of the GPU, among those that this process sees."""
        return self._slot % self._n_gpus

    def rebalance(self) -> None:
        """Change to a GPU that fewer processes use, if others have ended since the claim."""
        old_lock = self._lock
        earlier_rounds = range(self._slot - self.index)
        # A process leaves some memory on each GPU that it has used, so it prefers to stay.
        on_same_gpu = earlier_rounds[self.index :: self._n_gpus]
        self._take_first_free([*on_same_gpu, *earlier_rounds])
        if self._lock is not old_lock:
            old_lock.release()

    def _take_first_free(self, slots: Iterable[int]) -> None:
        for slot in slots:
            lock = FileLock(self._folder / f"{slot}.lock", thread_local=False)
            try:
                lock.acquire(blocking=False)
            except Timeout:
                continue
            self._slot = slot
            self._lock = lock
            return


def _folder_of(pool: str) -> Path:
    """Return where the locks of a pool are. Machines and users may share a temporary directory."""
    # AMD's variables, such as HIP_VISIBLE_DEVICES, end like CUDA's.
    visible = sorted(item for item in os.environ.items() if item[0].endswith("_VISIBLE_DEVICES"))
    key = (socket.gethostname(), psutil.Process().username(), pool, visible)
    digest = hashlib.sha256(repr(key).encode()).hexdigest()
    return Path(tempfile.gettempdir(), f"skorch-gpus-{digest[:16]}")
