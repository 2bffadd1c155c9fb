"""Targets that are class labels: one for each row or position, or several for a row."""

import math
import warnings
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal

import keras
import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.metrics import accuracy_score

from .._compat import keras as keras_compat
from .._data import check_weights, exact_limit
from .._data.arrays import broadcastable
from .._keras.compiling import flat_losses, is_torch_criterion
from .._utils.types import Arrays, NestedTensors
from . import heads, metrics
from .label_checks import counted_labels, exact_array, is_indicator
from .metrics import Predictions
from .values import Targets

#: The target of an ignored label. It is the default `ignore_index` of torch's losses.
IGNORED = -100
#: How far the probabilities in a row of y may be from a sum of 1, as after rounding for a file.
SUM_TOLERANCE = 0.02


@dataclass
class Labels(Targets):
    """Class labels of any type, encoded in the form that the loss takes.

    Attributes:

    - `classes`: the sorted labels, or the column numbers if y is an indicator matrix.
    - `indicator_dtype`: the dtype of y if it is an indicator matrix, else None.
    - `units`: the output unit of each class, if a trained model has them in another order.
    - `head`: what the model's output is, such as logits or a softmax.
    - `output_shape`: of the output for one label: `(n_classes,)`, or `(1,)` or `()` if binary.
    - `exclusive`: whether each row has exactly one class.
    - `form`, `metric_form`: how the loss takes labels, and how the metrics do if they all agree.
    - `positions`: the shape of a row of y, if each position in it has a label.
    - `ignored`: the label that is no class and counts nowhere, if any.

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
    positions: tuple[int, ...] = ()
    ignored: Any = None

    needs_y = True
    _guess = heads.Guess("logits")
    _keeps_head = False

    @classmethod
    def learn(
        cls, y: np.ndarray, classes: ArrayLike | None = None, ignored: Any = None
    ) -> "Labels":
        """Find the classes in y, unless `classes` names them."""
        if is_indicator(y) and ignored not in (0, 1):
            return cls(np.arange(y.shape[1]), y.dtype.str, ignored=ignored)
        classes = np.unique(counted_labels(y if classes is None else exact_array(classes), ignored))
        if len(classes) < 2:
            raise ValueError(
                f"y has only one class, {classes.tolist()}, and a classifier needs two. With "
                "partial_fit, name them all in `classes`."
            )
        return cls(classes, positions=y.shape[1:], ignored=ignored)

    @classmethod
    def in_order(cls, labels: Sequence[Any] | np.ndarray) -> "Labels":
        """Create the targets of a trained model from the label of each of its output units."""
        classes, units = np.unique(exact_array(labels), return_index=True)
        if len(classes) != len(labels):
            raise ValueError(f"classes must name each label once, got {labels!r}.")
        return cls(classes, units=units.tolist())

    def shapes(self) -> dict[str, Any]:
        names = () if self.classes is None else ("n_outputs", "n_classes")
        shape = self.positions if self.indicator_dtype is None else (len(self.classes),)
        return {name: len(self.classes) for name in names} | {"target_shape": shape}

    def output_width(self) -> int:
        return math.prod((*self.positions, *self.output_shape))

    def has_inner_axes(self) -> bool:
        return bool(self.positions)

    def is_one_per_row(self) -> bool:
        """Tell whether y is a plain column of labels, to which scikit-learn's scores apply."""
        return not self.positions and self.ignored is None and self.indicator_dtype is None

    def keep_on_next_bind(self) -> None:
        self._keeps_head = True

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        self._bind_positions(y_pred)
        assert isinstance(y_pred, torch.Tensor)
        self.output_shape = tuple(y_pred.shape[1 + len(self.positions) :])
        if not vars(self).pop("_keeps_head", False):
            self._guess = heads.detect(model, x, y_pred)
            self.head = self._guess.head
        width = math.prod(self.output_shape)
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

    def _bind_positions(self, y_pred: NestedTensors) -> None:
        """Find out from the model's output whether each position of y has a label."""
        shape = tuple(y_pred.shape[1:]) if isinstance(y_pred, torch.Tensor) else None
        if shape and self.indicator_dtype is not None and shape[:-1] == (len(self.classes),):
            self.classes = np.arange(2).astype(self.indicator_dtype)
            self.positions, self.indicator_dtype = shape[:-1], None
        elif shape and (self.classes is None or self.units is not None):  # There are no data.
            self.positions = shape[:-1]
        if self.positions and (shape is None or shape[:-1] != self.positions):
            raise ValueError(
                f"y has a label for each of {self.positions} positions, so the model's output "
                f"needs that shape and an axis of classes, but it has {shape}. Otherwise a 2-D y "
                "must hold only 0 and 1, a column per label. For several outputs with their own "
                "classes, use KerasNet with a dict of targets, or MultiOutputClassifier."
            )
        if shape is None or len(shape) > 1 + len(self.positions):
            raise ValueError(
                "A classifier's model must have one output, of shape (n, n_classes). Pool or "
                "flatten before the last layer, give y a label for each position, or use KerasNet."
            )
        if self.ignored is not None and self.indicator_dtype is not None:
            raise ValueError("ignore_label has no meaning for a y with a 0/1 column per label.")

    def _is_binary(self) -> bool:
        return len(self.classes) == 2 and self.indicator_dtype is None

    def _one_unit(self) -> bool:
        return self.output_shape in ((), (1,))

    def default_loss(self, dtype: str) -> keras.Loss:
        guess = vars(self).pop("_guess", self._guess)
        _refuse_doubt(guess)
        if guess.is_confined:
            warnings.warn(
                "The model's output comes from an activation that keeps it from covering all "
                "probabilities, and is taken for logits. End the model with softmax, sigmoid or no "
                "activation.",
                stacklevel=2,
            )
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
        if accepted is None:
            _refuse_doubt(guess)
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
        if self.ignored is not None and not self._can_ignore(loss):
            raise ValueError(
                f"The loss {name} cannot leave out the ignore_label. Use one that has a value for "
                "each label, such as a cross-entropy."
            )

    def _can_ignore(self, loss: Any) -> bool:
        if is_torch_criterion(loss):
            return getattr(loss, "ignore_index", None) == IGNORED
        labels = (2,) * (1 + len(self.positions))
        y_pred = keras.ops.full((*labels, *(self.output_shape or (1,))), 0.5)
        y_true = keras.ops.zeros(labels if self.form == "index" else y_pred.shape)
        return isinstance(loss, str) or getattr(loss, "call", loss)(y_true, y_pred).shape == labels

    def adapt_to_metrics(self, given: object) -> None:
        n_units = 1 if self._one_unit() else len(self.classes)
        metrics.check_for_labels(given, len(self.classes), n_units, self.exclusive)
        self.metric_form = None if self._one_unit() else metrics.label_form(given)
        self.metrics_take_probabilities = metrics.take_probabilities(given)

    def counted(self, target: torch.Tensor) -> torch.Tensor | None:
        if self.ignored is None:
            return None
        return (target if target.ndim == 1 + len(self.positions) else target[..., 0]) != IGNORED

    def for_loss(self, target: Any, y_pred: Any, weight: Any, is_torch: bool) -> tuple[Any, ...]:
        if is_torch:
            return self._as_rows(target, y_pred, weight)
        if (counted := self.counted(target)) is None:
            return target, y_pred, weight
        mask = keras_compat.get_keras_mask(y_pred)
        if not self.output_shape:  # Keras would average over the rows, before it looks at a mask.
            target, y_pred = target[:, None], y_pred[:, None]
        return (
            target.clamp(min=0),
            _masked(y_pred, counted if mask is None else counted & mask),
            weight,
        )

    def _as_rows(self, target: Any, y_pred: Any, weight: Any) -> tuple[Any, ...]:
        """Make a row of each position."""
        if not (last := len(self.positions)):
            return target, y_pred, weight
        if weight is not None:
            weight = broadcastable(weight, 1 + last).expand(y_pred.shape[:-1]).flatten()
        mask, rows = keras_compat.get_keras_mask(y_pred), y_pred.flatten(0, last)
        return (
            target.flatten(0, last),
            rows if mask is None else _masked(rows, mask.flatten()),
            weight,
        )

    def for_metrics(self, target: Any, y_pred: Any, weight: Any) -> tuple[Any, ...]:
        target, y_pred, weight = self._as_rows(*self.for_loss(target, y_pred, weight, False))
        mask = keras_compat.get_keras_mask(y_pred)
        if (self.form, self.metric_form) == ("index", "one_hot"):
            target = metrics.one_hot(target, len(self.classes), y_pred.dtype)
        elif (self.form, self.metric_form) == ("one_hot", "index"):
            target = target.argmax(1)
        if self.metrics_take_probabilities and self._has_logits():
            is_single = self._one_unit()
            y_pred = y_pred.sigmoid() if is_single else self._unit_probabilities(y_pred, True)
        return target, y_pred if mask is None else _masked(y_pred, mask), weight

    def serving_metrics(
        self, model: keras.Model, *, converted: bool, allow_nan: bool, nonlinearity: Any
    ) -> AbstractContextManager[None]:
        is_logits = self._has_logits() and not (converted and self.metrics_take_probabilities)

        def choose(metric: keras.Metric, y_true: object, y_pred: Any) -> tuple[Any, Any]:
            # A model's own `compute_metrics` may pass on something other than the output.
            shapes = self.output_shape, self.output_shape or (1,)
            is_output = isinstance(y_pred, torch.Tensor) and y_pred.shape[1:] in shapes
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
        is_matrix = self.indicator_dtype is not None
        if y.shape[1:] != (len(self.classes),) if is_matrix else y.ndim != 1 + len(self.positions):
            raise ValueError(
                f"y has shape {y.shape}, which is not what the net was built for. Call fit to "
                "start anew."
            )
        if not is_matrix:
            self._lookup(np.unique(counted_labels(y, self.ignored)))
        elif not is_indicator(y):
            raise ValueError("A 2-D y must hold 0 and 1 or probabilities, as it did in fit.")
        elif self.exclusive and (abs(y.sum(1) - 1) > SUM_TOLERANCE).any():
            raise ValueError(
                "Some rows of y have no label or several, or probabilities that do not sum to 1, "
                "but softmax and categorical losses allow exactly one label. Use a sigmoid output "
                "with binary cross-entropy."
            )
        elif self.form == "index" and y.dtype.kind == "f" and (y % 1).any():
            raise ValueError(
                "y has probabilities, but the loss takes one class for each row. Use "
                "criterion='categorical_crossentropy'."
            )

    def indices(self, y: np.ndarray) -> np.ndarray:
        """Return the position in `classes` of each label, or `IGNORED`."""
        if self.indicator_dtype is not None:
            return y.argmax(1)
        y = y if self.positions else y.reshape(len(y))
        if self.ignored is None:
            return self._lookup(y)
        indices, counts = np.full(y.shape, IGNORED), y != self.ignored
        indices[counts] = self._lookup(y[counts])
        return indices

    def _lookup(self, y: np.ndarray) -> np.ndarray:
        classes = self.classes
        is_mixed = y.dtype != classes.dtype and {y.dtype.kind, classes.dtype.kind} <= set("iuf")
        if is_mixed and max(map(abs, classes[[0, -1]].tolist())) >= exact_limit(np.float64):
            y, classes = y.astype(object), classes.astype(object)  # NumPy would compare floats.
        try:
            found = np.searchsorted(classes, y).clip(max=len(classes) - 1)
            unseen = classes[found] != y
        except TypeError:  # Numbers cannot be compared with text labels.
            unseen = np.ones(y.shape, bool)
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
        indices = self.indices(y)
        if self.units is not None:
            indices = np.where(indices < 0, indices, np.take(self.units, indices, mode="clip"))
        if self.form == "binary":
            return indices.astype(np.float32).reshape(*indices.shape, *self.output_shape)
        if self.form == "one_hot":
            columns = (indices[..., None] == np.arange(len(self.classes))).astype(np.float32)
            columns[indices < 0] = IGNORED
            return columns
        return indices

    def probabilities(self, y_pred: torch.Tensor) -> torch.Tensor:
        """Return a column per class."""
        if self.positions:
            rows = self._unit_probabilities(y_pred.flatten(0, -2), self._has_logits())
            by_unit = rows.unflatten(0, y_pred.shape[:-1])
        else:
            by_unit = self._unit_probabilities(y_pred, self._has_logits())
        return by_unit if self.units is None else by_unit[..., self.units]

    def _unit_probabilities(self, y_pred: torch.Tensor, is_logits: bool) -> torch.Tensor:
        """Return probabilities in the order of the output units; two columns for a single unit."""
        if y_pred.ndim != 2:
            y_pred = y_pred.reshape(y_pred.shape[0], -1)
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
        if np.isnan(probabilities).any():
            raise ValueError(
                "The model's output is NaN for some rows, so they have no likeliest class. Fill "
                "the missing values in X, or let the model replace them."
            )
        best = probabilities.argmax(-1)
        if self.indicator_dtype is None:
            return self.classes[best]
        chosen = best[:, None] == self.classes if self.exclusive else probabilities > 0.5
        return chosen.astype(self.indicator_dtype)

    def accuracy(self, y: np.ndarray, predicted: np.ndarray, weight: Any = None) -> float:
        """Return the share of right labels among those that count."""
        if y.shape != predicted.shape:
            raise ValueError(f"y has shape {y.shape}, but the prediction has {predicted.shape}.")
        if self.indicator_dtype is not None:  # Probabilities count as their likeliest labels.
            return accuracy_score(self.decode(y), predicted, sample_weight=weight)
        counts = np.ones(y.shape, bool) if self.ignored is None else y != self.ignored
        if weight is not None:
            weight = broadcastable(check_weights(weight, y.shape), y.ndim)
            weight = np.broadcast_to(weight, y.shape)[counts]
        return accuracy_score(y[counts], predicted[counts], sample_weight=weight)


def _refuse_doubt(guess: heads.Guess) -> None:
    """Ask what the model's output is, if neither its last activation nor the loss says."""
    if guess.is_doubtful():
        raise ValueError(
            "The model's output may be logits or probabilities, since it comes from an activation "
            "that is not one of Keras's and keeps it in a narrow range. To say which, set "
            "criterion to a cross-entropy with from_logits=True or False, or end the model with "
            "softmax, sigmoid or no activation."
        )


def _masked(y_pred: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return a view of an output with a Keras mask. The output keeps its own."""
    keras_compat.set_keras_mask(view := y_pred.view(y_pred.shape), mask.bool())
    return view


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
