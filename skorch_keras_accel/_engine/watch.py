"""Watches the Python state that a recorded step may have read."""

import inspect
import operator
import random
from collections.abc import Iterable, Mapping
from itertools import chain
from types import ModuleType
from typing import Any

import numpy as np
import torch

from .._compat.torch import has_gradient_hooks
from .._keras.reach import ATOMS, PLAIN_CONTAINERS, contents, home, is_library, walk

#: More objects than this cost too much to check.
MOST_VALUES = 500_000
#: These do not run during a step.
SET_UP_METHODS = {
    *("__init__", "__new__", "build", "build_from_config", "compile", "get_config"),
    *("from_config", "compute_output_shape", "compute_output_spec", "__repr__"),
}
#: Library code whose results depend on their arguments alone. Torch's randomness is recorded.
PURE_PACKAGES = {
    __name__.partition(".")[0],
    *("keras", "keras_hub", "torch", "numpy", "scipy", "optree", "ml_dtypes"),
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "abc"),
    *("typing", "types", "dataclasses", "enum", "contextlib", "copy", "numbers", "re", "string"),
    *("warnings", "inspect", "fractions", "statistics", "bisect", "heapq", "argparse"),
}
IMPURE_MODULES = ("numpy.random", "scipy.stats")
IMPURE_BUILTINS = (print, input, eval, exec, globals, __import__)


class Watch:
    """A snapshot of all that a model's code can reach: attributes, closures and globals."""

    def __init__(self, roots: Iterable[Any]) -> None:
        #: Why a recording of this code cannot be trusted, if it cannot.
        self.obstacle: str | None = None
        self._holders: list[tuple[str, Any, Any, dict[Any, Any]]] = []
        self._arrays: list[tuple[str, np.ndarray, bytes]] = []
        self._tensors: list[tuple[str, torch.Tensor, Any]] = []
        size = 0
        for label, obj, view, items in walk(roots, skipped_methods=SET_UP_METHODS):
            size += len(items)
            if size > MOST_VALUES:
                self.obstacle = f"its code reaches too much Python data to watch, such as {label}"
            elif _is_impure(obj):
                self.obstacle = (
                    f"its code uses {label}, which is not torch and may differ each step"
                )
            elif view is None:
                self.obstacle = f"its code uses {label}, a {type(obj).__name__} with hidden state"
            elif isinstance(obj, np.ndarray):
                self._arrays.append((label, obj, obj.tobytes()))
            elif isinstance(obj, torch.Tensor):
                self._tensors.append((label, obj, _traits(obj)))
                if has_gradient_hooks(obj):
                    self.obstacle = f"{label} has a gradient hook"
            elif not isinstance(view, tuple | frozenset):
                self._holders.append((label, obj, view, items))
            if self.obstacle is not None:
                return
        views = [view for _, _, view, _ in self._holders]
        self._views = [view.values() if isinstance(view, Mapping) else view for view in views]
        self._remember()

    def change(self) -> str | None:
        """Name something that has changed since the snapshot."""
        values = chain.from_iterable(self._filled)
        same_sizes = not any(self._empty) and list(map(len, self._filled)) == self._sizes
        if not (same_sizes and all(map(operator.is_, values, self._values))):
            for label, obj, view, before in self._holders:
                now = contents(obj, view)
                for key in now.keys() | before.keys():
                    if not _unchanged(before.get(key, self), now.get(key, self)):
                        return f"{label}.{key}"
            self._remember()  # Only bookkeeping moved.
        for label, array, data in self._arrays:
            if array.tobytes() != data:
                return label
        for label, tensor, traits in self._tensors:
            if _traits(tensor) != traits:
                return label
        return None

    def _remember(self) -> None:
        self._empty = [view for view in self._views if not view]  # Most are: torch's hooks.
        self._filled = [view for view in self._views if view]
        self._sizes = list(map(len, self._filled))
        self._values = list(chain.from_iterable(self._filled))


def generator_states() -> Any:
    """Return the position of the global generators that a recording cannot replay."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def _traits(tensor: torch.Tensor) -> Any:
    """A replay reads a tensor's current values, but takes these for granted."""
    return tensor.requires_grad, tensor.shape, tensor.stride(), has_gradient_hooks(tensor)


def _unchanged(before: Any, now: Any) -> bool:
    return before is now or (type(before) is type(now) and isinstance(now, ATOMS) and before == now)


def _is_impure(obj: Any) -> bool:
    if type(obj) in PLAIN_CONTAINERS:
        return False
    if any(obj is builtin for builtin in IMPURE_BUILTINS):
        return True
    if not is_library(obj):
        return False
    module = obj.__name__ if isinstance(obj, ModuleType) else home(obj).lstrip("_")
    if inspect.isgenerator(obj) or module.startswith(IMPURE_MODULES):
        return True
    return module.partition(".")[0] not in PURE_PACKAGES
