"""`SimpleImputer` and `MissingIndicator`. In text, the empty string stands for a missing value."""

from typing import Any

import numpy as np

from .arithmetic import Numbers, hstack
from .data import Flow, as_text


def simple_imputer(imputer: Any, flow: Flow) -> Numbers | str:
    """Return the numbers, or the tensor of strings, with the missing values filled in."""
    # The imputer drops a column that was empty in training, and marks it with NaN. That is the
    # only value that differs from itself, and `np.isnan` would fail on text.
    has_statistic = imputer.statistics_ == imputer.statistics_
    kept_columns = np.flatnonzero(imputer.keep_empty_features | has_statistic)

    if any(isinstance(value, str) for value in imputer.statistics_):
        return flow.graph.columns(_filled_text(imputer, flow), kept_columns)

    is_missing = _is_missing(imputer, flow)
    filled = flow.numbers().replace(where=is_missing, by=imputer.statistics_)
    filled = filled.columns(kept_columns)
    filled.require_finite("SimpleImputer", allow_nan=False)
    if not imputer.add_indicator:
        return filled

    indicators = Numbers.cast(flow.graph, is_missing).columns(imputer.indicator_.features_)
    return hstack([filled, indicators])


def _filled_text(imputer: Any, flow: Flow) -> str:
    if flow.as_array().dtype != object or imputer.add_indicator:
        raise ValueError(
            "it would give both text and numbers. Impute text in a step of its own, without "
            "add_indicator=True; a MissingIndicator can stand beside it."
        )
    graph = flow.graph
    strings = flow.as_tensor()
    is_missing = graph.add("Equal", strings, graph.constant(as_text(imputer.missing_values)))
    fill_values = graph.constant([as_text(value) for value in imputer.statistics_], object)
    return graph.add("Where", is_missing, fill_values, strings)


def missing_indicator(indicator: Any, flow: Flow) -> Numbers:
    flags = Numbers.cast(flow.graph, _is_missing(indicator, flow))
    complete_columns = np.setdiff1d(np.arange(indicator.n_features_in_), indicator.features_)
    if indicator.error_on_new and len(complete_columns):
        reason = "MissingIndicator got a missing value in a column that had none in fit"
        flow.graph.fail_if_any(flags.columns(complete_columns) > 0, reason)
    return flags.columns(indicator.features_)


def _is_missing(step: Any, flow: Flow) -> str:
    """Return a boolean matrix, for columns of text and of numbers alike."""
    graph = flow.graph
    marker = step.missing_values
    marker_is_nan = as_text(marker) == ""  # None and pandas's NA also reach the graph as NaN.

    parts = []
    for name, tensor in flow.tensors.items():
        if flow.arrays[name].dtype == object:
            parts.append(graph.add("Equal", tensor, graph.constant(as_text(marker))))
        elif marker_is_nan:
            parts.append(Numbers.cast(graph, tensor).is_nan())
        else:
            # NumPy compares float32 with a Python number in float32.
            rounded_marker = np.array(marker, np.result_type(flow.float_dtype, marker))
            parts.append(Numbers.cast(graph, tensor).equals(rounded_marker))
    return graph.hstack(parts, bool)
