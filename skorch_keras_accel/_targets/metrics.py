"""Tells which of Keras's metrics a user's metric is, and whether it suits a regression.

`label_metrics` builds on this for classifiers.
"""

from typing import Any, Literal, NamedTuple

import keras
import torch

from .._compat import keras as keras_compat
from .._keras.object_graph import is_library

#: For these names, Keras picks the variant of the metric from the shapes of its arguments.
ADAPTIVE = ("accuracy", "acc")

Family = Literal["binary", "index", "one_hot", "f_score", "iou", "exact", "raw", "none", "values"]
#: Keras's metrics and losses by what they compare, named in lower case without underscores. Those
#: that are not listed compare plain numbers, and have the family "values".
FAMILIES: dict[Family, tuple[str, ...]] = {
    # These compare 0 or 1 with the probability of that one label.
    "binary": (
        *("auc", "precision", "recall", "precisionatrecall", "recallatprecision"),
        *("sensitivityatspecificity", "specificityatsensitivity"),
        *("truepositives", "truenegatives", "falsepositives", "falsenegatives"),
        *("binaryaccuracy", "binaryiou", "binarycrossentropy", "binaryfocalcrossentropy"),
    ),
    # These compare the index of a class with a row of probabilities.
    "index": (
        *("sparsecategoricalaccuracy", "sparsetopkcategoricalaccuracy"),
        "sparsecategoricalcrossentropy",
    ),
    # These compare a one-hot row with a row of probabilities.
    "one_hot": (
        *("categoricalaccuracy", "topkcategoricalaccuracy", "kldivergence"),
        *("categoricalcrossentropy", "categoricalfocalcrossentropy"),
    ),
    "f_score": ("f1score", "fbetascore"),
    "iou": ("iou", "meaniou", "onehotiou", "onehotmeaniou"),
    # This one counts equal values.
    "exact": ("accuracy",),
    # These take the model's output as it is.
    "raw": ("hinge", "squaredhinge", "categoricalhinge"),
    # No form of class labels suits these.
    "none": ("mean", "sum", "meanabsolutepercentageerror"),
}
CORRELATIONS = ("pearsoncorrelation", "concordancecorrelation")
#: These metrics compare the values within each row, so they need at least two.
WITHIN_ROWS = (*CORRELATIONS, "cosinesimilarity")
#: These metrics are means over single values, so they can leave out any that is missing.
ELEMENTWISE = (
    *("meanabsoluteerror", "meansquarederror", "rootmeansquarederror", "huber", "poisson"),
    *("meanabsolutepercentageerror", "meansquaredlogarithmicerror", "logcosh", "logcosherror"),
)


class Description(NamedTuple):
    """One of Keras's own metrics. `key` is its name as `FAMILIES` spells it."""

    name: str
    key: str
    family: Family
    config: dict[str, Any]


def describe(metric: Any) -> Description | None:
    """Return what a metric or a loss is, or None if its computation is the user's own."""
    if type(metric) is keras.metrics.MeanMetricWrapper:
        function, options = keras_compat.wrapped_function(metric)
        wrapped = describe(function)
        if wrapped is None:
            return None
        return wrapped._replace(config={**wrapped.config, **options})

    if isinstance(metric, keras.Metric):
        keras_class: Any = next(cls for cls in type(metric).__mro__ if is_library(cls))
        is_overridden = type(metric).update_state is not keras_class.update_state
        is_mere_base = keras_class in (keras.metrics.MeanMetricWrapper, keras.Metric)
        if is_overridden or is_mere_base:
            return None
        return _description(keras_class.__name__, keras_class.get_config(metric))

    if not is_library(metric):
        return None
    name = getattr(metric, "__name__", type(metric).__name__)
    config = metric.get_config() if isinstance(metric, keras.Loss) else {}
    return _description(name, config)


def _description(name: str, config: dict[str, Any]) -> Description:
    key = name.lower().replace("_", "")
    for family, keys in FAMILIES.items():
        if key in keys:
            return Description(name, key, family, config)
    return Description(name, key, "values", config)


def describe_all(metrics: object) -> list[Description | None]:
    """Describe each metric given to `compile`, except the `ADAPTIVE` names."""
    return [describe(keras.metrics.get(given)) for given in _without_adaptive(metrics)]


def describe_builtin(metrics: object) -> list[Description]:
    """Describe those metrics given to `compile` that are Keras's own."""
    return [metric for metric in describe_all(metrics) if metric is not None]


def by_name(metrics: object) -> dict[str, Any]:
    """Return each metric given to `compile` under all names that Keras may log it by."""
    named = {}
    for given in _without_adaptive(metrics):
        metric = keras.metrics.get(given)
        name = getattr(metric, "name", getattr(metric, "__name__", ""))
        named[name] = metric
        if isinstance(given, str):
            named[given] = metric
    return named


def _without_adaptive(metrics: object) -> list[Any]:
    flat = keras.tree.flatten(metrics)
    return [given for given in flat if given is not None and not _is_adaptive(given)]


def _is_adaptive(given: object) -> bool:
    return isinstance(given, str) and given.lower() in ADAPTIVE


def needing_labels(metrics: object) -> list[str]:
    """Name the metrics that only make sense for class labels, and not for a regression."""
    names = [given for given in keras.tree.flatten(metrics) if _is_adaptive(given)]
    for metric in describe_builtin(metrics):
        compares_numbers = metric.family in ("values", "none")
        compares_distributions = "crossentropy" in metric.key or "divergence" in metric.key
        if not (compares_numbers or compares_distributions):
            names.append(metric.name)
    return names


def check_for_one_target(metrics: object) -> None:
    """Refuse a correlation within rows for a regression that has one target per row."""
    for metric in describe_builtin(metrics):
        if metric.key in CORRELATIONS and metric.config.get("axis", -1) in (-1, 1):
            raise ValueError(
                f"The metric {metric.name} compares the targets within each row, and y has only "
                "one. Use R2Score, or skorch's EpochScoring with a correlation over all rows."
            )


def check_for_missing_targets(metrics: object, n_targets: int | None) -> None:
    """Refuse a metric that missing targets would make NaN.

    `n_targets` is the number of targets in a row, or None if the model has several outputs.
    """
    for metric in describe_builtin(metrics):
        if n_targets is None or not _can_skip_values(metric, n_targets):
            raise ValueError(
                f"y has NaN, which the metric {metric.name} cannot leave out. Use an error such as "
                "'mae' with KerasRegressor, or a metric of your own that handles NaN."
            )


def without_missing_targets(metric: keras.Metric, y_true: Any, y_pred: Any) -> tuple[Any, ...]:
    """Return a regression metric's arguments with no NaN among the targets, if it can skip them.

    In that case a third value tells which of the targets are present.
    """
    description = describe(metric)
    is_alike = isinstance(y_true, torch.Tensor) and y_true.shape == getattr(y_pred, "shape", None)
    if description is None or not is_alike:
        return y_true, y_pred
    if not _can_skip_values(description, n_targets=y_true.shape[1:].numel()):
        return y_true, y_pred

    is_missing = y_true.isnan()
    is_present = (~is_missing).to(y_true.dtype)
    return y_true.masked_fill(is_missing, 1), y_pred.masked_fill(is_missing, 1), is_present


def _can_skip_values(metric: Description, n_targets: int) -> bool:
    if "reduction" in metric.config:  # A loss object averages before any weight is applied.
        return False
    return metric.key in ELEMENTWISE or (metric.key == "r2score" and n_targets == 1)
