"""Checks of a Keras net's parameters, with errors that name the likely fix."""

import difflib
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import keras
import numpy as np
from skorch import NeuralNet

from .._data import as_dataset, check_train_split, leaves
from .._utils.checks import check_count
from .._utils.types import Data, Params
from .building import named_parameters

ENGINES = ("auto", "eager", "traced")
#: What other wrappers and Keras call our parameters.
SYNONYMS = {
    "epochs": "max_epochs",
    "learning_rate": "lr",
    "loss": "criterion",
    "model": "module",
    "build_fn": "module",
    "shuffle": "iterator_train__shuffle",
    "validation_split": "train_split",
}
#: The parameters that set the learning rate.
RATES = ("lr", "optimizer__lr", "optimizer__learning_rate")

Names = Collection[str]
F = TypeVar("F", bound=Callable[..., None])


def extends(parent: type[NeuralNet]) -> Callable[[F], F]:
    """Show the parent's parameters in place of a constructor's `**kwargs`, for help and repr."""

    def decorate(init: F) -> F:
        *inherited, var_keyword = inspect.signature(parent.__init__).parameters.values()
        own = inspect.signature(init).parameters.values()
        added = [parameter for parameter in own if parameter.kind is parameter.KEYWORD_ONLY]
        init.__signature__ = inspect.Signature([*inherited, *added, var_keyword])  # type: ignore[attr-defined]
        return init

    return decorate


def check_parameters(net: NeuralNet, names: Names, extra: Names) -> None:
    """Raise if a net has a parameter that would have no effect, or that has a wrong value.

    `names` are all of the net's parameters, and `extra` those that are not in its signature.
    """
    _check_names(net, names=names, extra=extra)

    check_count("max_epochs", net.max_epochs, 0)
    if net.batch_size != -1:
        check_count("batch_size", net.batch_size, 1)
    check_train_split(net.train_split)
    if isinstance(net.allow_nan, str) and net.allow_nan != "X":
        raise ValueError(f"allow_nan must be True, False or 'X', got {net.allow_nan!r}.")
    _check_rates_agree(net)
    _check_callbacks(net.callbacks)
    if not isinstance(net.engine, str) or net.engine not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, got {net.engine!r}.")


def _check_names(net: NeuralNet, names: Names, extra: Names) -> None:
    for name in names:
        prefix, _, argument = name.partition("__")
        if not argument:
            is_valid = name not in extra
        elif prefix == "module":
            is_valid = _may_take(net.module, argument)
        else:
            is_valid = prefix in net.prefixes_

        if not is_valid:
            raise invalid_parameter(net, name, names=names, extra=extra)


def _may_take(module: object, argument: str) -> bool:
    # Only the signature of a build function or class can show that an argument is misspelled.
    if not callable(module) or isinstance(module, keras.Layer):
        return True
    parameters = named_parameters(module)
    has_kwargs = any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values())
    return has_kwargs or argument in parameters


def _check_rates_agree(net: NeuralNet) -> None:
    values = vars(net)
    given = [name for name in RATES if values.get(name) is not None]
    for name in given[1:]:
        first = given[0]
        if values[name] != values[first]:
            raise ValueError(
                f"{first}={values[first]!r} and {name}={values[name]!r} both set the learning "
                "rate. Set one of them to None."
            )


def invalid_parameter(net: NeuralNet, name: str, names: Names, extra: Names) -> ValueError:
    """Return the error for a parameter that would have no effect, with its likely spelling."""
    guess = _likely_spelling(net, name, own_names=set(names) - set(extra))
    hint = "" if guess is None else f" Did you mean {guess!r}?"
    return ValueError(f"Invalid parameter {name!r} for {type(net).__name__}.{hint}")


def _likely_spelling(net: NeuralNet, name: str, own_names: set[str]) -> str | None:
    """Return the valid parameter that the user probably meant by an invalid one, if any."""
    prefix, _, argument = name.partition("__")
    if argument and prefix not in net.prefixes_:
        meant_prefix = SYNONYMS.get(prefix) or _closest(prefix, net.prefixes_)
        return None if meant_prefix is None else f"{meant_prefix}__{argument}"

    if name in SYNONYMS:
        return SYNONYMS[name]

    module_names = {f"module__{parameter}" for parameter in named_parameters(net.module)}
    if f"module__{name}" in module_names:
        return f"module__{name}"

    if not argument:
        # The name may have one underscore in place of two, as "optimizer_momentum" has.
        for known_prefix in net.prefixes_:
            if f"{known_prefix}_" in name:
                return name.replace(f"{known_prefix}_", f"{known_prefix}__", 1)

    valid_names = own_names | module_names
    return _closest(name, valid_names - {name})


def _closest(word: str, candidates: Names) -> str | None:
    matches = difflib.get_close_matches(word, candidates)
    return matches[0] if matches else None


def check_fit_params(
    fit_params: Params, X: Data, *, module: keras.Model, net_params: Names, takes_any: bool
) -> None:
    """Refuse an argument of `fit` that would not reach the model's `call` as the user means it.

    `takes_any` tells that an overridden method of the net gets the arguments before the model.
    """
    for name, value in fit_params.items():
        if name == "epochs":
            if value is not None:
                check_count(name, value, 0)
            continue

        is_reserved = name in ("training", "mask")
        is_accepted = takes_any or name in inspect.signature(module.call).parameters
        if is_reserved or not is_accepted:
            raise TypeError(
                f"fit got the argument {name!r}, which the model's call does not take."
                + _advice_for_argument(name, net_params)
            )
        if _has_value_per_row(value, X):
            raise ValueError(
                f"The fit argument {name!r} has a value per row, but would reach every batch "
                "whole. Put it in a dict with the features, as a further input."
            )


def _has_value_per_row(value: Any, X: Data) -> bool:
    if np.ndim(value) == 0 or as_dataset(X) is not None:
        return False
    n_rows = leaves(X)[0].shape[0]
    return len(value) == n_rows


def _advice_for_argument(name: str, net_params: Names) -> str:
    if name == "validation_data":
        return " Use X_val and y_val."
    parameter = name if name in net_params else SYNONYMS.get(name)
    return f" Use the parameter {parameter}." if parameter else ""


def _check_callbacks(callbacks: object) -> None:
    if callbacks is None or callbacks == "disable":
        return
    if not isinstance(callbacks, list):
        raise TypeError(f"callbacks must be a list, got {callbacks!r}.")

    for item in callbacks:
        # An item is a callback, or a pair of a name and a callback.
        callback = item[-1] if isinstance(item, tuple | list) else item
        if callback is not None and not hasattr(callback, "on_epoch_end"):
            raise TypeError(f"callbacks must be skorch or Keras callbacks, got {callback!r}.")
