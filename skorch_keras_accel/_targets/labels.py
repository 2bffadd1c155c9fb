"""Targets that are class labels: one for each row or position, or several for a row."""

import math
from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import Any

import keras
import numpy as np
import torch
from numpy.typing import ArrayLike
from sklearn.metrics import accuracy_score

from .._compat import keras as keras_compat
from .._data import check_weights
from .._data.arrays import broadcastable
from .._keras.compiling import flat_losses
from .._utils.types import Arrays, NestedTensors
from . import heads, label_losses, label_metrics
from .base import LossArguments, Targets
from .label_checks import check_spellings, class_indices, counted_labels, exact_array, is_indicator
from .label_losses import IGNORED, Form
from .label_metrics import Predictions, one_hot

#: How far the probabilities in a row of y may be from a sum of 1, as after rounding for a file.
SUM_TOLERANCE = 0.02


@dataclass
class Labels(Targets):
    """Class labels of any type, encoded in the form that the loss takes.

    y has one of three layouts:

    - a label for each row;
    - a label for each position of a row, such as a token or a pixel;
    - an indicator matrix, which has a column of 0 and 1, or of probabilities, for each class.

    The fields that the constructor takes are stored in users' files under their names.
    """

    #: The sorted labels, or the column numbers if y is an indicator matrix.
    classes: Any = None
    #: The dtype of y if it is an indicator matrix, else None.
    indicator_dtype: str | None = None
    #: The output unit of each class, if a trained model has them in another order.
    units: list[int] | None = None
    #: What the model's output is, such as logits or a softmax.
    head: heads.Head = "logits"
    #: The shape of the output for one label: `(n_classes,)`, or `(1,)` or `()` if binary.
    output_shape: tuple[int, ...] = ()
    #: Whether each row has exactly one class.
    exclusive: bool = True
    #: How the loss takes labels.
    form: Form = "index"
    #: How the metrics take labels, if they all agree.
    metric_form: str | None = None
    #: Whether logits are turned into probabilities once, for all metrics.
    metrics_take_probabilities: bool = False
    #: The shape of a row of y, if each position in it has a label.
    positions: tuple[int, ...] = ()
    #: The label that is no class and counts nowhere, if any.
    ignored: Any = None

    # The net restores, binds and chooses the loss in separate steps, which these two connect.
    #: Whether `head` comes from a stored state, and no model has been bound to it yet.
    is_head_restored: bool = field(default=False, init=False)
    #: How sure `bind` was of the head. A loss that suits the head leaves no doubt.
    guess: heads.Guess = field(default=heads.NO_DOUBT, init=False)

    needs_y = True

    @classmethod
    def learn(
        cls, y: np.ndarray, classes: ArrayLike | None = None, ignored: Any = None
    ) -> "Labels":
        """Find the classes in y, unless `classes` names them."""
        if is_indicator(y) and ignored not in (0, 1):
            return cls(np.arange(y.shape[1]), indicator_dtype=y.dtype.str, ignored=ignored)

        labels = y if classes is None else exact_array(classes)
        found = np.unique(counted_labels(labels, ignored))
        if len(found) < 2:
            raise ValueError(
                f"y has only one class, {found.tolist()}, and a classifier needs two. With "
                "partial_fit, name them all in `classes`."
            )
        if classes is None and y.ndim == 1:  # The labels of positions may be tokens.
            check_spellings(found)
        return cls(found, positions=y.shape[1:], ignored=ignored)

    @classmethod
    def in_order(cls, labels: Sequence[Any] | np.ndarray) -> "Labels":
        """Create the targets of a trained model from the label of each of its output units."""
        classes, units = np.unique(exact_array(labels), return_index=True)
        if len(classes) != len(labels):
            raise ValueError(f"classes must name each label once, got {labels!r}.")
        return cls(classes, units=units.tolist())

    def is_one_per_row(self) -> bool:
        """Tell whether y is a plain column of labels, to which scikit-learn's scores apply."""
        return not self.positions and self.ignored is None and self.indicator_dtype is None

    def _has_one_unit(self) -> bool:
        return self.output_shape in ((), (1,))

    def _has_logits(self) -> bool:
        return self.head in heads.LOGIT_HEADS

    # Building the model

    def shapes(self) -> dict[str, Any]:
        if self.classes is None:
            return {"target_shape": self.positions}
        n_classes = len(self.classes)
        target_shape = self.positions if self.indicator_dtype is None else (n_classes,)
        return {"n_outputs": n_classes, "n_classes": n_classes, "target_shape": target_shape}

    def bind(self, model: keras.Model, x: NestedTensors, y_pred: NestedTensors) -> None:
        row_shape = tuple(y_pred.shape[1:]) if isinstance(y_pred, torch.Tensor) else None
        if row_shape:
            self._find_positions(row_shape[:-1])
        self._check_axes(row_shape)
        assert isinstance(y_pred, torch.Tensor)
        self.output_shape = tuple(y_pred.shape[1 + len(self.positions) :])

        if self.is_head_restored:
            self.is_head_restored = False
        else:
            self.guess = heads.detect(model, x, y_pred)
            self.head = self.guess.head

        n_units = math.prod(self.output_shape)
        if self.classes is None:  # There are no data, so the classes are numbered.
            self.classes = np.arange(max(n_units, 2))
            if n_units > 1 and self.head == "sigmoid":
                self.indicator_dtype = np.dtype(np.int64).str
        self._check_units(n_units)

    def _find_positions(self, inner_shape: tuple[int, ...]) -> None:
        """Set `positions` where y cannot tell, from the output's axes between rows and units."""
        if self.indicator_dtype is not None and inner_shape == (len(self.classes),):
            # y looked like an indicator matrix, but it has the label 0 or 1 for each position.
            self.classes = np.arange(2).astype(self.indicator_dtype)
            self.positions = inner_shape
            self.indicator_dtype = None
        elif self.classes is None or self.units is not None:  # There are no data.
            self.positions = inner_shape

    def _check_axes(self, row_shape: tuple[int, ...] | None) -> None:
        """Raise unless the output has the axes that y needs. None stands for several outputs."""
        if self.positions and (row_shape is None or row_shape[:-1] != self.positions):
            raise ValueError(
                f"y has a label for each of {self.positions} positions, so the model's output "
                f"needs that shape and an axis of classes, but it has {row_shape}. Otherwise a 2-D "
                "y must hold only 0 and 1, a column per label. For several outputs with their own "
                "classes, use KerasNet with a dict of targets, or MultiOutputClassifier."
            )
        if row_shape is None or len(row_shape) > 1 + len(self.positions):
            raise ValueError(
                "A classifier's model must have one output, of shape (n, n_classes). Pool or "
                "flatten before the last layer, give y a label for each position, or use KerasNet."
            )
        if self.ignored is not None and self.indicator_dtype is not None:
            raise ValueError("ignore_label has no meaning for a y with a 0/1 column per label.")

    def _check_units(self, n_units: int) -> None:
        n_classes = len(self.classes)
        is_binary = n_classes == 2 and self.indicator_dtype is None
        if n_units != n_classes and not (is_binary and n_units == 1):
            raise ValueError(
                f"The model's output has {n_units} units, but y has {n_classes} classes. "
                "Give the last layer n_outputs units. If a class is missing from these rows, "
                "name all in partial_fit's `classes`."
            )
        if n_units == 1 and self.head == "softmax":
            raise ValueError("A softmax over one unit is always 1. Use activation='sigmoid'.")

    def keep_on_next_bind(self) -> None:
        self.is_head_restored = True

    def output_width(self) -> int:
        return math.prod((*self.positions, *self.output_shape))

    def has_inner_axes(self) -> bool:
        return bool(self.positions)

    # Choosing the loss and the metrics

    def default_loss(self, dtype: str) -> keras.Loss:
        label_losses.check_guess_for_default_loss(self.guess)

        is_matrix = self.indicator_dtype is not None
        if is_matrix and "softmax" in self.head:
            loss_class = keras.losses.CategoricalCrossentropy
        elif is_matrix or self._has_one_unit():
            loss_class = keras.losses.BinaryCrossentropy
        else:
            loss_class = keras.losses.SparseCategoricalCrossentropy
        return loss_class(from_logits=self._has_logits(), dtype=dtype)

    def adapt(self, criterion: object) -> None:
        loss = flat_losses(criterion)[0]
        self.head = label_losses.head_for_loss(loss, self.head, self.guess)
        self.guess = heads.NO_DOUBT
        if self._has_one_unit():
            label_losses.check_for_one_unit(loss)

        self.exclusive = (
            self.indicator_dtype is None or heads.is_categorical(loss) or "softmax" in self.head
        )
        if self._has_one_unit():
            self.form = "binary"
        elif self.exclusive and label_losses.takes_indices(loss, len(self.classes)):
            self.form = "index"
        else:
            self.form = "one_hot"

        if self.ignored is not None:
            label_losses.check_can_ignore(
                loss,
                self.form,
                n_label_axes=1 + len(self.positions),
                n_units=math.prod(self.output_shape),
            )

    def adapt_to_metrics(self, given: object) -> None:
        has_one_unit = self._has_one_unit()
        label_metrics.check_metrics(
            given, len(self.classes), has_one_unit=has_one_unit, exclusive=self.exclusive
        )
        self.metric_form = None if has_one_unit else label_metrics.common_form(given)
        self.metrics_take_probabilities = label_metrics.all_take_probabilities(given)

    # Reading y

    def check(self, y: np.ndarray) -> None:
        if self.indicator_dtype is None:
            has_right_shape = y.ndim == 1 + len(self.positions)
        else:
            has_right_shape = y.shape[1:] == (len(self.classes),)
        if not has_right_shape:
            raise ValueError(
                f"y has shape {y.shape}, which is not what the net was built for. Call fit to "
                "start anew."
            )

        if self.indicator_dtype is None:
            labels = np.unique(counted_labels(y, self.ignored))
            class_indices(labels, self.classes)  # This raises for an unknown label.
        else:
            self._check_indicator_matrix(y)

    def _check_indicator_matrix(self, y: np.ndarray) -> None:
        if not is_indicator(y):
            raise ValueError("A 2-D y must hold 0 and 1 or probabilities, as it did in fit.")
        if self.exclusive and (abs(y.sum(1) - 1) > SUM_TOLERANCE).any():
            raise ValueError(
                "Some rows of y have no label or several, or probabilities that do not sum to 1, "
                "but softmax and categorical losses allow exactly one label. Use a sigmoid output "
                "with binary cross-entropy."
            )
        if self.form == "index" and y.dtype.kind == "f" and (y % 1).any():
            raise ValueError(
                "y has probabilities, but the loss takes one class for each row. Use "
                "criterion='categorical_crossentropy'."
            )

    def indices(self, y: np.ndarray) -> np.ndarray:
        """Return the index in `classes` of each label, or `IGNORED`."""
        if self.indicator_dtype is not None:
            return y.argmax(1)
        if not self.positions:
            y = y.reshape(len(y))
        if self.ignored is None:
            return class_indices(y, self.classes)

        is_counted = y != self.ignored
        indices = np.full(y.shape, IGNORED)
        indices[is_counted] = class_indices(y[is_counted], self.classes)
        return indices

    def encode(self, x: Arrays, y: np.ndarray) -> np.ndarray:
        if self.indicator_dtype is not None:
            return y.argmax(1) if self.form == "index" else y.astype(np.float32)

        indices = self.indices(y)
        if self.units is not None:
            units = np.take(self.units, indices, mode="clip")
            indices = np.where(indices == IGNORED, indices, units)

        if self.form == "binary":
            return indices.astype(np.float32).reshape(*indices.shape, *self.output_shape)
        if self.form == "one_hot":
            columns = (indices[..., None] == np.arange(len(self.classes))).astype(np.float32)
            columns[indices == IGNORED] = IGNORED
            return columns
        return indices

    # Running a batch

    def counted_mask(self, target: torch.Tensor) -> torch.Tensor | None:
        if self.ignored is None:
            return None
        has_axis_of_units = target.ndim != 1 + len(self.positions)
        if has_axis_of_units:
            target = target[..., 0]  # All units of an ignored label hold `IGNORED`.
        return target != IGNORED

    def for_loss(self, target: Any, y_pred: Any, weight: Any, is_torch: bool) -> LossArguments:
        if is_torch:  # A torch loss leaves out `IGNORED` by itself.
            return self._positions_as_rows(target, y_pred, weight)
        is_counted = self.counted_mask(target)
        if is_counted is None:
            return target, y_pred, weight

        # A Keras loss gets a valid class in place of `IGNORED`, and a mask that hides it.
        mask = keras_compat.get_keras_mask(y_pred)
        if not self.output_shape:  # Keras would average over the rows, before it looks at a mask.
            target = target[:, None]
            y_pred = y_pred[:, None]
        target = target.clamp(min=0)
        mask = is_counted if mask is None else is_counted & mask
        return target, _masked(y_pred, mask), weight

    def _positions_as_rows(self, target: Any, y_pred: Any, weight: Any) -> LossArguments:
        if not self.positions:
            return target, y_pred, weight

        last_position_axis = len(self.positions)
        if weight is not None:
            weight = broadcastable(weight, 1 + last_position_axis)
            weight = weight.expand(y_pred.shape[:-1]).flatten()

        mask = keras_compat.get_keras_mask(y_pred)
        y_pred = y_pred.flatten(0, last_position_axis)
        target = target.flatten(0, last_position_axis)
        if mask is not None:
            y_pred = _masked(y_pred, mask.flatten())
        return target, y_pred, weight

    def for_metrics(self, target: Any, y_pred: Any, weight: Any) -> LossArguments:
        target, y_pred, weight = self.for_loss(target, y_pred, weight, is_torch=False)
        target, y_pred, weight = self._positions_as_rows(target, y_pred, weight)
        mask = keras_compat.get_keras_mask(y_pred)

        if self.form == "index" and self.metric_form == "one_hot":
            target = one_hot(target, len(self.classes), y_pred.dtype)
        elif self.form == "one_hot" and self.metric_form == "index":
            target = target.argmax(1)

        if self.metrics_take_probabilities and self._has_logits():
            if self._has_one_unit():
                y_pred = y_pred.sigmoid()
            else:
                y_pred = self._unit_probabilities(y_pred, is_logits=True)

        if mask is not None:
            y_pred = _masked(y_pred, mask)
        return target, y_pred, weight

    def metric_argument_scope(
        self, model: keras.Model, *, converted: bool, allow_nan: bool, nonlinearity: Any
    ) -> AbstractContextManager[None]:
        became_probabilities = converted and self.metrics_take_probabilities
        is_logits = self._has_logits() and not became_probabilities

        def arguments_for(metric: keras.Metric, y_true: Any, y_pred: Any) -> tuple[Any, Any]:
            # A model's own `compute_metrics` may pass on something other than the output.
            if not (isinstance(y_true, torch.Tensor) and self._is_output(y_pred)):
                return y_true, y_pred
            predictions = self._predictions(y_true, y_pred, is_logits=is_logits)
            return predictions.arguments_for(metric) or (y_true, y_pred)

        return keras_compat.metric_arguments(model, arguments_for)

    def _is_output(self, y_pred: object) -> bool:
        if not isinstance(y_pred, torch.Tensor):
            return False
        if self.output_shape:
            return y_pred.shape[1:] == self.output_shape
        return y_pred.shape[1:] in ((), (1,))  # `for_loss` may have added an axis.

    def _predictions(
        self, y_true: torch.Tensor, y_pred: torch.Tensor, *, is_logits: bool
    ) -> Predictions:
        output = y_pred.reshape(len(y_pred), -1)
        output = output.to(torch.promote_types(output.dtype, torch.float32))
        probabilities = self._unit_probabilities(output, is_logits=is_logits)

        truth = y_true.reshape(len(y_true), -1).to(output.dtype)
        if truth.shape != probabilities.shape:
            truth = one_hot(truth, len(self.classes), output.dtype)

        return Predictions(
            truth=truth,
            probabilities=probabilities,
            output=output,
            is_logits=is_logits,
            exclusive=self.exclusive,
            positive_column=1 if self.units is None else self.units[1],
        )

    # Predicting

    def probabilities(self, y_pred: torch.Tensor) -> torch.Tensor:
        """Turn the model's output into probabilities, with a column for each of `classes`."""
        if self.positions:
            rows = self._unit_probabilities(y_pred.flatten(0, -2), is_logits=self._has_logits())
            by_unit = rows.unflatten(0, y_pred.shape[:-1])
        else:
            by_unit = self._unit_probabilities(y_pred, is_logits=self._has_logits())
        return by_unit if self.units is None else by_unit[..., self.units]

    def _unit_probabilities(self, y_pred: torch.Tensor, *, is_logits: bool) -> torch.Tensor:
        """Return probabilities in the order of the output units; two columns for a single unit."""
        if y_pred.ndim != 2:
            y_pred = y_pred.reshape(y_pred.shape[0], -1)

        if is_logits:
            if self._has_one_unit():
                return torch.cat([(-y_pred).sigmoid(), y_pred.sigmoid()], 1)
            return y_pred.softmax(1) if self.exclusive else y_pred.sigmoid()

        if self.head == "sigmoid":
            y_pred = y_pred.clamp(0, 1)  # Keras's losses also clip a custom activation.
        if self._has_one_unit():
            return torch.cat([1 - y_pred, y_pred], 1)
        if not self.exclusive:
            return y_pred
        y_pred = y_pred.clamp(min=torch.finfo(y_pred.dtype).tiny)
        return y_pred / y_pred.sum(1, keepdim=True)

    def decode(self, probabilities: np.ndarray) -> np.ndarray:
        """Return the predicted labels, in the form that y had."""
        if np.isnan(probabilities).any():
            raise ValueError(
                "The model's output is NaN for some rows, so they have no likeliest class. Fill "
                "the missing values in X, or let the model replace them."
            )
        if self.indicator_dtype is None:
            return self.classes[probabilities.argmax(-1)]

        if self.exclusive:
            is_chosen = probabilities.argmax(-1)[:, None] == self.classes
        else:
            is_chosen = probabilities > 0.5
        return is_chosen.astype(self.indicator_dtype)

    def accuracy(self, y: np.ndarray, predicted: np.ndarray, weight: Any = None) -> float:
        """Return the share of right labels among those that count."""
        if y.shape != predicted.shape:
            raise ValueError(f"y has shape {y.shape}, but the prediction has {predicted.shape}.")
        if self.indicator_dtype is not None:  # Probabilities in y count as their likeliest labels.
            return accuracy_score(self.decode(y), predicted, sample_weight=weight)

        is_counted = np.ones(y.shape, bool) if self.ignored is None else y != self.ignored
        if weight is not None:
            weight = broadcastable(check_weights(weight, y.shape), y.ndim)
            weight = np.broadcast_to(weight, y.shape)[is_counted]
        return accuracy_score(y[is_counted], predicted[is_counted], sample_weight=weight)


def _masked(y_pred: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    """Return a view of an output with a Keras mask. The output itself keeps the mask it has."""
    view = y_pred.view(y_pred.shape)
    keras_compat.set_keras_mask(view, mask.bool())
    return view
