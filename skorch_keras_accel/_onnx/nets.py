"""A net's part of an exported graph: from X to its inputs, through the model, and to labels."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnxscript import opset18

from .._data import leaves
from .._data.inputs import InputSpec
from .._targets import Labels
from . import raw_tables
from .arithmetic import Numbers
from .data import Flow, plain
from .graph import OPSETS, Graph
from .recurrent import exportable


def features(flow: Flow, spec: InputSpec, is_named: bool) -> Any:
    """Return the graph's tensor for each of the model's inputs, nested as the model takes them.

    `is_named` tells whether the model takes a dict.
    """
    if spec.categories is not None:
        return raw_tables.encode(flow, spec.categories, spec.code_tables)
    if spec.input_columns is not None:
        table = flow.as_tensor()
        return {
            name: flow.graph.columns(table, [position])
            for name, position in spec.input_columns.items()
        }
    return dict(flow.tensors) if is_named else flow.as_tensor()


def check_features(flow: Flow, x: Any, names: Any, allow_nan: bool) -> None:
    """Make the graph fail on numbers that a Keras net's `predict` refuses.

    `x` is an example of the model's input, and `names` is the result of `features`.
    """
    if not any(array.dtype.kind == "f" for array in flow.arrays.values()):
        return

    if isinstance(x, dict):
        for key, example in x.items():
            _check_input(flow.graph, names[str(key)], example, allow_nan=allow_nan)
    else:
        _check_input(flow.graph, names, x, allow_nan=allow_nan)


def _check_input(graph: Graph, tensor: str, example: torch.Tensor, *, allow_nan: bool) -> None:
    if not example.numel():
        return
    numbers = Numbers.cast(graph, tensor)
    if example.is_floating_point():
        numbers.require_finite("The net", allow_nan=allow_nan)
    else:
        is_whole = numbers.equals(numbers.apply("Floor"))
        reason = "The net got a fraction or NaN for an input of integers"
        graph.fail_if_any(graph.add("Not", is_whole), reason)


def through_model(
    graph: Graph, predict: Callable[[Any], Any], modules: list[torch.nn.Module], x: Any, names: Any
) -> list[str]:
    """Add `predict`, which runs the `modules`, to a graph, and return its outputs.

    `x` is an example of the model's input, and `names` is the result of `features`.
    """
    if isinstance(x, dict):
        keys = sorted(x)
        examples = [x[key] for key in keys]
        tensors = [names[str(key)] for key in keys]
    else:
        keys = None
        examples = [x]
        tensors = [names]

    with _quietly(), exportable(modules), torch.no_grad():
        exported = _export(_FlatModel(predict, modules, keys), examples)

    inputs = []
    for tensor, example in zip(tensors, examples, strict=True):
        # In a shape, ONNX reads 0 as "keep this axis". So an input without columns, such as the
        # numbers of a table that has only text, cannot be reshaped.
        if example.numel():
            tensor = graph.add("Reshape", tensor, graph.constant([0, *example.shape[1:]]))
        inputs.append(graph.cast(tensor, example.numpy().dtype))
    return graph.include(exported, inputs)


class _FlatModel(torch.nn.Module):
    """Wraps `predict` as a module that takes and returns a list of tensors.

    `keys` names the inputs if `predict` takes a dict. It is None if `predict` takes one tensor.
    """

    def __init__(
        self, predict: Callable[[Any], Any], modules: list[torch.nn.Module], keys: list[Any] | None
    ) -> None:
        super().__init__()
        self.predict = predict
        self.input_keys = keys
        self.parts = torch.nn.ModuleList(modules)  # The exporter finds the weights here.

    def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
        if self.input_keys is None:
            return leaves(self.predict(tensors[0]))
        return leaves(self.predict(dict(zip(self.input_keys, tensors, strict=True))))


def _export(model: _FlatModel, examples: list[torch.Tensor]) -> onnx.ModelProto:
    any_number_of_rows = {0: torch.export.Dim.DYNAMIC}
    program = torch.onnx.export(
        model.eval(),
        args=([example.clone() for example in examples],),
        dynamic_shapes=([any_number_of_rows] * len(examples),),
        opset_version=OPSETS[""],
        custom_translation_table={torch.ops.aten.squeeze.dim: _squeeze},
        verbose=False,
    )
    assert program is not None
    return program.model_proto


def _squeeze(tensor: Any, dim: int) -> Any:
    """Translate torch's `squeeze`, which leaves an axis alone unless its size is 1.

    The exporter would use ONNX's `Squeeze`, which fails on such an axis. Keras's `take` squeezes
    one, as when a quantized `Embedding` looks up its scales.
    """
    if len(tensor.shape) > 0 and tensor.shape[dim] == 1:
        return opset18.Squeeze(tensor, [dim])  # type: ignore[arg-type]
    return opset18.Identity(tensor)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide what torch's exporter says about itself, such as that torchvision is missing."""
    logger = logging.getLogger("torch.onnx")
    level = logger.level
    logger.setLevel(logging.ERROR)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logger.setLevel(level)


def label(graph: Graph, probabilities: str, labels: Labels) -> str:
    """Turn probabilities into the predicted labels, as `Labels.decode` does."""
    graph.fail_if_any(graph.add("IsNaN", probabilities), "The probabilities are NaN")
    if not labels.exclusive:
        return graph.add("Greater", graph.cast(probabilities, float), graph.constant(0.5))

    classes = graph.constant(plain(labels.classes))
    if labels.indicator_dtype is None:
        best = graph.add("ArgMax", probabilities, axis=-1, keepdims=0)
        return graph.add("Gather", classes, best)
    best = graph.add("ArgMax", probabilities, axis=-1, keepdims=1)
    return graph.add("Equal", best, classes)
