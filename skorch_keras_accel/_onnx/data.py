"""`Flow`: the data between two steps, both as an example and as tensors of the graph."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing

from .._data import arrays, as_dataset
from .graph import Graph

#: The name of the only tensor of data that are one array.
WHOLE = "X"


@dataclass
class Flow:
    """An array is one tensor. A dict has one for each key, and a data frame for each column."""

    graph: Graph
    example: Any
    tensors: dict[str, str]

    @classmethod
    def of(cls, graph: Graph, example: Any, tensor: str) -> "Flow":
        """Return the flow of a step's result, which the graph has as one tensor."""
        if not hasattr(example, "columns"):
            return cls(graph, example, {WHOLE: tensor})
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

    def select(self, columns: Any) -> "Flow":
        """Return some columns, which are given as to a `ColumnTransformer`."""
        chosen = _safe_indexing(self.example, columns, axis=1)
        if hasattr(chosen, "columns"):
            return Flow(self.graph, chosen, {str(k): self.tensors[str(k)] for k in chosen.columns})
        if hasattr(self.example, "columns"):  # A single column, as for a text vectorizer.
            return Flow(self.graph, chosen, {WHOLE: self.tensors[str(chosen.name)]})
        positions = _safe_indexing(np.arange(self.example.shape[1])[None], columns, axis=1)[0]
        return Flow.of(self.graph, chosen, self.graph.columns(self.tensors[WHOLE], positions))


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
