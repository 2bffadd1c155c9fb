"""`Numbers`: a float64 tensor of a graph, on which Python's operators add nodes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from .graph import Graph

Operand: TypeAlias = "Numbers | ArrayLike"


@dataclass(frozen=True, eq=False)
class Numbers:
    """A float64 tensor that computes like a NumPy array, by adding nodes to its graph.

    It must be the left operand of an operator. A comparison returns the name of a boolean tensor.
    """

    graph: Graph
    name: str

    @classmethod
    def cast(cls, graph: Graph, tensor: str) -> "Numbers":
        """Convert a tensor of any dtype. One that is float64 can go to the constructor."""
        return cls(graph, graph.cast(tensor, float))

    def apply(self, operator: str, *others: Operand, **attributes: Any) -> "Numbers":
        """Add an ONNX operator whose first input is this tensor."""
        inputs = [self._tensor(other) for other in others]
        return Numbers(self.graph, self.graph.add(operator, self.name, *inputs, **attributes))

    def _tensor(self, value: Operand) -> str:
        return value.name if isinstance(value, Numbers) else self.graph.constant(value, float)

    def __add__(self, other: Operand) -> "Numbers":
        return self.apply("Add", other)

    def __sub__(self, other: Operand) -> "Numbers":
        return self.apply("Sub", other)

    def __mul__(self, other: Operand) -> "Numbers":
        return self.apply("Mul", other)

    def __truediv__(self, other: Operand) -> "Numbers":
        return self.apply("Div", other)

    def __matmul__(self, other: Operand) -> "Numbers":
        return self.apply("MatMul", other)

    def __neg__(self) -> "Numbers":
        return self.apply("Neg")

    def __lt__(self, other: Operand) -> str:
        return self.apply("Less", other).name

    def __le__(self, other: Operand) -> str:
        return self.apply("LessOrEqual", other).name

    def __gt__(self, other: Operand) -> str:
        return self.apply("Greater", other).name

    def __ge__(self, other: Operand) -> str:
        return self.apply("GreaterOrEqual", other).name

    def equals(self, other: Operand) -> str:
        return self.apply("Equal", other).name

    def is_nan(self) -> str:
        return self.apply("IsNaN").name

    def replace(self, *, where: str, by: Operand) -> "Numbers":
        """Return `np.where(where, by, self)`."""
        return Numbers(self.graph, self.graph.add("Where", where, self._tensor(by), self.name))

    def clip(self, low: Operand, high: Operand) -> "Numbers":
        """Limit the values to a range. Unlike ONNX's Clip, this is sure to keep a NaN."""
        raised = self.replace(where=self < low, by=low)
        return raised.replace(where=self > high, by=high)

    def rounded_to(self, dtype: DTypeLike) -> "Numbers":
        """Round as storing the values in an array of this dtype would."""
        return Numbers.cast(self.graph, self.graph.cast(self.name, dtype))

    def columns(self, positions: ArrayLike) -> "Numbers":
        """Return `self[:, positions]`."""
        return Numbers(self.graph, self.graph.columns(self.name, positions))

    def sum(self, axis: int = 1, *, keepdims: bool = True) -> "Numbers":
        return self.reduce("ReduceSum", axis, keepdims=keepdims)

    def reduce(self, operator: str, axis: int = 1, *, keepdims: bool = True) -> "Numbers":
        """Apply one of ONNX's reductions, such as ReduceMax, along an axis."""
        axes = self.graph.constant([axis])
        name = self.graph.add(operator, self.name, axes, keepdims=int(keepdims))
        return Numbers(self.graph, name)

    def require_finite(self, subject: str, *, allow_nan: bool) -> None:
        """Make the graph fail on infinity and, unless it is allowed, on NaN."""
        if allow_nan:
            self.graph.fail_if_any(self.apply("IsInf").name, f"{subject} got infinity")
        else:
            # One such value spoils the sum of all, and infinity minus itself is NaN too.
            total = self.apply("ReduceSum", keepdims=0)
            self.graph.fail_if_any((total - total).is_nan(), f"{subject} got NaN or infinity")


def hstack(blocks: Sequence[Numbers]) -> Numbers:
    """Put matrices side by side."""
    first, *rest = blocks
    return first.apply("Concat", *rest, axis=1)


def take(graph: Graph, values: ArrayLike, positions: str) -> Numbers:
    """Return `values[positions]`, for constant values."""
    return Numbers(graph, graph.add("Gather", graph.constant(values, float), positions))


def searchsorted(x: Numbers, edges: Sequence[np.ndarray]) -> str:
    """Do `np.searchsorted(edges[i], x[:, i], side="right")` for each column i, by bisection."""
    graph = x.graph
    most_edges = max(len(column_edges) for column_edges in edges)
    n_rounds = max(1, most_edges).bit_length()
    width = 2**n_rounds

    # A table has a row for each column of x, in which place k holds the k-th edge, counted from 1.
    # No value is at or above NaN, so the search never enters the padding.
    table = np.full((len(edges), width), np.nan)
    for row, column_edges in zip(table, edges, strict=True):
        row[1 : len(column_edges) + 1] = column_edges
    flat_table = graph.constant(table.ravel())
    row_starts = graph.constant(width * np.arange(len(edges)))

    # Each round tries a step half as long as the last, and takes it if x reaches the edge there.
    position = row_starts
    for power in reversed(range(n_rounds)):
        candidate = graph.add("Add", position, graph.constant(2**power))
        edge = Numbers(graph, graph.add("Gather", flat_table, candidate))
        position = graph.add("Where", x >= edge, candidate, position)
    return graph.add("Sub", position, row_starts)


def interp(x: Numbers, *, knots: np.ndarray, values: np.ndarray) -> Numbers:
    """Do `np.interp(x[:, i], knots[i], values)` for each column i."""
    graph = x.graph
    gaps = np.diff(knots, append=knots[:, -1:])
    rises = np.diff(values, append=values[-1])
    slopes = np.divide(rises, gaps, out=np.zeros(gaps.shape), where=gaps > 0)

    segment = searchsorted(x, list(knots[:, 1:]))
    row_starts = graph.constant(len(values) * np.arange(len(knots)))
    flat_segment = graph.add("Add", segment, row_starts)

    inside = x.clip(knots[:, 0], knots[:, -1])
    past_knot = inside - take(graph, knots.ravel(), flat_segment)
    rise = past_knot * take(graph, slopes.ravel(), flat_segment)
    return rise + take(graph, values, segment)


def squared_distances(x: Numbers, points: np.ndarray) -> Numbers:
    """Return the squared Euclidean distance of each row to each point."""
    # Far from the origin, the three terms below would cancel each other's digits.
    origin = points.mean(axis=0, dtype=float)
    x = x - origin
    points = points - origin

    squares = (x * x).sum() - x @ (2 * points.T) + (points**2).sum(axis=1)
    return squares.clip(0, np.inf)
