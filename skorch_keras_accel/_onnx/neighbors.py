"""`KNeighborsClassifier` and `KNeighborsRegressor`.

Of neighbours that are equally near, scikit-learn takes those that its search happens to keep. A
graph cannot follow that order, so a tie that would decide a result is an error.
"""

import warnings
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from .._compat import sklearn as sklearn_compat
from .arithmetic import Numbers, squared_distances, take
from .data import Flow, plain
from .predictors import MULTILABEL

#: Squared distances are equal if they differ by this share of the terms that they are made of.
ROUNDING = 1e-13
#: How many training rows are searched for ties.
N_PROBES = 1024


def k_neighbors(model: Any, flow: Flow) -> Numbers:
    """Average the targets of the nearest neighbours. A classifier's targets are one-hot rows."""
    graph = flow.graph
    points, targets = sklearn_compat.training_data_of(model)
    if is_classifier(model) and targets.ndim > 1:
        raise ValueError(MULTILABEL)

    # Points have the same id if they have the same target.
    target_ids = np.unique(targets, axis=0, return_inverse=True)[1].ravel()
    _refuse_ties_in_training(model, points, target_ids)
    points = plain(points)
    if is_classifier(model):
        targets = np.eye(len(model.classes_))[targets]

    x = flow.checked_numbers(model)
    squares = squared_distances(x, points)
    nearest = graph.smallest(squares.name, model.n_neighbors)
    centered = x - points.mean(axis=0, dtype=float)
    _fail_on_ties(squares, nearest, centered=centered, target_ids=target_ids, k=model.n_neighbors)

    # The axes are the row, the neighbour, and the column of the targets.
    values = take(graph, targets.reshape(len(targets), -1), nearest)
    if model.weights != "distance":
        return values.sum(axis=1, keepdims=False) / model.n_neighbors

    rows = Numbers(graph, graph.add("Unsqueeze", x.name, graph.constant([1])))
    differences = take(graph, points, nearest) - rows
    distances = (differences * differences).sum(axis=2).apply("Sqrt")
    # A neighbour at distance 0 outweighs all others.
    weights = distances.clip(1e-100, np.inf).apply("Reciprocal")
    shares = weights / weights.sum(axis=1)
    return (values * shares).sum(axis=1, keepdims=False)


def _refuse_ties_in_training(model: Any, points: Any, target_ids: np.ndarray) -> None:
    """Raise if the training rows meet ties, since the graph would then often fail on new rows."""
    n_points = len(target_ids)
    if n_points <= model.n_neighbors:
        return
    probes = np.random.default_rng(0).permutation(n_points)[:N_PROBES]
    with warnings.catch_warnings(action="ignore"):  # It would warn that the columns lack names.
        distances, positions = model.kneighbors(points[probes], model.n_neighbors + 1)

    # The last two columns are the farthest neighbour and the nearest point that is left out.
    is_tied = np.isclose(distances[:, -2], distances[:, -1], rtol=ROUNDING, atol=0)
    targets_differ = target_ids[positions[:, -2]] != target_ids[positions[:, -1]]
    if (is_tied & targets_differ).any():
        raise ValueError(
            "neighbours that are equally near have different targets, and a graph cannot choose "
            "among them as scikit-learn does. Add a little noise to the training rows, and fit "
            "again."
        )


def _fail_on_ties(
    squares: Numbers, nearest: str, *, centered: Numbers, target_ids: np.ndarray, k: int
) -> None:
    """Make the graph fail if a row's k nearest points could have other targets as well.

    `squares` are the squared distances to all points, and `nearest` the positions of the smallest.
    `centered` holds the rows as `squared_distances` computes with them.
    """
    graph = squares.graph
    last = graph.slice(nearest, start=k - 1)
    radius = Numbers(graph, graph.add("GatherElements", squares.name, last, axis=1))
    margin = ((centered * centered).sum() + radius) * ROUNDING

    is_within = squares <= radius + margin
    has_too_many = Numbers.cast(graph, is_within).sum() > k

    is_on_border = graph.add("And", is_within, squares >= radius - margin)
    has_other_target = graph.add("Not", take(graph, target_ids, last).equals(target_ids))
    is_rival = graph.add("And", is_on_border, has_other_target)
    reason = "Neighbours that are equally near have different targets"
    graph.fail_if_any(graph.add("And", is_rival, has_too_many), reason)
