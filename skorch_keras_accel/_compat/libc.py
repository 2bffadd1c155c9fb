"""Access to the C library's handling of memory."""

import ctypes
import mmap
import sys

_libc = ctypes.CDLL(None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Give freed memory back to the system.

    glibc keeps freed blocks of up to 32 MB, and rarely reuses those that torch has aligned. Without
    trimming, loading a model one layer at a time would take more memory than loading it whole.
    """
    if hasattr(_libc, "malloc_trim"):
        _libc.malloc_trim(0)  # type: ignore[union-attr]


def drop_pages(address: int, n_bytes: int) -> None:
    """Take the pages of a mapped file out of this process. The next use reads the file again."""
    if _libc is not None:
        _libc.madvise(ctypes.c_void_p(address), ctypes.c_size_t(n_bytes), mmap.MADV_DONTNEED)
