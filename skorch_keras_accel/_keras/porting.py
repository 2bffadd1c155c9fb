"""Decorators that let a net answer an old spelling with advice, where Python would raise first.

None of them changes a signature, or what `hasattr` says, since scikit-learn goes by both.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, NoReturn, TypeVar, cast

from .._utils import old_spellings
from .._utils.types import Params

F = TypeVar("F", bound=Callable[..., Any])
C = TypeVar("C", bound=type)


def explains_missing_module(init: F) -> F:
    """Decorate a constructor, for calls such as SciKeras's `KerasClassifier(model=build)`."""

    @functools.wraps(init)
    def checked_init(self: object, /, *args: object, **kwargs: object) -> None:
        if not args and "module" not in kwargs:
            raise TypeError(_missing_module_message(type(self), kwargs))
        init(self, *args, **kwargs)

    return cast(F, checked_init)


def _missing_module_message(cls: type, kwargs: Params) -> str:
    sentences = [f"{cls.__name__} needs the argument 'module': a build function or a Keras model."]
    if hasattr(cls, old_spellings.BUILD_METHOD):
        sentences.append(old_spellings.INSTEAD_OF_BUILD_METHOD)

    # The other parameters are checked by `fit`, which knows the build function's arguments.
    for name, new in old_spellings.RENAMED.items():
        if new.name == "module" and name in kwargs:
            sentences.append(f"It was given {name!r}. Write module= in place of {name}=.")
    return " ".join(sentences)


def explains_keras_arguments(method: F) -> F:
    """Decorate a method that predicts, for calls such as Keras's `predict(X, verbose=0)`."""
    own_names = inspect.signature(method).parameters.keys()

    @functools.wraps(method)
    def checked_method(*args: object, **kwargs: object) -> object:
        if not kwargs:  # This is the usual call, and one row must be predicted quickly.
            return method(*args)
        _refuse_keras_arguments(method.__name__, [name for name in kwargs if name not in own_names])
        return method(*args, **kwargs)

    return cast(F, checked_method)


def _refuse_keras_arguments(method_name: str, names: list[str]) -> None:
    lines = [
        f"{method_name} does not take the argument {name!r}. {advice}"
        for name, advice in old_spellings.PREDICT_ARGUMENTS.items()
        if name in names
    ]
    if not lines:
        return
    if method_name == "evaluate":
        lines.append(old_spellings.RESULT_OF_EVALUATE)
    raise TypeError("\n".join(lines))


def explains_old_attributes(cls: C) -> C:
    """Decorate a net class, for attributes such as SciKeras's `model_`.

    A `__getattr__` would slow down the reading of all attributes, and would replace the errors of
    the net's properties.
    """
    for name, advice in old_spellings.NET_ATTRIBUTES.items():
        setattr(cls, name, MissingAttribute(name, advice))
    return cls


class MissingAttribute:
    """A descriptor that raises when it is read. A subclass or an instance may set the name."""

    def __init__(self, name: str, advice: str) -> None:
        self.name = name
        self.advice = advice

    def __get__(self, net: object, owner: type) -> NoReturn:
        message = f"{owner.__name__!r} object has no attribute {self.name!r}. {self.advice}"
        raise AttributeError(message)
