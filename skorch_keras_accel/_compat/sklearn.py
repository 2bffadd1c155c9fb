"""Private API of scikit-learn: what a clone takes over, and what fitted steps have learnt."""

from typing import Any

import numpy as np

#: The attributes that `clone` copies beside the parameters: of `set_fit_request` and `set_output`.
CLONED_ATTRIBUTES = frozenset({"_metadata_request", "_sklearn_output_config"})


def scaler_of(power_transformer: Any) -> Any:
    """Return the `StandardScaler` that a `PowerTransformer` applies last."""
    return power_transformer._scaler


def baseline_of(histogram_booster: Any) -> np.ndarray:
    """Return the raw prediction to which the outputs of the trees are added."""
    return histogram_booster._baseline_prediction


def nodes_of(histogram_booster: Any) -> list[list[np.ndarray]]:
    """Return the record array of each tree's nodes, by iteration and class."""
    return [[tree.nodes for tree in trees] for trees in histogram_booster._predictors]


def training_data_of(neighbors: Any) -> tuple[Any, np.ndarray]:
    """Return the rows, and their targets or the positions of their labels in `classes_`."""
    return neighbors._fit_X, neighbors._y


def gamma_of(support_vector_machine: Any) -> float:
    """Return the kernel's coefficient as a number, also if it was "scale" or "auto"."""
    return support_vector_machine._gamma
