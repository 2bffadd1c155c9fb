"""Trees, forests and boosting. A classifier gives its probabilities.

ONNX's own tree operators give float32 only. Here all trees descend together, a level at a time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from .._compat import sklearn as sklearn_compat
from .arithmetic import Numbers, taken
from .data import Flow
from .predictors import probabilities_of


@dataclass
class Tree:
    """Arrays with an entry for each node. `values` has a column for each output of the model."""

    features: np.ndarray
    thresholds: np.ndarray
    missing_goes_left: np.ndarray
    left: np.ndarray
    right: np.ndarray
    is_leaf: np.ndarray
    values: np.ndarray
    depth: int


def forest(model: Any, flow: Flow) -> Numbers:
    """Average the trees of a forest. A single tree is a forest of one."""
    if is_classifier(model) and model.n_outputs_ > 1:
        raise ValueError("it has several labels for each row. Use a KerasClassifier for that.")
    members = getattr(model, "estimators_", [model])
    trees = [_decision_tree(member.tree_, weights=1 / len(members)) for member in members]
    return _sum_of_trees(trees, flow.checked_numbers(model).rounded_to(np.float32))


def boosting(model: Any, flow: Flow) -> Numbers:
    n_outputs = model.estimators_.shape[1]
    trees = [
        _decision_tree(member.tree_, weights=model.learning_rate * output)
        for members in model.estimators_
        for member, output in zip(members, np.eye(n_outputs), strict=True)
    ]
    total = _sum_of_trees(trees, flow.checked_numbers(model).rounded_to(np.float32))

    # With the default `init`, the trees are added to a constant.
    any_row = np.zeros((1, model.n_features_in_))
    if not is_classifier(model):
        return total + model.init_.predict(any_row)
    log_priors = np.log(np.maximum(model.init_.predict_proba(any_row), np.finfo(float).eps))
    baseline = np.diff(log_priors) if n_outputs == 1 else log_priors
    return probabilities_of(total + baseline, len(model.classes_))


def histogram_boosting(model: Any, flow: Flow) -> Numbers:
    if model.is_categorical_ is not None:
        raise ValueError("it has categorical_features. Encode those columns in an earlier step.")
    outputs = np.eye(model.n_trees_per_iteration_)
    trees = [
        _histogram_tree(nodes, weights=output)
        for iteration in sklearn_compat.nodes_of(model)
        for nodes, output in zip(iteration, outputs, strict=True)
    ]
    total = _sum_of_trees(trees, flow.numbers()) + sklearn_compat.baseline_of(model)
    if is_classifier(model):
        return probabilities_of(total, len(model.classes_))
    return total.apply("Exp") if model.loss in ("gamma", "poisson") else total


def _decision_tree(tree: Any, weights: float | np.ndarray) -> Tree:
    return Tree(
        features=tree.feature,
        thresholds=tree.threshold,
        missing_goes_left=tree.missing_go_to_left,
        left=tree.children_left,
        right=tree.children_right,
        is_leaf=tree.children_left < 0,
        values=tree.value.reshape(tree.node_count, -1) * weights,
        depth=tree.max_depth,
    )


def _histogram_tree(nodes: np.ndarray, weights: np.ndarray) -> Tree:
    return Tree(
        features=nodes["feature_idx"],
        thresholds=nodes["num_threshold"],
        missing_goes_left=nodes["missing_go_to_left"],
        left=nodes["left"],
        right=nodes["right"],
        is_leaf=nodes["is_leaf"] == 1,
        values=nodes["value"][:, None] * weights,
        depth=int(nodes["depth"].max()),
    )


def _sum_of_trees(trees: list[Tree], x: Numbers) -> Numbers:
    graph = x.graph
    sizes = [len(tree.values) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])

    def joined(field: str) -> np.ndarray:
        return np.concatenate([getattr(tree, field) for tree in trees])

    # A leaf is its own child, so a row stays there while deeper trees go on.
    is_leaf = joined("is_leaf")
    own = np.arange(len(is_leaf))
    left = graph.constant(np.where(is_leaf, own, joined("left") + np.repeat(roots, sizes)))
    right = graph.constant(np.where(is_leaf, own, joined("right") + np.repeat(roots, sizes)))
    features = graph.constant(np.where(is_leaf, 0, joined("features")), np.int64)
    thresholds = graph.constant(joined("thresholds"), float)
    missing_goes_left = graph.constant(joined("missing_goes_left"), bool)

    nodes = graph.filled(x.name, len(trees), roots)
    for _ in range(max(tree.depth for tree in trees)):
        columns = graph.add("Gather", features, nodes)
        values = Numbers(graph, graph.add("GatherElements", x.name, columns, axis=1))
        is_low = values <= Numbers(graph, graph.add("Gather", thresholds, nodes))
        takes_missing = graph.add("Gather", missing_goes_left, nodes)
        goes_left = graph.add("Or", is_low, graph.add("And", values.is_nan(), takes_missing))
        nodes = graph.add(
            "Where", goes_left, graph.add("Gather", left, nodes), graph.add("Gather", right, nodes)
        )
    return taken(graph, joined("values"), nodes).reduced("ReduceSum", keepdims=False)
