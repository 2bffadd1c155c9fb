"""A classifier's `class_weight`, as a weight for each label in y."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from .._data import check_weights
from .._data.arrays import broadcastable
from .labels import Labels


def class_weights(
    given: object, targets: Labels, y: np.ndarray, weight: np.ndarray | None
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from labels to weights, given the labels and sample weights of all rows.

    An ignored label gets the weight NaN, which keeps it out of the mean of the weights.
    """
    if not targets.exclusive:
        raise ValueError(
            "class_weight needs one label per row, but these rows may have several. End the model "
            "with a softmax, or use sample_weight."
        )

    if isinstance(given, str) and given == "balanced":
        by_class = _balanced_weights(targets, y, weight)
    elif isinstance(given, Mapping):
        by_class = _listed_weights(given, targets.classes.tolist())
    else:
        raise ValueError(f"class_weight must be 'balanced', a dict or None, got {given!r}.")
    with_nan = np.append(by_class, np.nan)

    def weights_of(labels: np.ndarray) -> np.ndarray:
        # An ignored label has a negative index. Clipped to -1, that index finds the NaN.
        return with_nan[targets.indices(labels).clip(min=-1)]

    return weights_of


def _balanced_weights(targets: Labels, y: np.ndarray, weight: np.ndarray | None) -> np.ndarray:
    """Return one over the total sample weight of each class, and 0 for a class that y lacks."""
    # A weight applies to a whole row, and so cannot balance classes that share their rows.
    if targets.indicator_dtype is not None and not np.isin(y, (0, 1)).all():
        raise ValueError(
            "class_weight='balanced' counts the rows of each class, but y has probabilities. Use "
            "sample_weight, or a dict, which weights each row by its likeliest class."
        )

    n_classes = len(targets.classes)
    indices = targets.indices(y)
    is_counted = indices >= 0
    if weight is not None:
        weight = np.broadcast_to(broadcastable(weight, indices.ndim), indices.shape)
        weight = weight[is_counted]

    totals = np.bincount(indices[is_counted], weights=weight, minlength=n_classes)
    return np.divide(1, totals, out=np.zeros(n_classes), where=totals > 0)


def _listed_weights(given: Mapping[Any, Any], classes: list[Any]) -> np.ndarray:
    """Return the weight that a dict gives each class, and 1 for a class that it leaves out."""
    unknown_keys = given.keys() - set(classes)
    unlisted_classes = set(classes) - given.keys()
    # A key for a class that these rows lack is fine, as long as all their classes have a key.
    if unknown_keys and unlisted_classes:
        raise ValueError(f"class_weight has the keys {list(given)}, but the classes are {classes}.")

    weights = [given.get(label, 1) for label in classes]
    return check_weights(weights, (len(classes),), "class_weight")
