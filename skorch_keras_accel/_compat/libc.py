"""Access to the C library's memory allocator."""

import ctypes
import sys

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Give freed memory back to the system.

    glibc keeps freed blocks of up to 32 MB, and rarely reuses those that torch has aligned. Without
    trimming, loading a model one layer at a time would take more memory than loading it whole.
    """
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)  # type: ignore[union-attr]
