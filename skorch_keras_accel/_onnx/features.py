"""Steps that make new columns from numbers: thresholds, bins, products, projections, subsets."""

from typing import Any

import numpy as np
from scipy import sparse

from .arithmetic import Numbers, search_sorted
from .data import Flow


def binarized(binarizer: Any, flow: Flow) -> Numbers:
    # NumPy compares float32 with a Python number in float32.
    dtype = np.result_type(flow.float_dtype, binarizer.threshold)
    is_above = flow.checked_numbers(binarizer) > np.array(binarizer.threshold, dtype)
    return Numbers.of(flow.graph, is_above)


def binned(discretizer: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(discretizer).rounded_to(discretizer.dtype or float)
    inner_edges = [edges[1:-1].astype(float) for edges in discretizer.bin_edges_]
    if flow.is_approximate:
        inner_edges = [_lowered(edges, flow.float_dtype) for edges in inner_edges]
    bins = Numbers.of(flow.graph, search_sorted(x, inner_edges))
    if discretizer.encode == "ordinal":
        return bins
    n_bins = discretizer.n_bins_
    source_of_output = np.repeat(np.arange(len(n_bins)), n_bins)
    bin_of_output = np.concatenate([np.arange(count) for count in n_bins])
    return Numbers.of(flow.graph, bins.columns(source_of_output).equals(bin_of_output))


def _lowered(edges: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Lower edges by a few roundings.

    A quantile is often a value that many rows have. Those rows belong to the bin above it, and
    must stay there if the graph computes the value a rounding lower.
    """
    rounding = 1e-12 if dtype == np.float64 else 2e-6
    slack = rounding * abs(edges).max(initial=0)
    narrowest_bin = np.diff(edges).min(initial=np.inf)
    return edges - min(slack, 1e-3 * narrowest_bin)


def polynomial(step: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(step)
    n_outputs, n_inputs = step.powers_.shape
    with_ones = x.beside(Numbers(flow.graph, flow.graph.filled(x.name, 1, 1.0)))
    # Each output is a product of columns. The column of ones fills up the shorter products.
    factors = np.full((n_outputs, max(1, step.powers_.sum(axis=1).max())), n_inputs)
    for row, powers in zip(factors, step.powers_, strict=True):
        row[: powers.sum()] = np.repeat(np.arange(n_inputs), powers)
    return with_ones.columns(factors).reduced("ReduceProd", axis=2, keepdims=False)


def principal_components(pca: Any, flow: Flow) -> Numbers:
    scores = (flow.checked_numbers(pca) - pca.mean_) @ pca.components_.T
    if not pca.whiten:
        return scores
    deviations = np.sqrt(pca.explained_variance_)
    return scores / np.maximum(deviations, np.finfo(deviations.dtype).eps)


def independent_components(ica: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(ica)
    return (x - ica.mean_ if ica.whiten else x) @ ica.components_.T


def projected(step: Any, flow: Flow) -> Numbers:
    components = step.components_
    if sparse.issparse(components):
        components = components.toarray()
    return flow.checked_numbers(step) @ components.T


def selected(selector: Any, flow: Flow) -> Numbers:
    return flow.checked_numbers(selector).columns(selector.get_support(indices=True))


def distances_to_centers(kmeans: Any, flow: Flow) -> Numbers:
    squares = squared_distances(flow.checked_numbers(kmeans), kmeans.cluster_centers_)
    return squares.apply("Sqrt")


def squared_distances(x: Numbers, points: np.ndarray) -> Numbers:
    """Return the squared Euclidean distance of each row to each point."""
    # Far from the origin, the three terms below would cancel each other's digits.
    origin = points.mean(axis=0, dtype=float)
    x = x - origin
    points = points - origin
    squares = (x * x).reduced("ReduceSum") - x @ (2 * points.T) + (points**2).sum(axis=1)
    return squares.clipped(0, np.inf)
