"""The checkpoints in a directory, and which of them a fit may resume.

A file is named `<key>-<epochs>.safetensors`. The key is `<settings>-<start>`, two hashes of the
fit, and `<epochs>` is the number of epochs that the fit planned. If another fit has that name, a
number comes before the suffix. A run is all that one net has written, and is known by its seed.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from .._utils.types import Params
from .files import read_entries

FILE_NAME = re.compile(r"(?P<key>\w+-\w+)-(?P<epochs>\d+)(?:\.\d+)?\.safetensors")

#: Tells whether the `identity` in a checkpoint is that of the present fit.
IsSameFit = Callable[[Params], bool]


class CheckpointFile(NamedTuple):
    """What a checkpoint's name and metadata say. A file without `identity` counts by its name."""

    path: Path
    key: str
    epochs: int
    seed: int
    identity: Params | None
    is_finished: bool

    def belongs_to_fit(self, is_same_fit: IsSameFit) -> bool:
        return self.identity is None or is_same_fit(self.identity)


class Choice(NamedTuple):
    """The checkpoint to resume, if any, and the path to write to."""

    resume_from: Path | None
    write_to: Path


class Runs:
    """Chooses the file that one fit resumes, and the file that it writes."""

    def __init__(self, directory: Path, key: str, epochs: int, seed: int) -> None:
        self.directory = directory
        self.key = key
        self.epochs = epochs
        self.seed = seed

    def choose_seeded(self, is_same_fit: IsSameFit) -> Choice:
        """Choose for a fit with `random_state`.

        The seed is part of the key, so every run of the same fit leads to the same result.
        """
        new_paths = self._unused_paths()
        for checkpoint in self._candidates():
            if checkpoint.belongs_to_fit(is_same_fit):
                return self._resume(checkpoint, new_paths)
        return Choice(resume_from=None, write_to=next(new_paths))

    def choose_unseeded(self, is_same_fit: IsSameFit, locks: ExitStack) -> Choice:
        """Choose for a fit without `random_state`.

        The fit locks its run and its new file until `locks` is closed, so that other fits with the
        same key take neither.
        """
        new_paths = (path for path in self._unused_paths() if self._try_lock(path.stem, locks))
        for checkpoint in self._candidates():
            is_own_run = checkpoint.seed == self.seed
            if not is_own_run and not self._may_take_over(checkpoint):
                continue
            if not checkpoint.belongs_to_fit(is_same_fit):
                continue
            has_lock = self._try_lock(f"run-{checkpoint.seed}", locks)
            if has_lock or is_own_run:
                return self._resume(checkpoint, new_paths)

        self._try_lock(f"run-{self.seed}", locks)
        return Choice(resume_from=None, write_to=next(new_paths))

    def _candidates(self) -> list[CheckpointFile]:
        """Return the checkpoints with this key that planned no more epochs, the longest first."""
        with_same_key = self._read_checkpoints(f"{self.key}-*")
        candidates = [file for file in with_same_key if file.epochs <= self.epochs]
        return sorted(candidates, key=lambda file: file.epochs, reverse=True)

    def _resume(self, checkpoint: CheckpointFile, new_paths: Iterator[Path]) -> Choice:
        """Resume a checkpoint. A fit that plans more epochs writes a file of its own."""
        if checkpoint.epochs == self.epochs:
            return Choice(resume_from=checkpoint.path, write_to=checkpoint.path)
        return Choice(resume_from=checkpoint.path, write_to=next(new_paths))

    def _may_take_over(self, checkpoint: CheckpointFile) -> bool:
        """Tell whether an unseeded fit may go on with the run of another seed.

        The fit may extend that run, or finish it if it was cut off. A run that has ended could as
        well be another member of the same ensemble.
        """
        # A run has one key for each call of `fit` or `partial_fit`.
        longest_by_key = {checkpoint.key: checkpoint}
        for other in self._all_shortest_first:
            if other.seed == checkpoint.seed:
                longest_by_key[other.key] = other

        is_extended_already = longest_by_key[checkpoint.key].epochs > checkpoint.epochs
        if is_extended_already:
            return False
        would_extend = checkpoint.epochs < self.epochs
        was_cut_off = not all(file.is_finished for file in longest_by_key.values())
        return would_extend or was_cut_off

    @cached_property
    def _all_shortest_first(self) -> list[CheckpointFile]:
        return sorted(self._read_checkpoints("*"), key=lambda file: file.epochs)

    def _read_checkpoints(self, pattern: str) -> list[CheckpointFile]:
        checkpoints = []
        for path in sorted(self.directory.glob(f"{pattern}.safetensors")):
            name = FILE_NAME.fullmatch(path.name)
            if name is None:
                continue
            entries = read_entries(path, "seed", "identity", "is_finished")
            checkpoint = CheckpointFile(
                path=path,
                key=name["key"],
                epochs=int(name["epochs"]),
                seed=entries["seed"],
                identity=entries.get("identity"),
                is_finished=entries.get("is_finished", False),
            )
            checkpoints.append(checkpoint)
        return checkpoints

    def _unused_paths(self) -> Iterator[Path]:
        for number in itertools.count():
            variant = f".{number}" if number else ""
            path = self.directory / f"{self.key}-{self.epochs}{variant}.safetensors"
            if not path.exists():
                yield path

    def _try_lock(self, name: str, locks: ExitStack) -> bool:
        """Take a lock until the fit ends or its process dies. Return False if it is taken."""
        lock = FileLock(self.directory / f"{name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        locks.callback(_release, lock)
        return True


def _release(lock: FileLock) -> None:
    # Windows cannot delete an open file. There, filelock deletes the file on release.
    with suppress(OSError):
        Path(lock.lock_file).unlink()
    lock.release()
