"""Checks of a Keras net's parameters, with errors that name the likely fix."""

import difflib
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar

import keras
import numpy as np
from skorch import NeuralNet

from .._data import as_dataset, check_train_split, leaves
from .._utils import old_spellings
from .._utils.checks import check_count
from .._utils.introspection import package_of
from .._utils.types import Data, Params
from .building import named_parameters
from .callback_list import check_callbacks
from .porting import explains_missing_module

ENGINES = ("auto", "eager", "traced")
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
        return explains_missing_module(init)

    return decorate


def check_parameters(net: NeuralNet, names: Names, extra: Names) -> None:
    """Raise if a net has a parameter that would have no effect, or that has a wrong value.

    `names` are all of the net's parameters, and `extra` those that are not in its signature.
    """
    invalid = [name for name in names if not _is_valid(net, name, names=names, extra=extra)]
    _refuse(net, {name: getattr(net, name) for name in invalid}, names=names, extra=extra)
    _check_subclass(type(net))

    check_count("max_epochs", net.max_epochs, 0)
    if net.batch_size != -1:
        check_count("batch_size", net.batch_size, 1)
    check_train_split(net.train_split)
    if isinstance(net.allow_nan, str) and net.allow_nan != "X":
        raise ValueError(f"allow_nan must be True, False or 'X', got {net.allow_nan!r}.")
    _check_rates_agree(net)
    check_callbacks(net.callbacks)
    if not isinstance(net.engine, str) or net.engine not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, got {net.engine!r}.")


def check_new_parameters(net: NeuralNet, params: Params, names: Names, extra: Names) -> None:
    """Refuse those arguments of `set_params` that no value of the other parameters makes valid."""
    invalid = {}
    for name, value in params.items():
        is_invalid = _is_old_route(net, name, names) if "__" in name else name not in names
        if is_invalid:
            invalid[name] = value
    _refuse(net, invalid, names=names, extra=extra)


def _is_valid(net: NeuralNet, name: str, names: Names, extra: Names) -> bool:
    prefix, _, argument = name.partition("__")
    if not argument:
        # An assignment such as `net.epochs = 5` has no effect, unless a subclass reads it.
        is_assigned_in_vain = name in old_spellings.RENAMED and _is_our_class(type(net))
        return name not in extra and not is_assigned_in_vain
    if prefix == "module":
        return _may_take(net.module, argument)
    return prefix in net.prefixes_ and not _is_old_route(net, name, names)


def _is_our_class(cls: type) -> bool:
    return package_of(cls) == package_of(check_parameters)


def _is_old_route(net: NeuralNet, name: str, names: Names) -> bool:
    """Tell whether a routed parameter is spelt for SciKeras, and reaches no part of the net."""
    prefix = name.partition("__")[0]
    is_subclass_part = prefix in net.prefixes_ and prefix not in ("compile", "optimizer")
    return not is_subclass_part and old_spellings.for_parameter(name, None, names) is not None


def _may_take(module: object, argument: str) -> bool:
    # Only the signature of a build function or class can show that an argument is misspelled.
    if not callable(module) or isinstance(module, keras.Layer):
        return True
    return _has_kwargs(module) or argument in named_parameters(module)


def _has_kwargs(module: object) -> bool:
    parameters = named_parameters(module).values()
    return any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters)


def _check_subclass(cls: type) -> None:
    """Refuse a subclass that counts on a hook which only SciKeras calls."""
    if _is_our_class(cls):
        return
    for name, (kind, advice) in old_spellings.SUBCLASS_HOOKS.items():
        if isinstance(inspect.getattr_static(cls, name, None), kind):
            raise TypeError(
                f"{cls.__name__} defines {name}, which SciKeras uses and this net does not. "
                f"{advice} If your own code uses it, give it another name."
            )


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


def _refuse(net: NeuralNet, invalid: Params, names: Names, extra: Names) -> None:
    """Raise one error for all parameters that would have no effect, with advice for each."""
    if not invalid:
        return
    own_names = set(names) - set(extra) - set(invalid)
    lines = []
    for name, value in invalid.items():
        advice = _advice_for_parameter(net, name, value, own_names)
        lines.append(f"Invalid parameter {name!r} for {type(net).__name__}. {advice}".rstrip())
    raise ValueError("\n".join(lines))


def _advice_for_parameter(net: NeuralNet, name: str, value: object, own_names: set[str]) -> str:
    # SciKeras hands a bare name to the build function, even one such as learning_rate.
    if name in named_parameters(net.module):
        return old_spellings.did_you_mean(f"module__{name}")

    advice = old_spellings.for_parameter(name, value, own_names)
    if advice is not None:
        return advice

    guess = _likely_spelling(net, name, own_names)
    advice = "" if guess is None else old_spellings.did_you_mean(guess)
    if "__" not in name and _has_kwargs(net.module):
        return f"{advice} To pass it to the build function, write module__{name}.".lstrip()
    return advice


def _likely_spelling(net: NeuralNet, name: str, own_names: set[str]) -> str | None:
    """Return the valid parameter that the user probably meant by a misspelt one, if any."""
    prefix, _, argument = name.partition("__")
    if argument and prefix not in net.prefixes_:
        meant_prefix = _closest(prefix, net.prefixes_)
        return None if meant_prefix is None else f"{meant_prefix}__{argument}"

    if not argument:
        # The name may have one underscore in place of two, as "optimizer_momentum" has.
        for known_prefix in net.prefixes_:
            if f"{known_prefix}_" in name:
                return name.replace(f"{known_prefix}_", f"{known_prefix}__", 1)

    module_names = {f"module__{parameter}" for parameter in named_parameters(net.module)}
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
    lines = []
    for name in fit_params:
        if name != "epochs" and not _reaches_call(name, module, takes_any=takes_any):
            advice = old_spellings.for_fit_argument(name, net_params) or ""
            problem = f"fit got the argument {name!r}, which the model's call does not take."
            lines.append(f"{problem} {advice}".rstrip())
    if lines:
        raise TypeError("\n".join(lines))

    for name, value in fit_params.items():
        if name == "epochs":
            if value is not None:
                check_count(name, value, 0)
        elif _has_value_per_row(value, X):
            raise ValueError(
                f"The fit argument {name!r} has a value per row, but would reach every batch "
                "whole. Put it in a dict with the features, as a further input."
            )


def _reaches_call(name: str, module: keras.Model, takes_any: bool) -> bool:
    if name in ("training", "mask"):  # The net sets these itself.
        return False
    if name in inspect.signature(module.call).parameters:
        return True
    # An overridden method would hand on an argument of Keras's fit, and the model would ignore it.
    return takes_any and name not in old_spellings.KERAS_FIT_ARGUMENTS


def _has_value_per_row(value: Any, X: Data) -> bool:
    if np.ndim(value) == 0 or as_dataset(X) is not None:
        return False
    n_rows = leaves(X)[0].shape[0]
    return len(value) == n_rows
