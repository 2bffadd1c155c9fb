"""Finds the arguments of a net's parts that a subclass derives from parameters of its own.

A subclass may override `get_params_for` to give the model its `width`. Setting `width` must then
have the effect of setting `module__width`. The same holds for `get_default_callbacks`.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from .._utils.types import Params
from .changes import UNSET, Change

#: The net's methods in which a subclass can derive arguments.
METHODS = ("get_params_for", "get_default_callbacks")
#: The parts whose arguments come from `get_params_for`.
PARTS = ("module", "criterion", "optimizer")


class DerivedParams:
    """Remembers what the net's `METHODS` return, to tell later what has changed."""

    def __init__(
        self,
        get_params_for: Callable[[str], Params],
        get_default_callbacks: Callable[[], list[Any]],
    ) -> None:
        self._get_params_for = get_params_for
        self._get_default_callbacks = get_default_callbacks
        self._before = self._read()

        # An object that is made anew in each call may not be comparable. Taking it for changed
        # would discard the trained weights in every `set_params`.
        self._incomparable = _differences(self._before, self._read()).keys()

    def changes(self) -> dict[str, Change]:
        """Return the arguments that are different now, under names such as `module__width`."""
        return {
            name: change
            for name, change in _differences(self._before, self._read()).items()
            if name not in self._incomparable or change.value is UNSET
        }

    def _read(self) -> Params:
        arguments = {}
        for part in PARTS:
            for name, value in self._get_params_for(part).items():
                arguments[f"{part}__{name}"] = _comparable(value)

        for item in self._get_default_callbacks():
            name, callback = item if isinstance(item, tuple | list) else (type(item).__name__, item)
            settings = {key: _comparable(value) for key, value in vars(callback).items()}
            arguments[f"callbacks__{name}"] = [type(callback), settings]
        return arguments


def _comparable(value: object) -> object:
    """Take a `partial` apart, since it only equals itself."""
    return [value.func, value.args, value.keywords] if isinstance(value, partial) else value


def _differences(before: Params, after: Params) -> dict[str, Change]:
    found = {}
    for name in before | after:
        change = Change(before=before.get(name, UNSET), value=after.get(name, UNSET))
        if not _is_equal(change.before, change.value):
            found[name] = change
    return found


def _is_equal(first: object, second: object) -> bool:
    try:
        return first is second or bool(first == second)
    except (ValueError, RuntimeError):  # An array or a tensor has no single truth value.
        return False
