"""Tells whether a Keras object is "stock": as Keras made it, in a release whose code we know.

A kernel, a fused update or any other shortcut past Keras's code is right only for such an object.
"""

import functools
import inspect
from types import FunctionType

import torch

from .._compat import keras as keras_compat
from .._compat.keras_objects import KNOWN
from .._compat.torch import call_hooks
from .._utils.introspection import THIS_PACKAGE, per_class
from .object_graph import home, is_from_keras
from .substitutes import Substitute


def is_stock(obj: object) -> bool:
    """Tell whether we know an object's class, each of its attributes, and its methods' arguments.

    That rules out a subclass, a replaced method, a quantized layer, and an option that a newer
    Keras has added. The values of the attributes are left for the caller to judge.
    """
    cls = type(obj)
    known = KNOWN.get(cls)
    if known is None:
        return False

    attributes = vars(obj)
    # An attribute that we do not know must be one of our own kernels, which is in place for a call.
    for name in attributes.keys() - known.attributes:
        if type(attributes[name]) is not Substitute:
            return False
    if not known.attributes.issuperset(keras_compat.submodules(obj)):
        return False

    for method, known_arguments in known.arguments.items():
        arguments = _arguments_of_keras_method(getattr(cls, method, None))
        # An older Keras may lack the last arguments.
        if arguments is None or arguments != known_arguments[: len(arguments)]:
            return False
    return True


def has_hooks(module: torch.nn.Module) -> bool:
    """Tell whether a call of a layer runs a hook of the user's, its own or a global one."""
    for hook in call_hooks(module):
        function = getattr(hook, "__func__", hook)
        package = home(function).partition(".")[0]
        if package != THIS_PACKAGE:  # This package's own hooks only free offloaded weights.
            return True
    return False


def has_replaced_methods(model: torch.nn.Module) -> bool:
    """Tell whether an attribute of a model hides a method that may affect the model's output."""
    return not _method_names(type(model)).isdisjoint(vars(model))


@per_class
def _method_names(cls: type) -> set[str]:
    names = set(dir(cls)) - keras_compat.MODEL_BOOKKEEPING
    return {name for name in names if isinstance(getattr(cls, name, None), FunctionType)}


@functools.lru_cache(maxsize=256)
def _arguments_of_keras_method(method: object) -> list[str] | None:
    """Return the names of a method's arguments after `self`, or None if it is not Keras's."""
    if not isinstance(method, FunctionType) or not is_from_keras(method):
        return None
    return list(inspect.signature(method).parameters)[1:]
