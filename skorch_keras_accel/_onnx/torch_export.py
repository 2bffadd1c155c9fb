"""Adds a function of torch modules to a graph, through torch's own exporter."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import onnx
import torch
from onnxscript import opset18

from .._data import leaves
from .graph import OPSETS, Graph
from .recurrent import exportable


def add_model(
    graph: Graph, predict: Callable[[Any], Any], modules: list[torch.nn.Module], x: Any, names: Any
) -> list[str]:
    """Add `predict`, which runs the `modules`, to a graph, and return its outputs.

    `x` is an example of the model's input, and `names` has the graph's tensor for each input.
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
