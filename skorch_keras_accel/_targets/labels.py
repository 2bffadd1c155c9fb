"""Targets that are class labels."""

from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
import torch
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel

from .._data.arrays import from_torch
from .._keras.compiling import flat_losses, is_torch_criterion
from . import heads, metrics
from .values import Targets


def check_labels(y: Any) -> np.ndarray:
    """Return one label per row, or an indicator matrix of several."""
    if sparse.issparse(y):
        y = y.toarray()
    elif getattr(y, "ndim", None) == 1 and hasattr(y, "to_numpy"):
        if hasattr(y, "isna") and y.isna().any():
            raise ValueError("Input y contains NaN or missing labels. Drop those rows.")
        y = y.to_numpy()  # `check_array` would make floats of nullable integers.
    y = check_array(from_torch(y), dtype=None, ensure_2d=False, input_name="y")
    if y.ndim == 2 and y.shape[1] == 1:
        y = column_or_1d(y, warn=True)
    check_classification_targets(y)
    if y.ndim == 2 and not (is_multilabel(y) and np.isin(y, (0, 1)).all()):
        raise ValueError(
            "A 2-D y must hold only 0 and 1, a column per label. For several outputs with their "
            "own classes, use KerasNet with a dict of targets, or MultiOutputClassifier."
        )
    return y


@dataclass
class Labels(Targets):
    """Labels of any type, served to the loss in the form that it wants."""

    classes: Any = None
    #: The dtype of an indicator matrix, if y is one; then `classes` numbers its columns.
    indicator_dtype: str | None = None
    #: The output unit of each class, where a trained model has them in another order.
    units: list[int] | None = None
    head: heads.Head = "logits"
    #: The shape of one row of output: `(n_classes,)`, or `(1,)` or `()` for two classes.
    output_shape: tuple[int, ...] = ()
    #: Whether a row has exactly one class.
    exclusive: bool = True
    #: How the loss takes labels, and how the metrics do if they have a preference.
    form: Literal["index", "one_hot", "binary"] = "index"
    metric_form: str | None = None
    metrics_take_probabilities: bool = False

    @classmethod
    def learn(cls, y: np.ndarray, classes: Any = None) -> "Labels":
        if y.ndim == 2:
            return cls(np.arange(y.shape[1]), y.dtype.str)
        classes = np.unique(y if classes is None else classes)
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()}, and a classifier needs two. With "
                "partial_fit, name them all in `classes`."
            )
        return cls(classes)

    @classmethod
    def in_order(cls, labels: Any) -> "Labels":
        """Take the label of each of a trained model's units."""
        classes, units = np.unique(labels, return_index=True)
        if len(classes) != len(labels):
            raise ValueError(f"classes must name each label once, got {labels!r}.")
        return cls(classes, units=units.tolist())

    def shapes(self) -> dict[str, Any]:
        names = () if self.classes is None else ("n_outputs", "n_classes")
        return {name: len(self.classes) for name in names}

    def bind(self, model: Any, y_pred: Any) -> None:
        if not isinstance(y_pred, torch.Tensor) or y_pred.ndim > 2:
            raise ValueError(
                "A classifier's model must have one output, of shape (n, n_classes). Pool or "
                "flatten before the last layer, or use KerasNet."
            )
        self.output_shape = tuple(y_pred.shape[1:])
        self.head = heads.detect(y_pred.reshape(len(y_pred), -1))
        width = y_pred[0].numel()
        if self.classes is None:
            self.classes = np.arange(max(width, 2))
            if width > 1 and self.head == "sigmoid":
                self.indicator_dtype = np.dtype(np.int64).str
        if width != len(self.classes) and not (width == 1 and self._is_binary()):
            raise ValueError(
                f"The model's output has {width} units, but y has {len(self.classes)} classes. "
                "Give the last layer n_outputs units. If a class is missing from these rows, "
                "name all in partial_fit's `classes`."
            )
        if width == 1 and self.head == "softmax":
            raise ValueError("A softmax over one unit is always 1. Use activation='sigmoid'.")

    def _is_binary(self) -> bool:
        return len(self.classes) == 2 and self.indicator_dtype is None

    def _one_unit(self) -> bool:
        return self.output_shape in ((), (1,))

    def default_loss(self, dtype: str) -> Any:
        options = {"from_logits": self.head in ("logits", "log_softmax"), "dtype": dtype}
        if self.indicator_dtype is not None and "softmax" in self.head:
            return keras.losses.CategoricalCrossentropy(**options)
        if self.indicator_dtype is not None or self._one_unit():
            return keras.losses.BinaryCrossentropy(**options)
        return keras.losses.SparseCategoricalCrossentropy(**options)

    def adapt(self, criterion: Any) -> None:
        loss = flat_losses(criterion)[0]
        name = heads.loss_name(loss)
        accepted = heads.accepted_heads(loss)
        if accepted is not None and self.head not in accepted:
            fix = (
                "Remove the last activation, or use a loss on probabilities (from_logits=False)."
                if self.head in ("softmax", "sigmoid")
                else "End the model with softmax or sigmoid, or use a loss with from_logits=True."
            )
            raise ValueError(f"The loss {name} contradicts the model's {self.head} output. {fix}")
        categorical = heads.is_categorical(loss)
        if self._one_unit() and categorical:
            raise ValueError(
                f"The loss {name} needs a unit per class, but the model's output has one. Use "
                "binary cross-entropy, or give the last layer n_outputs units."
            )
        self.exclusive = self.indicator_dtype is None or categorical or "softmax" in self.head
        if self._one_unit():
            self.form = "binary"
        else:
            takes_indices = self.exclusive and _takes_indices(loss, len(self.classes))
            self.form = "index" if takes_indices else "one_hot"

    def adapt_to_metrics(self, given: Any) -> None:
        self.metric_form = None if self._one_unit() else metrics.label_form(given)
        self.metrics_take_probabilities = metrics.take_probabilities(given)

    def for_metrics(self, target: Any, y_pred: Any) -> tuple[Any, Any]:
        if (self.form, self.metric_form) == ("index", "one_hot"):
            columns = torch.arange(len(self.classes), device=target.device)
            target = (target[:, None] == columns).to(y_pred.dtype)
        elif (self.form, self.metric_form) == ("one_hot", "index"):
            target = target.argmax(1)
        if self.metrics_take_probabilities and self.head in ("logits", "log_softmax"):
            y_pred = y_pred.sigmoid() if self._one_unit() else self._unit_probabilities(y_pred)
        return target, y_pred

    def check(self, y: Any) -> None:
        if y.shape[1:] != (() if self.indicator_dtype is None else (len(self.classes),)):
            raise ValueError(
                f"y has shape {y.shape}, which is not what the net was built for. Call fit to "
                "start anew."
            )
        if y.ndim == 1:
            self.indices(np.unique(y))
        elif self.exclusive and (y.sum(1) != 1).any():
            raise ValueError(
                "Some rows of y have no label or several, but softmax and categorical losses "
                "allow exactly one. Use a sigmoid output with binary cross-entropy."
            )

    def indices(self, y: np.ndarray) -> np.ndarray:
        """Return the position in `classes` of each label."""
        y = y.reshape(len(y))
        try:
            found = np.searchsorted(self.classes, y).clip(max=len(self.classes) - 1)
            unseen = self.classes[found] != y
        except TypeError:  # Numbers among text.
            unseen = np.ones(len(y), bool)
        if unseen.any():
            raise ValueError(
                f"y has labels that the net was not built for: {np.unique(y[unseen]).tolist()}; "
                f"its classes are {self.classes.tolist()}. Name all in `classes` on the first call "
                "to partial_fit, or call fit to start anew."
            )
        return found

    def encode(self, x: Any, y: Any) -> Any:
        if self.indicator_dtype is not None:
            return y.argmax(1) if self.form == "index" else y.astype(np.float32)
        indices = self.indices(y) if self.units is None else np.take(self.units, self.indices(y))
        if self.form == "binary":
            return indices.astype(np.float32).reshape(-1, *self.output_shape)
        if self.form == "one_hot":
            return (indices[:, None] == np.arange(len(self.classes))).astype(np.float32)
        return indices

    def probabilities(self, y_pred: torch.Tensor) -> torch.Tensor:
        """Return a column per class."""
        by_unit = self._unit_probabilities(y_pred)
        return by_unit if self.units is None else by_unit[:, self.units]

    def _unit_probabilities(self, y_pred: torch.Tensor) -> torch.Tensor:
        if y_pred.ndim != 2:
            y_pred = y_pred.reshape(len(y_pred), -1)
        raw = self.head in ("logits", "log_softmax")
        if self._one_unit():
            columns = [(-y_pred).sigmoid(), y_pred.sigmoid()] if raw else [1 - y_pred, y_pred]
            return torch.cat(columns, 1)
        if not self.exclusive:
            return y_pred.sigmoid() if raw else y_pred
        if raw:
            return y_pred.softmax(1)
        y_pred = y_pred.clamp(min=torch.finfo(y_pred.dtype).tiny)
        return y_pred / y_pred.sum(1, keepdim=True)

    def decode(self, probabilities: np.ndarray) -> np.ndarray:
        best = probabilities.argmax(1)
        if self.indicator_dtype is None:
            return self.classes[best]
        chosen = best[:, None] == self.classes if self.exclusive else probabilities > 0.5
        return chosen.astype(self.indicator_dtype)


def _takes_indices(loss: Any, n_classes: int) -> bool:
    """Try a loss on class indices. One that wants one-hot rows cannot broadcast them."""
    if isinstance(loss, str) or "sparse" in heads.loss_name(loss).lower():
        return True
    if isinstance(loss, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss):
        return True
    if heads.accepted_heads(loss) is not None:
        return False
    y_pred = keras.ops.full((n_classes + 1, n_classes), 1 / n_classes)
    indices = torch.zeros(len(y_pred), dtype=torch.int64, device=y_pred.device)
    try:
        if is_torch_criterion(loss):
            loss(y_pred, indices)
        else:
            loss(indices.to(y_pred.dtype), y_pred)
    except Exception:
        return False
    return True
