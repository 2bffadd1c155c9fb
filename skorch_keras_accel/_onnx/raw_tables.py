"""A net's own encoding of a data frame with text, which `_data` does for `predict`."""

from collections import Counter

import numpy as np

from .._data.stand_ins import CodeTables
from .._data.tables import Encodings as Categories
from . import strings
from .data import Flow
from .graph import Graph

#: The code of a category that is missing or unknown.
UNKNOWN = 0


def encode(flow: Flow, categories: Categories, code_tables: CodeTables | None) -> dict[str, str]:
    """Return the model's two inputs: the numbers, and the codes of the categories.

    `categories` has the known categories of each column, or None for a column of numbers.
    `code_tables` replaces the codes that training never saw by their stand-ins.
    """
    graph = flow.graph
    numbers = []
    texts = []
    for (name, tensor), known in zip(flow.tensors.items(), categories, strict=True):
        is_text = flow.arrays[name].dtype == object
        was_text = known is not None
        if is_text != was_text:
            kind = "text or a categorical" if was_text else "numbers"
            raise ValueError(f"the column {name!r} must be {kind} in the example, as it was in fit")
        if is_text:
            texts.append(tensor)
        else:
            numbers.append(tensor)

    categories_of_texts = [known for known in categories if known is not None]
    codes = _codes(graph, texts, categories_of_texts, code_tables) if texts else []

    # If the table lacks one kind of column, that input is a matrix with rows but no columns.
    any_column = numbers[0] if numbers else codes[0]
    no_columns = graph.columns(any_column, [])
    return {
        "numeric": graph.hstack(numbers or [no_columns], float),
        "categorical": graph.hstack(codes or [no_columns], np.int64),
    }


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
