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
    old = target.stat() if target.exists() else None
    if old is not None and not stat.S_ISREG(old.st_mode):  # A device or a pipe, such as /dev/null.
        yield Path(path)
        return
    draft = target.with_name(f"{target.name}.{uuid.uuid4().hex[:8]}.tmp{suffix}")
    try:
        if old is not None:
            draft.touch(0o600)
        yield draft
        with draft.open("r+b") as file:
            os.fsync(file.fileno())
        if old is not None:
            with suppress(PermissionError, AttributeError):  # Windows has no owners of this kind.
                os.chown(draft, old.st_uid, old.st_gid)
            draft.chmod(stat.S_IMODE(old.st_mode))
        draft.replace(target)
    finally:
        draft.unlink(missing_ok=True)
