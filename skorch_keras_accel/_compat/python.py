"""Private API of the standard library."""

import random
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

#: The generator behind the functions of `random`, and its methods that the others build on.
_SHARED: Any = random._inst
_SOURCES = ("getrandbits", "random")

_spare, _owners = random.Random(), list[int]()


@contextmanager
def own_python_random() -> Iterator[None]:
    """Have other threads draw elsewhere when they call `randint`, `sample` or the like.

    Keras seeds weights from `random`, and a Dask worker's event loop draws from it all the time.
    """
    thread = threading.get_ident()
    try:
        _owners.append(thread)
        vars(_SHARED).update({name: partial(_draw, name) for name in _SOURCES})
        yield
    finally:
        _owners.remove(thread)
        for name in () if _owners else _SOURCES:
            vars(_SHARED).pop(name, None)


def _draw(name: str, *args: Any) -> Any:
    generator = _SHARED if threading.get_ident() in _owners else _spare
    return getattr(random.Random, name)(generator, *args)
