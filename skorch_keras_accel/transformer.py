"""`KerasTransformer`: a Keras model as a step of a pipeline."""

import math
from typing import Any

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

import keras
import numpy as np
import torch
from accelerate.utils import convert_to_fp32
from sklearn.base import ClassNamePrefixFeaturesOutMixin, TransformerMixin
from sklearn.utils import Tags
from sklearn.utils.metaestimators import available_if
from sklearn.utils.multiclass import type_of_target

from ._compat import keras as keras_compat
from ._data import Batch, check_targets, from_torch, named_arrays
from ._data.arrays import from_column, unmasked
from ._data.reader import TARGETS
from ._keras import probe
from ._keras.building import ModelRecipe
from ._keras.compiling import flat_losses
from ._keras.parameters import extends
from ._keras.porting import explains_keras_arguments
from ._keras.prediction import evaluating
from ._targets import Labels, Reconstruction, Regression, Targets, Values, heads
from ._targets.label_checks import check_labels
from ._utils.types import AnyDataset, Data, Nested
from .net import KerasNet


class KerasTransformer(ClassNamePrefixFeaturesOutMixin, TransformerMixin, KerasNet):
    """An autoencoder or an embedding model as a scikit-learn transformer.

    Without y it trains to reproduce X. With y it trains as a classifier or a regressor would,
    unless the model's output has the shape of X and not of y: an autoencoder stays one in a
    pipeline that passes y along.

    Parameters
    ----------
    layer : str or None, default=None
        The name of the layer whose output `transform` returns. None takes the model's output.
    module, criterion, **kwargs
        See `KerasNet`.

    Notes
    -----
    With as many classes as features, the model counts as a classifier if it has a softmax, a
    categorical loss, or a build function that takes `n_outputs` or `n_classes`.

    Examples
    --------
    >>> def build(n_features_in):
    ...     return keras.Sequential([
    ...         keras.layers.Dense(2, name="code"), keras.layers.Dense(n_features_in)
    ...     ])
    >>> KerasTransformer(build, layer="code", verbose=0).fit_transform(np.eye(5)).shape
    (5, 2)
    """

    _task = "transformer"

    @extends(KerasNet)
    def __init__(
        self,
        module: ModelRecipe,
        criterion: object = None,
        *,
        layer: str | None = None,
        **kwargs: Any,
    ) -> None:
        super().__init__(module, criterion, **kwargs)
        self.layer = layer

    @explains_keras_arguments
    def transform(self, X: Data) -> np.ndarray:
        """Return the output of the model, or of `layer`.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features.

        Returns
        -------
        ndarray of shape (n_samples, n_features_out)
            Each sample's output, flattened.
        """
        self._ready_to_predict()
        features = [self._features(batch).cpu() for batch in self._prediction_batches(X)]
        return torch.cat(features).numpy()

    # scikit-learn asks `hasattr` what an estimator can do, so the inherited methods are hidden.
    predict = available_if(lambda _: False)(KerasNet.predict)
    predict_proba = available_if(lambda _: False)(KerasNet.predict_proba)

    @property
    def _n_features_out(self) -> int:
        self.check_is_fitted()
        return self._count_features()

    def _count_features(self) -> int:
        """Return the width of what `transform` gives, without changing the model's state."""
        x = self._fitted_model.inputs.example(self.module_)
        with keras.StatelessScope():
            return self._features(Batch(x, None)).shape[1]

    def _features(self, batch: Batch) -> torch.Tensor:
        """Return the transformed rows of one batch."""
        output = self.evaluation_step(batch) if self.layer is None else self._layer_output(batch)
        if not isinstance(output, torch.Tensor):
            raise ValueError(
                f"{self.layer or 'The model'} has several outputs. Set `layer` to the name of a "
                "layer that has one."
            )

        # With `len(output)`, an exported graph would take only the example's number of rows.
        return output.reshape(output.shape[0], -1)

    def _named_layer(self) -> keras.Layer:
        """Return the layer that the parameter `layer` names."""
        layers = keras_compat.all_layers(self.module_)[1:]  # The first is the model itself.
        matches = [layer for layer in layers if layer.name == self.layer]
        if len(matches) != 1:
            raise ValueError(
                f"layer={self.layer!r} must name exactly one layer of the model, whose layers are "
                f"{[layer.name for layer in layers]}."
            )
        return matches[0]

    def _layer_output(self, batch: Batch) -> Any:
        """Call the model on a batch, and return what the named layer gave."""
        layer = self._named_layer()
        # A model without `call`, as VAEs often are, is entered through its first part.
        entry = self.module_ if self._fitted_model.has_own("call") else self.module_.layers[0]

        outputs = []
        hook = layer.register_forward_hook(lambda module, args, output: outputs.append(output))
        self._set_training(False)
        with hook, evaluating(self._fitted_model, self._precision(), training=False):
            probe.call(entry, batch[0], training=False)

        if len(outputs) != 1:
            raise ValueError(
                f"layer={self.layer!r} is called {len(outputs)} times in one pass, so it has no "
                "single output. Name another layer, such as an Identity placed after it."
            )
        return convert_to_fp32(outputs[0])

    def _check_y(self, y: Any) -> Any:
        if y is None or named_arrays(y) is not None:
            return super()._check_y(y)

        values = np.asarray(unmasked(from_column(from_torch(y))))
        kind = values.dtype.kind
        # The kinds "T", "U" and "S" are NumPy's strings, and "O" is any Python object.
        is_text = kind == "T" or (kind in "OUS" and _could_be_labels(y))
        if is_text:
            return check_labels(y)

        is_integer_vector = kind in "iu" and values.ndim == 1
        return check_targets(values if is_integer_vector else y, "y", self.allow_nan)

    def _targets_for_fitting(self, dataset: AnyDataset) -> Any:
        first_targets = super()._targets_for_fitting(dataset)
        # One value per row may be a label, and only all rows show which classes there are.
        if getattr(first_targets, "ndim", None) == 1:
            return self._reader().column(dataset, TARGETS)
        return first_targets

    def _learn_targets(self, y: Any, classes: Any) -> Targets:
        if y is None:
            return Reconstruction(self._fitted_model.inputs.like)

        if _could_be_labels(y):
            n_classes = len(np.unique(y if classes is None else classes))
            if n_classes > 1:
                return Labels.learn(y, classes)
        return Values(probe.describe(y))

    def _trained_targets(self, classes: Any) -> Targets:
        return Values() if classes is None else Labels.in_order(classes)

    def _bind_targets(self, x: Nested[torch.Tensor], y_pred: object) -> None:
        self._fitted_model.targets = self._targets_for_output(x, y_pred)
        super()._bind_targets(x, y_pred)
        if self.layer is not None or y_pred is not None:
            self._count_features()  # The call refuses a wrong `layer` before training starts.

    def _targets_for_output(self, x: Nested[torch.Tensor], y_pred: object) -> Targets:
        """Decide whether to train on X, on labels or on numbers, now that the output is known.

        `y_pred` is None for a model that has no `call`.
        """
        targets = self._fitted_model.targets
        x_like = self._fitted_model.inputs.like
        if y_pred is None:
            return Reconstruction(x_like)
        if isinstance(targets, Reconstruction):
            if isinstance(x_like, dict | list):
                raise ValueError("A model with several inputs cannot reproduce X. Pass y.")
            return Reconstruction(x_like)
        if not isinstance(y_pred, torch.Tensor):
            return targets

        output_shape = tuple(y_pred.shape[1:])
        has_shape_of_x = output_shape == getattr(x_like, "shape", ())[1:]
        # Labels have no `like`, and count as one value per row. It is None for a trained model
        # that was given no data.
        y_like = getattr(targets, "like", np.zeros(0))
        has_size_of_y = isinstance(y_like, np.ndarray) and (
            math.prod(output_shape) == math.prod(y_like.shape[1:])
        )

        if isinstance(targets, Labels):
            head = heads.detect(self.module_, x, y_pred).head
            if self._is_classifier(targets, head, output_shape, has_one_unit=has_size_of_y):
                return targets
        if has_size_of_y:
            return Regression(y_like)
        if has_shape_of_x:
            return Reconstruction(x_like)
        return targets

    def _is_classifier(
        self, labels: Labels, head: heads.Head, output_shape: tuple[int, ...], has_one_unit: bool
    ) -> bool:
        """Tell whether the model is meant to classify, given a y that could be labels."""
        model = self._fitted_model
        loss = self.criterion if self.criterion is not None else model.compiled_with.get("loss")
        if "softmax" in head or any(heads.is_categorical(part) for part in flat_losses(loss)):
            return True

        if has_one_unit:
            # One unit without an activation is taken to regress, unless y is not numeric.
            return head != "logits" or labels.classes.dtype.kind not in "fiu"

        # Several logits classify if the build function was asked for one per class.
        if not model.recipe:
            return False
        _, build_arguments = model.recipe
        was_given_size = "n_outputs" in build_arguments or "n_classes" in build_arguments
        return was_given_size and output_shape == labels.classes.shape

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []  # The model decides.
        return tags


def _could_be_labels(y: object) -> bool:
    """Tell whether y has one discrete value per row, and none missing."""
    y = np.asarray(from_torch(y))
    has_missing = y.dtype.kind == "f" and np.isnan(y).any()
    return y.ndim == 1 and not has_missing and type_of_target(y) in ("binary", "multiclass")
