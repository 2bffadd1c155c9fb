"""Checks the form of a Keras net's parameter `callbacks`."""

import inspect
from typing import Any

import keras

from .._callbacks.wrong_place import check_not_sklearn
from .._utils import old_spellings


def check_callbacks(callbacks: object) -> None:
    """Raise unless the net can run each item of its parameter `callbacks`."""
    if callbacks is None or callbacks == "disable":
        return
    check_not_sklearn(callbacks)
    if not isinstance(callbacks, list):
        advice = old_spellings.for_callbacks(callbacks)
        raise TypeError(f"callbacks must be a list, got {callbacks!r}. {advice}")

    for item in callbacks:
        callback = _callback_in(item)
        if callback is not None and not _is_callback(callback):
            raise TypeError(f"callbacks must be skorch or Keras callbacks, got {callback!r}.")
        if isinstance(callback, type) and issubclass(callback, keras.callbacks.Callback):
            _check_needs_no_arguments(callback)


def _is_callback(value: object) -> bool:
    return hasattr(value, "on_epoch_end")


def _callback_in(item: Any) -> object:
    """Return the callback of an item, which is a callback or a pair of a name and a callback."""
    if not isinstance(item, tuple | list):
        return item
    # SciKeras takes nested lists. skorch would take the first of two callbacks for a name.
    if len(item) != 2 or _is_callback(item[0]):
        raise TypeError(
            f"An item of callbacks must be a callback, or a pair of a name and a callback, got "
            f"{item!r}. Put all callbacks into one flat list."
        )
    return item[1]


def _check_needs_no_arguments(cls: type) -> None:
    """Refuse a Keras callback's class that needs arguments, since options are set afterwards."""
    try:
        inspect.signature(cls).bind()
    except TypeError as error:
        raise TypeError(
            f"callbacks has the class {cls.__name__}, which is {error}. Pass an instance, as in "
            f"{cls.__name__}(...)."
        ) from None
