"""How a `VotingClassifier` or a `VotingRegressor` combines the results of its members."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from .._targets import Labels
from . import predictors
from .arithmetic import Numbers
from .graph import Graph


def average(graph: Graph, vote: Any, predictions: list[str]) -> Numbers:
    """Return the weighted mean of the members' predictions or probabilities."""
    n_columns = len(vote.classes_) if is_classifier(vote) else 1
    matrices = [_as_matrix(graph, prediction, n_columns) for prediction in predictions]
    weights = _weights(vote)
    return _weighted_sum(matrices, weights) / weights.sum()


def majority(graph: Graph, vote: Any, labels: list[str]) -> str:
    """Return the label with the most votes. As in scikit-learn, the first class wins a tie.

    The members' `labels` are positions in `classes_`, since the vote fits its members on those.
    """
    positions = np.arange(len(vote.classes_))
    ballots = []
    for label in labels:
        is_chosen = _as_matrix(graph, label, n_columns=1).equals(positions)
        ballots.append(Numbers.cast(graph, is_chosen))
    counts = _weighted_sum(ballots, _weights(vote))
    return predictors.label(graph, counts.name, Labels(vote.classes_))


def _weights(vote: Any) -> np.ndarray:
    # `weights` also has entries for dropped members, and `estimators_` does not.
    is_used = np.array([member != "drop" for _, member in vote.estimators])
    weights = np.ones(len(is_used)) if vote.weights is None else np.asarray(vote.weights, float)
    return weights[is_used]


def _as_matrix(graph: Graph, tensor: str, n_columns: int) -> Numbers:
    return Numbers.cast(graph, graph.add("Reshape", tensor, graph.constant([-1, n_columns])))


def _weighted_sum(matrices: list[Numbers], weights: np.ndarray) -> Numbers:
    """Add in scikit-learn's order, so that rounding makes and breaks the same ties."""
    terms = [matrix * weight for matrix, weight in zip(matrices, weights, strict=True)]
    return sum(terms[1:], start=terms[0])
