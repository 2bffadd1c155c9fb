"""Writing a file so that a crash never leaves half of it."""

import os
import stat
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

PathLike = str | os.PathLike[str]


@contextmanager
def replacing(path: PathLike, suffix: str = "") -> Iterator[Path]:
    """Yield a temporary path to write to, which replaces `path` once it is completely on disk.

    The new file gets the owner and permissions of the old one, and is private until then.
    """
    target = Path(path).resolve()
    old_stat = target.stat() if target.exists() else None
    if old_stat is not None and not stat.S_ISREG(old_stat.st_mode):
        # A device or a pipe, such as /dev/null, must not be replaced, so it is written to directly.
        yield Path(path)
        return

    temporary = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.tmp{suffix}")
    try:
        if old_stat is not None:
            temporary.touch(mode=0o600)
        yield temporary

        with temporary.open("r+b") as file:
            os.fsync(file.fileno())
        if old_stat is not None:
            _copy_owner_and_mode(old_stat, temporary)
        temporary.replace(target)
    finally:
        temporary.unlink(missing_ok=True)


def _copy_owner_and_mode(source: os.stat_result, path: Path) -> None:
    with suppress(PermissionError, AttributeError):  # Windows has no `chown`.
        os.chown(path, source.st_uid, source.st_gid)
    path.chmod(stat.S_IMODE(source.st_mode))
