"""Loads a `.keras` file without ever holding all of it in memory, as Keras would."""

import os
import tempfile
import zipfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import keras

from .._utils.disk_folder import own_folder
from .._utils.files import PathLike
from .new_variables import WatchingVariables

#: A smaller file is not worth unpacking.
LARGE_ARCHIVE_BYTES = 2**24


def load_model(path: PathLike) -> keras.Model:
    """Like `keras.saving.load_model`. From a directory, Keras reads one weight at a time."""
    with ExitStack() as cleanup:
        try:
            if _is_worth_unpacking(path):
                path = cleanup.enter_context(unpacked(path, folder=own_folder()))
                cleanup.enter_context(WatchingVariables())
        except (OSError, zipfile.BadZipFile):
            # Keras needs no room on disk, and has its own errors for a missing or broken file.
            cleanup.close()
        return keras.saving.load_model(path)


@contextmanager
def unpacked(path: PathLike, *, folder: PathLike) -> Iterator[PathLike]:
    """Yield a saved model as a directory. An archive goes into a temporary one inside `folder`."""
    if os.path.isdir(path):
        yield path
        return

    with tempfile.TemporaryDirectory(dir=folder) as directory:
        with open(path, "rb") as file:
            if not zipfile.is_zipfile(file):
                raise ValueError(f"{path} is not a whole .keras file. Save it in that format.")
            zipfile.ZipFile(file).extractall(directory)
        yield directory


def _is_worth_unpacking(path: PathLike) -> bool:
    if not os.fspath(path).endswith(".keras"):
        return False
    with zipfile.ZipFile(path) as archive:
        has_config = "config.json" in archive.namelist()
        n_bytes = sum(member.file_size for member in archive.infolist())

    # Keras does not compress its files. It checks a compressed one before it unpacks that.
    return has_config and LARGE_ARCHIVE_BYTES <= n_bytes <= os.path.getsize(path)
