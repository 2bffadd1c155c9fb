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
from ._data.feeder import TARGETS
from ._keras import probe
from ._keras.building import ModelRecipe
from ._keras.compiling import flat_losses
from ._keras.parameters import extends
from ._targets import Labels, Reconstruction, Regression, Targets, Values, heads
from ._targets.label_checks import check_labels
from ._tracing.predictor import evaluating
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
        batches = self._prediction_batches(X)
        return torch.cat([self._features(batch).cpu() for batch in batches]).numpy()

    predict = available_if(lambda _: False)(KerasNet.predict)
    predict_proba = available_if(lambda _: False)(KerasNet.predict_proba)

    @property
    def _n_features_out(self) -> int:
        self.check_is_fitted()
        return self._count_features()

    def _count_features(self) -> int:
        x = self._model_state.inputs.example(self.module_)
        with keras.StatelessScope():
            return self._features(Batch(x, None)).shape[1]

    def _features(self, batch: Batch) -> torch.Tensor:
        output = self.evaluation_step(batch) if self.layer is None else self._layer_output(batch)
        if not isinstance(output, torch.Tensor):
            raise ValueError(
                f"{self.layer or 'The model'} has several outputs. Set `layer` to the name of a "
                "layer that has one."
            )
        return output.reshape(output.shape[0], -1)  # `len` would fix an exported batch size.

    def _layer_output(self, batch: Batch) -> Any:
        model, outputs = self.module_, []
        layers = keras_compat.all_layers(model)[1:]
        matches = [layer for layer in layers if layer.name == self.layer]
        if len(matches) != 1:
            raise ValueError(
                f"layer={self.layer!r} must name exactly one layer of the model, whose layers are "
                f"{[layer.name for layer in layers]}."
            )
        # A model without `call`, as VAEs often are, is entered through its first part.
        entry = model if self._adapter().has_own("call") else model.layers[0]
        hook = matches[0].register_forward_hook(lambda _, __, output: outputs.append(output))
        with hook, evaluating(self._adapter(), self._precision(), training=False):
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
        is_text = values.dtype.kind == "T" or (values.dtype.kind in "OUS" and _are_labels(y))
        is_integer = values.dtype.kind in "iu" and values.ndim == 1
        if is_text:
            return check_labels(y)
        return check_targets(values if is_integer else y, "y", self.allow_nan)

    def _targets_for_fitting(self, dataset: AnyDataset) -> Any:
        first = super()._targets_for_fitting(dataset)
        may_be_labels = getattr(first, "ndim", None) == 1
        return self._reader().column(dataset, TARGETS) if may_be_labels else first

    def _learn_targets(self, y: Any, classes: Any) -> Targets:
        if y is None:
            return Reconstruction(self._model_state.inputs.like)
        if _are_labels(y) and len(np.unique(y if classes is None else classes)) > 1:
            return Labels.learn(y, classes)
        return Values(probe.describe(y))

    def _trained_targets(self, classes: Any) -> Targets:
        return Values() if classes is None else Labels.in_order(classes)

    def _bind_targets(self, x: Nested[torch.Tensor], y_pred: object) -> None:
        self._model_state.targets = self._settled_targets(x, y_pred)
        super()._bind_targets(x, y_pred)
        if self.layer is not None or y_pred is not None:
            self._count_features()  # Refuses a wrong `layer` before training.

    def _settled_targets(self, x: Nested[torch.Tensor], y_pred: object) -> Targets:
        """Decide what to train on, now that the model's output is known."""
        targets, x_like = self._model_state.targets, self._model_state.inputs.like
        if isinstance(targets, Reconstruction) or y_pred is None:
            if isinstance(x_like, dict | list) and y_pred is not None:
                raise ValueError("A model with several inputs cannot reproduce X. Pass y.")
            return Reconstruction(x_like)
        if not isinstance(y_pred, torch.Tensor):
            return targets
        if isinstance(targets, Values) and targets.like is None:  # A trained model, without data.
            same = y_pred.shape[1:] == getattr(x_like, "shape", ())[1:]
            return Reconstruction(x_like) if same else targets
        shape, like = tuple(y_pred.shape[1:]), getattr(targets, "like", np.zeros(0))
        fits_y = isinstance(like, np.ndarray) and math.prod(shape) == math.prod(like.shape[1:])
        if isinstance(targets, Labels):
            head = heads.detect(self.module_, x, y_pred).head
            if self._classifies(head, fits_y, shape):
                return targets
        if fits_y:
            return Regression(like)
        return Reconstruction(x_like) if shape == getattr(x_like, "shape", ())[1:] else targets

    def _classifies(self, head: heads.Head, one_unit: bool, shape: tuple[int, ...]) -> bool:
        """Tell whether a model is meant for a y that could be labels."""
        state = self._model_state
        classes = getattr(state.targets, "classes", np.zeros(0))
        loss = self.criterion if self.criterion is not None else state.compiled_with.get("loss")
        if "softmax" in head or any(map(heads.is_categorical, flat_losses(loss))):
            return True
        if one_unit:
            return head != "logits" or classes.dtype.kind not in "fiu"
        asked = state.recipe[1].keys() & {"n_outputs", "n_classes"} if state.recipe else ()
        return bool(asked) and shape == classes.shape

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.transformer_tags.preserves_dtype = []  # The model decides.
        return tags


def _are_labels(y: object) -> bool:
    y = np.asarray(from_torch(y))
    has_gaps = y.dtype.kind == "f" and np.isnan(y).any()
    return y.ndim == 1 and not has_gaps and type_of_target(y) in ("binary", "multiclass")
