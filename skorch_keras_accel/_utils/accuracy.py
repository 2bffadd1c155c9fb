"""scikit-learn's accuracy, whose checks of the labels take longer than a small prediction."""

from typing import Any

import numpy as np
from sklearn.metrics import accuracy_score


def quick_accuracy(truth: Any, predicted: Any, sample_weight: Any = None) -> float:
    """Return what `accuracy_score` does, and skip its checks for labels that need none."""
    if sample_weight is None and _are_alike_vectors(truth, predicted):
        return float(np.count_nonzero(truth == predicted) / len(truth))
    return accuracy_score(truth, predicted, sample_weight=sample_weight)


def _are_alike_vectors(truth: object, predicted: object) -> bool:
    """Tell whether two sets of labels are vectors of one length, both of integers or of text."""
    if type(truth) is not np.ndarray or type(predicted) is not np.ndarray:
        return False
    if truth.ndim != 1 or truth.size == 0 or truth.shape != predicted.shape:
        return False
    return truth.dtype.kind == predicted.dtype.kind and truth.dtype.kind in "biuU"
