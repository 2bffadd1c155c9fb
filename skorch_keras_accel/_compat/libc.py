"""The C library's allocator."""

import ctypes
import sys

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Give freed memory back to the system.

    glibc keeps freed blocks of up to 32 MB, and is bad at reusing those that torch has aligned. A
    model that passes through memory a layer at a time would end up taking more than it does whole.
    """
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)  # type: ignore[union-attr]
