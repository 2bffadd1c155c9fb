"""`Flow`: the data between two steps, both as an example and as tensors of the graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing, get_tags

from .._data import arrays, as_dataset
from .arithmetic import Numbers
from .graph import Graph

#: The name of the only tensor of data that are one array.
WHOLE = "X"


@dataclass
class Flow:
    """An array is one tensor. A dict has one for each key, and a data frame for each column."""

    graph: Graph
    example: Any
    tensors: dict[str, str]
    #: Whether an imputer has just replaced each missing text.
    is_imputed: bool = False
    #: Whether an earlier step may have rounded its last digits otherwise than scikit-learn.
    is_approximate: bool = False

    @classmethod
    def of(cls, graph: Graph, example: Any, tensor: str) -> "Flow":
        """Return the flow of a step's result, which the graph has as one tensor."""
        if not hasattr(example, "columns"):
            return cls(graph, example, {WHOLE: tensor}).typed()
        parts = {name: graph.columns(tensor, [i]) for i, name in enumerate(as_arrays(example))}
        return cls(graph, example, parts).typed()

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        return as_arrays(self.example)

    def typed(self) -> "Flow":
        """Cast each tensor of numbers to the dtype that its example has."""
        for name, array in self.arrays.items():
            if array.dtype != object:
                self.tensors[name] = self.graph.cast(self.tensors[name], array.dtype)
        return self

    def whole(self) -> tuple[str, np.ndarray]:
        """Return the data as one tensor, and its example."""
        if len(self.tensors) == 1:
            return (*self.tensors.values(), *self.arrays.values())  # type: ignore[return-value]
        if len({each.dtype == object for each in self.arrays.values()}) > 1:
            raise ValueError("it gets both text and numbers; part them with a ColumnTransformer")
        example = np.concatenate(list(self.arrays.values()), axis=1)
        return self.graph.joined(list(self.tensors.values()), example.dtype), example

    @property
    def float_dtype(self) -> np.dtype:
        """The dtype in which scikit-learn computes with these data."""
        dtype = np.result_type(*self.arrays.values())
        return dtype if dtype.kind == "f" else np.dtype(float)

    def numbers(self) -> Numbers:
        """Return the data as one matrix of float64."""
        parts = []
        for name, tensor in self.tensors.items():
            is_text = self.arrays[name].dtype == object  # A categorical of numbers comes as text.
            parts.append(_parsed(self.graph, tensor) if is_text else tensor)
        return Numbers(self.graph, self.graph.joined(parts, float))

    def checked_numbers(self, step: Any) -> Numbers:
        """Return `numbers`, and make the graph fail on those that the step refuses."""
        numbers = self.numbers()
        numbers.require_finite(type(step).__name__, allow_nan=get_tags(step).input_tags.allow_nan)
        return numbers

    def each_column(self) -> list[tuple[str, np.dtype]]:
        """Return the tensor and the dtype of each column of a frame or a matrix."""
        return [
            (self.graph.columns(self.tensors[name], [position]), array.dtype)
            for name, array in self.arrays.items()
            for position in range(array.shape[1])
        ]

    def select(self, columns: Any) -> "Flow":
        """Return some columns, which are given as to a `ColumnTransformer`."""
        chosen = _safe_indexing(self.example, columns, axis=1)
        if hasattr(chosen, "columns"):
            return Flow(self.graph, chosen, {str(k): self.tensors[str(k)] for k in chosen.columns})
        if hasattr(self.example, "columns"):  # A single column, as for a text vectorizer.
            return Flow(self.graph, chosen, {WHOLE: self.tensors[str(chosen.name)]})
        positions = _safe_indexing(np.arange(self.example.shape[1])[None], columns, axis=1)[0]
        tensor = self.graph.columns(self.tensors[WHOLE], positions)
        if self.arrays[WHOLE].dtype == object and plain(chosen).dtype != object:
            tensor = _parsed(self.graph, tensor)
        return Flow.of(self.graph, chosen, tensor)


def _parsed(graph: Graph, strings: str) -> str:
    """Read strings as numbers. The empty string is a missing one."""
    is_missing = graph.add("Equal", strings, graph.constant(""))
    return graph.cast(graph.add("Where", is_missing, graph.constant("nan"), strings), float)


def rows_of(X: Any, rows: np.ndarray) -> Any:
    if (named := arrays.named_arrays(X)) is not None:
        return {key: rows_of(each, rows) for key, each in named.items()}
    X = X.tocsr() if sparse.issparse(X) else arrays.from_torch(X)
    return _safe_indexing(X, rows)


def count_rows(X: Any) -> int:
    if as_dataset(X) is not None:
        raise TypeError("X must be some rows as an array, a dict or a data frame, not a dataset.")
    named = arrays.named_arrays(X)
    first: Any = X if named is None else next(iter(named.values()), [])
    return first.shape[0] if hasattr(first, "shape") else len(first)


def as_arrays(X: Any) -> dict[str, np.ndarray]:
    """Return data as the graph takes them. A missing value is NaN, or else the empty string."""
    if hasattr(X, "columns"):
        frame = nw.from_native(X, eager_only=True)
        return {str(each.name): _column(each)[:, None] for each in frame.iter_columns()}
    if (named := arrays.named_arrays(X)) is not None:
        return {str(key): plain(each) for key, each in named.items()}
    return {WHOLE: plain(X)}


def plain(data: Any) -> np.ndarray:
    """Return a dense array of numbers or, with the dtype `object`, of strings."""
    array = data.toarray() if sparse.issparse(data) else np.asarray(arrays.from_torch(data))
    if array.dtype == object and any(isinstance(each, str) for each in array.flat):
        return np.frompyfunc(text, 1, 1)(array)
    array = np.array(array.tolist()) if array.dtype == object else array
    is_text = array.dtype.kind in "USO"
    return array.astype(str).astype(object) if is_text else array.astype(array.dtype.name)


def _column(column: nw.Series[Any]) -> np.ndarray:
    present = column.drop_nulls().to_list()
    if column.dtype in (nw.Categorical, nw.Enum) or any(isinstance(x, str) for x in present):
        return np.array([text(value) for value in column.to_list()], object)
    if not present and not column.dtype.is_numeric():
        return np.full(len(column), "", object)
    if column.null_count():
        return arrays.as_floats(column).astype(np.float32 if column.dtype == nw.Float32 else float)
    return plain(column.to_numpy())


def text(value: Any) -> str:
    """Return a category as the graph takes it."""
    value = value.item() if isinstance(value, np.generic) else value
    if value is None or (value != value) is not False:  # NaN, or pandas's NA.
        return ""
    return str(int(value) if isinstance(value, float) and value.is_integer() else value)
