"""How a stored net refers to functions and classes: by name if possible, and else by value."""

import sys
from types import FunctionType
from typing import Any

import keras

from ..._keras.object_graph import is_from_keras
from ..._utils import code_pickles

#: The packages of Keras whose classes are stored by public name, and the base class in each.
KERAS_PACKAGES = {"optimizers": keras.Optimizer, "losses": keras.Loss, "metrics": keras.Metric}


class ByValue:
    """Wraps a function or class that `pickle` cannot find by name, so that its code is stored.

    Examples are lambdas, local classes, and notebook functions that a worker process sends back.
    Unpickling gives the object itself, not the wrapper. For `left_out`, see `code_pickles.dumps`.

    The names of this class and of its attributes are part of the hashes that name checkpoints.
    """

    def __init__(self, obj: object, left_out: code_pickles.TrainingData | None = None) -> None:
        self.obj = obj
        self.left_out = left_out

    @classmethod
    def if_needed(cls, obj: object) -> object:
        """Return `obj` itself if it, or its class, can be imported by name; else wrap it."""
        code = obj if isinstance(obj, type | FunctionType) else type(obj)
        return obj if _is_importable(code) else cls(obj)

    def __reduce__(self) -> tuple[Any, ...]:
        return code_pickles.loads, (code_pickles.dumps(self.obj, self.left_out),)

    def __getstate__(self) -> None:
        """Refuse a library that ignores `__reduce__`, as skops does: its file would not load."""
        raise TypeError(
            f"{self.obj!r} cannot be imported by name, so only pickle can store it. Define it at "
            "the top level of a module."
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> "ByValue":
        return self


def _is_importable(code: type | FunctionType) -> bool:
    found: object = sys.modules.get(code.__module__)
    for name in code.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is code


def class_reference(obj: object) -> object:
    """Return the class of an optimizer, loss or metric in a form that can be stored.

    Keras's own classes are stored by public name, as in "optimizers.Adam", since their modules move
    between versions.
    """
    cls = type(obj)
    if is_from_keras(cls):
        for package, base in KERAS_PACKAGES.items():
            public_class = getattr(getattr(keras, package), cls.__name__, None)
            # On torch, an optimizer is an instance of a private subclass of the public class.
            if isinstance(obj, base) and public_class in cls.__mro__:
                return f"{package}.{cls.__name__}"
    return ByValue.if_needed(cls)


def resolve_class(reference: object) -> Any:
    """Undo `class_reference`."""
    if isinstance(reference, ByValue):
        return reference.obj
    if not isinstance(reference, str):
        return reference

    package, name = reference.split(".")
    if package in KERAS_PACKAGES:
        cls = getattr(getattr(keras, package), name)
        if isinstance(cls, type) and issubclass(cls, KERAS_PACKAGES[package]):
            return cls
    raise ValueError(f"The stored net names {reference!r} as its optimizer, loss or metric.")
