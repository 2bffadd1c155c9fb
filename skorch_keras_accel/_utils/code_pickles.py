"""Pickles a function or a class by value, without the training data that its code mentions.

Stored files call `loads` by name.
"""

import dis
import io
import math
import pickle
from collections.abc import Iterator
from dataclasses import dataclass
from types import CellType, CodeType, FunctionType, SimpleNamespace
from typing import Any, NoReturn

import cloudpickle
import torch
from skorch import NeuralNet

#: A script's global with more values than this is taken for data.
MOST_VALUES = 1024
#: After a fit on fewer rows than this, a short list of settings would look like its data.
FEWEST_ROWS = 16
ADVICE = (
    "The net's code uses a global of shape {} from the script or notebook that stored it. A pickle "
    "leaves out such data. Define the function again before loading, or pass the value as a "
    "module__ parameter."
)


@dataclass(frozen=True)
class TrainingData:
    """What a net's training data were like. Before a fit, `n_rows` is 0.

    `row_shapes` has the shapes of a row of X and of y, if they are known. With `takes_large`, any
    large array counts as data too.
    """

    n_rows: int
    row_shapes: tuple[tuple[int, ...], ...] | None = None
    takes_large: bool = False

    def may_be(self, obj: object, shape: tuple[int, ...]) -> bool:
        """Tell whether an array, a frame or a list may be these data, or all rows of a search."""
        if self.takes_large and math.prod(shape) > MOST_VALUES:
            return True
        if self.n_rows == 0 or shape[0] < max(self.n_rows, FEWEST_ROWS):
            return False
        if shape[0] == self.n_rows or self.row_shapes is None or hasattr(obj, "columns"):
            return True
        if len(shape) == 1:  # It is like y, unless it has a value for each feature.
            return shape not in self.row_shapes
        return shape[1:] in self.row_shapes


def dumps(code: object, left_out: TrainingData | None) -> bytes:
    """Pickle code by value. Of a global whose values it never reads, only the shape is stored.

    The same holds for a global that may be the `left_out` data, unless a layer uses it.
    """
    only_measured = {id(value) for value in _globals_of(code).only_measured()}
    if is_model(code):
        left_out = None

    class Pickler(cloudpickle.Pickler):
        def persistent_id(self, obj: object) -> bytes | tuple[int, ...] | None:
            shape = _shape_of(obj)
            if isinstance(obj, NeuralNet | LeftOut) or id(obj) in only_measured:
                return shape or ()
            if left_out is None:
                return None
            if is_model(obj):
                return dumps(obj, None)
            return shape if shape and left_out.may_be(obj, shape) else None

    stream = io.BytesIO()
    Pickler(stream).dump(code)
    return stream.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


def reads_arrays(code: object) -> bool:
    """Tell whether code reads the values of an array that is a global or in its closure."""
    return any(not isinstance(value, list) for value in _globals_of(code).read.values())


def is_model(obj: object) -> bool:
    """Tell whether something is a torch module or Keras layer, or the script's class of one."""
    is_class = isinstance(obj, type) and issubclass(obj, torch.nn.Module)
    return (is_class and obj.__module__ == "__main__") or isinstance(obj, torch.nn.Module)


def _shape_of(obj: object) -> tuple[int, ...] | None:
    if type(obj) is list:
        return (len(obj),)
    shape = None if isinstance(obj, type) else getattr(obj, "shape", None)
    return tuple(shape) if isinstance(shape, tuple) and None not in shape else None


class _Globals(cloudpickle.Pickler):
    """Pickles into nothing, to find the arrays and lists that functions name, by their ids."""

    def __init__(self) -> None:
        super().__init__(SimpleNamespace(write=id))
        self.measured: dict[int, object] = {}
        self.read: dict[int, object] = {}

    def only_measured(self) -> list[object]:
        return [value for key, value in self.measured.items() if key not in self.read]

    def persistent_id(self, obj: object) -> int | None:
        is_skipped = isinstance(obj, NeuralNet | LeftOut) or hasattr(type(obj), "shape")
        return 0 if is_skipped else None

    def reducer_override(self, obj: object) -> Any:
        reduced = super().reducer_override(obj)
        if isinstance(obj, FunctionType) and reduced is not NotImplemented:  # It goes by value.
            for value, is_measured in uses_of_globals(obj):
                if _shape_of(value):
                    (self.measured if is_measured else self.read)[id(value)] = value
        return reduced


def _globals_of(code: object) -> _Globals:
    found = _Globals()
    found.dump(code)
    return found


def uses_of_globals(function: FunctionType) -> Iterator[tuple[object, bool]]:
    """Yield a global or closure variable for each use, and whether that asks only for its size."""
    cells = zip(function.__code__.co_freevars, function.__closure__ or (), strict=True)
    closure = {name: cell.cell_contents for name, cell in cells if cell != CellType()}
    for name, is_global, is_measured in _loads_of_names(function.__code__):
        scope = function.__globals__ if is_global else closure
        if name in scope:
            yield scope[name], is_measured


def _loads_of_names(code: CodeType) -> Iterator[tuple[str, bool, bool]]:
    steps = [step for step in dis.get_instructions(code) if step.opname != "EXTENDED_ARG"]
    for before, step, after in zip(steps, steps[1:], steps[2:], strict=False):
        if step.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            asks_shape = after.opname == "LOAD_ATTR" and after.argval in ("shape", "ndim")
            asks_length = before.argval == "len" and after.opname in ("PRECALL", "CALL")
            yield step.argval, step.opname == "LOAD_GLOBAL", asks_shape or asks_length
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _loads_of_names(constant)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> object:
        return loads(pid) if isinstance(pid, bytes) else LeftOut(pid)


@dataclass(eq=False)
class LeftOut:
    """Takes the place of a global that was not stored. Code may still ask for its shape."""

    shape: tuple[int, ...]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(ADVICE.format(vars(self).get("shape")))

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(ADVICE.format(self.shape))

    __array__ = __getitem__ = __iter__ = __bool__ = __call__ = __eq__ = _refuse
    __hash__ = object.__hash__
