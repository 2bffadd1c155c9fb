"""Pickles a function or a class by value, without the training data that its code mentions.

cloudpickle stores every global that a function names, so `X.shape[1]` would store all of X. Here
such a global is stored as its shape alone, and is loaded as a `LeftOut`. In this module, "global"
covers closure variables too.

Stored files call `loads` by name.
"""

import io
import math
import pickle
from dataclasses import dataclass
from types import FunctionType
from typing import Any, NoReturn

import cloudpickle
import torch
from skorch import NeuralNet

from .code_names import uses_of_globals

#: A script's global with more values than this is taken for data.
MAX_SMALL_SIZE = 1024
#: A global with fewer rows is never taken for the data of a fit, since a short list of settings
#: would look like the data of a tiny one.
MIN_DATA_ROWS = 16
LEFT_OUT_MESSAGE = (
    "The net's code uses a global of shape {} from the script or notebook that stored it. A pickle "
    "leaves out such data. Define the function again before loading, or pass the value as a "
    "module__ parameter."
)

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TrainingData:
    """What a net's training data were like, so that a global which holds them can be recognized.

    Attributes
    ----------
    n_rows
        The number of rows, which is 0 before a fit.
    row_shapes
        The shapes of one row of X and of y, if they are known.
    includes_large_arrays
        Whether any large array counts as data too.
    """

    n_rows: int
    row_shapes: tuple[Shape, ...] | None = None
    includes_large_arrays: bool = False

    def may_be(self, obj: object, shape: Shape) -> bool:
        """Tell whether an array, a frame or a list may be these data, or all rows of a search."""
        if self.includes_large_arrays and math.prod(shape) > MAX_SMALL_SIZE:
            return True
        if self.n_rows == 0 or shape[0] < max(self.n_rows, MIN_DATA_ROWS):
            return False
        if shape[0] == self.n_rows or self.row_shapes is None or hasattr(obj, "columns"):
            return True

        # The object has more rows than the fit, which may have had one fold of them.
        if len(shape) == 1:  # A vector is like y, unless it has a value for each feature.
            return shape not in self.row_shapes
        return shape[1:] in self.row_shapes


@dataclass(eq=False)
class LeftOut:
    """Takes the place of a global that was not stored. Code may still ask for its shape."""

    shape: Shape

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def __len__(self) -> int:
        return self.shape[0]

    def __getattr__(self, name: str) -> NoReturn:
        # While a copy is being made it has no `shape` yet, and `self.shape` would recurse.
        raise AttributeError(LEFT_OUT_MESSAGE.format(vars(self).get("shape")))

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(LEFT_OUT_MESSAGE.format(self.shape))

    __array__ = __getitem__ = __iter__ = __bool__ = __call__ = __eq__ = _refuse
    __hash__ = object.__hash__


# Storing and loading


def dumps(code: object, left_out: TrainingData | None) -> bytes:
    """Pickle a function or a class by value.

    Only the shape is stored of a global whose values the code never reads. The same holds for a
    global that may be the `left_out` data, unless a layer uses it.
    """
    if is_model(code):
        left_out = None
    size_only_ids = _find_array_uses(code).size_only_ids()

    stream = io.BytesIO()
    _Pickler(stream, size_only_ids, left_out).dump(code)
    return stream.getvalue()


def loads(data: bytes) -> Any:
    """Undo `dumps`."""
    return _Unpickler(io.BytesIO(data)).load()


def is_model(obj: object) -> bool:
    """Tell whether something is a torch module or Keras layer, or the script's class of one."""
    if isinstance(obj, type):
        return issubclass(obj, torch.nn.Module) and obj.__module__ == "__main__"
    return isinstance(obj, torch.nn.Module)


class _Pickler(cloudpickle.Pickler):
    def __init__(
        self, file: io.BytesIO, size_only_ids: set[int], left_out: TrainingData | None
    ) -> None:
        super().__init__(file)
        self.size_only_ids = size_only_ids
        self.left_out = left_out

    def persistent_id(self, obj: object) -> Shape | bytes | None:
        """Return what to store in place of an object, or None to pickle it as usual."""
        shape = _shape_of(obj)
        if isinstance(obj, NeuralNet | LeftOut) or id(obj) in self.size_only_ids:
            return shape or ()
        if self.left_out is None:
            return None

        if is_model(obj):  # A model gets a pickle of its own, which keeps all its arrays.
            return dumps(obj, left_out=None)
        if shape and self.left_out.may_be(obj, shape):
            return shape
        return None


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, pid: Any) -> object:
        return loads(pid) if isinstance(pid, bytes) else LeftOut(pid)


def _shape_of(obj: object) -> Shape | None:
    """Return the shape of an array, a frame or a list, and None for any other object."""
    if type(obj) is list:
        return (len(obj),)
    if isinstance(obj, type):
        return None

    shape = getattr(obj, "shape", None)
    if isinstance(shape, tuple) and None not in shape:
        return tuple(shape)
    return None


# Finding the arrays that code uses


def reads_arrays(code: object) -> bool:
    """Tell whether code reads the values of an array that is a global or in its closure."""
    read = _find_array_uses(code).values_read.values()
    return any(not isinstance(value, list) for value in read)


class NullFile:
    """A file that keeps nothing, for a pickler that only visits objects."""

    def write(self, data: bytes, /) -> None:
        pass


class _ArrayUses(cloudpickle.Pickler):
    """Visits the functions that cloudpickle stores by value, to find the arrays and lists they use.

    Attributes
    ----------
    size_read
        The globals of which some code asks only the size, by id.
    values_read
        The globals that some code uses in any other way, by id.
    """

    def __init__(self) -> None:
        super().__init__(NullFile())
        self.size_read: dict[int, object] = {}
        self.values_read: dict[int, object] = {}

    def size_only_ids(self) -> set[int]:
        return self.size_read.keys() - self.values_read.keys()

    def persistent_id(self, obj: object) -> int | None:
        """Skip nets and arrays, by giving them an id of any value."""
        is_skipped = isinstance(obj, NeuralNet | LeftOut) or hasattr(type(obj), "shape")
        return 0 if is_skipped else None

    def reducer_override(self, obj: object) -> Any:
        reduced = super().reducer_override(obj)
        is_stored_by_value = reduced is not NotImplemented
        if isinstance(obj, FunctionType) and is_stored_by_value:
            for use in uses_of_globals(obj):
                if _shape_of(use.value):
                    found = self.size_read if use.is_size_only else self.values_read
                    found[id(use.value)] = use.value
        return reduced


def _find_array_uses(code: object) -> _ArrayUses:
    uses = _ArrayUses()
    uses.dump(code)
    return uses
