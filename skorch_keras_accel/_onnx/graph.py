"""`Graph`: one ONNX graph, put together from operators and from graphs that torch exported."""

from collections.abc import Mapping, Sequence
from itertools import count
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike, DTypeLike
from onnx import compose, helper, numpy_helper

#: The version of each domain of operators. ONNX's main domain is named by the empty string.
OPSETS = {"": 20, "ai.onnx.ml": 4}
IR_VERSION = 10


class Graph:
    """Builds an ONNX graph, in which a tensor is known by its name.

    Most methods take the names of tensors, and return the name of the tensor that they add.
    """

    def __init__(self) -> None:
        self._graph = onnx.GraphProto(name="skorch_keras_accel")
        self._opsets = dict(OPSETS)
        self._serial_numbers = count()
        self._checks: list[str] = []
        self._functions: dict[tuple[str, str], onnx.FunctionProto] = {}

    def input(self, name: str, like: np.ndarray) -> str:
        """Add an input, in the shape and dtype of `like` with any number of rows."""
        self._graph.input.append(_value_info(name, like))
        return name

    def output(self, name: str, tensor: str, like: np.ndarray) -> None:
        """Make a tensor an output, in the shape and dtype of `like` with any number of rows."""
        if any(graph_input.name == name for graph_input in self._graph.input):
            raise ValueError(f"X has a column or key {name!r}, like an output. Rename it.")

        # A runtime could leave out a check that no output depends on. So the result of each check,
        # which is 0, is added to the output's shape.
        shape = self.constant([-1, *like.shape[1:]])
        for check in self._checks:
            shape = self.add("Add", shape, check)

        tensor = self.add("Reshape", tensor, shape)
        if like.dtype != object:
            tensor = self.cast(tensor, like.dtype)
        self._alias(tensor, name=name)
        self._graph.output.append(_value_info(name, like))

    def _alias(self, tensor: str, *, name: str) -> None:
        self._graph.node.append(helper.make_node("Identity", [tensor], [name]))

    def add(self, operator: str, *inputs: str, **attributes: Any) -> str:
        """Add one of ONNX's operators that has a single output."""
        name = f"{operator}/{next(self._serial_numbers)}"
        node = helper.make_node(operator, inputs, outputs=[name], name=name, **attributes)
        self._graph.node.append(node)
        self._opsets.setdefault(attributes.get("domain", ""), 1)
        return name

    def constant(self, value: ArrayLike, dtype: DTypeLike | None = None) -> str:
        name = f"constant/{next(self._serial_numbers)}"
        self._graph.initializer.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def cast(self, tensor: str, dtype: DTypeLike) -> str:
        return self.add("Cast", tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def columns(self, tensor: str, positions: ArrayLike) -> str:
        """Return `tensor[:, positions]`."""
        return self.add("Gather", tensor, self.constant(positions, np.int64), axis=1)

    def slice(
        self, tensor: str, *, start: int = 0, stop: int | None = None, step: int = 1, axis: int = 1
    ) -> str:
        """Return `start:stop:step` of the columns, or of another axis."""
        if stop is None:
            stop = np.iinfo(np.int64).max
        arguments = [self.constant([value]) for value in (start, stop, axis, step)]
        return self.add("Slice", tensor, *arguments)

    def hstack(self, tensors: Sequence[str], dtype: DTypeLike) -> str:
        """Put tensors side by side. Text has the dtype `object`, and numbers are cast."""
        if np.dtype(dtype) != object:
            tensors = [self.cast(tensor, dtype) for tensor in tensors]
        return self.add("Concat", *tensors, axis=1)

    def full(self, like: str, *, width: int, value: ArrayLike) -> str:
        """Return a matrix of one value, or of one row, with as many rows as `like`."""
        n_rows = self.add("Shape", like, end=1)
        shape = self.add("Concat", n_rows, self.constant([width]), axis=0)
        return self.add("Expand", self.constant(value), shape)

    def smallest(self, tensor: str, k: int) -> str:
        """Return the positions of the k smallest values in each row."""
        positions = self.add("TopK", tensor, self.constant([k]), largest=0)
        # TopK has two outputs. The first is the values, which need a name although they are unused.
        self._graph.node[-1].output.insert(0, f"{positions}/values")
        return positions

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

    def fail_if_any(self, condition: str, reason: str) -> None:
        """Make a run fail, with the reason in its error, if a boolean tensor is true anywhere.

        ONNX has no assertion. But an index out of bounds is an error, and that error names its
        node. So the number of true values indexes the list `[0]`, in a node named after the reason.
        """
        n_true = self.add("ReduceSum", self.cast(condition, np.int64), keepdims=0)
        self._checks.append(self.add("Gather", self.constant([0]), n_true))
        self._graph.node[-1].name = f"{reason} (check {len(self._checks)})"

    def loop_body(self) -> "Graph":
        """Return an empty graph whose names do not clash with this graph's."""
        body = Graph()
        body._serial_numbers = self._serial_numbers
        return body

    def include(self, model: onnx.ModelProto, inputs: Sequence[str]) -> list[str]:
        """Add another model, which is fed the given tensors, and return its outputs."""
        inner = compose.add_prefix_graph(model.graph, f"{next(self._serial_numbers)}/")
        for tensor, inner_input in zip(inputs, inner.input, strict=True):
            self._alias(tensor, name=inner_input.name)

        for node in inner.node:
            node.ClearField("metadata_props")  # torch puts stack traces there, with file paths.
        self._graph.node.extend(inner.node)
        self._graph.initializer.extend(inner.initializer)

        for function in model.functions:
            self._functions[function.domain, function.name] = function
        inner_opsets = {opset.domain: opset.version for opset in model.opset_import}
        self._opsets = inner_opsets | self._opsets
        return [inner_output.name for inner_output in inner.output]

    def model(self) -> onnx.ModelProto:
        """Return the graph as a model that can be saved and run."""
        opsets = [helper.make_opsetid(domain, version) for domain, version in self._opsets.items()]
        return helper.make_model(
            self._graph,
            opset_imports=opsets,
            functions=list(self._functions.values()),
            ir_version=IR_VERSION,
            producer_name="skorch_keras_accel",
        )


def _value_info(name: str, like: np.ndarray) -> onnx.ValueInfoProto:
    element_type = helper.np_dtype_to_tensor_dtype(like.dtype)
    return helper.make_tensor_value_info(name, element_type, ["batch", *like.shape[1:]])


def _as_tensor(values: list[Any]) -> onnx.TensorProto:
    # NumPy's own string dtype would drop a NUL at the end of a string.
    dtype = object if isinstance(values[0], str) else None
    return numpy_helper.from_array(np.array(values, dtype))
