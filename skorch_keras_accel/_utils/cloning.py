"""Copies a net's parameters as `sklearn.clone` does, but all together."""

import copy
from collections.abc import Iterable
from typing import Any

from sklearn.base import clone

from .types import Params


def clone_together(params: Params, shared: Iterable[object]) -> Params:
    """Copy parameters. The `shared` objects within them are kept, not copied.

    An object that two parameters hold, such as a tensor of a criterion and of a callback, is copied
    once, so that their copies still hold the same one.
    """
    memo: dict[int, Any] = {id(obj): obj for obj in shared}

    def cloned(value: Any) -> Any:
        if id(value) in memo:
            return memo[id(value)]
        if isinstance(value, type):
            return value
        if hasattr(value, "__sklearn_clone__"):
            return clone(value)

        if type(value) is dict:
            copied: Any = {key: cloned(item) for key, item in value.items()}
        elif type(value) in (list, tuple):
            copied = type(value)([cloned(item) for item in value])
        elif _can_be_constructed(value):
            arguments = value.get_params(deep=False)
            copied = type(value)(**{name: cloned(item) for name, item in arguments.items()})
        else:
            return copy.deepcopy(value, memo)

        memo[id(value)] = copied
        # As `deepcopy` does, keep the original alive, so that no other object gets its id.
        memo.setdefault(id(memo), []).append(value)
        return copied

    return {name: cloned(value) for name, value in params.items()}


def _can_be_constructed(value: Any) -> bool:
    """Tell whether an object has `get_params`, and that gives no private names.

    Optuna's callbacks store their arguments under such names, which their constructors do not take.
    """
    if not hasattr(value, "get_params"):
        return False
    return not any(name.startswith("_") for name in value.get_params(deep=False))
