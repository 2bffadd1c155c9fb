"""Encoders of categories. Each finds a value's position in `categories_`, and looks up the rest.

An unknown value has the position after the last category.
"""

import warnings
from typing import Any

import numpy as np

from .arithmetic import Numbers, taken
from .data import Flow, plain, text


def one_hot(encoder: Any, flow: Flow) -> Numbers:
    blocks = []
    for column, positions in enumerate(_positions(encoder, flow)):
        groups = _groups(encoder, column)
        kept_groups = np.arange(groups.max() + 1)
        if encoder.drop_idx_ is not None and encoder.drop_idx_[column] is not None:
            kept_groups = np.delete(kept_groups, groups[encoder.drop_idx_[column]])
        if len(kept_groups):
            is_hot = taken(flow.graph, groups, positions).equals(kept_groups)
            blocks.append(Numbers.of(flow.graph, is_hot))
    return Numbers.beside(*blocks)


def _groups(encoder: Any, column: int) -> np.ndarray:
    """Return the output column for each position, before any is dropped, or -1 for none."""
    categories = encoder.categories_[column]
    all_infrequent = getattr(encoder, "infrequent_categories_", None)
    if all_infrequent is None or all_infrequent[column] is None:
        return np.append(np.arange(len(categories)), -1)

    infrequent = set(map(text, all_infrequent[column]))
    is_frequent = np.array([text(category) not in infrequent for category in categories])
    last = is_frequent.sum()
    takes_unknown = encoder.handle_unknown in ("infrequent_if_exist", "warn")
    groups = np.where(is_frequent, is_frequent.cumsum() - 1, last)
    return np.append(groups, last if takes_unknown else -1)


def ordinal(encoder: Any, flow: Flow) -> Numbers:
    # The encoder itself says which code each category has, be it infrequent or missing.
    n_rows = max(map(len, encoder.categories_))
    columns = [np.resize(known.astype(object), n_rows) for known in encoder.categories_]
    with warnings.catch_warnings(action="ignore"):  # The columns lack their names.
        codes = plain(encoder.transform(np.column_stack(columns)))

    blocks = []
    for column, positions in enumerate(_positions(encoder, flow)):
        known_codes = codes[: len(encoder.categories_[column]), column]
        table = np.append(known_codes, encoder.unknown_value or 0)
        blocks.append(taken(flow.graph, table, positions))
    return Numbers.beside(*blocks)


def target(encoder: Any, flow: Flow) -> Numbers:
    means = np.atleast_1d(encoder.target_mean_)  # A multiclass target has one for each class.
    encodings = iter(encoder.encodings_)
    blocks = [
        taken(flow.graph, np.append(next(encodings), mean), positions)
        for positions in _positions(encoder, flow)
        for mean in means
    ]
    return Numbers.beside(*blocks)


def _positions(encoder: Any, flow: Flow) -> list[str]:
    """Return a tensor of positions for each column."""
    graph = flow.graph
    found = []
    for column, (tensor, dtype) in enumerate(flow.each_column()):
        categories = encoder.categories_[column]
        if dtype.kind == "O":
            keys: list[Any] = _spellings(categories, column, flow.is_imputed)
        elif dtype.kind in "iu" and categories.dtype.kind in "iu":
            keys = categories.astype(np.int64).tolist()  # float64 would confuse large ids.
            tensor = graph.cast(tensor, np.int64)
        else:
            keys = categories.astype(float).tolist()
            tensor = graph.cast(tensor, float)

        unknown = len(keys)
        table = {key: position for position, key in enumerate(keys)}
        if dtype.kind == "O" and categories.dtype.kind == "f":  # "1.0" is the category "1".
            table = {str(number): index for index, number in enumerate(categories)} | table
        positions = graph.look_up(tensor, table, default=unknown)
        if getattr(encoder, "handle_unknown", None) == "error":
            reason = f"{type(encoder).__name__} got an unknown category in its column {column}"
            graph.fail_if_any(graph.add("Equal", positions, graph.constant(unknown)), reason)
        found.append(positions)
    return found


def _spellings(categories: np.ndarray, column: int, is_imputed: bool) -> list[str]:
    """Return the categories as the graph gets them, if it can tell them apart."""
    spellings = [text(category) for category in categories]
    blanks = [category for category in categories if text(category) == ""]
    if len(blanks) > 1 or (blanks and is_imputed):
        raise ValueError(
            f"its column {column} has the categories {blanks}, but the graph gets the empty string "
            "for every kind of missing text. Mark missing values in one way, such as np.nan, and "
            "fit again."
        )
    return spellings
