"""What the user has compiled a fitted net's model with, as plain data for a state file.

The net that loads the file has only its parameters, which that call has overruled.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from ..._compat import keras as keras_compat
from ..._keras.optimizer import unwrapped
from ..._utils.types import Params
from . import safe_configs

#: The arguments of `compile` that overrule each parameter of a net.
ARGUMENTS = {
    "criterion": ("loss", "loss_weights"),
    "metrics": ("metrics", "weighted_metrics"),
    "optimizer": ("optimizer",),
}


def describe(model: keras.Model, overruled: frozenset[str]) -> Params:
    """Return the config of each overruling argument. For the user's own code, there is none."""
    arguments = keras_compat.compile_arguments(model)
    described = {}
    for parameter in sorted(overruled & ARGUMENTS.keys()):
        values = {name: arguments[name] for name in ARGUMENTS[parameter]}
        described[parameter] = {"config": _as_json(values), "names": _names(values)}
    return described


def arguments_from(described: Params, model: keras.Model) -> Params:
    """Return the arguments to compile a new model with. It must already have the user's own."""
    present = keras_compat.compile_arguments(model)
    arguments: Params = {}
    for parameter, stored in described.items():
        if stored["config"] is not None:
            config = json.loads(stored["config"])
            safe_configs.check(config, {})
            arguments |= keras.saving.deserialize_keras_object(config, safe_mode=True)
        elif stored["names"] != _names({name: present[name] for name in ARGUMENTS[parameter]}):
            raise ValueError(
                f"The stored net's model was compiled with {stored['names']}, which a state file "
                f"cannot hold. Give this net the same as its `{parameter}`."
            )
    return arguments


def _as_json(values: Params) -> str | None:
    optimizer = values.get("optimizer")
    if optimizer is not None and any(keras_compat.decay_exclusions(unwrapped(optimizer))):
        return None  # Its config leaves those out.
    if not all(map(_is_keras_own, keras.tree.flatten(values))):
        return None
    try:
        config = keras.saving.serialize_keras_object(values)
        safe_configs.check(config, {})
        return json.dumps(config)
    except (NotImplementedError, TypeError, ValueError):
        return None


def _is_keras_own(value: Any) -> bool:
    if value is None or isinstance(value, str | int | float):
        return True
    return getattr(value, "fn", value).__module__.startswith("keras.")


def _names(values: Params) -> list[str]:
    leaves = [leaf for leaf in keras.tree.flatten(values) if leaf is not None]
    return [_name(leaf) for leaf in leaves]


def _name(value: object) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)


@contextmanager
def without_options(net: object, parameters: list[str]) -> Iterator[None]:
    """Hide options such as `optimizer__momentum`, which may be meant for what was compiled."""
    prefixes = tuple(f"{parameter}__" for parameter in parameters)
    hidden = {name: vars(net).pop(name) for name in list(vars(net)) if name.startswith(prefixes)}
    try:
        yield
    finally:
        vars(net).update(hidden)
