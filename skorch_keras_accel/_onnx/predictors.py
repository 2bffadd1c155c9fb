"""Final estimators of scikit-learn, other than trees and neighbours.

A classifier gives its probabilities. `label` turns those into labels, also for nets and votes.
"""

from typing import Any

import numpy as np

from .._compat import sklearn as sklearn_compat
from .._targets import Labels
from .arithmetic import Numbers, hstack, squared_distances
from .data import Flow, plain
from .graph import Graph

#: ONNX's operator for each `activation` of a multi-layer perceptron.
ACTIVATIONS = {"identity": "Identity", "logistic": "Sigmoid", "relu": "Relu", "tanh": "Tanh"}
#: Why a classifier with a multilabel y is refused.
MULTILABEL = "it has several labels for each row. Use a KerasClassifier for that."


def probabilities_of(logits: Numbers, n_classes: int) -> Numbers:
    """Return a column of probabilities for each class."""
    if n_classes == 2:  # Two classes have one logit, which is that of the second against 0.
        logits = hstack([logits * 0, logits])
    return logits.apply("Softmax", axis=1)


def label(graph: Graph, probabilities: str, labels: Labels) -> str:
    """Turn probabilities into the predicted labels, as `Labels.decode` does."""
    graph.fail_if_any(graph.add("IsNaN", probabilities), "The probabilities are NaN")
    if not labels.exclusive:
        return graph.add("Greater", graph.cast(probabilities, float), graph.constant(0.5))

    classes = graph.constant(plain(labels.classes))
    if labels.indicator_dtype is None:
        best = graph.add("ArgMax", probabilities, axis=-1, keepdims=0)
        return graph.add("Gather", classes, best)
    best = graph.add("ArgMax", probabilities, axis=-1, keepdims=1)
    return graph.add("Equal", best, classes)


def linear_regressor(model: Any, flow: Flow) -> Numbers:
    weights = np.atleast_2d(plain(model.coef_)).T
    return flow.checked_numbers(model) @ weights + model.intercept_


def linear_classifier(model: Any, flow: Flow) -> Numbers:
    return probabilities_of(linear_regressor(model, flow), len(model.classes_))


def gaussian_nb(model: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(model)
    logits = []
    for means, variances, prior in zip(model.theta_, model.var_, model.class_prior_, strict=True):
        deviations = x - means
        squared_distance = (deviations * deviations / variances).sum()
        offset = np.log(prior) - 0.5 * np.log(variances.astype(float)).sum()
        logits.append(squared_distance * -0.5 + offset)
    return hstack(logits).apply("Softmax", axis=1)


def mlp_regressor(model: Any, flow: Flow) -> Numbers:
    x = flow.checked_numbers(model)
    for weights, biases in zip(model.coefs_[:-1], model.intercepts_[:-1], strict=True):
        x = (x @ weights + biases).apply(ACTIVATIONS[model.activation])
    return x @ model.coefs_[-1] + model.intercepts_[-1]


def mlp_classifier(model: Any, flow: Flow) -> Numbers:
    if model.out_activation_ == "logistic" and model.n_outputs_ > 1:
        raise ValueError(MULTILABEL)
    return probabilities_of(mlp_regressor(model, flow), len(model.classes_))


def svr(model: Any, flow: Flow) -> Numbers:
    if model.kernel == "linear":
        return linear_regressor(model, flow)
    squares = squared_distances(flow.checked_numbers(model), plain(model.support_vectors_))
    rbf_kernel = (squares * -sklearn_compat.gamma_of(model)).apply("Exp")
    return rbf_kernel @ plain(model.dual_coef_).T + model.intercept_


def k_means(model: Any, flow: Flow) -> Numbers:
    """Return the number of the nearest center."""
    squares = squared_distances(flow.checked_numbers(model), model.cluster_centers_)
    return Numbers.cast(flow.graph, flow.graph.add("ArgMin", squares.name, axis=1))
