"""`SimpleImputer` and `MissingIndicator`. In text, the empty string stands for a missing value."""

from typing import Any

import numpy as np

from .arithmetic import Numbers
from .data import Flow, text


def imputed(imputer: Any, flow: Flow) -> Numbers | str:
    """Return the numbers, or the tensor of strings, with the missing values filled in."""
    graph = flow.graph
    statistics = imputer.statistics_
    # The imputer drops a column that was empty in training, which it marks with NaN.
    kept = np.flatnonzero(imputer.keep_empty_features | (statistics == statistics))

    if any(isinstance(value, str) for value in statistics):
        strings, example = flow.whole()
        if imputer.add_indicator or example.dtype != object:
            raise ValueError(
                "it would give both text and numbers. Impute text in a step of its own, without "
                "add_indicator=True; a MissingIndicator can stand beside it."
            )
        is_missing = graph.add("Equal", strings, graph.constant(text(imputer.missing_values)))
        fill_values = graph.constant([text(value) for value in statistics], object)
        return graph.columns(graph.add("Where", is_missing, fill_values, strings), kept)

    is_missing = _is_missing(imputer, flow)
    filled = flow.numbers().replaced(is_missing, statistics).columns(kept)
    filled.require_finite("SimpleImputer", allow_nan=False)
    if not imputer.add_indicator:
        return filled
    return filled.beside(Numbers.of(graph, is_missing).columns(imputer.indicator_.features_))


def indicated(indicator: Any, flow: Flow) -> Numbers:
    flags = Numbers.of(flow.graph, _is_missing(indicator, flow))
    others = np.setdiff1d(np.arange(indicator.n_features_in_), indicator.features_)
    if indicator.error_on_new and len(others):
        reason = "MissingIndicator got a missing value in a column that had none in fit"
        flow.graph.fail_if_any(flags.columns(others) > 0, reason)
    return flags.columns(indicator.features_)


def _is_missing(step: Any, flow: Flow) -> str:
    """Return a boolean matrix, for columns of text and of numbers alike."""
    graph = flow.graph
    marker = step.missing_values
    parts = []
    for name, tensor in flow.tensors.items():
        if flow.arrays[name].dtype == object:
            parts.append(graph.add("Equal", tensor, graph.constant(text(marker))))
        elif text(marker) == "":
            parts.append(Numbers.of(graph, tensor).is_nan())
        else:
            # NumPy compares float32 with a Python number in float32.
            rounded = np.array(marker, np.result_type(flow.float_dtype, marker))
            parts.append(Numbers.of(graph, tensor).equals(rounded))
    return graph.joined(parts, bool)
