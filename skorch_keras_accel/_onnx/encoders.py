"""Encoders of categories.

Each converter finds a value's position in `categories_`, and looks up the output for that position.
An unknown value has the position after the last category.
"""

import warnings
from numbers import Real
from typing import Any

import numpy as np

from . import strings
from .arithmetic import Numbers, hstack, take
from .data import Flow, as_text, plain

#: Stands for the output column of a value that `OneHotEncoder` encodes as all zeros.
NO_COLUMN = -1


def one_hot_encoder(encoder: Any, flow: Flow) -> Numbers:
    blocks = []
    for column, positions in enumerate(_category_positions(encoder, flow)):
        hot_columns = _hot_columns(encoder, column)
        kept_columns = np.arange(hot_columns.max() + 1)
        dropped_position = None if encoder.drop_idx_ is None else encoder.drop_idx_[column]
        if dropped_position is not None:
            kept_columns = np.delete(kept_columns, hot_columns[dropped_position])

        if len(kept_columns):
            is_hot = take(flow.graph, hot_columns, positions).equals(kept_columns)
            blocks.append(Numbers.cast(flow.graph, is_hot))
    return hstack(blocks)


def _hot_columns(encoder: Any, column: int) -> np.ndarray:
    """Return the output column that is 1 for each position, before any column is dropped."""
    categories = encoder.categories_[column]
    infrequent_by_column = getattr(encoder, "infrequent_categories_", None)
    if infrequent_by_column is None or infrequent_by_column[column] is None:
        return np.append(np.arange(len(categories)), NO_COLUMN)

    # The infrequent categories share one column, after those of the frequent categories.
    infrequent = {as_text(category) for category in infrequent_by_column[column]}
    is_frequent = np.array([as_text(category) not in infrequent for category in categories])
    shared_column = np.count_nonzero(is_frequent)
    hot_columns = np.full(len(categories), shared_column)
    hot_columns[is_frequent] = np.arange(shared_column)

    unknown_is_infrequent = encoder.handle_unknown in ("infrequent_if_exist", "warn")
    return np.append(hot_columns, shared_column if unknown_is_infrequent else NO_COLUMN)


def ordinal_encoder(encoder: Any, flow: Flow) -> Numbers:
    # The encoder itself says which code each category has, be it infrequent or missing. It gets a
    # table of all categories, in which the shorter columns repeat.
    n_rows = max(len(categories) for categories in encoder.categories_)
    columns = [np.resize(categories.astype(object), n_rows) for categories in encoder.categories_]
    with warnings.catch_warnings(action="ignore"):  # It would warn that the columns lack names.
        codes = plain(encoder.transform(np.column_stack(columns)))

    blocks = []
    for column, positions in enumerate(_category_positions(encoder, flow)):
        n_categories = len(encoder.categories_[column])
        table = np.append(codes[:n_categories, column], encoder.unknown_value or 0)
        blocks.append(take(flow.graph, table, positions))
    return hstack(blocks)


def target_encoder(encoder: Any, flow: Flow) -> Numbers:
    # A multiclass target has a mean for each class, and each column has an encoding for each class.
    means = np.atleast_1d(encoder.target_mean_)
    blocks = []
    for column, positions in enumerate(_category_positions(encoder, flow)):
        for class_index, mean in enumerate(means):
            encoding = encoder.encodings_[column * len(means) + class_index]
            table = np.append(encoding, mean)  # An unknown value gets the mean.
            blocks.append(take(flow.graph, table, positions))
    return hstack(blocks)


def _category_positions(encoder: Any, flow: Flow) -> list[str]:
    """Return a tensor for each column, with the position of each value in `categories_`."""
    graph = flow.graph
    positions_by_column = []
    for column, (tensor, dtype) in enumerate(flow.split_columns()):
        categories = encoder.categories_[column]
        if dtype.kind == "O":
            _check_missing_text(categories, column, is_imputed=flow.provenance.is_imputed)
            spellings = [as_text(category) for category in categories]
            table: dict[Any, int] = {text: position for position, text in enumerate(spellings)}
            if _are_numbers(categories):
                tensor = strings.respell_numbers(graph, tensor, spellings)
        else:
            # Integers stay integers, since float64 would confuse large ids.
            are_integers = dtype.kind in "iu" and categories.dtype.kind in "iu"
            key_dtype = np.int64 if are_integers else np.float64
            keys = categories.astype(key_dtype).tolist()
            table = {key: position for position, key in enumerate(keys)}
            tensor = graph.cast(tensor, key_dtype)

        unknown_position = len(categories)
        positions = graph.look_up(tensor, table, default=unknown_position)
        if getattr(encoder, "handle_unknown", None) == "error":
            is_unknown = graph.add("Equal", positions, graph.constant(unknown_position))
            reason = f"{type(encoder).__name__} got an unknown category in its column {column}"
            graph.fail_if_any(is_unknown, reason)
        positions_by_column.append(positions)
    return positions_by_column


def _are_numbers(categories: np.ndarray) -> bool:
    present = [category for category in categories.tolist() if as_text(category)]
    return all(isinstance(category, Real) for category in present)


def _check_missing_text(categories: np.ndarray, column: int, *, is_imputed: bool) -> None:
    """Raise if the graph cannot tell the kinds of missing text apart, as the encoder does."""
    blanks = [category for category in categories if as_text(category) == ""]
    if len(blanks) > 1 or (blanks and is_imputed):
        raise ValueError(
            f"its column {column} has the categories {blanks}, but the graph gets the empty string "
            "for every kind of missing text. Mark missing values in one way, such as np.nan, and "
            "fit again."
        )
