"""`KerasClassifier`: a Keras model that predicts labels."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

import numpy as np
import torch
from sklearn.base import ClassifierMixin
from sklearn.utils import Tags
from skorch.callbacks import Callback, EpochScoring
from skorch.utils import to_numpy

from ._data.feeder import ClassWeighting
from ._data.loading import joined
from ._data.reader import TARGETS
from ._data.streams import FirstBatches
from ._keras.building import ModelRecipe
from ._keras.parameters import extends
from ._keras.porting import explains_keras_arguments
from ._targets import Labels
from ._targets.class_weights import class_weights
from ._targets.label_checks import check_labels, counted_labels, exact_array
from ._utils.accuracy import quick_accuracy
from ._utils.overrides import overrides
from ._utils.types import AnyDataset, Data, Nested
from .net import KerasNet

#: If a subclass overrides one of these, a row's probabilities may depend on all other rows.
PROBABILITY_METHODS = ("predict_proba", "forward", "_auto_nonlinearity")


class KerasClassifier(ClassifierMixin, KerasNet):
    """A Keras model as a scikit-learn classifier: binary, multiclass or multilabel.

    The model may end in a softmax, in sigmoids or in raw logits, and may have a single unit for
    two classes. The default loss is the cross-entropy that fits. Labels may be of any type. If
    the output has one more axis than y, each position of y has a label, as a token or a pixel does.

    Parameters
    ----------
    class_weight : "balanced", dict or None, default=None
        Weights of the training rows by label; a label that a dict omits has weight 1. With one-hot
        labels, the labels are the columns' numbers. Validation rows get no class weights. If y has
        probabilities, a row has the weight of its likeliest class, and "balanced" is refused.
    ignore_label : label or None, default=None
        A label, such as padding, that is no class and counts in no loss, metric or score. It may
        also mark whole rows of a plain y. The loss must have a value for each label, as the
        cross-entropies do.
    module, criterion, **kwargs
        See `KerasNet`.

    Attributes
    ----------
    classes_ : ndarray
        The labels, in the order of the columns of `predict_proba`.

    Notes
    -----
    `hard_sigmoid`, `sparse_sigmoid` and `sparsemax` count as probabilities too. A loss that
    contradicts the last layer, such as `from_logits=True` after a softmax, is refused. If an
    activation of your own keeps the output in a narrow range, `fit` asks for a loss whose
    `from_logits` says what the output is. It warns when the default loss meets logits that cannot
    express certainty, as after `tanh` or `relu`.

    Labels that are one word in several spellings, such as "Yes", "yes" and "yes ", are refused.
    Letters, short codes such as "Aa" and "aa", the labels of positions, and 300 classes or more are
    taken as they are.

    With a label for each position, metrics get a row for each position. If y is a matrix of values
    from 0 to 1, `n_outputs` and `n_classes` are its number of columns, so a model for such
    positions must name its width itself.

    Examples
    --------
    >>> import keras
    >>> def build(input_shape, n_outputs):
    ...     return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(n_outputs)])
    >>> net = KerasClassifier(build, lr=0.5, verbose=0, random_state=0)
    >>> net.fit([[-1.0], [1.0]], ["no", "yes"]).predict([[2.0]]).tolist()
    ['yes']
    """

    _task = "classifier"

    @extends(KerasNet)
    def __init__(
        self,
        module: ModelRecipe,
        criterion: object = None,
        *,
        class_weight: str | Mapping[Any, float] | None = None,
        ignore_label: object = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, criterion, **kwargs)
        self.class_weight = class_weight
        self.ignore_label = ignore_label

    @property
    def classes_(self) -> np.ndarray:
        """The labels, in the order of the columns of `predict_proba`."""
        return self._fitted_model.targets.classes

    @explains_keras_arguments
    def predict_proba(self, X: Data) -> np.ndarray:
        """Return the probability of each class, or of each label if a row may have several.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features.

        Returns
        -------
        ndarray of shape (n_samples, n_classes)
            The columns are in the order of `classes_`. With a label for each position, the axes of
            the positions come before them.
        """
        return super().predict(X)

    @explains_keras_arguments
    def predict(self, X: Data) -> np.ndarray:
        """Return the likeliest label of each row.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features.

        Returns
        -------
        ndarray
            A label for each row or position, or an indicator matrix if the fitted y was one.
        """
        nonlinearity = self._get_predict_nonlinearity()
        targets = self._fitted_model.targets
        if self._is_one_batch(X) or self._has_own_probabilities(nonlinearity):
            return targets.decode(self.predict_proba(X))

        # Rows are decoded a block at a time. With many classes, the probabilities of all rows
        # would take far more memory than X.
        labels = []
        for output in joined(self.forward_iter(X, training=False, device="cpu")):
            probabilities = to_numpy(nonlinearity(output))
            labels.append(targets.decode(probabilities))
        return np.concatenate(labels)

    def _has_own_probabilities(self, nonlinearity: Callable[[Any], Any]) -> bool:
        is_overridden = any(overrides(self, name, KerasClassifier) for name in PROBABILITY_METHODS)
        return is_overridden or nonlinearity != self._auto_nonlinearity

    def score(self, X: Data, y: Data | None = None, sample_weight: Data | None = None) -> float:
        """Return the accuracy, over all rows or positions whose label is not `ignore_label`.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`. Without y, a dataset is scored by its own targets and weights.

        Returns
        -------
        float
        """
        truth, predicted, weight = self._truth_and_prediction(X, y, sample_weight)
        targets = self._fitted_model.targets
        if not targets.is_one_per_row():
            return targets.accuracy(truth, predicted, weight)
        return quick_accuracy(truth, predicted, weight)

    def _get_predict_nonlinearity(self) -> Callable[[Any], Any]:
        self.check_is_fitted()
        self._follow_layers()  # A new last layer may give logits in place of probabilities.
        return super()._get_predict_nonlinearity()

    def _auto_nonlinearity(self, y_pred: torch.Tensor) -> torch.Tensor:
        return self._fitted_model.targets.probabilities(y_pred)

    @property
    def _default_callbacks(self) -> list[tuple[str, Callback]]:
        accuracy = EpochScoring("accuracy", name="valid_acc", lower_is_better=False)
        return [*super()._default_callbacks, ("valid_acc", accuracy)]

    def _check_y(self, y: Data | None) -> np.ndarray:
        self._require_y(y)
        return check_labels(y, self.ignore_label)

    def _targets_for_fitting(self, dataset: AnyDataset) -> np.ndarray:
        y = self._reader().column(dataset, TARGETS)
        is_column = getattr(y, "shape", ())[1:] == (1,)
        if is_column:
            y = y[:, 0]
        return check_labels(y, self.ignore_label)

    def _learn_targets(self, y: np.ndarray | None, classes: Any) -> Labels:
        ignored = self._checked_ignore_label()
        return Labels(ignored=ignored) if y is None else Labels.learn(y, classes, ignored)

    def _trained_targets(self, classes: Any) -> Labels:
        labels = Labels() if classes is None else Labels.in_order(classes)
        return replace(labels, ignored=self._checked_ignore_label())

    def _checked_ignore_label(self) -> object:
        """Return `ignore_label` as a plain Python value."""
        label: Any = self.ignore_label
        if label is None:
            return None

        # Only NaN differs from itself, and this test works for labels of any type.
        if np.ndim(label) > 0 or label != label:
            raise ValueError(f"ignore_label must be one label, and not NaN, got {label!r}.")
        return label.item() if isinstance(label, np.generic) else label

    def _bind_targets(self, x: Nested[torch.Tensor], y_pred: object) -> None:
        if self._fitted_model.has_own("predict_step"):
            raise ValueError(
                f"{type(self.module_).__name__} overrides predict_step, but a classifier takes its "
                "probabilities from `call`. Move that code there, or use KerasNet."
            )
        super()._bind_targets(x, y_pred)

    def _check_targets(self, dataset: AnyDataset, y: Any) -> None:
        super()._check_targets(dataset, y)
        is_balanced = isinstance(self.class_weight, str) and self.class_weight == "balanced"
        if is_balanced and isinstance(dataset, FirstBatches):
            raise ValueError(
                "class_weight='balanced' counts all labels, but with steps_per_epoch these data "
                "may be endless. Give class_weight as a dict."
            )

    def _check_classes(self, classes: Any) -> None:
        ignored = self._fitted_model.targets.ignored
        if ignored != self._checked_ignore_label():
            raise ValueError(
                f"The net was built with ignore_label={ignored!r}. Call fit to change it."
            )

        if classes is None:
            return
        known = self.classes_.tolist()
        labels = counted_labels(exact_array(classes), ignored)
        if np.unique(labels).tolist() != known:
            raise ValueError(
                f"classes={classes!r} is not the same as the net's {known}. Call fit to start anew."
            )

    def _class_weighting(self) -> ClassWeighting | None:
        if self.class_weight is None:
            return None
        return partial(class_weights, self.class_weight, self._fitted_model.targets)

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
