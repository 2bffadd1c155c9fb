"""`KerasRegressor`: a Keras model that predicts numbers."""

from typing import Any

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

import numpy as np
import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from ._data import check_targets
from ._data.feeder import TARGETS
from ._keras import probe
from ._targets import Regression, WideRegression, metrics
from ._targets.values import r2_by_output
from ._utils.types import AnyDataset, Arrays, Data, Nested
from .net import KerasNet


class KerasRegressor(MultiOutputMixin, RegressorMixin, KerasNet):
    """A Keras model as a scikit-learn regressor, of one target or several.

    The default loss is the mean squared error. See `KerasNet` for the parameters.

    Examples
    --------
    >>> import keras
    >>> def build(input_shape, n_outputs):
    ...     return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(n_outputs)])
    >>> KerasRegressor(build, verbose=0).fit(np.eye(3), [1, 2, 3]).predict(np.eye(3)).shape
    (3,)
    """

    _task = "regressor"

    def predict(self, X: Data) -> np.ndarray:
        """Return the predicted targets.

        Parameters
        ----------
        X : array-like, sparse matrix, dict of arrays or dataset
            The features.

        Returns
        -------
        ndarray
            Each row has the shape that a row of the fitted y had.
        """
        y_pred = super().predict(X)
        return self._model_state.targets.decode(y_pred)

    def score(self, X: Data, y: Data, sample_weight: Data | None = None) -> float:
        """Return R², averaged over all outputs. With `allow_nan`, missing targets are left out.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`.

        Returns
        -------
        float
        """
        truth, predicted = self._truth_and_prediction(X, y, sample_weight)
        if truth.ndim <= 2 and np.ndim(sample_weight) <= 1 and not np.isnan(truth).any():  # type: ignore[arg-type]
            return r2_score(truth, predicted, sample_weight=sample_weight)
        return r2_by_output(truth, predicted, sample_weight)

    predict_proba = available_if(lambda _: False)(KerasNet.predict_proba)

    def _check_y(self, y: Data | None) -> np.ndarray:
        self._require_y(y)
        return check_targets(y, "y", self.allow_nan)

    def _bind_targets(self, x: Nested[torch.Tensor], y_pred: Any) -> None:
        state, nonlinearity = self._model_state, self.predict_nonlinearity
        is_given = self.criterion is not None or state.compiled_with.get("loss") is not None
        has_loss = is_given or self._adapter().has_own("compute_loss")
        may_be_wide, like = has_loss and callable(nonlinearity), state.targets.like
        if may_be_wide and WideRegression.applies(like, y_pred, nonlinearity):
            mapped = probe.describe(nonlinearity(y_pred.detach()))
            state.targets = WideRegression(mapped if like is None else like)
        else:
            state.targets = Regression(like)
        super()._bind_targets(x, y_pred)

    def _check_targets(self, dataset: AnyDataset, y: Arrays) -> None:
        super()._check_targets(dataset, y)
        names = metrics.needing_labels(self._adapter().compiled_metrics())
        if names and not np.isin(self._reader().column(dataset, TARGETS), (-1, 0, 1)).all():
            raise ValueError(
                f"The metric {names[0]} counts right and wrong classes, so it has no meaning for "
                "a regressor's y. Set metrics to others, such as ['mae'], or use KerasClassifier."
            )

    def _learn_targets(self, y: Arrays | None, classes: object) -> Regression:
        if isinstance(y, dict | list):
            raise ValueError("A regressor takes y as one array. For several outputs use KerasNet.")
        return Regression(probe.describe(y))
