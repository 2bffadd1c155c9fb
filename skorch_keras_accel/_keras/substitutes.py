"""Gives single layers another form of one of their methods, for the length of a block."""

import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

from .._compat.torch import is_transforming

#: Takes a layer and a method's arguments. It returns `NotImplemented` for what it does not cover.
Kernel = Callable[..., Any]

_lock = threading.Lock()


@dataclass(eq=False)
class Substitute:
    """An attribute that hides a method of a layer or a variable. It is no part of their state.

    `users` counts the blocks that it is in place for, since threads may predict at the same time.
    """

    layer: Any
    method: str
    kernel: Kernel
    users: int = 0

    def __call__(self, /, *args: object, **kwargs: object) -> object:
        result = NotImplemented if is_transforming() else self.kernel(self.layer, *args, **kwargs)
        if result is NotImplemented:
            return getattr(type(self.layer), self.method)(self.layer, *args, **kwargs)
        return result


@contextmanager
def substituted(wanted: Iterable[Substitute]) -> Iterator[None]:
    """Put substitutes in place, except where the user has given a layer a method of its own."""
    placed: list[Substitute] = []
    try:
        with _lock:
            for new in wanted:
                if type(found := vars(new.layer).setdefault(new.method, new)) is Substitute:
                    found.users += 1
                    placed.append(found)
        yield
    finally:
        with _lock:
            for each in placed:
                each.users -= 1
                if not each.users and vars(each.layer).get(each.method) is each:
                    del vars(each.layer)[each.method]
