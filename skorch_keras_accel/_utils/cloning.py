"""Copies a net's parameters as `sklearn.clone` does, but all together."""

import copy
from collections.abc import Iterable
from typing import Any

from sklearn.base import clone

from .types import Params


def clone_together(params: Params, shared: Iterable[object]) -> Params:
    """Copy parameters, less the `shared` objects within them.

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
            twin: Any = {key: cloned(item) for key, item in value.items()}
        elif type(value) in (list, tuple):
            twin = type(value)(map(cloned, value))
        elif _can_be_constructed(value):
            arguments = value.get_params(deep=False)
            twin = type(value)(**{name: cloned(item) for name, item in arguments.items()})
        else:
            return copy.deepcopy(value, memo)
        memo[id(value)] = twin
        memo.setdefault(id(memo), []).append(value)  # As `deepcopy` does, so that its id stays.
        return twin

    return {name: cloned(value) for name, value in params.items()}


def _can_be_constructed(value: Any) -> bool:
    """Tell whether `get_params` gives a constructor's arguments. Optuna's callbacks rename them."""
    if not hasattr(value, "get_params"):
        return False
    return not any(name.startswith("_") for name in value.get_params(deep=False))
