"""Quicker forms of skorch's default scoring callbacks, which take longer than a stacked epoch."""

from collections.abc import Callable
from typing import Any

import numpy as np
from skorch import NeuralNet
from skorch.callbacks import Callback, EpochScoring, PassthroughScoring
from skorch.history import History

from .._utils.accuracy import quick_accuracy
from .._utils.history import batch_rows
from .._utils.introspection import viewed_as

#: Returns what replaces scikit-learn's accuracy, if that does not apply to the model's labels.
OwnAccuracy = Callable[[], Callable[..., float] | None]


def with_quick_scores(callback: Callback, own_accuracy: OwnAccuracy) -> Callback:
    """Return a stand-in that shares the `__dict__` of a default scorer; other callbacks as is."""
    if type(callback) is PassthroughScoring:
        return viewed_as(callback, _QuickMean)
    if type(callback) is not EpochScoring or callback.scoring_ != "accuracy":
        return callback
    stand_in = viewed_as(callback, _QuickAccuracy)
    stand_in.own_accuracy = own_accuracy
    return stand_in


class _QuickMean(PassthroughScoring):
    """Reads the rows of the batches directly, and not through the history's general indexing."""

    def on_epoch_end(self, net: NeuralNet, **kwargs: Any) -> None:
        history = net.history
        if type(history) is not History or any(self.name in row for row in batch_rows(history)):
            super().on_epoch_end(net, **kwargs)

    def get_avg_score(self, history: History) -> float:
        size = "train_batch_size" if self.on_train else "valid_batch_size"
        rows = [row for row in batch_rows(history) if self.name in row and size in row]
        scores = np.array([row[self.name] for row in rows])
        sizes = np.array([row[size] for row in rows])
        if (
            type(history) is not History
            or scores.dtype != float
            or scores.ndim != 1
            or not sizes.any()
        ):
            return super().get_avg_score(history)
        return (scores * sizes).sum() / sizes.sum()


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
