"""A quicker form of skorch's accuracy callback, which takes longer than a stacked epoch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from skorch import NeuralNet
from skorch.callbacks import Callback, EpochScoring

from .._utils.accuracy import quick_accuracy
from .._utils.introspection import viewed_as

#: Returns what replaces scikit-learn's accuracy, if that does not apply to the model's labels.
OwnAccuracy = Callable[[], Callable[..., float] | None]


def with_quick_accuracy(callback: Callback, own_accuracy: OwnAccuracy) -> Callback:
    """Return a stand-in that shares the `__dict__` of an accuracy scorer, or any other as is."""
    if type(callback) is not EpochScoring or callback.scoring_ != "accuracy":
        return callback
    stand_in = viewed_as(callback, _QuickAccuracy)
    stand_in.own_accuracy = own_accuracy
    return stand_in


class _QuickAccuracy(EpochScoring):
    """Compares labels without scikit-learn's checks of its arguments."""

    # A slot keeps the function out of the `__dict__`, which is the real callback's.
    __slots__ = ("own_accuracy",)
    own_accuracy: OwnAccuracy

    def _scoring(self, net: NeuralNet, X_test: object, y_test: Any) -> float:
        accuracy = self.own_accuracy()
        if accuracy is not None:
            return accuracy(np.asarray(y_test), net.predict(X_test))
        return quick_accuracy(y_test, net.predict(X_test))
