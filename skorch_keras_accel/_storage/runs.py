"""The checkpoints in a directory, and which of them a fit may resume.

A file is named `<settings>-<start>-<epochs>.safetensors`. If another fit has that name, a number
comes before the suffix. A run is all that one net has written, and is known by the net's seed.
"""

import re
from collections.abc import Callable, Iterator
from contextlib import ExitStack, suppress
from functools import cached_property
from itertools import count
from pathlib import Path
from typing import NamedTuple

from filelock import FileLock, Timeout

from .._utils.types import Params
from .files import read_entries

NAME = re.compile(r"(\w+-\w+)-(\d+)(?:\.\d+)?\.safetensors")


class Saved(NamedTuple):
    """A checkpoint. `key` is the start of its name; earlier releases wrote no `identity`."""

    path: Path
    key: str
    epochs: int
    seed: int
    identity: Params | None
    is_finished: bool


#: Tells whether the `identity` in a checkpoint is that of the present fit.
IsSameFit = Callable[[Params], bool]
#: The checkpoint to resume, if any, and the path to write to.
Choice = tuple[Path | None, Path]


class Runs:
    """Chooses the file that one fit resumes, and the file that it writes."""

    def __init__(self, directory: Path, key: str, epochs: int, seed: int) -> None:
        self.directory = directory
        self.key = key
        self.epochs = epochs
        self.seed = seed

    def choose_seeded(self, is_same_fit: IsSameFit) -> Choice:
        """Choose for a fit whose seed is in the key, so that any like run gives its result."""
        for saved in self._not_longer():
            if saved.identity is None or is_same_fit(saved.identity):
                return self._continuing(saved, self._unused_paths())
        return None, next(self._unused_paths())

    def choose_unseeded(self, is_same_fit: IsSameFit, locks: ExitStack) -> Choice:
        """Choose for a fit without `random_state`. Its `locks` keep like fits off its run."""
        paths = (path for path in self._unused_paths() if self._try_lock(path.stem, locks))
        for saved in self._not_longer():
            is_own_run = saved.seed == self.seed
            if not (is_own_run or self._may_take_over(saved)):
                continue
            if saved.identity is not None and not is_same_fit(saved.identity):
                continue
            is_idle = self._try_lock(f"run-{saved.seed}", locks)
            if is_idle or is_own_run:
                return self._continuing(saved, paths)
        self._try_lock(f"run-{self.seed}", locks)
        return None, next(paths)

    def _not_longer(self) -> list[Saved]:
        """Return the checkpoints with this key that planned no more epochs, the longest first."""
        found = [saved for saved in self._saved(f"{self.key}-*") if saved.epochs <= self.epochs]
        return sorted(found, key=lambda saved: -saved.epochs)

    def _continuing(self, saved: Saved, unused_paths: Iterator[Path]) -> Choice:
        return saved.path, saved.path if saved.epochs == self.epochs else next(unused_paths)

    def _may_take_over(self, saved: Saved) -> bool:
        """Tell whether an unseeded fit may go on with the run of another seed.

        It may if that run was cut off, or to extend it. A run that has ended could as well be
        another member of the same ensemble.
        """
        longest = {saved.key: saved}
        for other in self._all_saved:
            if other.seed == saved.seed:
                longest[other.key] = other
        if longest[saved.key].epochs > saved.epochs:
            return False
        return saved.epochs < self.epochs or not all(last.is_finished for last in longest.values())

    @cached_property
    def _all_saved(self) -> list[Saved]:
        return sorted(self._saved("*"), key=lambda saved: saved.epochs)

    def _saved(self, pattern: str) -> list[Saved]:
        found = []
        for path in sorted(self.directory.glob(f"{pattern}.safetensors")):
            name = NAME.fullmatch(path.name)
            if name is None:
                continue
            entries = read_entries(path, "seed", "identity", "is_finished")
            identity, is_finished = entries.get("identity"), entries.get("is_finished", False)
            found.append(Saved(path, name[1], int(name[2]), entries["seed"], identity, is_finished))
        return found

    def _unused_paths(self) -> Iterator[Path]:
        for number in count():
            variant = f".{number}" if number else ""
            path = self.directory / f"{self.key}-{self.epochs}{variant}.safetensors"
            if not path.exists():
                yield path

    def _try_lock(self, name: str, locks: ExitStack) -> bool:
        """Take a lock until the fit ends or its process dies. Return False if another has it."""
        lock = FileLock(self.directory / f"{name}.lock")
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return False
        locks.callback(_release, lock)
        return True


def _release(lock: FileLock) -> None:
    with suppress(OSError):  # Windows cannot delete an open file, but filelock then does.
        Path(lock.lock_file).unlink()
    lock.release()
