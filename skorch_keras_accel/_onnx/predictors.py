"""Final estimators of scikit-learn, other than trees. A classifier gives its probabilities."""

from typing import Any

import numpy as np
from sklearn.base import is_classifier

from .._compat import sklearn as sklearn_compat
from .arithmetic import Numbers, taken
from .data import Flow, plain
from .features import squared_distances

ACTIVATIONS = {"identity": "Identity", "logistic": "Sigmoid", "relu": "Relu", "tanh": "Tanh"}


def probabilities_of(logits: Numbers, n_classes: int) -> Numbers:
    """Return a column for each class. Two classes have one logit between them."""
    if n_classes == 2:
        logits = (logits * 0).beside(logits)
    return logits.apply("Softmax", axis=1)


def linear(model: Any, flow: Flow) -> Numbers:
    return flow.checked_numbers(model) @ np.atleast_2d(plain(model.coef_)).T + model.intercept_


def logistic(model: Any, flow: Flow) -> Numbers:
    return probabilities_of(linear(model, flow), len(model.classes_))


def gaussian_bayes(model: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(model)
    logits = []
    for means, variances, prior in zip(model.theta_, model.var_, model.class_prior_, strict=True):
        deviations = x - means
        offset = np.log(prior) - 0.5 * np.log(variances.astype(float)).sum()
        logits.append((deviations * deviations / variances).reduced("ReduceSum") * -0.5 + offset)
    return Numbers.beside(*logits).apply("Softmax", axis=1)


def perceptron_regressor(model: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(model)
    for weights, biases in zip(model.coefs_[:-1], model.intercepts_[:-1], strict=True):
        x = (x @ weights + biases).apply(ACTIVATIONS[model.activation])
    return x @ model.coefs_[-1] + model.intercepts_[-1]


def perceptron_classifier(model: Any, flow: Flow) -> Numbers:
    if model.out_activation_ == "logistic" and model.n_outputs_ > 1:
        raise ValueError("it has several labels for each row. Use a KerasClassifier for that.")
    return probabilities_of(perceptron_regressor(model, flow), len(model.classes_))


def support_vector_regressor(model: Any, flow: Flow) -> Numbers:
    if model.kernel == "linear":
        return linear(model, flow)
    squares = squared_distances(flow.checked_numbers(model), plain(model.support_vectors_))
    kernel = (squares * -sklearn_compat.gamma_of(model)).apply("Exp")
    return kernel @ plain(model.dual_coef_).T + model.intercept_


def nearest_center(kmeans: Any, flow: Flow) -> Numbers:
    squares = squared_distances(flow.checked_numbers(kmeans), kmeans.cluster_centers_)
    return Numbers.of(flow.graph, flow.graph.add("ArgMin", squares.name, axis=1))


def nearest_neighbors(model: Any, flow: Flow) -> Numbers:
    graph = flow.graph
    points, targets = sklearn_compat.training_data_of(model)
    points = plain(points)
    if is_classifier(model):
        if targets.ndim > 1:
            raise ValueError("it has several labels for each row. Use a KerasClassifier for that.")
        targets = np.eye(len(model.classes_))[targets]

    x = flow.checked_numbers(model)
    nearest = graph.smallest(squared_distances(x, points).name, model.n_neighbors)
    # The axes are the row, the neighbour, and the column of the targets.
    values = taken(graph, targets.reshape(len(targets), -1), nearest)
    if model.weights != "distance":
        return values.reduced("ReduceSum", keepdims=False) / model.n_neighbors

    rows = Numbers(graph, graph.add("Unsqueeze", x.name, graph.constant([1])))
    differences = taken(graph, points, nearest) - rows
    distances = (differences * differences).reduced("ReduceSum", axis=2).apply("Sqrt")
    # A neighbour at distance 0 outweighs all others.
    weights = distances.clipped(1e-100, np.inf).apply("Reciprocal")
    shares = weights / weights.reduced("ReduceSum")
    return (values * shares).reduced("ReduceSum", keepdims=False)
