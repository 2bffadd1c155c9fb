"""A net's part of an exported graph: from X to its tensors, through the model, and to labels."""

import logging
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from .._data import leaves
from .._feeding import tables
from .._feeding.inputs import InputSpec
from .._targets import Labels
from .data import Flow, plain
from .graph import OPSETS, Graph
from .recurrent import exportable


def features(flow: Flow, spec: InputSpec, is_named: bool) -> Any:
    """Return the tensor of each of the model's inputs, nested as the model takes them."""
    if spec.categories is not None:
        return _raw_table(flow, spec.categories)
    if is_named and spec.input_columns is None:
        return dict(flow.tensors)
    whole = flow.whole()[0]
    if spec.input_columns is None:
        return whole
    return {name: flow.graph.columns(whole, [i]) for name, i in spec.input_columns.items()}


def through_model(
    graph: Graph, predict: Callable[[Any], Any], modules: list[torch.nn.Module], x: Any, names: Any
) -> list[str]:
    """Export `predict` on the example `x`, and feed it the tensors that `names` has in x's form."""
    keys = sorted(x) if isinstance(x, dict) else None
    examples = [x] if keys is None else [x[key] for key in keys]
    sources = [names] if keys is None else [names[str(key)] for key in keys]

    class Model(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.parts = torch.nn.ModuleList(modules)

        def forward(self, tensors: list[torch.Tensor]) -> list[torch.Tensor]:
            return leaves(
                predict(tensors[0] if keys is None else dict(zip(keys, tensors, strict=True)))
            )

    with _quietly(), exportable(modules), torch.no_grad():
        program = torch.onnx.export(
            Model().eval(),
            ([each.clone() for each in examples],),
            dynamic_shapes=([{0: torch.export.Dim.DYNAMIC}] * len(examples),),
            opset_version=OPSETS[""],
            verbose=False,
        )
    assert program is not None
    inputs = []
    for source, example in zip(sources, examples, strict=True):
        shaped = graph.add("Reshape", source, graph.constant([0, *example.shape[1:]]))
        source = shaped if example.numel() else source
        inputs.append(graph.cast(source, example.numpy().dtype))
    return graph.include(program.model_proto, inputs)


@contextmanager
def _quietly() -> Iterator[None]:
    """Hide what torch's exporter says about itself, such as that torchvision is missing."""
    logger = logging.getLogger("torch.onnx")
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"):
        undo.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        yield


def label(graph: Graph, probabilities: str, labels: Labels) -> str:
    """Do what `Labels.decode` does."""
    if not labels.exclusive:
        return graph.add("Greater", graph.cast(probabilities, float), graph.constant(0.5))
    is_matrix = labels.indicator_dtype is not None
    best = graph.add("ArgMax", probabilities, axis=-1, keepdims=int(is_matrix))
    classes = graph.constant(plain(labels.classes))
    return graph.add("Equal", best, classes) if is_matrix else graph.add("Gather", classes, best)


def _raw_table(flow: Flow, categories: tables.Categories) -> dict[str, str]:
    graph, numbers, codes = flow.graph, [], []
    for (name, tensor), known in zip(flow.tensors.items(), categories, strict=True):
        example = flow.arrays[name]
        if (example.dtype == object) != (known is not None):
            kind = "numbers" if known is None else "text or a categorical"
            raise ValueError(f"the column {name!r} must be {kind} in the example, as it was in fit")
        if known is None:
            numbers.append(tensor)
            continue
        cases = (case(each) for each in known for case in (str.lower, str.upper, str.title))
        keys = sorted({*known, *cases, *example.ravel()})
        values = tables.codes_of([each.strip() for each in keys], known).tolist()
        table = {"keys_strings": keys, "values_int64s": values, "default_int64": 0}
        codes.append(graph.add("LabelEncoder", tensor, domain="ai.onnx.ml", **table))
    nothing = graph.columns((numbers or codes)[0], [])
    return {
        "numeric": graph.joined(numbers or [nothing], float),
        "categorical": graph.joined(codes or [nothing], np.int64),
    }
