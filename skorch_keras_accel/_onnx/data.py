"""The data between two steps, both as the user's example and as tensors of the graph.

The graph has dense tensors of numbers or of strings. In NumPy, its strings have the dtype `object`.
A missing number is NaN, and a missing text is the empty string. A date is the float64 number of
seconds since 1970, and a duration or a time of day is in seconds too.
"""

from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np
from scipy import sparse
from sklearn.utils import _safe_indexing, get_tags  # Both are public, despite the underscore.

from .._data import arrays, as_dataset
from .._data.tables import reading
from .._data.tables.column import TEMPORAL, Column, Kind
from .arithmetic import Numbers
from .graph import Graph
from .provenance import Provenance

#: The key of the only tensor of data that are one array.
ARRAY_KEY = "X"


@dataclass
class Flow:
    """The data that flow into a step.

    The example passes through the real steps while the tensors pass through the graph. So the
    example tells the shapes, dtypes and column names that the tensors will have.
    """

    graph: Graph
    example: Any
    #: An array is one tensor. A dict has one for each key, and a data frame one for each column.
    tensors: dict[str, str]
    provenance: Provenance = field(default_factory=Provenance)

    @classmethod
    def from_tensor(cls, graph: Graph, example: Any, tensor: str, provenance: Provenance) -> "Flow":
        """Return the flow of a step's result, with the columns and dtypes that its example has."""
        is_frame = hasattr(example, "columns")
        tensors = {}
        for position, (name, array) in enumerate(as_arrays(example).items()):
            part = graph.columns(tensor, [position]) if is_frame else tensor
            tensors[name] = part if array.dtype == object else graph.cast(part, array.dtype)
        return cls(graph, example, tensors, provenance)

    @cached_property
    def arrays(self) -> dict[str, np.ndarray]:
        """The example of each tensor."""
        return as_arrays(self.example)

    @property
    def float_dtype(self) -> np.dtype:
        """The dtype in which scikit-learn computes with these data."""
        dtype = np.result_type(*self.arrays.values())
        return dtype if dtype.kind == "f" else np.dtype(float)

    @property
    def n_columns(self) -> int:
        """The number of columns. A vector counts as one."""
        return sum(array.shape[1] if array.ndim > 1 else 1 for array in self.arrays.values())

    def as_array(self) -> np.ndarray:
        """Return the example as one array."""
        parts = list(self.arrays.values())
        if len(parts) == 1:
            return parts[0]
        is_text = [part.dtype == object for part in parts]
        if any(is_text) and not all(is_text):
            raise ValueError("it gets both text and numbers; part them with a ColumnTransformer")
        return np.concatenate(parts, axis=1)

    def as_tensor(self) -> str:
        """Return the data as one tensor, which is like `as_array`."""
        parts = list(self.tensors.values())
        if len(parts) == 1:
            return parts[0]
        return self.graph.hstack(parts, self.as_array().dtype)

    def numbers(self) -> Numbers:
        """Return the data as one matrix of float64."""
        parts = []
        for name, tensor in self.tensors.items():
            is_text = self.arrays[name].dtype == object  # A categorical of numbers comes as text.
            parts.append(parse_numbers(self.graph, tensor) if is_text else tensor)
        return Numbers(self.graph, self.graph.hstack(parts, float))

    def checked_numbers(self, step: Any) -> Numbers:
        """Return `numbers`, and make the graph fail on those that the step refuses."""
        numbers = self.numbers()
        numbers.require_finite(type(step).__name__, allow_nan=get_tags(step).input_tags.allow_nan)
        return numbers

    def split_columns(self) -> list[tuple[str, np.dtype]]:
        """Return the tensor and the dtype of each column of a frame or a matrix."""
        columns = []
        for name, array in self.arrays.items():
            for position in range(array.shape[1]):
                tensor = self.graph.columns(self.tensors[name], [position])
                columns.append((tensor, array.dtype))
        return columns

    def select(self, columns: Any) -> "Flow":
        """Return some columns, which are given as to a `ColumnTransformer`."""
        selected = _safe_indexing(self.example, columns, axis=1)
        if hasattr(self.example, "columns"):
            return self._part_of_frame(selected)

        # Selecting from a row of column numbers turns a mask or a slice into positions.
        column_numbers = np.arange(self.example.shape[1])[None]
        positions = _safe_indexing(column_numbers, columns, axis=1)[0]
        tensor = self.graph.columns(self.tensors[ARRAY_KEY], positions)

        # An array with both text and numbers enters the graph as text.
        if self.arrays[ARRAY_KEY].dtype == object and plain(selected).dtype != object:
            tensor = parse_numbers(self.graph, tensor)
        provenance = self.provenance.select(np.ravel(positions).tolist())
        return Flow.from_tensor(self.graph, selected, tensor, provenance)

    def _part_of_frame(self, part: Any) -> "Flow":
        """Return the flow of some columns, or of one series as a text vectorizer takes it."""
        if hasattr(part, "columns"):
            names = [str(name) for name in part.columns]
            tensors = {name: self.tensors[name] for name in names}
        else:
            names = [str(part.name)]
            tensors = {ARRAY_KEY: self.tensors[names[0]]}

        position_of = {name: position for position, name in enumerate(self.tensors)}
        provenance = self.provenance.select([position_of[name] for name in names])
        return Flow(self.graph, part, tensors, provenance)


def parse_numbers(graph: Graph, strings: str) -> str:
    """Return the float64 numbers that strings spell, which may also be blank or booleans."""
    for text, number in {"": "nan", "False": "0", "True": "1"}.items():
        is_that_text = graph.add("Equal", strings, graph.constant(text))
        strings = graph.add("Where", is_that_text, graph.constant(number), strings)
    return graph.cast(strings, float)


def rows_of(X: Any, rows: np.ndarray) -> Any:
    """Return the rows at some positions of an array, a dict of arrays or a data frame."""
    named = arrays.named_arrays(X)
    if named is not None:
        return {key: rows_of(array, rows) for key, array in named.items()}
    X = X.tocsr() if sparse.issparse(X) else arrays.from_torch(X)
    return _safe_indexing(X, rows)


def count_rows(X: Any) -> int:
    """Return the number of rows in an example, and refuse a dataset."""
    if as_dataset(X) is not None:
        raise TypeError("X must be some rows as an array, a dict or a data frame, not a dataset.")
    named = arrays.named_arrays(X)
    first: Any = X if named is None else next(iter(named.values()), [])
    return first.shape[0] if hasattr(first, "shape") else len(first)


def as_arrays(X: Any) -> dict[str, np.ndarray]:
    """Return data as the graph takes them, with an array for each of its tensors."""
    if hasattr(X, "columns"):
        columns = nw.from_native(X, eager_only=True).iter_columns()
        return {str(column.name): _plain_column(column)[:, None] for column in columns}
    named = arrays.named_arrays(X)
    if named is not None:
        return {str(key): plain(array) for key, array in named.items()}
    return {ARRAY_KEY: plain(_with_seconds(X))}


def _with_seconds(X: Any) -> Any:
    """Return rows that have text or dates as an array of objects, with seconds for the dates."""
    table = reading.as_table(X)
    if table is None or not reading.has_text_or_dates(table):
        return X

    objects = table.astype(object)
    objects[arrays.are_missing(table)] = np.nan
    for position, vector in enumerate(table.T):
        column = reading.read_vector(position, vector)
        if column.kind in TEMPORAL:
            objects[:, position] = column.floats()
    return objects


def plain(data: Any) -> np.ndarray:
    """Return a dense array of numbers or, with the dtype `object`, of strings."""
    array = data.toarray() if sparse.issparse(data) else np.asarray(arrays.from_torch(data))
    if array.dtype == object:
        if any(isinstance(value, str) for value in array.flat):
            texts = [as_text(value) for value in array.flat]
            return np.array(texts, dtype=object).reshape(array.shape)
        array = np.array(array.tolist())  # NumPy finds the dtype that holds these numbers.
        if array.dtype == object and any(isinstance(value, Decimal) for value in array.flat):
            array = np.where(arrays.are_missing(array), np.nan, array).astype(float)

    if array.dtype.kind in "USO":
        return array.astype(str).astype(object)
    return array.astype(array.dtype.name)  # The name stands for this machine's byte order.


def _plain_column(series: nw.Series[Any]) -> np.ndarray:
    column = reading.read_series(series)
    if column.kind in TEMPORAL or series.dtype.is_temporal():
        return column.floats()
    if _enters_as_text(series, column):
        # The column's own texts are stripped, but the graph gets them as they are.
        return np.array([as_text(value) for value in series.to_list()], object)
    if series.null_count():
        return column.floats().astype(np.float32 if series.dtype == nw.Float32 else np.float64)
    return plain(series.to_numpy())


def _enters_as_text(series: nw.Series[Any], column: Column) -> bool:
    if column.kind == Kind.EMPTY:
        return not series.dtype.is_numeric()
    if column.kind == Kind.OTHER:
        return any(isinstance(value, str) for value in column.values)
    return column.kind == Kind.TEXT


def as_text(value: Any) -> str:
    """Return a category as the graph takes it. Any missing value is "", and 1.0 is "1"."""
    if isinstance(value, np.generic):
        value = value.item()
    # NaN differs from itself, and comparing pandas's NA gives NA instead of a bool.
    is_missing = value is None or (value != value) is not False
    if is_missing:
        return ""
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    return str(value)
