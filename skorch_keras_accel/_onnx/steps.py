"""The walk through an estimator: pipelines, unions, searches and votes, down to single steps."""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager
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
from . import nets, predictors, registry, unions, votes
from .arithmetic import Numbers
from .data import Flow, as_text
from .options import Support, find_converter
from .provenance import Provenance

#: How many characters of an error's cause are repeated in its message.
LONGEST_CAUSE = 400

#: The result of each transformer in a union, by its name.
Branches = dict[str, Flow]


class ExportError(ValueError):
    """A step cannot be exported."""


def outputs(step: Any, flow: Flow) -> list[str]:
    """Add a final step and return its tensors.

    These are a classifier's label and probabilities, a prediction, or the transformed rows.
    A hard vote has only a label.
    """
    step = _unwrapped(step)
    if not hasattr(step, "predict"):
        return [_as_output(transform(step, flow))]

    with _naming_in_errors(step):
        if isinstance(step, NeuralNet):
            return nets.add_net(step, flow)
        if isinstance(step, tuple(META_PREDICTORS)):
            convert = find_converter(META_PREDICTORS, step)
            return convert(step, flow)
        convert = find_converter(registry.PREDICTORS, step)
        return _with_label(step, convert(step, flow))


def transform(step: Any, flow: Flow) -> Flow:
    """Add a step's `transform`, and return the flow after it."""
    step = _unwrapped(step)
    if _is_identity(step):
        return flow

    with _naming_in_errors(step):
        if type(step) is Pipeline:
            for _, inner_step in step.steps:
                flow = transform(inner_step, flow)
            return flow

        if isinstance(step, tuple(UNIONS)):
            return _union(step, flow)

        tensor = _transformed_tensor(step, flow)
        example = _transformed_example(step, flow)
        provenance = _provenance_after(step, flow.provenance, example)
        return Flow.from_tensor(flow.graph, example, tensor, provenance)


def _provenance_after(step: Any, before: Provenance, result: Any) -> Provenance:
    """Return the provenance of the result of a single step."""
    if registry.is_exact_by_column(step):
        return Provenance(approximate_columns=before.approximate_columns)

    is_imputed = type(step) is SimpleImputer and as_text(step.missing_values) == ""
    if type(step) in registry.EXACT and not before.approximate_columns:
        return Provenance(is_imputed=is_imputed)

    # The step rounds in its own way, or may carry an approximate number into any of its columns.
    n_columns = math.prod(result.shape[1:])
    return Provenance(is_imputed=is_imputed, approximate_columns=frozenset(range(n_columns)))


def _union(union: Any, flow: Flow) -> Flow:
    convert = find_converter(UNIONS, union)
    branches = convert(union, flow)
    example = _transformed_example(union, flow)
    return unions.join(flow.graph, branches, union.transformer_weights or {}, example)


def _transformed_tensor(step: Any, flow: Flow) -> str:
    if isinstance(step, NeuralNet):
        (tensor,) = nets.add_net(step, flow)
        return tensor
    convert = find_converter(registry.TRANSFORMERS, step)
    result = convert(step, flow)
    return result.name if isinstance(result, Numbers) else result  # An imputer may give text.


def _transformed_example(step: Any, flow: Flow) -> Any:
    return step.transform(copy.deepcopy(flow.example))  # A step may have copy=False.


def _as_output(flow: Flow) -> str:
    """Return the result of a final transformer as one tensor."""
    is_text = [array.dtype == object for array in flow.arrays.values()]
    if any(is_text) and not all(is_text):
        raise ValueError(
            "The last step gives both text and numbers, which one output of a graph cannot hold. "
            "Encode the text, or drop it."
        )
    return flow.as_tensor()


def _unwrapped(step: Any) -> Any:
    """Return the estimator to which a refitted search or a `FrozenEstimator` hands its calls."""
    if type(step) is FrozenEstimator:
        return _unwrapped(step.estimator)
    if hasattr(step, "best_estimator_") and _only_delegates(step):
        return _unwrapped(step.best_estimator_)
    return step


def _only_delegates(search: Any) -> bool:
    """Tell whether a search is known to return just what its best estimator returns."""
    cls = type(search)
    if cls.__module__.startswith("optuna") and cls.__name__ == "OptunaSearchCV":
        return True
    methods = ("predict", "predict_proba", "transform")
    return not any(overrides(search, name, GridSearchCV) for name in methods)


def _is_identity(step: Any) -> bool:
    if type(step) is FunctionTransformer:
        return step.func is None and not step.validate
    return step is None or step == "passthrough"


def _with_label(step: Any, prediction: Numbers) -> list[str]:
    """Return a step's outputs. A classifier's are its label and then its probabilities."""
    if not is_classifier(step):
        return [prediction.name]
    label = predictors.label(prediction.graph, prediction.name, Labels(step.classes_))
    return [label, prediction.name]


def _pipeline(pipeline: Pipeline, flow: Flow) -> list[str]:
    for _, step in pipeline.steps[:-1]:
        flow = transform(step, flow)
    _, final_step = pipeline.steps[-1]
    return outputs(final_step, flow)


def _voting(vote: Any, flow: Flow) -> list[str]:
    outputs_of_members = [outputs(member, flow) for member in vote.estimators_]
    if is_classifier(vote) and vote.voting == "hard":
        labels = [tensors[0] for tensors in outputs_of_members]
        return [votes.majority(flow.graph, vote, labels)]

    predictions = [tensors[-1] for tensors in outputs_of_members]
    return _with_label(vote, votes.average(flow.graph, vote, predictions))


def _transformed_target(regressor: Any, flow: Flow) -> list[str]:
    (prediction,) = outputs(regressor.regressor_, flow)
    matrix = Numbers.cast(flow.graph, flow.graph.add("Flatten", prediction, axis=1))
    return [_inverse_transform(regressor.transformer_, matrix).name]


def _inverse_transform(transformer: Any, prediction: Numbers) -> Numbers:
    transformer = _unwrapped(transformer)
    if type(transformer) is Pipeline:
        for _, step in reversed(transformer.steps):
            prediction = _inverse_transform(step, prediction)
        return prediction
    if _is_identity(transformer) and getattr(transformer, "inverse_func", None) is None:
        return prediction

    with _naming_in_errors(transformer, role=" of the target"):
        convert = find_converter(registry.TARGET_TRANSFORMERS, transformer)
        return convert(transformer, prediction)


def _column_transformer(union: ColumnTransformer, flow: Flow) -> Branches:
    branches = {}
    for name, step, columns in union.transformers_:
        output_columns = union.output_indices_[name]
        if output_columns.stop > output_columns.start:
            selected = flow.select(_columns_by_name(columns, union, flow))
            branches[name] = transform(step, selected)
    return branches


def _columns_by_name(columns: Any, union: ColumnTransformer, flow: Flow) -> Any:
    """Turn positions into the names that they had in `fit`, since a frame is matched by name."""
    has_names = hasattr(union, "feature_names_in_") and hasattr(flow.example, "columns")
    keys = [columns.start, columns.stop] if isinstance(columns, slice) else np.ravel(columns)
    if not has_names or any(isinstance(key, str) for key in keys):
        return columns
    return np.asarray(union.feature_names_in_[columns]).tolist()


def _feature_union(union: FeatureUnion, flow: Flow) -> Branches:
    return {name: transform(step, flow) for name, step in union.transformer_list if step != "drop"}


# The steps that hold other steps. Each function takes the step and a flow.
META_PREDICTORS: dict[type, Support] = {
    Pipeline: Support(_pipeline, "steps transform_input memory"),
    TransformedTargetRegressor: Support(
        _transformed_target, "regressor transformer func inverse_func check_inverse"
    ),
    VotingClassifier: Support(_voting, "estimators voting weights flatten_transform"),
    VotingRegressor: Support(_voting, "estimators weights"),
}
_UNION = "transformer_weights verbose_feature_names_out"
UNIONS: dict[type, Support] = {
    ColumnTransformer: Support(
        _column_transformer, f"{_UNION} transformers remainder sparse_threshold"
    ),
    FeatureUnion: Support(_feature_union, f"{_UNION} transformer_list"),
}


@contextmanager
def _naming_in_errors(step: object, role: str = "") -> Iterator[None]:
    """Turn an error in the block into one that names the step."""
    try:
        yield
    except ExportError:
        raise  # The error already names a step inside this one.
    except Exception as error:
        subject = f"{type(step).__name__}{role}"
        raise ExportError(f"{subject} cannot be exported to ONNX: {_cause_of(error)}") from error


def _cause_of(error: Exception) -> str:
    """Return the innermost cause of an error in one line. torch wraps it in pages of advice."""
    while isinstance(error.__cause__, Exception):
        error = error.__cause__
    message = str(error) if type(error) is ValueError else f"{type(error).__name__}: {error}"
    return " ".join(message.split())[:LONGEST_CAUSE]
