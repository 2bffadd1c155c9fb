"""`KerasClassifier`: a Keras model that predicts labels."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin
from skorch.callbacks import EpochScoring

from ._data.arrays import check_weights
from ._keras import probe
from ._net.parameters import extends
from ._targets import Labels
from ._targets.labels import check_labels, exact_array
from .net import KerasNet


class KerasClassifier(ClassifierMixin, KerasNet):
    """A Keras model as a scikit-learn classifier: binary, multiclass or multilabel.

    The model may end in a softmax, in sigmoids or in raw logits, and may have a single unit for
    two classes. The default loss is the cross-entropy that fits. Labels may be of any type.

    Parameters
    ----------
    class_weight : "balanced", dict or None, default=None
        Weights of the training rows by label; a label that a dict omits has weight 1.
    module, criterion, **kwargs
        See `KerasNet`.

    Attributes
    ----------
    classes_ : ndarray
        The labels, in the order of the columns of `predict_proba`.

    Examples
    --------
    >>> import keras
    >>> def build(input_shape, n_outputs):
    ...     return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(n_outputs)])
    >>> net = KerasClassifier(build, lr=0.5, verbose=0, random_state=0)
    >>> net.fit([[-1.0], [1.0]], ["no", "yes"]).predict([[2.0]]).tolist()
    ['yes']
    """

    _targets: Labels
    _task = "classifier"

    @extends(KerasNet)
    def __init__(
        self,
        module: Any,
        criterion: Any = None,
        *,
        class_weight: str | Mapping[Any, float] | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, criterion, **kwargs)
        self.class_weight = class_weight

    @property
    def classes_(self) -> np.ndarray:
        return self._targets.classes

    def predict_proba(self, X: Any) -> np.ndarray:
        """Return the probability of each class, or of each label if a row may have several."""
        return super().predict(X)

    def predict(self, X: Any) -> np.ndarray:
        """Return the likeliest label of each row, or an indicator matrix like the fitted y."""
        probabilities = self.predict_proba(X)
        return self._targets.decode(probabilities)

    def _auto_nonlinearity(self, y_pred: Any) -> Any:
        return self._targets.probabilities(y_pred)

    @property
    def _default_callbacks(self) -> list[tuple[str, Any]]:
        accuracy = EpochScoring("accuracy", name="valid_acc", lower_is_better=False)
        return [*super()._default_callbacks, ("valid_acc", accuracy)]

    def _check_y(self, y: Any) -> np.ndarray:
        self._require_y(y)
        return check_labels(y)

    def _telling_targets(self, dataset: Any) -> np.ndarray:
        y = self._column(dataset, 1)
        return check_labels(y[:, 0] if getattr(y, "shape", ())[1:] == (1,) else y)

    def _learn_targets(self, y: Any, classes: Any) -> Labels:
        return Labels() if y is None else Labels.learn(y, classes)

    def _trained_targets(self, classes: Any) -> Labels:
        return Labels() if classes is None else Labels.in_order(classes)

    def _bind_targets(self, x: Any, y_pred: Any) -> None:
        if probe.overrides(self.module_, "predict_step"):
            raise ValueError(
                f"{type(self.module_).__name__} overrides predict_step, but a classifier takes its "
                "probabilities from `call`. Move that code there, or use KerasNet."
            )
        super()._bind_targets(x, y_pred)

    def _check_classes(self, classes: Any) -> None:
        if (
            classes is not None
            and np.unique(exact_array(classes)).tolist() != self.classes_.tolist()
        ):
            raise ValueError(
                f"classes={classes!r} is not the same as the net's {self.classes_.tolist()}. Call "
                "fit to start anew."
            )

    def _has_class_weight(self) -> bool:
        return self.class_weight is not None

    def _class_weighting(self, y: np.ndarray, weight: Any) -> Callable[[Any], np.ndarray]:
        targets, given = self._targets, self.class_weight
        labels = targets.classes.tolist()
        if targets.indicator_dtype is not None:
            raise ValueError(
                "class_weight needs one label per row. For a 2-D y, use sample_weight."
            )
        if isinstance(given, Mapping):
            # A key for a class that these rows lack is fine, as long as the rest are all there.
            if given.keys() - set(labels) and set(labels) - given.keys():
                raise ValueError(
                    f"class_weight has the keys {list(given)}, but the classes are {labels}."
                )
            table = check_weights(
                [given.get(each, 1) for each in labels], len(labels), "class_weight"
            )
        elif isinstance(given, str) and given == "balanced":
            totals = np.bincount(targets.indices(y), weight, len(labels))
            table = np.divide(1, totals, out=np.zeros(len(labels)), where=totals > 0)
        else:
            raise ValueError(f"class_weight must be 'balanced', a dict or None, got {given!r}.")
        return lambda y: table[targets.indices(y)]

    def __sklearn_tags__(self) -> Any:
        tags = super().__sklearn_tags__()
        tags.classifier_tags.multi_label = True
        return tags
