"""Steps that make new columns from numbers: thresholds, bins, products, projections, subsets."""

from typing import Any

import numpy as np
from scipy import sparse

from .arithmetic import Numbers, hstack, searchsorted, squared_distances
from .data import Flow


def binarizer(step: Any, flow: Flow) -> Numbers:
    # NumPy compares float32 with a Python number in float32.
    dtype = np.result_type(flow.float_dtype, step.threshold)
    is_above = flow.checked_numbers(step) > np.array(step.threshold, dtype)
    return Numbers.cast(flow.graph, is_above)


def k_bins_discretizer(step: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(step).rounded_to(step.dtype or float)
    inner_edges = []
    for column, all_edges in enumerate(step.bin_edges_):
        edges = all_edges[1:-1].astype(float)
        # A value on an edge belongs to the bin above it.
        inner_edges.append(edges - flow.provenance.margin(column, edges, flow.float_dtype))
    bins = Numbers.cast(flow.graph, searchsorted(x, inner_edges))
    if step.encode == "ordinal":
        return bins

    # Each one-hot column tests one input column for one bin.
    input_of_output = np.repeat(np.arange(len(step.n_bins_)), step.n_bins_)
    bin_of_output = np.concatenate([np.arange(n_bins) for n_bins in step.n_bins_])
    is_hot = bins.columns(input_of_output).equals(bin_of_output)
    return Numbers.cast(flow.graph, is_hot)


def polynomial_features(step: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(step)
    ones = Numbers(flow.graph, flow.graph.full(x.name, width=1, value=1.0))
    with_ones = hstack([x, ones])

    # Each output is a product of columns. The column of ones fills up the shorter products.
    n_outputs, n_inputs = step.powers_.shape
    column_of_ones = n_inputs
    degree = max(1, step.powers_.sum(axis=1).max())
    factors = np.full((n_outputs, degree), column_of_ones)
    for row, powers in zip(factors, step.powers_, strict=True):
        row[: powers.sum()] = np.repeat(np.arange(n_inputs), powers)
    return with_ones.columns(factors).reduce("ReduceProd", axis=2, keepdims=False)


def pca(step: Any, flow: Flow) -> Numbers:
    scores = (flow.checked_numbers(step) - step.mean_) @ step.components_.T
    if not step.whiten:
        return scores
    deviations = np.sqrt(step.explained_variance_)
    return scores / np.maximum(deviations, np.finfo(deviations.dtype).eps)


def fast_ica(step: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(step)
    if step.whiten:
        x = x - step.mean_
    return x @ step.components_.T


def projection(step: Any, flow: Flow) -> Numbers:
    """Convert a `TruncatedSVD` or a random projection, neither of which centers its input."""
    components = step.components_
    if sparse.issparse(components):
        components = components.toarray()
    return flow.checked_numbers(step) @ components.T


def selector(step: Any, flow: Flow) -> Numbers:
    return flow.checked_numbers(step).columns(step.get_support(indices=True))


def k_means(step: Any, flow: Flow) -> Numbers:
    """Return the distance of each row to each center."""
    squares = squared_distances(flow.checked_numbers(step), step.cluster_centers_)
    return squares.apply("Sqrt")
