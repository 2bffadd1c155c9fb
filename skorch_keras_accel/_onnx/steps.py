"""scikit-learn's part of an exported graph: pipelines, unions, and the steps of skl2onnx."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
from sklearn import linear_model
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch import NeuralNet

from .._utils.modules import replaced
from .check import session
from .data import Flow, text
from .graph import OPSETS, Graph

# skl2onnx 1.20 imports two classes that scikit-learn 1.10 has removed, only to list them.
_REMOVED = {"PassiveAggressiveClassifier", "PassiveAggressiveRegressor"} - vars(linear_model).keys()
with replaced(linear_model, **{name: type(name, (), {}) for name in _REMOVED}):
    import skl2onnx


class ExportError(ValueError):
    """A step cannot be exported."""


@dataclass
class Converter:
    """Adds an estimator to the graph of a flow. `net` does so for a net, like `outputs`."""

    net: Callable[[NeuralNet, Flow], list[str]]

    def outputs(self, step: Any, flow: Flow) -> list[str]:
        """Return the label and the probabilities, the prediction, or the transformed rows."""
        if isinstance(step, FrozenEstimator):
            return self.outputs(step.estimator, flow)
        if hasattr(step, "best_estimator_"):
            return self.outputs(step.best_estimator_, flow)
        if isinstance(step, Pipeline):
            for _, each in step.steps[:-1]:
                flow = self._transformed(each, flow)
            return self.outputs(step.steps[-1][1], flow)
        with _blaming(step):
            if _is_identity(step):
                return [flow.whole()[0]]
            if isinstance(step, NeuralNet):
                return self.net(step, flow)
            if isinstance(step, ColumnTransformer | FeatureUnion):
                return [self._side_by_side(step, flow)]
            if isinstance(step, TransformedTargetRegressor):
                return [_in_units_of_y(step, flow.graph, *self.outputs(step.regressor_, flow))]
            if _is_plain_imputer(step):
                return [_imputed(step, flow)]
            return _by_skl2onnx(step, flow)

    def _transformed(self, step: Any, flow: Flow) -> Flow:
        if _is_identity(step):
            return flow
        (tensor,) = self.outputs(step, flow)
        return Flow.of(flow.graph, step.transform(flow.example), tensor).typed()

    def _side_by_side(self, union: Any, flow: Flow) -> str:
        if isinstance(union, FeatureUnion):
            branches = [(name, step, flow) for name, step in union.transformer_list]
        else:
            spans = union.output_indices_
            used = (each for each in union.transformers_ if spans[each[0]] != slice(0, 0))
            branches = [(name, step, flow.select(columns)) for name, step, columns in used]
        graph, parts = flow.graph, []
        for name, step, rows in (each for each in branches if each[1] != "drop"):
            tensor, example = self._transformed(step, rows).whole()
            if example.dtype == object:
                raise ValueError(f"its part {name!r} gives text; encode that there")
            weight = graph.constant((union.transformer_weights or {}).get(name, 1), float)
            parts.append(graph.add("Mul", graph.cast(tensor, float), weight))
        return graph.joined(parts, float)


def _is_identity(step: Any) -> bool:
    is_empty = isinstance(step, FunctionTransformer) and step.func is None
    return is_empty or step is None or step == "passthrough"


def _by_skl2onnx(step: Any, flow: Flow) -> list[str]:
    graph, (tensor, example) = flow.graph, flow.whole()
    if example.dtype == object and hasattr(step, "categories_"):
        step = copy.copy(step)  # An encoder must know its categories as the graph spells them.
        step.categories_ = [np.array(list(map(text, each)), object) for each in step.categories_]
    options = {id(step): {"zipmap": False}} if is_classifier(step) else None
    convert = partial(skl2onnx.to_onnx, step, target_opset=OPSETS, options=options)
    if example.dtype in (object, np.float32) or hasattr(step, "categories_"):
        return graph.include(convert(example), [tensor])
    try:
        session(model := convert(example.astype(float)))
        return graph.include(model, [graph.cast(tensor, float)])
    except Exception:  # Many operators exist in float32 only.
        return graph.include(convert(example.astype(np.float32)), [graph.cast(tensor, np.float32)])


def _is_plain_imputer(step: Any) -> bool:
    if type(step) is not SimpleImputer or step.add_indicator or text(step.missing_values):
        return False
    return len(step.get_feature_names_out()) == step.n_features_in_


def _imputed(imputer: SimpleImputer, flow: Flow) -> str:
    """Fill missing values. skl2onnx does that only in float32, and not in text."""
    graph, (tensor, example) = flow.graph, flow.whole()
    if example.dtype == object:
        table = {"keys_strings": [""], "values_int64s": [1], "default_int64": 0}
        is_missing = graph.add("LabelEncoder", tensor, domain="ai.onnx.ml", **table)
        values = graph.constant(list(map(text, imputer.statistics_)), object)
    else:
        is_missing = graph.add("IsNaN", tensor := graph.cast(tensor, float))
        values = graph.constant(imputer.statistics_, float)
    return graph.add("Where", graph.cast(is_missing, bool), values, tensor)


def _in_units_of_y(regressor: TransformedTargetRegressor, graph: Graph, tensor: str) -> str:
    """Undo a logarithm, or a scaling and a shift, which skl2onnx cannot do."""
    transformer = regressor.transformer_
    tensor, inverse = graph.cast(tensor, float), getattr(transformer, "inverse_func", None)
    if inverse in (np.exp, np.expm1):
        return graph.add(
            "Sub", graph.add("Exp", tensor), graph.constant(inverse is np.expm1, float)
        )
    points = np.array([0, 1, -3, -0.5, 0.3, 2, 10.0])[:, None]
    values = np.asarray(transformer.inverse_transform(points * np.ones(transformer.n_features_in_)))
    shift, scale = values[0], values[1] - values[0]
    if not np.allclose(values, shift + scale * points, 1e-9, 1e-6 * abs(scale).min()):
        raise ValueError("only a scaler or np.log or np.log1p of the target can be undone")
    return graph.add("Add", graph.add("Mul", tensor, graph.constant(scale)), graph.constant(shift))


@contextmanager
def _blaming(step: object) -> Iterator[None]:
    """Name the innermost step that fails."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        cause = error
        while isinstance(cause.__cause__, Exception):  # torch wraps the cause in pages of advice.
            cause = cause.__cause__
        summary = " ".join(f"{type(cause).__name__}: {cause}".split())[:300]
        raise ExportError(f"{type(step).__name__} cannot be exported to ONNX. {summary}") from error
