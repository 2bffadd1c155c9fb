"""Computes an epoch's accuracy without scikit-learn's checks, which outlast a small epoch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score
from skorch import NeuralNet
from skorch.callbacks import Callback, EpochScoring

from .._utils.introspection import viewed_as

#: Returns what replaces scikit-learn's accuracy, if that does not apply to the model's labels.
OwnAccuracy = Callable[[], Callable[..., float] | None]


def with_quick_accuracy(callback: Callback, own_accuracy: OwnAccuracy) -> Callback:
    """Return a stand-in that shares the `__dict__` of skorch's accuracy callback; others as is."""
    if type(callback) is not EpochScoring or callback.scoring_ != "accuracy":
        return callback
    stand_in = viewed_as(callback, _QuickAccuracy)
    stand_in.own_accuracy = own_accuracy
    return stand_in


class _QuickAccuracy(EpochScoring):
    # A slot keeps the function out of the `__dict__`, which is the real callback's.
    __slots__ = ("own_accuracy",)
    own_accuracy: OwnAccuracy

    def _scoring(self, net: NeuralNet, X_test: object, y_test: Any) -> float:
        accuracy = self.own_accuracy()
        if accuracy is not None:
            return accuracy(np.asarray(y_test), net.predict(X_test))

        is_labels = type(y_test) is np.ndarray and y_test.ndim == 1 and y_test.dtype.kind in "biuU"
        if not is_labels:
            return super()._scoring(net, X_test, y_test)

        predicted = net.predict(X_test)
        is_array = type(predicted) is np.ndarray
        if is_array and predicted.shape == y_test.shape and predicted.dtype == y_test.dtype:
            return float(np.count_nonzero(predicted == y_test) / len(predicted))
        return accuracy_score(y_test, predicted)
