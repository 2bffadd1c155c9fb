"""`KerasRegressor`: a Keras model that predicts numbers."""

from typing import Any

import skorch_keras_accel._keras  # noqa: F401  It selects the backend, before Keras loads.

import numpy as np
import torch
from sklearn.base import MultiOutputMixin, RegressorMixin
from sklearn.metrics import r2_score
from sklearn.utils.metaestimators import available_if

from ._data import check_targets
from ._data.reader import TARGETS
from ._keras import probe
from ._keras.porting import explains_keras_arguments
from ._targets import BaseRegression, Regression, WideRegression, metrics
from ._targets.values import r2_by_output
from ._utils.types import AnyDataset, Arrays, Data, Nested
from .net import KerasNet


class KerasRegressor(MultiOutputMixin, RegressorMixin, KerasNet):
    """A Keras model as a scikit-learn regressor, of one target or several.

    The default loss is the mean squared error. See `KerasNet` for the parameters.

    Notes
    -----
    Targets of shape (n,) and (n, 1) train alike. If the output is wider than y, as for quantiles,
    `predict`, `score` and Keras's own metrics use what `predict_nonlinearity` makes of it. The loss
    then gets a single target in whichever of the two shapes it does not broadcast against all other
    rows.

    A target whose values differ only beyond the precision of float32 is refused, unless the model
    is float64.

    Examples
    --------
    >>> import keras
    >>> def build(input_shape, n_outputs):
    ...     return keras.Sequential([keras.Input(input_shape), keras.layers.Dense(n_outputs)])
    >>> KerasRegressor(build, verbose=0).fit(np.eye(3), [1, 2, 3]).predict(np.eye(3)).shape
    (3,)
    """

    _task = "regressor"

    @explains_keras_arguments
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
        return self._fitted_model.targets.decode(y_pred)

    def score(self, X: Data, y: Data | None = None, sample_weight: Data | None = None) -> float:
        """Return R², averaged over all outputs. With `allow_nan`, missing targets are left out.

        Parameters
        ----------
        X, y, sample_weight
            As in `fit`. Without y, a dataset is scored by its own targets and weights.

        Returns
        -------
        float
        """
        truth, predicted, weight = self._truth_and_prediction(X, y, sample_weight)

        # scikit-learn takes only a table of targets without gaps, and one weight per row.
        has_row_weights = np.ndim(weight) <= 1
        if truth.ndim <= 2 and has_row_weights and not np.isnan(truth).any():
            return r2_score(truth, predicted, sample_weight=weight)
        return r2_by_output(truth, predicted, weight)

    # scikit-learn asks `hasattr` what an estimator can do, so the inherited method is hidden.
    predict_proba = available_if(lambda _: False)(KerasNet.predict_proba)

    def _check_y(self, y: Data | None) -> np.ndarray:
        self._require_y(y)
        return check_targets(y, "y", self.allow_nan)

    def _bind_targets(self, x: Nested[torch.Tensor], y_pred: Any) -> None:
        self._fitted_model.targets = self._targets_for_output(y_pred)
        super()._bind_targets(x, y_pred)

    def _targets_for_output(self, y_pred: Any) -> BaseRegression:
        """Decide whether the output is the prediction, or `predict_nonlinearity` makes it one."""
        model = self._fitted_model
        y_like = model.targets.like
        nonlinearity = self.predict_nonlinearity

        # The default loss cannot compare y with a wider output, such as a mean and a variance.
        has_users_loss = (
            self.criterion is not None
            or model.compiled_with.get("loss") is not None
            or model.has_own("compute_loss")
        )
        if not has_users_loss or not callable(nonlinearity):
            return Regression(y_like)
        if not WideRegression.applies(y_like, y_pred, nonlinearity):
            return Regression(y_like)

        prediction_like = probe.describe(nonlinearity(y_pred.detach()))
        return WideRegression(prediction_like if y_like is None else y_like)

    def _check_targets(self, dataset: AnyDataset, y: Arrays) -> None:
        super()._check_targets(dataset, y)
        names = metrics.needing_labels(self._fitted_model.compiled_metrics())
        if not names:
            return

        all_y = self._reader().column(dataset, TARGETS)
        could_be_labels = np.isin(all_y, (-1, 0, 1)).all()
        if not could_be_labels:
            raise ValueError(
                f"The metric {names[0]} counts right and wrong classes, so it has no meaning for "
                "a regressor's y. Set metrics to others, such as ['mae'], or use KerasClassifier."
            )

    def _learn_targets(self, y: Arrays | None, classes: object) -> Regression:
        if isinstance(y, dict | list):
            raise ValueError("A regressor takes y as one array. For several outputs use KerasNet.")
        return Regression(probe.describe(y))
