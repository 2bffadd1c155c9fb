"""The weights of classes."""

from collections.abc import Callable, Mapping

import numpy as np

from .._data import check_weights
from .._data.arrays import broadcastable
from .labels import Labels


def class_weights(
    given: object, targets: Labels, y: np.ndarray, weight: np.ndarray | None
) -> Callable[[np.ndarray], np.ndarray]:
    """Return a function from labels to weights, given the labels and weights of all rows.

    An ignored label has the weight NaN, which keeps it out of their mean.
    """
    labels = targets.classes.tolist()
    if not targets.exclusive:
        raise ValueError(
            "class_weight needs one label per row, but these rows may have several. End the model "
            "with a softmax, or use sample_weight."
        )
    if isinstance(given, str) and given == "balanced":
        counts = (indices := targets.indices(y)) >= 0
        if weight is not None:
            weight = np.broadcast_to(broadcastable(weight, indices.ndim), indices.shape)[counts]
        totals = np.bincount(indices[counts], weight, len(labels))
        table = np.divide(1, totals, out=np.zeros(len(labels)), where=totals > 0)
    elif not isinstance(given, Mapping):
        raise ValueError(f"class_weight must be 'balanced', a dict or None, got {given!r}.")
    elif given.keys() - set(labels) and set(labels) - given.keys():
        # A key for a class that these rows lack is fine, as long as the rest are all there.
        raise ValueError(f"class_weight has the keys {list(given)}, but the classes are {labels}.")
    else:
        table = check_weights(
            [given.get(each, 1) for each in labels], (len(labels),), "class_weight"
        )
    return lambda y: np.append(table, np.nan)[targets.indices(y).clip(min=-1)]
