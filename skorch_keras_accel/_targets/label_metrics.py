"""Gives each of Keras's metrics the form of labels and predictions that it is defined on.

Given any other form, a metric computes nonsense without an error, such as a recall that is averaged
over both columns of a softmax.
"""

from dataclasses import dataclass
from typing import Any

import keras
import torch

from .metrics import WITHIN_ROWS, Description, describe, describe_all, describe_builtin

#: The `y_true` and `y_pred` of a metric.
Arguments = tuple[torch.Tensor, torch.Tensor]


def check_metrics(metrics: object, n_classes: int, *, has_one_unit: bool, exclusive: bool) -> None:
    """Refuse a metric that has no meaning for a classifier's task."""
    for metric in describe_builtin(metrics):
        if metric.family == "none" or metric.config.get("from_sorted_ids"):
            task = "class labels and their probabilities"
        elif exclusive and n_classes > 2 and metric.key in ("binaryaccuracy", "binaryiou"):
            task = f"{n_classes} classes that exclude each other"
        elif not exclusive and _needs_one_class_per_row(metric):
            task = "rows that may have several labels"
        elif has_one_unit and metric.key == "categoricalhinge":
            task = "a single output unit"
        elif exclusive and metric.family == "iou" and metric.config["num_classes"] < n_classes:
            task = f"{n_classes} classes with num_classes={metric.config['num_classes']}"
        else:
            continue
        raise ValueError(
            f"The metric {metric.name} has no meaning for {task}. Use another, such as "
            "'accuracy', or skorch's EpochScoring with one of scikit-learn's."
        )


def _needs_one_class_per_row(metric: Description) -> bool:
    if metric.family == "iou":
        is_sparse = metric.config.get("sparse_y_true") and metric.config.get("sparse_y_pred")
        return not is_sparse
    return metric.family in ("index", "one_hot") or metric.key == "categoricalhinge"


def common_form(metrics: object) -> str | None:
    """Return "index" or "one_hot" if all of Keras's metrics among these take labels that way."""
    forms = set()
    for metric in describe_builtin(metrics):
        takes_indices = metric.family == "index" or metric.config.get("sparse_y_true")
        forms.add("index" if takes_indices else "one_hot")
    return forms.pop() if len(forms) == 1 else None


def all_take_probabilities(metrics: object) -> bool:
    """Tell whether the metrics are all Keras's own, and none was set up for logits."""
    for metric in describe_all(metrics):
        if metric is None or metric.family == "raw" or _wants_logits(metric, has_logits=True):
            return False
    return True


def _wants_logits(metric: Description, *, has_logits: bool) -> bool:
    """Tell whether a metric is set up for logits, by `from_logits` or a threshold of zero."""
    if metric.config.get("from_logits"):
        return True
    if not has_logits:
        return False
    given = keras.tree.flatten([metric.config.get("threshold"), metric.config.get("thresholds")])
    thresholds = [threshold for threshold in given if threshold is not None]
    return thresholds == [0]


@dataclass
class Predictions:
    """The labels and the predictions of one batch, from which each metric gets its arguments."""

    #: The labels as ones and zeros, with a column for each class.
    truth: torch.Tensor
    #: The predicted probabilities, with a column for each class.
    probabilities: torch.Tensor
    #: The model's output, which may have a single column for two classes.
    output: torch.Tensor
    #: Whether `output` holds logits.
    is_logits: bool
    #: Whether each row has exactly one class.
    exclusive: bool
    #: The column of `classes_[1]`.
    positive_column: int

    def arguments_for(self, metric: keras.Metric) -> Arguments | None:
        """Return the `y_true` and `y_pred` for a metric, or None if it is the user's own."""
        description = describe(metric)
        if description is None:
            return None

        match description.family:
            case "raw":
                n_units = self.output.shape[1]  # A single unit stands for the last column.
                return self.truth[:, -n_units:], self.output
            case "exact":
                is_right = self._is_row_right()
                return torch.ones_like(is_right), is_right
            case "one_hot" if not self.exclusive:
                # Keras resolves "accuracy" to a one-hot metric even for multilabel targets. With
                # these arguments a row counts only if all its labels are right, as in `score`.
                is_right = self._is_row_right()
                return _two_columns(torch.ones_like(is_right)), _two_columns(is_right)
            case "index" | "one_hot":
                return self._for_categorical(description)
            case "iou":
                return self._for_iou(description.config)
            case "f_score":
                return self._for_f_score(description.config)
            case _:
                return self._for_each_label(description)

    def _for_categorical(self, metric: Description) -> Arguments:
        y_pred = self._class_logits() if metric.config.get("from_logits") else self.probabilities
        y_true = self.truth.argmax(1) if metric.family == "index" else self.truth
        return y_true, y_pred

    def _for_iou(self, config: dict[str, Any]) -> Arguments:
        y_true = self.truth
        if self.exclusive and config.get("sparse_y_true"):
            y_true = y_true.argmax(1)
        y_pred = self._predicted_labels()
        if self.exclusive and config.get("sparse_y_pred"):
            y_pred = y_pred.argmax(1)
        return y_true, y_pred

    def _for_f_score(self, config: dict[str, Any]) -> Arguments:
        # Without a threshold, Keras picks the largest column, even if there is only one.
        has_threshold = config["threshold"] is not None
        y_pred = self.probabilities if has_threshold else self._predicted_labels()

        has_one_unit = self._is_binary() and self.output.shape[1] == 1
        if has_one_unit and (has_threshold or config["average"] is None):
            return self._positive(self.truth), self._positive(y_pred)
        return self.truth, y_pred

    def _for_each_label(self, metric: Description) -> Arguments:
        """Return the arguments of a metric that compares each 0 or 1 with its own prediction."""
        wants_logits = _wants_logits(metric, has_logits=self.is_logits)
        y_pred = self._label_logits() if wants_logits else self.probabilities
        if not self._is_binary():
            return self.truth, y_pred

        # Of two classes, only the positive one counts, unless the metric asks for columns.
        config = metric.config
        n_units = self.output.shape[1]
        if config.get("class_id") == 0 and n_units == 1:  # `class_id` then means the only unit.
            return self.truth[:, 1:], y_pred[:, 1:]
        picks_columns = config.get("class_id") is not None or config.get("top_k")
        averages_columns = config.get("multi_label") and n_units == 2
        if picks_columns or averages_columns or metric.key in WITHIN_ROWS:
            return self.truth, y_pred
        return self._positive(self.truth), self._positive(y_pred)

    def _is_binary(self) -> bool:
        return self.exclusive and self.truth.shape[1] == 2

    def _positive(self, columns: torch.Tensor) -> torch.Tensor:
        return columns[:, self.positive_column : self.positive_column + 1]

    def _predicted_labels(self) -> torch.Tensor:
        """Return what `predict` would, as ones and zeros."""
        if not self.exclusive:
            return (self.probabilities > 0.5).to(self.truth.dtype)
        return one_hot(self.probabilities.argmax(1), self.truth.shape[1], self.truth.dtype)

    def _is_row_right(self) -> torch.Tensor:
        """Return a column with 1 for each row whose labels are all right, and 0 for other rows."""
        is_right = self._predicted_labels() == self.truth
        return is_right.all(1, keepdim=True).to(self.truth.dtype)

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
