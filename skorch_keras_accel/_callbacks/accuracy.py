"""Computes an epoch's accuracy without scikit-learn's checks, which outlast a small epoch."""

from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score
from skorch import NeuralNet
from skorch.callbacks import Callback, EpochScoring

from .._fit.adapter import ModelAdapter
from .._utils.introspection import viewed_as


def with_quick_accuracy(callback: Callback, adapter: ModelAdapter) -> Callback:
    """Return a stand-in that shares the `__dict__` of skorch's accuracy callback; others as is."""
    if type(callback) is not EpochScoring or callback.scoring_ != "accuracy":
        return callback
    stand_in = viewed_as(callback, _QuickAccuracy)
    stand_in.adapter = adapter
    return stand_in


class _QuickAccuracy(EpochScoring):
    __slots__ = ("adapter",)
    adapter: ModelAdapter

    def _scoring(self, net: NeuralNet, X_test: object, y_test: Any) -> float:
        is_labels = type(y_test) is np.ndarray and y_test.ndim == 1 and y_test.dtype.kind in "biuU"
        if (own := self.adapter.own_accuracy()) is not None:
            return own(np.asarray(y_test), net.predict(X_test))
        if not is_labels:
            return super()._scoring(net, X_test, y_test)
        found = net.predict(X_test)
        if type(found) is np.ndarray and (found.shape, found.dtype) == (y_test.shape, y_test.dtype):
            return float(np.count_nonzero(found == y_test) / len(found))
        return accuracy_score(y_test, found)
