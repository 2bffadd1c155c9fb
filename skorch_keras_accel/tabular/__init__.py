"""Estimators for tables. They use only the public API, and so show how to write a subclass.

Stored nets refer to the model's layers and functions, and to `warming_decay`, so their names and
modules must stay.
"""

# This import comes first, since it selects the backend before Keras loads.
from ..net import KerasNet  # noqa: F401
from .estimators import TabularClassifier, TabularRegressor

__all__ = ["TabularClassifier", "TabularRegressor"]
