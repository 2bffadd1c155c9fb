"""The arguments of a user's own `net.module_.compile(...)`, as plain data for a state file.

That call overrules the net's `criterion`, `metrics` or `optimizer`. The net that loads the file has
only those parameters, so the file must say what was compiled instead.
"""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras

from ..._compat import keras as keras_compat
from ..._compat import keras_optimizers
from ..._keras.optimizer import unwrapped
from ..._utils.types import Params
from . import safe_configs

#: The arguments of `compile` that overrule each parameter of a net.
COMPILE_ARGUMENTS = {
    "criterion": ("loss", "loss_weights"),
    "metrics": ("metrics", "weighted_metrics"),
    "optimizer": ("optimizer",),
}


def describe(model: keras.Model, overruled: frozenset[str]) -> Params:
    """Describe the arguments of `compile` that replace each overruled parameter.

    "config" is Keras's JSON of the arguments, or None if they hold the user's own code. In that
    case, "names" lets the loading net check that it was given the same code.
    """
    described = {}
    for parameter in sorted(overruled & COMPILE_ARGUMENTS.keys()):
        arguments = _arguments_for(parameter, model)
        described[parameter] = {"config": _as_json(arguments), "names": _names_in(arguments)}
    return described


def arguments_from(described: Params, model: keras.Model) -> Params:
    """Return the arguments to compile a new model with, from what `describe` returned.

    Arguments without a config cannot be rebuilt, so `model` must already be compiled with them.
    """
    arguments: Params = {}
    for parameter, stored in described.items():
        if stored["config"] is not None:
            config = json.loads(stored["config"])
            safe_configs.check(config, objects={})
            arguments |= keras.saving.deserialize_keras_object(config, safe_mode=True)
        elif stored["names"] != _names_in(_arguments_for(parameter, model)):
            raise ValueError(
                f"The stored net's model was compiled with {stored['names']}, which a state file "
                f"cannot hold. Give this net the same as its `{parameter}`."
            )
    return arguments


@contextmanager
def without_options(attributes: Params, parameters: list[str]) -> Iterator[None]:
    """In a block, keep some parameters' options, such as `optimizer__rho`, out of `attributes`.

    The options may be meant for the object that the user compiled, and not fit the parameter.
    """
    prefixes = tuple(f"{parameter}__" for parameter in parameters)
    options = {name: value for name, value in attributes.items() if name.startswith(prefixes)}
    for name in options:
        del attributes[name]
    try:
        yield
    finally:
        attributes.update(options)


def _arguments_for(parameter: str, model: keras.Model) -> Params:
    """Return the model's arguments of `compile` that correspond to one parameter of a net."""
    arguments = keras_compat.compile_arguments(model)
    return {name: arguments[name] for name in COMPILE_ARGUMENTS[parameter]}


def _as_json(arguments: Params) -> str | None:
    """Return Keras's JSON of some arguments, or None if that cannot rebuild them safely."""
    optimizer = arguments.get("optimizer")
    if optimizer is not None:
        excluded_ids, pattern = keras_optimizers.decay_exclusions(unwrapped(optimizer))
        if excluded_ids or pattern:  # An optimizer's config omits `exclude_from_weight_decay`.
            return None

    if not all(_is_plain_or_from_keras(leaf) for leaf in keras.tree.flatten(arguments)):
        return None

    try:
        config = keras.saving.serialize_keras_object(arguments)
        safe_configs.check(config, objects={})
        return json.dumps(config)
    except (NotImplementedError, TypeError, ValueError):
        return None


def _is_plain_or_from_keras(value: Any) -> bool:
    if value is None or isinstance(value, str | int | float):
        return True
    code = getattr(value, "fn", value)  # Keras wraps a loss function in an object of its own.
    return code.__module__.startswith("keras.")


def _names_in(arguments: Params) -> list[str]:
    return [_name_of(leaf) for leaf in keras.tree.flatten(arguments) if leaf is not None]


def _name_of(value: object) -> str:
    if isinstance(value, str | int | float):
        return str(value)
    return getattr(value, "__name__", type(value).__name__)
