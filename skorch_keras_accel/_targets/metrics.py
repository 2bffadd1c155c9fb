"""Gives each of Keras's metrics the form of labels and predictions that it is defined on.

Given any other form, they compute nonsense without an error, such as a recall that is averaged over
both columns of a softmax.
"""

from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import keras
import torch

from .._compat import keras as keras_compat
from .._keras.object_graph import is_library

#: Keras picks the right variant of these from the shapes.
ADAPTIVE = ("accuracy", "acc")

#: The `y_true` and `y_pred` of a metric.
Arguments = tuple[torch.Tensor, torch.Tensor]
Family = Literal["binary", "index", "one_hot", "f_score", "iou", "exact", "values", "raw", "none"]
#: Keras's metrics and losses by what they compare, named in lower case without underscores.
FAMILIES: dict[Family, tuple[str, ...]] = {
    "binary": (
        *("auc", "precision", "recall", "precisionatrecall", "recallatprecision"),
        *("sensitivityatspecificity", "specificityatsensitivity"),
        *("truepositives", "truenegatives", "falsepositives", "falsenegatives"),
        *("binaryaccuracy", "binaryiou", "binarycrossentropy", "binaryfocalcrossentropy"),
    ),
    "index": (
        *("sparsecategoricalaccuracy", "sparsetopkcategoricalaccuracy"),
        "sparsecategoricalcrossentropy",
    ),
    "one_hot": (
        *("categoricalaccuracy", "topkcategoricalaccuracy", "kldivergence"),
        *("categoricalcrossentropy", "categoricalfocalcrossentropy"),
    ),
    "f_score": ("f1score", "fbetascore"),
    "iou": ("iou", "meaniou", "onehotiou", "onehotmeaniou"),
    "exact": ("accuracy",),
    "raw": ("hinge", "squaredhinge", "categoricalhinge"),
    "none": ("mean", "sum", "meanabsolutepercentageerror"),
}
#: These compare the values within each row, so they need at least two.
WITHIN_ROWS = ("pearsoncorrelation", "concordancecorrelation", "cosinesimilarity")
#: These are means over single values, so they can leave out any that is missing.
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
        found = describe(function)
        return found and found._replace(config={**found.config, **options})
    if isinstance(metric, keras.Metric):
        cls: Any = next(each for each in type(metric).__mro__ if is_library(each))
        is_own = type(metric).update_state is not cls.update_state
        if is_own or (cls in (keras.metrics.MeanMetricWrapper, keras.Metric)):
            return None
        name, config = cls.__name__, cls.get_config(metric)
    elif not is_library(metric):
        return None
    else:
        name = getattr(metric, "__name__", type(metric).__name__)
        config = metric.get_config() if isinstance(metric, keras.Loss) else {}
    key = name.lower().replace("_", "")
    family = next((each for each, keys in FAMILIES.items() if key in keys), "values")
    return Description(name, key, family, config)  # type: ignore[arg-type]


def described(metrics: object) -> list[Description | None]:
    """Describe each metric given to `compile`, except the `ADAPTIVE` names."""
    flat = (each for each in keras.tree.flatten(metrics) if each is not None)
    chosen = (each for each in flat if not (isinstance(each, str) and each.lower() in ADAPTIVE))
    return [describe(keras.metrics.get(each)) for each in chosen]


def by_name(metrics: object) -> dict[str, Any]:
    """Return each metric given to `compile` under all names that Keras may log it by."""
    found = {}
    for given in keras.tree.flatten(metrics):
        if given is None or (isinstance(given, str) and given.lower() in ADAPTIVE):
            continue
        metric = keras.metrics.get(given)
        found[getattr(metric, "name", getattr(metric, "__name__", ""))] = metric
        if isinstance(given, str):
            found[given] = metric
    return found


def label_form(metrics: object) -> str | None:
    """Return "index" or "one_hot" if all of Keras's metrics among these take labels that way."""
    known = filter(None, described(metrics))
    sparse = (each.family == "index" or each.config.get("sparse_y_true") for each in known)
    forms = {"index" if is_sparse else "one_hot" for is_sparse in sparse}
    return forms.pop() if len(forms) == 1 else None


def take_probabilities(metrics: object) -> bool:
    """Tell whether the metrics are all Keras's own, and none was set up for logits."""
    found = described(metrics)
    return all(m and m.family != "raw" and not _wants_logits(m, has_logits=True) for m in found)


def check_for_labels(metrics: object, n_classes: int, n_units: int, exclusive: bool) -> None:
    """Refuse a metric that has no meaning for a classifier's task."""
    for metric in filter(None, described(metrics)):
        name, key, family, config = metric
        problem = None
        if family == "none" or config.get("from_sorted_ids"):
            problem = "class labels and their probabilities"
        elif exclusive and n_classes > 2 and key in ("binaryaccuracy", "binaryiou"):
            problem = f"{n_classes} classes that exclude each other"
        elif not exclusive and _needs_one_class(metric):
            problem = "rows that may have several labels"
        elif n_units == 1 and key == "categoricalhinge":
            problem = "a single output unit"
        elif family == "iou" and exclusive and config["num_classes"] < n_classes:
            problem = f"{n_classes} classes with num_classes={config['num_classes']}"
        if problem is not None:
            raise ValueError(
                f"The metric {name} has no meaning for {problem}. Use another, such as "
                "'accuracy', or skorch's EpochScoring with one of scikit-learn's."
            )


def needing_labels(metrics: object) -> list[str]:
    """Name the metrics that only make sense for class labels, and not for a regression."""
    flat = keras.tree.flatten(metrics)
    names = [each for each in flat if isinstance(each, str) and each.lower() in ADAPTIVE]
    for name, key, family, _ in filter(None, described(metrics)):
        if not (family in ("values", "none") or "crossentropy" in key or "divergence" in key):
            names.append(name)
    return names


def check_for_one_target(metrics: object) -> None:
    """Refuse a correlation within rows for a regression that has one target per row."""
    for name, key, _, config in filter(None, described(metrics)):
        if key in WITHIN_ROWS[:2] and config.get("axis", -1) in (-1, 1):
            raise ValueError(
                f"The metric {name} compares the targets within each row, and y has only one. Use "
                "R2Score, or skorch's EpochScoring with a correlation over all rows."
            )


def without_missing_targets(metric: keras.Metric, y_true: Any, y_pred: Any) -> tuple[Any, ...]:
    """Return a regression metric's arguments, and which of the targets are not NaN."""
    found = describe(metric)
    is_alike = isinstance(y_true, torch.Tensor) and y_true.shape == getattr(y_pred, "shape", None)
    if found is None or not is_alike or not _can_skip_values(found, y_true.shape[1:].numel()):
        return y_true, y_pred
    is_missing = y_true.isnan()
    is_present = (~is_missing).to(y_true.dtype)
    return y_true.masked_fill(is_missing, 1), y_pred.masked_fill(is_missing, 1), is_present


def check_for_missing_targets(metrics: object, n_targets: int | None) -> None:
    """Refuse a metric that missing targets would make NaN. None stands for several outputs."""
    for metric in filter(None, described(metrics)):
        if n_targets is None or not _can_skip_values(metric, n_targets):
            raise ValueError(
                f"y has NaN, which the metric {metric.name} cannot leave out. Use an error such as "
                "'mae' with KerasRegressor, or a metric of your own that handles NaN."
            )


def _can_skip_values(metric: Description, n_targets: int) -> bool:
    if "reduction" in metric.config:  # A loss object averages before any weight is applied.
        return False
    return metric.key in ELEMENTWISE or (metric.key == "r2score" and n_targets == 1)


def _needs_one_class(metric: Description) -> bool:
    is_sparse = metric.config.get("sparse_y_true") and metric.config.get("sparse_y_pred")
    is_dense_iou = metric.family == "iou" and not is_sparse
    return metric.family in ("index", "one_hot") or metric.key == "categoricalhinge" or is_dense_iou


def _wants_logits(metric: Description, has_logits: bool) -> bool:
    """Tell whether a metric is set up for logits, by `from_logits` or a threshold of zero."""
    thresholds = keras.tree.flatten([metric.config.get(k) for k in ("threshold", "thresholds")])
    cuts_at_zero = [each for each in thresholds if each is not None] == [0]
    return bool(metric.config.get("from_logits")) or (has_logits and cuts_at_zero)


@dataclass
class Predictions:
    """The labels and the predictions of one batch, with a column for each class or label.

    Attributes:

    - `truth`: the labels, as ones and zeros.
    - `output`, `is_logits`: the model's output, with its own number of units, and its meaning.
    - `exclusive`: whether each row has exactly one class.
    - `positive`: the column of `classes_[1]`.
    """

    truth: torch.Tensor
    probabilities: torch.Tensor
    output: torch.Tensor
    is_logits: bool
    exclusive: bool
    positive: int

    def arguments_for(self, metric: keras.Metric) -> Arguments | None:
        """Return the `y_true` and `y_pred` for a metric, or None if it is the user's own.

        Keras resolves "accuracy" to a one-hot metric even for multilabel targets. That one gets
        arguments by which a row counts only if all its labels are right, as in `score`.
        """
        if (found := describe(metric)) is None:
            return None
        config, family = found.config, found.family
        if family == "raw":
            return self.truth[:, -self.output.shape[1] :], self.output
        if family == "exact" or (family == "one_hot" and not self.exclusive):
            is_right = (self._chosen() == self.truth).all(1, keepdim=True).to(self.truth.dtype)
            if family == "exact":
                return torch.ones_like(is_right), is_right
            return _two_columns(torch.ones_like(is_right)), _two_columns(is_right)
        if family == "iou":
            return self._for_iou(config)
        if family in ("index", "one_hot"):
            y_pred = self._class_logits() if config.get("from_logits") else self.probabilities
            return self.truth.argmax(1) if family == "index" else self.truth, y_pred
        if family == "f_score":
            return self._for_f_score(config)
        wants_logits = _wants_logits(found, self.is_logits)
        y_pred = self._label_logits() if wants_logits else self.probabilities
        if not self._is_binary():
            return self.truth, y_pred
        if config.get("class_id") == 0 and self.output.shape[1] == 1:  # It means the only unit.
            return self.truth[:, 1:], y_pred[:, 1:]
        takes_columns = config.get("class_id") is not None or config.get("top_k")
        has_columns = config.get("multi_label") and self.output.shape[1] == 2
        if takes_columns or has_columns or found.key in WITHIN_ROWS:
            return self.truth, y_pred
        return self._positive(self.truth), self._positive(y_pred)

    def _for_iou(self, config: dict[str, Any]) -> Arguments:
        def encode(columns: torch.Tensor, flag: str) -> torch.Tensor:
            return columns.argmax(1) if config.get(flag) and self.exclusive else columns

        return encode(self.truth, "sparse_y_true"), encode(self._chosen(), "sparse_y_pred")

    def _for_f_score(self, config: dict[str, Any]) -> Arguments:
        """Return an F-score's arguments.

        Without a threshold Keras picks the largest column, even if there is only one.
        """
        has_threshold = config["threshold"] is not None
        y_pred = self.probabilities if has_threshold else self._chosen()
        has_one_unit = self._is_binary() and self.output.shape[1] == 1
        if has_one_unit and (has_threshold or config["average"] is None):
            return self._positive(self.truth), self._positive(y_pred)
        return self.truth, y_pred

    def _is_binary(self) -> bool:
        return self.exclusive and self.truth.shape[1] == 2

    def _positive(self, columns: torch.Tensor) -> torch.Tensor:
        return columns[:, self.positive : self.positive + 1]

    def _chosen(self) -> torch.Tensor:
        """Return what `predict` would, as ones and zeros."""
        if not self.exclusive:
            return (self.probabilities > 0.5).to(self.truth.dtype)
        return one_hot(self.probabilities.argmax(1), self.truth.shape[1], self.truth.dtype)

    def _class_logits(self) -> torch.Tensor:
        """Return values whose softmax is the probabilities."""
        if not self.is_logits:
            return self.probabilities.clamp(min=keras.config.epsilon()).log()
        if self.output.shape[1] == 1:
            return torch.cat([torch.zeros_like(self.output), self.output], 1)
        return self.output

    def _label_logits(self) -> torch.Tensor:
        """Return values whose sigmoids are the probabilities."""
        if self.is_logits and self._is_binary():
            logits = self._class_logits()
            return logits - logits.flip(1)
        if self.is_logits and not self.exclusive:
            return self.output
        return self.probabilities.logit(keras.config.epsilon())


def one_hot(indices: torch.Tensor, n_classes: int, dtype: torch.dtype) -> torch.Tensor:
    """One-hot encode without torch's range check, which reads values and so prevents tracing."""
    return (indices.reshape(-1, 1) == torch.arange(n_classes, device=indices.device)).to(dtype)


def _two_columns(positive: torch.Tensor) -> torch.Tensor:
    return torch.cat([1 - positive, positive], 1)
