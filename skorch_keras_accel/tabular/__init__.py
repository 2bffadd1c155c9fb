"""Estimators for tables. They use only the public API, and so show how to write a subclass.

Pickles and `.keras` files refer to the names in `model.py` and `layers.py`, so those must stay.
"""

# This import comes first, since it selects the backend before Keras loads.
from .. import KerasNet  # noqa: F401
from .estimators import TabularClassifier, TabularRegressor

__all__ = ["TabularClassifier", "TabularRegressor"]
