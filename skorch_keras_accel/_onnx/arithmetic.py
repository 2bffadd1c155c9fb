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
    """A float64 tensor. A comparison returns the name of a boolean tensor."""

    graph: Graph
    name: str

    @classmethod
    def of(cls, graph: Graph, tensor: str) -> "Numbers":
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

    def replaced(self, where: str, by: Operand) -> "Numbers":
        return Numbers(self.graph, self.graph.add("Where", where, self._tensor(by), self.name))

    def clipped(self, low: Operand, high: Operand) -> "Numbers":
        """Limit the values to a range. Unlike ONNX's Clip, this is sure to keep a NaN."""
        return self.replaced(self < low, low).replaced(self > high, high)

    def rounded_to(self, dtype: DTypeLike) -> "Numbers":
        """Round as storing the values in an array of this dtype would."""
        return Numbers.of(self.graph, self.graph.cast(self.name, dtype))

    def columns(self, positions: ArrayLike) -> "Numbers":
        return Numbers(self.graph, self.graph.columns(self.name, positions))

    def beside(self, *others: "Numbers") -> "Numbers":
        return self.apply("Concat", *others, axis=1)

    def reduced(self, operator: str, axis: int = 1, keepdims: bool = True) -> "Numbers":
        axes = self.graph.constant([axis])
        name = self.graph.add(operator, self.name, axes, keepdims=int(keepdims))
        return Numbers(self.graph, name)

    def require_finite(self, subject: str, allow_nan: bool) -> None:
        """Make the graph fail on infinity and, unless it is allowed, on NaN."""
        if allow_nan:
            self.graph.fail_if_any(self.apply("IsInf").name, f"{subject} got infinity")
        else:
            # One such value spoils the sum of all, and infinity minus itself is NaN too.
            total = Numbers(self.graph, self.graph.add("ReduceSum", self.name, keepdims=0))
            self.graph.fail_if_any((total - total).is_nan(), f"{subject} got NaN or infinity")


def taken(graph: Graph, values: ArrayLike, positions: str) -> Numbers:
    """Return `values[positions]`."""
    return Numbers(graph, graph.add("Gather", graph.constant(values, float), positions))


def search_sorted(x: Numbers, edges: Sequence[np.ndarray]) -> str:
    """Do `np.searchsorted(edges[i], x[:, i], side="right")` for each column i, by bisection."""
    graph = x.graph
    n_rounds = max(1, *map(len, edges)).bit_length()
    width = 2**n_rounds
    # No value is at or above NaN, so the search never enters the padding.
    padded = np.full((len(edges), width), np.nan)
    for row, column_edges in zip(padded, edges, strict=True):
        row[1 : len(column_edges) + 1] = column_edges
    all_edges = graph.constant(padded.ravel())

    starts = graph.constant(width * np.arange(len(edges)))
    found = starts
    for power in reversed(range(n_rounds)):
        candidate = graph.add("Add", found, graph.constant(2**power))
        edge = Numbers(graph, graph.add("Gather", all_edges, candidate))
        found = graph.add("Where", x >= edge, candidate, found)
    return graph.add("Sub", found, starts)


def interpolated(x: Numbers, knots: np.ndarray, values: np.ndarray) -> Numbers:
    """Do `np.interp(x[:, i], knots[i], values)` for each column i."""
    graph = x.graph
    gaps = np.diff(knots, append=knots[:, -1:])
    rises = np.diff(values, append=values[-1])
    slopes = np.divide(rises, gaps, out=np.zeros(gaps.shape), where=gaps > 0)

    segment = search_sorted(x, list(knots[:, 1:]))
    starts = graph.constant(len(values) * np.arange(len(knots)))
    position = graph.add("Add", segment, starts)
    distance = x.clipped(knots[:, 0], knots[:, -1]) - taken(graph, knots.ravel(), position)
    return distance * taken(graph, slopes.ravel(), position) + taken(graph, values, segment)
