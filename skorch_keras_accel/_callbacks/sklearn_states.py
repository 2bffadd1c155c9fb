"""What `ResumeCheckpoint` needs of the user's own callbacks for `set_callbacks`.

scikit-learn's protocol has neither parameters nor a state, so both are taken from the attributes.
"""

import inspect
from collections import deque
from typing import Any

from .._storage.plain import from_plain, plain_items
from .._utils.introspection import slot_values
from .._utils.types import Params


class CallbackStates:
    """Tells the settings of some callbacks from what they learn in one fit.

    Attributes
    ----------
    at_start
        The attributes that each callback had as the fit began.
    """

    def __init__(self, callbacks: list[Any]) -> None:
        self.callbacks = callbacks
        self.at_start = [_attributes(callback) for callback in callbacks]

    def classes_and_settings(self) -> list[object]:
        """Return each class with its attributes at the start. A name ending in `_` is left out."""
        described: list[object] = []
        for callback, attributes in zip(self.callbacks, self.at_start, strict=True):
            settings = {name: value for name, value in attributes.items() if not name.endswith("_")}
            described.append([type(callback), settings])
        return described

    def states(self) -> Params:
        """Return the data that each callback may have changed since the start."""
        return {
            _key(position, callback): plain_items(_learnt(callback, self.at_start[position]))
            for position, callback in enumerate(self.callbacks)
        }

    def restore(self, states: Params) -> None:
        for position, callback in enumerate(self.callbacks):
            state = from_plain(states.get(_key(position, callback), {}))
            for name, value in state.items():
                setattr(callback, name, value)


def _key(position: int, callback: object) -> str:
    # Under a launcher, another process may have other callbacks than the one that has saved.
    return f"{position} {type(callback).__name__}"


def _attributes(callback: object) -> Params:
    """Return a callback's attributes, less any that it leaves out of a pickle for a worker."""
    pickled = callback.__getstate__()
    if isinstance(pickled, dict):
        return dict(pickled)
    return {**getattr(callback, "__dict__", {}), **slot_values(callback)}


def _learnt(callback: object, at_start: Params) -> Params:
    """Return the attributes that have been assigned, and the collections of the callback's own."""
    arguments = inspect.signature(type(callback).__init__).parameters
    learnt = {}
    for name, value in _attributes(callback).items():
        is_assigned = name not in at_start or value is not at_start[name]
        is_collection = isinstance(value, list | dict | set | deque)
        if is_assigned or (is_collection and name.lstrip("_") not in arguments):
            learnt[name] = value
    return learnt
