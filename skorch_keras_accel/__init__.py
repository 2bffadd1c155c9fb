"""Keras 3 models as scikit-learn estimators, trained through skorch and accelerate."""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING as _TYPE_CHECKING

from ._backend import prefer_torch_backend as _prefer_torch_backend

if _TYPE_CHECKING:
    from ._tracing.stacking.backend import vectorized as vectorized
    from .classifier import KerasClassifier as KerasClassifier
    from .export import to_onnx as to_onnx
    from .mixin import AccelerateMixin as AccelerateMixin
    from .net import KerasNet as KerasNet
    from .regressor import KerasRegressor as KerasRegressor
    from .tabular import TabularClassifier as TabularClassifier
    from .tabular import TabularRegressor as TabularRegressor
    from .transformer import KerasTransformer as KerasTransformer

__version__ = "0.1.0"

# Loaded on first use, so that users of the mixin alone never import Keras.
_HOMES = {
    "AccelerateMixin": "mixin",
    "KerasClassifier": "classifier",
    "KerasNet": "net",
    "KerasRegressor": "regressor",
    "KerasTransformer": "transformer",
    "TabularClassifier": "tabular",
    "TabularRegressor": "tabular",
    "to_onnx": "export",
    "vectorized": "_tracing.stacking.backend",
}
__all__ = [*_HOMES, "__version__"]

_prefer_torch_backend()


def __getattr__(name: str) -> object:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        home = _import_module(f".{_HOMES[name]}", __name__)
    except AttributeError as error:  # Python would hide it, and say that the name does not exist.
        raise ImportError(f"Importing {name} has failed: {error}") from error
    return getattr(home, name)


def __dir__() -> list[str]:
    return sorted({*globals(), *__all__})
