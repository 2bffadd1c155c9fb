"""A net's part of an exported graph: from X to its tensors, through the model, and to labels."""

import logging
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch

from .._data import leaves, tables
from .._data.inputs import InputSpec
from .._data.stand_ins import CodeTables
from .._targets import Labels
from . import strings
from .arithmetic import Numbers
from .data import Flow, plain
from .graph import OPSETS, Graph
from .recurrent import exportable


def features(flow: Flow, spec: InputSpec, is_named: bool) -> Any:
    """Return the tensor of each of the model's inputs, nested as the model takes them."""
    if spec.categories is not None:
        return _raw_table(flow, spec.categories, spec.code_tables)
    if is_named and spec.input_columns is None:
        return dict(flow.tensors)
    whole = flow.whole()[0]
    if spec.input_columns is None:
        return whole
    return {name: flow.graph.columns(whole, [i]) for name, i in spec.input_columns.items()}


def check_features(flow: Flow, x: Any, names: Any, allow_nan: bool) -> None:
    """Make the graph fail on numbers that a Keras net's `predict` refuses."""
    if not any(array.dtype.kind == "f" for array in flow.arrays.values()):
        return
    graph = flow.graph
    examples = x if isinstance(x, dict) else {None: x}
    for key, example in examples.items():
        if not example.numel():
            continue
        numbers = Numbers.of(graph, names if key is None else names[str(key)])
        if example.is_floating_point():
            numbers.require_finite("The net", allow_nan=allow_nan)
        else:
            is_whole = numbers.equals(numbers.apply("Floor"))
            reason = "The net got a fraction or NaN for an input of integers"
            graph.fail_if_any(graph.add("Not", is_whole), reason)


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
    graph.fail_if_any(graph.add("IsNaN", probabilities), "The probabilities are NaN")
    if not labels.exclusive:
        return graph.add("Greater", graph.cast(probabilities, float), graph.constant(0.5))
    is_matrix = labels.indicator_dtype is not None
    best = graph.add("ArgMax", probabilities, axis=-1, keepdims=int(is_matrix))
    classes = graph.constant(plain(labels.classes))
    return graph.add("Equal", best, classes) if is_matrix else graph.add("Gather", classes, best)


def _raw_table(
    flow: Flow, categories: tables.Categories, code_tables: CodeTables | None
) -> dict[str, str]:
    """Do what `tables.encode` and `stand_ins.apply` do."""
    graph = flow.graph
    numbers, texts = [], []
    for (name, tensor), known in zip(flow.tensors.items(), categories, strict=True):
        if (flow.arrays[name].dtype == object) != (known is not None):
            kind = "numbers" if known is None else "text or a categorical"
            raise ValueError(f"the column {name!r} must be {kind} in the example, as it was in fit")
        if known is None:
            numbers.append(tensor)
        else:
            texts.append(tensor)

    codes = []
    if texts:
        stripped, folded = strings.stripped_and_folded(graph, texts)
        text_categories = [known for known in categories if known is not None]
        for position, known in enumerate(text_categories):
            column_codes = _codes_of(
                graph,
                known,
                stripped=graph.columns(stripped, [position]),
                folded=graph.columns(folded, [position]),
            )
            if code_tables:
                table = graph.constant(code_tables[position], np.int64)
                column_codes = graph.add("Gather", table, column_codes)
            codes.append(column_codes)

    nothing = graph.columns((numbers or codes)[0], [])
    return {
        "numeric": graph.joined(numbers or [nothing], float),
        "categorical": graph.joined(codes or [nothing], np.int64),
    }


def _codes_of(graph: Graph, known: list[str], stripped: str, folded: str) -> str:
    """Do what `tables.codes_of` does, for one column."""
    codes = {category: code for code, category in enumerate(known, 1)}
    n_spellings = Counter(category.casefold() for category in known)
    # Categories that differ only in case must be spelled exactly.
    any_case = {
        category.casefold(): code if n_spellings[category.casefold()] == 1 else 0
        for category, code in codes.items()
    }
    exact_code = graph.look_up(stripped, codes, default=0)
    any_case_code = graph.look_up(folded, any_case, default=0)
    return graph.add("Where", graph.cast(exact_code, bool), exact_code, any_case_code)
