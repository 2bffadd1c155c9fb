"""The checkpoints in a directory, and which of them a fit may resume.

A file is named `<settings>-<start>-<epochs>.safetensors`. If another fit has that name, a number
comes before the suffix. A run is all that one net has written, and is known by the net's seed.
"""

import re
from collections.abc import Callable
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


class Runs:
    """Chooses the file that one fit resumes, and the file that it writes.

    An unseeded fit holds locks on both, in `locks`, so that a like fit beside it takes others.
    """

    def __init__(self, directory: Path, key: str, epochs: int, locks: ExitStack | None) -> None:
        self.directory = directory
        self.key = key
        self.epochs = epochs
        self.locks = locks

    def choose(self, seed: int, matches: Callable[[Params], bool]) -> tuple[Path | None, Path]:
        """Return the checkpoint to resume, if any, and the path to write to."""
        longest_first = sorted(self._saved(f"{self.key}-*"), key=lambda saved: -saved.epochs)
        for saved in longest_first:
            if saved.epochs > self.epochs or not (saved.seed == seed or self._is_free(saved)):
                continue
            if saved.identity is not None and not matches(saved.identity):
                continue
            if self._lock(f"run-{saved.seed}") or saved.seed == seed:
                is_own = saved.epochs == self.epochs
                return saved.path, saved.path if is_own else self._unused_path()
        self._lock(f"run-{seed}")
        return None, self._unused_path()

    def _is_free(self, saved: Saved) -> bool:
        """Tell whether an unseeded fit may take over the run of another seed.

        It may if that run was cut off, or to extend it. A run that has ended could as well be
        another member of the same ensemble.
        """
        if self.locks is None:
            return True  # The name holds the seed.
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

    def _unused_path(self) -> Path:
        numbers = (f".{number}" if number else "" for number in count())
        paths = (self.directory / f"{self.key}-{self.epochs}{n}.safetensors" for n in numbers)
        return next(path for path in paths if not path.exists() and self._lock(path.stem))

    def _lock(self, name: str) -> bool:
        """Take a lock until the fit ends or its process dies. Return False if another has it."""
        if self.locks is None:
            return True
        with suppress(Timeout):
            self.locks.enter_context(FileLock(self.directory / f"{name}.lock", blocking=False))
            return True
        return False
