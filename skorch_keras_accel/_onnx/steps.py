"""The walk through an estimator: pipelines, unions, searches and votes, down to single steps."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
from sklearn.base import is_classifier
from sklearn.compose import ColumnTransformer, TransformedTargetRegressor
from sklearn.ensemble import VotingClassifier, VotingRegressor
from sklearn.frozen import FrozenEstimator
from sklearn.impute import SimpleImputer
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import FeatureUnion, Pipeline
from sklearn.preprocessing import FunctionTransformer
from skorch import NeuralNet

from .._targets import Labels
from .._utils.overrides import overrides
from . import nets, supported
from .arithmetic import Numbers
from .data import Flow, text
from .supported import Support


class ExportError(ValueError):
    """A step cannot be exported."""


@dataclass
class Converter:
    """Adds an estimator to the graph of a flow. `net` does so for a net, like `outputs`."""

    net: Callable[[NeuralNet, Flow], list[str]]

    def outputs(self, step: Any, flow: Flow) -> list[str]:
        """Return the label and the probabilities, the prediction, or the transformed rows."""
        step = _unwrapped(step)
        if not hasattr(step, "predict"):
            return [self.transformed(step, flow).whole()[0]]
        with _blaming(step):
            if isinstance(step, NeuralNet):
                return self.net(step, flow)
            if isinstance(step, tuple(_PREDICTING)):
                return supported.find(_PREDICTING, step)(self, step, flow)
            prediction = supported.find(supported.PREDICTORS, step)(step, flow)
            return _with_label(step, prediction)

    def transformed(self, step: Any, flow: Flow) -> Flow:
        """Return the flow after a step's `transform`."""
        step = _unwrapped(step)
        if _is_identity(step):
            return flow
        with _blaming(step):
            if type(step) is Pipeline:
                for _, inner_step in step.steps:
                    flow = self.transformed(inner_step, flow)
                return flow
            if isinstance(step, NeuralNet):
                (result,) = self.net(step, flow)
            elif isinstance(step, tuple(_TRANSFORMING)):
                result = supported.find(_TRANSFORMING, step)(self, step, flow)
            else:
                result = supported.find(supported.TRANSFORMERS, step)(step, flow)

            # A step with copy=False would change the example.
            example = step.transform(copy.deepcopy(flow.example))
            tensor = result.name if isinstance(result, Numbers) else result
            after = Flow.of(flow.graph, example, tensor)
            after.is_imputed = type(step) is SimpleImputer and text(step.missing_values) == ""
            is_approximate = isinstance(step, (NeuralNet, *supported.APPROXIMATE))
            after.is_approximate = flow.is_approximate or is_approximate
            return after


def _unwrapped(step: Any) -> Any:
    """Return the estimator to which a refitted search or a `FrozenEstimator` hands its calls."""
    if type(step) is FrozenEstimator:
        return _unwrapped(step.estimator)
    if not hasattr(step, "best_estimator_"):
        return step
    is_optunas = (
        type(step).__module__.startswith("optuna") and type(step).__name__ == "OptunaSearchCV"
    )
    methods = ("predict", "predict_proba", "transform")
    if is_optunas or not any(overrides(step, name, GridSearchCV) for name in methods):
        return _unwrapped(step.best_estimator_)
    return step


def _is_identity(step: Any) -> bool:
    is_empty = type(step) is FunctionTransformer and step.func is None and not step.validate
    return is_empty or step is None or step == "passthrough"


def _with_label(step: Any, prediction: Numbers) -> list[str]:
    if not is_classifier(step):
        return [prediction.name]
    return [nets.label(prediction.graph, prediction.name, Labels(step.classes_)), prediction.name]


def _pipeline(converter: Converter, pipeline: Pipeline, flow: Flow) -> list[str]:
    for _, step in pipeline.steps[:-1]:
        flow = converter.transformed(step, flow)
    return converter.outputs(pipeline.steps[-1][1], flow)


def _vote(converter: Converter, vote: Any, flow: Flow) -> list[str]:
    if getattr(vote, "voting", "soft") != "soft":
        raise ValueError("voting='hard' gives no probabilities. Use 'soft'.")
    is_used = np.array([member != "drop" for _, member in vote.estimators])
    weights = np.ones(len(is_used)) if vote.weights is None else np.asarray(vote.weights)
    shares = weights[is_used] / weights[is_used].sum()

    graph = flow.graph
    shape = graph.constant([-1, len(vote.classes_) if is_classifier(vote) else 1])
    terms = []
    for member, share in zip(vote.estimators_, shares, strict=True):
        prediction = graph.add("Reshape", converter.outputs(member, flow)[-1], shape)
        terms.append(Numbers.of(graph, prediction) * share)
    return _with_label(vote, sum(terms[1:], start=terms[0]))


def _transformed_target(converter: Converter, regressor: Any, flow: Flow) -> list[str]:
    (prediction,) = converter.outputs(regressor.regressor_, flow)
    matrix = flow.graph.add("Flatten", prediction, axis=1)
    return [_in_units_of_y(regressor.transformer_, Numbers.of(flow.graph, matrix)).name]


def _in_units_of_y(transformer: Any, prediction: Numbers) -> Numbers:
    transformer = _unwrapped(transformer)
    if type(transformer) is Pipeline:
        for _, step in reversed(transformer.steps):
            prediction = _in_units_of_y(step, prediction)
        return prediction
    if _is_identity(transformer) and getattr(transformer, "inverse_func", None) is None:
        return prediction
    with _blaming(transformer, role=" of the target"):
        return supported.find(supported.TARGET_TRANSFORMERS, transformer)(transformer, prediction)


def _column_transformer(converter: Converter, union: ColumnTransformer, flow: Flow) -> str:
    branches = {}
    for name, step, columns in union.transformers_:
        span = union.output_indices_[name]
        if span.stop > span.start:
            selection = _by_name(columns, union, flow)
            branches[name] = converter.transformed(step, flow.select(selection))
    return _side_by_side(branches, union.transformer_weights or {})


def _by_name(columns: Any, union: ColumnTransformer, flow: Flow) -> Any:
    """Turn positions into the names that they had in `fit`, since a frame is matched by name."""
    has_names = hasattr(union, "feature_names_in_") and hasattr(flow.example, "columns")
    keys = [columns.start, columns.stop] if isinstance(columns, slice) else np.ravel(columns)
    if not has_names or any(isinstance(key, str) for key in keys):
        return columns
    return np.asarray(union.feature_names_in_[columns]).tolist()


def _feature_union(converter: Converter, union: FeatureUnion, flow: Flow) -> str:
    branches = {
        name: converter.transformed(step, flow)
        for name, step in union.transformer_list
        if step != "drop"
    }
    return _side_by_side(branches, union.transformer_weights or {})


def _side_by_side(branches: dict[str, Flow], weights: dict[str, float]) -> str:
    parts, dtypes = [], []
    for name, branch in branches.items():
        tensor, example = branch.whole()
        if example.dtype == object:
            raise ValueError(f"its part {name!r} gives text. Encode the text in that part.")
        if name in weights:
            weighted = Numbers.of(branch.graph, tensor) * weights[name]
            example = example * weights[name]
            tensor = weighted.rounded_to(example.dtype).name
        parts.append(tensor)
        dtypes.append(example.dtype)
    return branch.graph.joined(parts, np.result_type(*dtypes))


# The steps that hold other steps. Each function takes the converter, the step and a flow.
_PREDICTING: dict[type, Support] = {
    Pipeline: Support(_pipeline, "steps transform_input memory"),
    TransformedTargetRegressor: Support(
        _transformed_target, "regressor transformer func inverse_func check_inverse"
    ),
    VotingClassifier: Support(_vote, "estimators voting weights flatten_transform"),
    VotingRegressor: Support(_vote, "estimators weights"),
}
_UNION = "transformer_weights verbose_feature_names_out"
_TRANSFORMING: dict[type, Support] = {
    ColumnTransformer: Support(
        _column_transformer, f"{_UNION} transformers remainder sparse_threshold"
    ),
    FeatureUnion: Support(_feature_union, f"{_UNION} transformer_list"),
}


@contextmanager
def _blaming(step: object, role: str = "") -> Iterator[None]:
    """Name the innermost step that fails."""
    try:
        yield
    except ExportError:
        raise
    except Exception as error:
        cause = error
        while isinstance(cause.__cause__, Exception):  # torch wraps the cause in pages of advice.
            cause = cause.__cause__
        kind = "" if type(cause) is ValueError else f"{type(cause).__name__}: "
        summary = " ".join(f"{kind}{cause}".split())[:400]
        subject = f"{type(step).__name__}{role}"
        raise ExportError(f"{subject} cannot be exported to ONNX: {summary}") from error
