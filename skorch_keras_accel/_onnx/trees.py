"""Trees, forests and boosting. A classifier gives its probabilities.

ONNX's own tree operators give float32 only. Here all trees descend together, a level at a time.
"""

from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_classifier

from .._compat import sklearn as sklearn_compat
from .arithmetic import Numbers, take
from .data import Flow
from .predictors import MULTILABEL, probabilities_of


@dataclass
class Tree:
    """A decision tree, as arrays with an entry for each node."""

    features: np.ndarray
    thresholds: np.ndarray
    missing_goes_left: np.ndarray
    left: np.ndarray
    right: np.ndarray
    is_leaf: np.ndarray
    #: What a leaf adds to the prediction, with a column for each output of the whole model.
    values: np.ndarray
    depth: int


def forest(model: Any, flow: Flow) -> Numbers:
    """Average the trees of a forest. A single tree is a forest of one."""
    if is_classifier(model) and model.n_outputs_ > 1:
        raise ValueError(MULTILABEL)
    members = getattr(model, "estimators_", [model])
    trees = [_decision_tree(member.tree_, weights=1 / len(members)) for member in members]
    return _sum_of_trees(trees, _in_float32(model, flow))


def gradient_boosting(model: Any, flow: Flow) -> Numbers:
    # Each iteration has a tree for each output, which adds to that output alone.
    n_outputs = model.estimators_.shape[1]
    trees = []
    for iteration in model.estimators_:
        for member, one_hot in zip(iteration, np.eye(n_outputs), strict=True):
            trees.append(_decision_tree(member.tree_, weights=model.learning_rate * one_hot))
    total = _sum_of_trees(trees, _in_float32(model, flow))

    # With the default `init`, the trees are added to a constant.
    any_row = np.zeros((1, model.n_features_in_))
    if not is_classifier(model):
        return total + model.init_.predict(any_row)
    priors = model.init_.predict_proba(any_row)
    log_priors = np.log(np.maximum(priors, np.finfo(float).eps))
    baseline = np.diff(log_priors) if n_outputs == 1 else log_priors  # Two classes have one logit.
    return probabilities_of(total + baseline, len(model.classes_))


def hist_gradient_boosting(model: Any, flow: Flow) -> Numbers:
    if model.is_categorical_ is not None:
        raise ValueError("it has categorical_features. Encode those columns in an earlier step.")

    trees = []
    for iteration in sklearn_compat.nodes_of(model):
        for nodes, one_hot in zip(iteration, np.eye(model.n_trees_per_iteration_), strict=True):
            trees.append(_histogram_tree(nodes, weights=one_hot))

    # A value on a threshold goes left, and must do so even if the graph rounds it up.
    x = flow.numbers() - _margins(trees, flow)
    total = _sum_of_trees(trees, x) + sklearn_compat.baseline_of(model)

    if is_classifier(model):
        return probabilities_of(total, len(model.classes_))
    return total.apply("Exp") if model.loss in ("gamma", "poisson") else total


def _margins(trees: list[Tree], flow: Flow) -> np.ndarray:
    """Return the `Provenance.margin` of each column, for the thresholds of some trees."""
    merged, _ = _merge(trees)
    has_threshold = ~merged.is_leaf & np.isfinite(merged.thresholds)
    margins = np.zeros(flow.n_columns)
    for column in flow.provenance.approximate_columns:
        thresholds = np.unique(merged.thresholds[has_threshold & (merged.features == column)])
        margins[column] = flow.provenance.margin(column, thresholds, flow.float_dtype)
    return margins


def _in_float32(model: Any, flow: Flow) -> Numbers:
    """Return the input as scikit-learn's ordinary trees compare it with their thresholds."""
    return flow.checked_numbers(model).rounded_to(np.float32)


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


def _merge(trees: list[Tree]) -> tuple[Tree, np.ndarray]:
    """Number the nodes of several trees through. Return all nodes, and the root of each tree."""
    sizes = [len(tree.values) for tree in trees]
    roots = np.cumsum([0, *sizes[:-1]])
    root_of_node = np.repeat(roots, sizes)
    merged = Tree(
        features=np.concatenate([tree.features for tree in trees]),
        thresholds=np.concatenate([tree.thresholds for tree in trees]),
        missing_goes_left=np.concatenate([tree.missing_goes_left for tree in trees]),
        left=np.concatenate([tree.left for tree in trees]) + root_of_node,
        right=np.concatenate([tree.right for tree in trees]) + root_of_node,
        is_leaf=np.concatenate([tree.is_leaf for tree in trees]),
        values=np.concatenate([tree.values for tree in trees]),
        depth=max(tree.depth for tree in trees),
    )
    return merged, roots


def _sum_of_trees(trees: list[Tree], x: Numbers) -> Numbers:
    """Add up the values of the leaves that each row reaches."""
    graph = x.graph
    merged, roots = _merge(trees)

    # A leaf is its own child, so a row stays there while deeper trees go on.
    itself = np.arange(len(merged.is_leaf))
    left = graph.constant(np.where(merged.is_leaf, itself, merged.left))
    right = graph.constant(np.where(merged.is_leaf, itself, merged.right))
    features = graph.constant(np.where(merged.is_leaf, 0, merged.features), np.int64)
    thresholds = graph.constant(merged.thresholds, float)
    missing_goes_left = graph.constant(merged.missing_goes_left, bool)

    # `nodes` has a row for each row of x, and a column with its present node in each tree.
    nodes = graph.full(x.name, width=len(trees), value=roots)
    for _ in range(merged.depth):
        feature = graph.add("Gather", features, nodes)
        value = Numbers(graph, graph.add("GatherElements", x.name, feature, axis=1))
        threshold = Numbers(graph, graph.add("Gather", thresholds, nodes))

        nan_goes_left = graph.add("Gather", missing_goes_left, nodes)
        goes_left_as_nan = graph.add("And", value.is_nan(), nan_goes_left)
        goes_left = graph.add("Or", value <= threshold, goes_left_as_nan)

        left_child = graph.add("Gather", left, nodes)
        right_child = graph.add("Gather", right, nodes)
        nodes = graph.add("Where", goes_left, left_child, right_child)
    return take(graph, merged.values, nodes).sum(axis=1, keepdims=False)
