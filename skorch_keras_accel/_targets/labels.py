"""Targets that are class labels, and the weights of classes."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import keras
import narwhals.stable.v2 as nw
import numpy as np
import torch
from numpy.typing import ArrayLike
from scipy import sparse
from sklearn.utils import check_array, column_or_1d
from sklearn.utils.multiclass import check_classification_targets, is_multilabel

from .._compat import keras as keras_compat
from .._data import check_weights, exact_limit, from_torch
from .._keras.compiling import flat_losses, is_torch_criterion
from .._utils.types import Arrays, NestedTensors
from . import heads, metrics
from .metrics import Predictions
from .values import Targets


def check_labels(y: Any) -> np.ndarray:
    """Return one label per row, or an indicator matrix of several."""
    if sparse.issparse(y):
        y = y.toarray()
    elif getattr(y, "ndim", None) == 1 and hasattr(y, "to_numpy"):
        if hasattr(y, "isna") and y.isna().any():
            raise ValueError("Input y contains NaN or missing labels. Drop those rows.")
        y = y.to_numpy()  # `check_array` would make floats of nullable integers.
    elif isinstance(frame := nw.from_native(y, eager_only=True, pass_through=True), nw.DataFrame):
        if any(column.null_count() for column in frame.iter_columns()):
            raise ValueError("Input y contains NaN or missing labels. Drop those rows.")
        y = frame.to_numpy()
    elif isinstance(y, list | tuple):
        y = exact_array(y)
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


def exact_array(labels: Any) -> np.ndarray:
    """Return labels as an array. NumPy would make floats of integers on both sides of 2**63."""
    array = np.asarray(from_torch(labels))
    is_list = isinstance(labels, list | tuple) and array.ndim == 1 and array.dtype.kind == "f"
    if not (is_list and labels and all(isinstance(each, int | np.integer) for each in labels)):
        return array
    if min(labels) < 0:
        raise ValueError(
            f"No integer type holds the labels from {min(labels)} to {max(labels)}. Use text."
        )
    return np.array([int(each) for each in labels], np.uint64)


@dataclass
class Labels(Targets):
    """Class labels of any type, encoded in the form that the loss takes.

    Attributes:

    - `classes`: the sorted labels, or the column numbers if y is an indicator matrix.
    - `indicator_dtype`: the dtype of y if it is an indicator matrix, else None.
    - `units`: the output unit of each class, if a trained model has them in another order.
    - `head`: what the model's output is, such as logits or a softmax.
    - `output_shape`: that of one output row: `(n_classes,)`, or `(1,)` or `()` for two classes.
    - `exclusive`: whether each row has exactly one class.
    - `form`, `metric_form`: how the loss takes labels, and how the metrics do if they all agree.

    `_guess` and `_keeps_head` are not stored. They only last from building a model to choosing its
    loss.
    """

    classes: Any = None
    indicator_dtype: str | None = None
    units: list[int] | None = None
    head: heads.Head = "logits"
    output_shape: tuple[int, ...] = ()
    exclusive: bool = True
    form: Literal["index", "one_hot", "binary"] = "index"
    metric_form: str | None = None
    metrics_take_probabilities: bool = False

    _guess = heads.Guess("logits")
    _keeps_head = False

    @classmethod
    def learn(cls, y: np.ndarray, classes: ArrayLike | None = None) -> "Labels":
        """Find the classes in y, unless `classes` names them."""
        if y.ndim == 2:
            return cls(np.arange(y.shape[1]), y.dtype.str)
        classes = np.unique(y if classes is None else exact_array(classes))
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()}, and a classifier needs two. With "
                "partial_fit, name them all in `classes`."
            )
        return cls(classes)

    @classmethod
    def in_order(cls, labels: Sequence[Any] | np.ndarray) -> "Labels":
        """Create the targets of a trained model from the label of each of its output units."""
        classes, units = np.unique(exact_array(labels), return_index=True)
        if len(classes) != len(labels):
            raise ValueError(f"classes must name each label once, got {labels!r}.")
        return cls(classes, units=units.tolist())

    def shapes(self) -> dict[str, Any]:
        names = () if self.classes is None else ("n_outputs", "n_classes")
        return {name: len(self.classes) for name in names}

    def output_width(self) -> int:
        return math.prod(self.output_shape)

    def keep_on_next_bind(self) -> None:
        self._keeps_head = True

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        if not isinstance(y_pred, torch.Tensor) or y_pred.ndim > 2:
            raise ValueError(
                "A classifier's model must have one output, of shape (n, n_classes). Pool or "
                "flatten before the last layer, or use KerasNet."
            )
        self.output_shape = tuple(y_pred.shape[1:])
        if not vars(self).pop("_keeps_head", False):
            self._guess = heads.detect(model, x, y_pred)
            self.head = self._guess.head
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

    def default_loss(self, dtype: str) -> keras.Loss:
        self._warn_of(vars(self).pop("_guess", self._guess))
        options = {"from_logits": self._has_logits(), "dtype": dtype}
        if self.indicator_dtype is not None and "softmax" in self.head:
            return keras.losses.CategoricalCrossentropy(**options)
        if self.indicator_dtype is not None or self._one_unit():
            return keras.losses.BinaryCrossentropy(**options)
        return keras.losses.SparseCategoricalCrossentropy(**options)

    def adapt(self, criterion: object) -> None:
        loss = flat_losses(criterion)[0]
        name = heads.loss_name(loss)
        accepted = heads.accepted_heads(loss)
        guess = vars(self).pop("_guess", self._guess)
        if guess.is_unknown and accepted is None:
            self._warn_of(guess)
        elif guess.is_unknown and accepted is not None and self.head not in accepted:
            # The loss overrules a guess.
            self.head = "logits" if "logits" in accepted else "sigmoid"
        if accepted is not None and self.head not in accepted:
            fix = "Remove the last activation, or use a loss on probabilities (from_logits=False)."
            if self._has_logits():
                fix = "End the model with softmax or sigmoid, or use a loss with from_logits=True."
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

    def _warn_of(self, guess: heads.Guess) -> None:
        if not (guess.is_unknown or guess.is_confined):
            return
        cause = "an activation that keeps it from covering all probabilities"
        if guess.is_unknown:
            cause = "an activation that is not one of Keras's"
        meaning = "logits" if guess.head == "logits" else "probabilities, not for logits"
        warnings.warn(
            f"The model's output comes from {cause}, and is taken for {meaning}. To say what it "
            "is, set criterion to a cross-entropy with from_logits=True or False, or end the "
            "model with softmax, sigmoid or no activation.",
            stacklevel=2,
        )

    def adapt_to_metrics(self, given: object) -> None:
        n_units = 1 if self._one_unit() else len(self.classes)
        metrics.check_for_labels(given, len(self.classes), n_units, self.exclusive)
        self.metric_form = None if self._one_unit() else metrics.label_form(given)
        self.metrics_take_probabilities = metrics.take_probabilities(given)

    def for_metrics(self, target: torch.Tensor, y_pred: torch.Tensor) -> metrics.Arguments:
        if (self.form, self.metric_form) == ("index", "one_hot"):
            target = metrics.one_hot(target, len(self.classes), y_pred.dtype)
        elif (self.form, self.metric_form) == ("one_hot", "index"):
            target = target.argmax(1)
        if self.metrics_take_probabilities and self._has_logits():
            is_single = self._one_unit()
            y_pred = y_pred.sigmoid() if is_single else self._unit_probabilities(y_pred, True)
        return target, y_pred

    def serving_metrics(self, model: keras.Model, converted: bool) -> AbstractContextManager[None]:
        is_logits = self._has_logits() and not (converted and self.metrics_take_probabilities)

        def choose(metric: keras.Metric, y_true: object, y_pred: Any) -> tuple[Any, Any]:
            # A model's own `compute_metrics` may pass on something other than the output.
            is_output = isinstance(y_pred, torch.Tensor) and y_pred.shape[1:] == self.output_shape
            if not is_output or not isinstance(y_true, torch.Tensor):
                return y_true, y_pred
            output = y_pred.reshape(len(y_pred), -1)
            output = output.to(torch.promote_types(output.dtype, torch.float32))
            probabilities = self._unit_probabilities(output, is_logits)
            truth = y_true.reshape(len(y_true), -1).to(output.dtype)
            if truth.shape != probabilities.shape:
                truth = metrics.one_hot(truth, len(self.classes), output.dtype)
            positive = 1 if self.units is None else self.units[1]
            batch = Predictions(truth, probabilities, output, is_logits, self.exclusive, positive)
            return batch.arguments_for(metric) or (y_true, y_pred)

        return keras_compat.metric_arguments(model, choose)

    def _has_logits(self) -> bool:
        return self.head in ("logits", "log_softmax")

    def check(self, y: np.ndarray) -> None:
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
        y, classes = y.reshape(len(y)), self.classes
        is_mixed = y.dtype != classes.dtype and {y.dtype.kind, classes.dtype.kind} <= set("iuf")
        if is_mixed and max(map(abs, classes[[0, -1]].tolist())) >= exact_limit(np.float64):
            y, classes = y.astype(object), classes.astype(object)  # NumPy would compare floats.
        try:
            found = np.searchsorted(classes, y).clip(max=len(classes) - 1)
            unseen = classes[found] != y
        except TypeError:  # Numbers cannot be compared with text labels.
            unseen = np.ones(len(y), bool)
        if unseen.any():
            raise ValueError(
                f"y has labels that the net was not built for: {np.unique(y[unseen]).tolist()}; "
                f"its classes are {self.classes.tolist()}. Name all in `classes` on the first call "
                "to partial_fit, or call fit to start anew."
            )
        return found

    def encode(self, x: Arrays, y: np.ndarray) -> np.ndarray:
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
        by_unit = self._unit_probabilities(y_pred, self._has_logits())
        return by_unit if self.units is None else by_unit[:, self.units]

    def _unit_probabilities(self, y_pred: torch.Tensor, is_logits: bool) -> torch.Tensor:
        """Return probabilities in the order of the output units; two columns for a single unit."""
        if y_pred.ndim != 2:
            y_pred = y_pred.reshape(len(y_pred), -1)
        if not is_logits and self.head == "sigmoid":
            y_pred = y_pred.clamp(0, 1)  # Keras's losses also clip a custom activation.
        if self._one_unit():
            columns = [(-y_pred).sigmoid(), y_pred.sigmoid()] if is_logits else [1 - y_pred, y_pred]
            return torch.cat(columns, 1)
        if not self.exclusive:
            return y_pred.sigmoid() if is_logits else y_pred
        if is_logits:
            return y_pred.softmax(1)
        y_pred = y_pred.clamp(min=torch.finfo(y_pred.dtype).tiny)
        return y_pred / y_pred.sum(1, keepdim=True)

    def decode(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the predicted labels, in the form that y had."""
        best = probabilities.argmax(1)
        if self.indicator_dtype is None:
            return self.classes[best]
        chosen = best[:, None] == self.classes if self.exclusive else probabilities > 0.5
        return chosen.astype(self.indicator_dtype)


def _takes_indices(loss: Any, n_classes: int) -> bool:
    """Tell whether a loss takes class indices as opposed to one-hot rows.

    An unknown loss is tried on indices, in a shape that it cannot broadcast if it wants one-hot.
    """
    if isinstance(loss, str | heads.INDEX_LOSSES) or "sparse" in heads.loss_name(loss).lower():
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


def class_weights(
    given: object, targets: Labels, y: np.ndarray, weight: np.ndarray | None
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from labels to weights, given the labels and weights of all rows."""
    labels = targets.classes.tolist()
    if targets.indicator_dtype is not None:
        raise ValueError("class_weight needs one label per row. For a 2-D y, use sample_weight.")
    if isinstance(given, str) and given == "balanced":
        totals = np.bincount(targets.indices(y), weight, len(labels))
        table = np.divide(1, totals, out=np.zeros(len(labels)), where=totals > 0)
    elif not isinstance(given, Mapping):
        raise ValueError(f"class_weight must be 'balanced', a dict or None, got {given!r}.")
    elif given.keys() - set(labels) and set(labels) - given.keys():
        # A key for a class that these rows lack is fine, as long as the rest are all there.
        raise ValueError(f"class_weight has the keys {list(given)}, but the classes are {labels}.")
    else:
        table = check_weights([given.get(each, 1) for each in labels], len(labels), "class_weight")
    return lambda y: table[targets.indices(y)]
