"""Functions and classes from a script or a notebook, which another process lacks.

A pickle names them as `__main__.build`, as usual. Ahead of that it carries their code, and defines
the names that the loading process has not defined itself.
"""

import inspect
import io
import math
import pickle
import sys
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from traceback import walk_stack
from types import FunctionType, SimpleNamespace
from typing import Any, NoReturn

import cloudpickle
import torch
from skorch import NeuralNet

from .._utils.types import Params

#: A global with more values than this is taken for data, which a pickle must not hold.
MOST_VALUES = 1024
PYTHON = "{}.{}".format(*sys.version_info)
ADVICE = (
    "The net's code uses a global of shape {} from the script or notebook that stored it. A pickle "
    "leaves out such data. Define the function again before loading, or pass the value as a "
    "module__ parameter."
)

#: What earlier pickles have defined, by name: its code and the object.
_defined: dict[str, tuple[bytes, object]] = {}


def definitions(state: object) -> Params | None:
    """Return the code of each name in `__main__` that a pickle of `state` refers to, if any."""
    callers = (
        frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())
    )
    if any(name.partition(".")[0] == "cloudpickle" for name in callers):
        return None  # It stores such code by itself, as for the workers of a search.
    finder, codes = _Finder(), {}
    with suppress(Exception):  # The real pickler may manage, and else reports it.
        finder.dump(state)
    for name, obj in finder.found.items():
        with suppress(Exception):  # It still loads wherever the name is defined.
            codes[name] = _dumps(obj)
    return {"python": PYTHON, "codes": codes} if codes else None


def define(stored: Params) -> Callable[[type], object]:
    """Define the missing names, and return the function that makes an empty net of a class."""
    main = vars(sys.modules["__main__"])
    for name, code in stored["codes"].items():
        known_code, known = _defined.get(name, (None, None))
        if name in main and (main[name] is not known or code == known_code):
            continue
        if stored["python"] != PYTHON:
            raise pickle.UnpicklingError(
                f"The net needs {name!r} from the script or notebook that stored it, whose code "
                f"only Python {stored['python']} can read. Define or import it before loading."
            )
        main[name] = _Unpickler(io.BytesIO(code)).load()
        _defined[name] = code, main[name]
    return object.__new__


@dataclass
class Prelude:
    """Stands in a pickle for the function that makes the net, which is the first thing loaded."""

    define: Callable[[Params], object]
    definitions: Params

    def __call__(self, cls: type) -> object:
        return object.__new__(cls)

    def __reduce__(self) -> tuple[Any, ...]:
        return self.define, (self.definitions,)


class _Finder(pickle.Pickler):
    """Pickles into nothing, to find the names in `__main__` that an object refers to."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=id), 5, buffer_callback=lambda _: None)
        self.found: Params = {}

    def reducer_override(self, obj: object) -> Any:
        is_code = isinstance(obj, type | FunctionType)
        if isinstance(obj, type | FunctionType) and obj.__module__ == "__main__":
            name = obj.__qualname__.partition(".")[0]
            if "<" not in obj.__qualname__ and hasattr(sys.modules["__main__"], name):
                self.found[name] = getattr(sys.modules["__main__"], name)
        is_skipped = isinstance(obj, NeuralNet) or (is_code and obj is not int)
        return (int, ()) if is_skipped else NotImplemented  # Another net has its own prelude.


def _dumps(code: object) -> bytes:
    """Pickle code by value. Only a layer or module keeps large globals, as it predicts by them."""
    keeps_data = _is_model(code)

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: object) -> bytes | tuple[int, ...] | None:
            shape = (len(obj),) if type(obj) is list else getattr(obj, "shape", None)
            if isinstance(obj, NeuralNet | _LeftOut):
                return tuple(shape or ())
            if keeps_data:
                return None
            if _is_model(obj):
                return _dumps(obj)
            is_data = isinstance(shape, tuple) and math.prod(shape) > MOST_VALUES
            return tuple(shape or ()) if is_data else None

    Pickler(stream := io.BytesIO()).dump(code)
    return stream.getvalue()


def _is_model(obj: object) -> bool:
    """Tell whether something is a torch module or Keras layer, or the script's class of one."""
    is_class = isinstance(obj, type) and issubclass(obj, torch.nn.Module)
    return (is_class and obj.__module__ == "__main__") or isinstance(obj, torch.nn.Module)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> object:
        return _Unpickler(io.BytesIO(pid)).load() if isinstance(pid, bytes) else _LeftOut(pid)


@dataclass(eq=False)
class _LeftOut:
    """Takes the place of a global that was not stored. Code may still ask for its shape."""

    shape: tuple[int, ...]

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(ADVICE.format(vars(self).get("shape")))

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(ADVICE.format(self.shape))

    __array__ = __getitem__ = __iter__ = __bool__ = __call__ = __eq__ = _refuse
    __hash__ = object.__hash__
