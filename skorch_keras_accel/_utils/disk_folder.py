"""The folder in which a process keeps the weights of large models."""

import atexit
import os
import shutil
import socket
import tempfile
from functools import cache
from pathlib import Path

import psutil

#: File systems that are themselves in memory, as /tmp is on many machines.
IN_MEMORY = {"tmpfs", "ramfs"}
#: The folder that systems keep on disk for large temporary files.
FOR_LARGE_FILES = "/var/tmp"


def temporary_directory() -> Path:
    """Return the system's temporary directory, or another one if that is not on a disk."""
    candidates = [tempfile.gettempdir(), FOR_LARGE_FILES, os.path.expanduser("~/.cache")]
    for candidate in candidates:
        if os.access(candidate, os.W_OK) and not is_in_memory(Path(candidate)):
            return Path(candidate)
    raise OSError(
        f"The weights of a large model need a folder on disk, but each of {candidates} is in "
        "memory or cannot be written to. Set TMPDIR to such a folder."
    )


def is_in_memory(folder: Path) -> bool:
    """Tell whether a folder is on a file system that is kept in RAM."""
    device = folder.stat().st_dev
    for partition in psutil.disk_partitions(all=True):
        is_mounted = partition.fstype in IN_MEMORY and os.path.exists(partition.mountpoint)
        if is_mounted and os.stat(partition.mountpoint).st_dev == device:
            return True
    return False


def own_folder() -> Path:
    """Return a folder that only this user can read, and that goes when this process ends."""
    folder = _folder_of(os.getpid())
    if not folder.exists():  # The system has cleaned up while the process was idle.
        _folder_of.cache_clear()
        folder = _folder_of(os.getpid())
    return folder


@cache
def _folder_of(pid: int) -> Path:
    remove_abandoned()
    folder = tempfile.mkdtemp(prefix=f"{_prefix()}{pid}-", dir=temporary_directory())
    atexit.register(remove_own)
    return Path(folder)


def remove_own() -> None:
    """Remove this process's folder, if it has one."""
    if _folder_of.cache_info().currsize:
        shutil.rmtree(_folder_of(os.getpid()), ignore_errors=True)


def remove_abandoned() -> None:
    """Remove the folders of this machine's processes that were killed before they could."""
    for folder in temporary_directory().glob(f"{_prefix()}*"):
        pid = folder.name.removeprefix(_prefix()).partition("-")[0]
        if pid.isdecimal() and not _is_running(int(pid)):
            shutil.rmtree(folder, ignore_errors=True)


def _is_running(pid: int) -> bool:
    try:
        return psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


def _prefix() -> str:
    return f"skorch-weights-{socket.gethostname()}+"
