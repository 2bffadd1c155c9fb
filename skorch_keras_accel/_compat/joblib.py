"""Private API of joblib."""

import multiprocessing

from joblib._parallel_backends import FallbackToBackend as FallbackToBackend
from joblib.externals.loky.backend.process import LokyProcess


def is_loky_worker() -> bool:
    """Tell whether this process is a worker of loky, which is joblib's default backend."""
    return isinstance(multiprocessing.current_process(), LokyProcess)
