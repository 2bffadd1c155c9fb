"""`Graph`: one ONNX graph, put together from operators and from graphs that others exported."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import compose, helper, numpy_helper

OPSETS = {"": 20, "ai.onnx.ml": 4}
IR_VERSION = 10


class Graph:
    """Each method takes the names of tensors, and returns the name of the tensor that it adds."""

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="skorch_keras_accel")
        self._opsets = dict(OPSETS)
        self._numbers = count()
        self._checks: list[str] = []
        self._functions: dict[tuple[str, str], onnx.FunctionProto] = {}

    def input(self, name: str, like: np.ndarray) -> str:
        self._graph.input.append(_declared(name, like))
        return name

    def output(self, name: str, tensor: str, like: np.ndarray) -> None:
        """Make a tensor an output, in the shape and dtype of `like` with any number of rows."""
        if any(each.name == name for each in self._graph.input):
            raise ValueError(f"X has a column or key {name!r}, like an output. Rename it.")
        shape = self.constant([-1, *like.shape[1:]])
        # Each check gives 0. A runtime could leave out a check that no output depends on.
        for check in self._checks:
            shape = self.add("Add", shape, check)
        tensor = self.add("Reshape", tensor, shape)
        tensor = tensor if like.dtype == object else self.cast(tensor, like.dtype)
        self._graph.node.append(helper.make_node("Identity", [tensor], [name]))
        self._graph.output.append(_declared(name, like))

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        name = f"{operator}/{next(self._numbers)}"
        self._graph.node.append(helper.make_node(operator, inputs, [name], name, **attributes))
        self._opsets.setdefault(attributes.get("domain", ""), 1)
        return name

    def fail_if_any(self, condition: str, reason: str) -> None:
        """Make a run fail, with the reason in its error, if a boolean tensor is true anywhere.

        ONNX has no assertion. An index out of bounds is an error, though, which names its node.
        """
        n_true = self.add("ReduceSum", self.cast(condition, np.int64), keepdims=0)
        self._checks.append(self.add("Gather", self.constant([0]), n_true))
        self._graph.node[-1].name = f"{reason} (check {len(self._checks)})"

    def look_up(self, tensor: str, table: Mapping[Any, Any], default: int | str) -> str:
        """Replace each element by its value in a table, whose keys have the tensor's dtype."""
        return self.add(
            "LabelEncoder",
            tensor,
            domain="ai.onnx.ml",
            keys_tensor=_as_tensor(list(table)),
            values_tensor=_as_tensor(list(table.values())),
            default_tensor=_as_tensor([default]),
        )

    def sliced(
        self, tensor: str, start: int, stop: int | None = None, step: int = 1, axis: int = 1
    ) -> str:
        """Return `start:stop:step` of the columns, or of another axis."""
        end = np.iinfo(np.int64).max if stop is None else stop
        bounds = [self.constant([value]) for value in (start, end, axis, step)]
        return self.add("Slice", tensor, *bounds)

    def filled(self, like: str, width: int, value: ArrayLike) -> str:
        """Return a matrix of one value, with as many rows as `like`."""
        n_rows = self.add("Shape", like, end=1)
        shape = self.add("Concat", n_rows, self.constant([width]), axis=0)
        return self.add("Expand", self.constant(value), shape)

    def smallest(self, tensor: str, k: int) -> str:
        """Return the positions of the k smallest values in each row."""
        positions = self.add("TopK", tensor, self.constant([k]), largest=0)
        self._graph.node[-1].output.insert(0, f"{positions}/values")
        return positions

    def loop_body(self) -> "Graph":
        """Return an empty graph whose names do not clash with this graph's."""
        body = Graph()
        body._numbers = self._numbers
        return body

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = f"constant/{next(self._numbers)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self.add("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, tensor: str, positions: ArrayLike) -> str:
        return self.add("Gather", tensor, self.constant(positions, np.int64), axis=1)

    def joined(self, tensors: Sequence[str], dtype: DTypeLike) -> str:
        """Put tensors side by side."""
        is_text = np.dtype(dtype) == object
        parts = tensors if is_text else [self.cast(each, dtype) for each in tensors]
        return self.add("Concat", *parts, axis=1)

    def include(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """Add another model, which is fed the given tensors, and return its outputs."""
        inner = compose.add_prefix_graph(model.graph, f"{next(self._numbers)}/")
        for ours, theirs in zip(inputs, inner.input, strict=True):
            self._graph.node.append(helper.make_node("Identity", [ours], [theirs.name]))
        for node in inner.node:
            node.ClearField("metadata_props")  # torch puts stack traces there, with file paths.
        self._graph.node.extend(inner.node)
        self._graph.initializer.extend(inner.initializer)
        self._functions |= {(each.domain, each.name): each for each in model.functions}
        self._opsets = {each.domain: each.version for each in model.opset_import} | self._opsets
        return [each.name for each in inner.output]

    def model(self) -> onnx.ModelProto:
        return helper.make_model(
            self._graph,
            opset_imports=[helper.make_opsetid(*each) for each in self._opsets.items()],
            functions=list(self._functions.values()),
            ir_version=IR_VERSION,
            producer_name="skorch_keras_accel",
        )


def _declared(name: str, like: np.ndarray) -> onnx.ValueInfoProto:
    element = helper.np_dtype_to_tensor_dtype(like.dtype)
    return helper.make_tensor_value_info(name, element, ["batch", *like.shape[1:]])


def _as_tensor(values: list[Any]) -> onnx.TensorProto:
    # NumPy's own string dtype would drop a NUL at the end of a string.
    dtype = object if isinstance(values[0], str) else None
    return numpy_helper.from_array(np.array(values, dtype))
