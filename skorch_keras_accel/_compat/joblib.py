"""Private API of joblib."""

from joblib._parallel_backends import FallbackToBackend as FallbackToBackend
