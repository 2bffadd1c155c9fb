"""A net's own encoding of a raw table, which `_data/tables` does for `predict`."""

from collections import Counter
from typing import Any

import narwhals.stable.v2 as nw
import numpy as np

from .._data.tables import reading
from .._data.tables.column import Kind
from .._data.tables.encoding import Encodings, kind_of
from .._data.tables.stand_ins import CodeTables
from . import dates, strings
from .arithmetic import Numbers
from .data import Flow, parse_numbers
from .graph import Graph

#: The code of a category that is missing or unknown.
UNKNOWN = 0


def encode(flow: Flow, encodings: Encodings, code_tables: CodeTables | None) -> dict[str, str]:
    """Return the model's two inputs: the numbers, and the codes of the categories.

    `code_tables` replaces the codes that training never saw by their stand-ins.
    """
    graph = flow.graph
    is_frame = hasattr(flow.example, "columns")
    labels = list(flow.tensors) if is_frame else range(len(encodings))
    numbers = []
    texts = []
    columns = zip(labels, flow.split_columns(), encodings, strict=True)
    for position, (label, (tensor, dtype), encoding) in enumerate(columns):
        kind = kind_of(encoding)
        if kind == Kind.EMPTY:
            continue

        is_text = dtype == np.dtype(object)
        if is_text and kind != Kind.TEXT and not is_frame:  # An array is text throughout, or not.
            tensor = parse_numbers(graph, tensor)
        elif is_text != (kind == Kind.TEXT):
            held = "text or a categorical" if kind == Kind.TEXT else kind
            raise ValueError(
                f"the column {label!r} must be {held} in the example, as it was in fit"
            )

        if encoding is None:
            numbers.append(tensor)
        elif isinstance(encoding, list):
            if is_frame and _has_numeric_categories(flow.example, position):
                tensor = strings.respell_numbers(graph, tensor, encoding)
            texts.append(tensor)
        else:
            numbers += [part.name for part in dates.convert(Numbers.cast(graph, tensor), encoding)]

    categories_of_texts = [known for known in encodings if isinstance(known, list)]
    codes = _codes(graph, texts, categories_of_texts, code_tables) if texts else []

    # If the table lacks one kind of column, that input is a matrix with rows but no columns.
    any_column = numbers[0] if numbers else codes[0]
    no_columns = graph.columns(any_column, [])
    return {
        "numeric": graph.hstack(numbers or [no_columns], float),
        "categorical": graph.hstack(codes or [no_columns], np.int64),
    }


def _has_numeric_categories(frame: Any, position: int) -> bool:
    """Tell whether `predict` gets a column as numbers, which the graph gets spelled out."""
    series = nw.from_native(frame, eager_only=True)[:, position]
    if reading.read_series(series).category_kind == Kind.NUMBERS:
        return True
    # All values of a short example may be missing. The dtype of pandas then still tells.
    dtype = getattr(series.to_native(), "dtype", None)
    categories = getattr(dtype, "categories", None)
    return getattr(categories, "inferred_type", None) in ("integer", "floating")


def _codes(
    graph: Graph, texts: list[str], categories: list[list[str]], code_tables: CodeTables | None
) -> list[str]:
    """Return a column of codes for each column of text."""
    stripped, folded = strings.stripped_and_folded(graph, texts)
    columns = []
    for position, known in enumerate(categories):
        codes = _look_up_codes(
            graph,
            known,
            stripped=graph.columns(stripped, [position]),
            folded=graph.columns(folded, [position]),
        )
        if code_tables:
            codes = graph.add("Gather", graph.constant(code_tables[position], np.int64), codes)
        columns.append(codes)
    return columns


def _look_up_codes(graph: Graph, known: list[str], *, stripped: str, folded: str) -> str:
    """Find the category of each text in a column: as it is spelled, or else in any letter case."""
    by_spelling = {category: code for code, category in enumerate(known, start=1)}

    # Categories that differ only in case must be spelled exactly.
    n_spellings = Counter(category.casefold() for category in known)
    in_any_case = {}
    for category, code in by_spelling.items():
        key = category.casefold()
        in_any_case[key] = code if n_spellings[key] == 1 else UNKNOWN

    exact_code = graph.look_up(stripped, by_spelling, default=UNKNOWN)
    any_case_code = graph.look_up(folded, in_any_case, default=UNKNOWN)
    is_exact = graph.cast(exact_code, bool)  # Only `UNKNOWN` is 0.
    return graph.add("Where", is_exact, exact_code, any_case_code)
