"""Replaces a method on single layers or variables for a block, without patching their class."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .._compat.torch import is_transforming

#: Takes an object and a method's arguments. It returns `NotImplemented` for what it does not cover.
Kernel = Callable[..., Any]

_lock = threading.Lock()


@dataclass(eq=False)
class Substitute:
    """An instance attribute that hides a method. It tries a kernel, and falls back to the method.

    Code that stores or compares a layer skips attributes of this type, as they are not its state.

    Attributes
    ----------
    owner
        The layer or variable whose method is hidden.
    method
        The name of that method.
    n_blocks
        The number of blocks that need the substitute, since threads may predict at the same time.
    """

    owner: Any
    method: str
    kernel: Kernel
    n_blocks: int = 0

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        if not is_transforming():  # Not all kernels work under `torch.func` or in forward mode.
            result = self.kernel(self.owner, *args, **kwargs)
            if result is not NotImplemented:
                return result

        hidden_method = getattr(type(self.owner), self.method)
        return hidden_method(self.owner, *args, **kwargs)


@contextmanager
def substituted(substitutes: Iterable[Substitute]) -> Iterator[None]:
    """Put substitutes in place, except where the user has given an object a method of its own."""
    in_use: list[Substitute] = []
    try:
        with _lock:
            for substitute in substitutes:
                # Another block's substitute, or the user's own method, may be there already.
                attribute = vars(substitute.owner).setdefault(substitute.method, substitute)
                if type(attribute) is Substitute:
                    attribute.n_blocks += 1
                    in_use.append(attribute)
        yield
    finally:
        with _lock:
            for substitute in in_use:
                substitute.n_blocks -= 1
                attributes = vars(substitute.owner)
                if substitute.n_blocks == 0 and attributes.get(substitute.method) is substitute:
                    del attributes[substitute.method]
