"""Checks of a Keras net's parameters, with errors that name the likely fix."""

import difflib
import inspect
from collections.abc import Callable, Collection
from typing import TypeVar

import keras
import numpy as np
from skorch import NeuralNet

from .._data import as_dataset, check_train_split, leaves
from .._utils.checks import check_count
from .._utils.types import Data, Params
from .adapter import KerasAdapter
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
        *inherited, rest = inspect.signature(parent.__init__).parameters.values()
        own = [p for p in inspect.signature(init).parameters.values() if p.kind is p.KEYWORD_ONLY]
        init.__signature__ = inspect.Signature([*inherited, *own, rest])  # type: ignore[attr-defined]
        return init

    return decorate


def check_parameters(net: NeuralNet, names: Names, extra: Names) -> None:
    """Check the parameters of a net, of which the `extra` ones are not in its signature."""
    builder = named_parameters(net.module)
    is_builder = callable(net.module) and not isinstance(net.module, keras.Layer)
    takes_any = not is_builder or any(p.kind is p.VAR_KEYWORD for p in builder.values())
    for name in names:
        prefix, _, rest = name.partition("__")
        is_routed = prefix in net.prefixes_ and (prefix != "module" or takes_any or rest in builder)
        if not (is_routed if rest else name not in extra):
            raise invalid_parameter(net, name, names, extra)
    check_count("max_epochs", net.max_epochs, 0)
    if net.batch_size != -1:
        check_count("batch_size", net.batch_size, 1)
    check_train_split(net.train_split)
    rates = [(name, rate) for name in RATES if (rate := vars(net).get(name)) is not None]
    for name, rate in (each for each in rates[1:] if each[1] != rates[0][1]):
        raise ValueError(
            f"{rates[0][0]}={rates[0][1]!r} and {name}={rate!r} both set the learning rate. "
            "Set one of them to None."
        )
    _check_callbacks(net.callbacks)
    if not isinstance(net.engine, str) or net.engine not in ENGINES:
        raise ValueError(f"engine must be one of {ENGINES}, got {net.engine!r}.")


def invalid_parameter(net: NeuralNet, name: str, names: Names, extra: Names) -> ValueError:
    """Return the error for a parameter that would have no effect, with its likely spelling."""
    routed = [f"module__{each}" for each in named_parameters(net.module)]
    prefix, _, rest = name.partition("__")
    if rest and prefix not in net.prefixes_:
        prefixes = [SYNONYMS.get(prefix), *difflib.get_close_matches(prefix, net.prefixes_)]
        guesses = [f"{each}__{rest}" for each in prefixes if each]
    elif name in SYNONYMS:
        guesses = [SYNONYMS[name]]
    elif f"module__{name}" in routed:
        guesses = [f"module__{name}"]
    else:
        split = [name.replace(f"{p}_", f"{p}__", 1) for p in net.prefixes_ if not rest]
        guesses = [each for each in split if each != name]
        guesses += difflib.get_close_matches(name, (set(names) - set(extra) | set(routed)) - {name})
    hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
    return ValueError(f"Invalid parameter {name!r} for {type(net).__name__}.{hint}")


def check_fit_params(adapter: KerasAdapter, fit_params: Params, X: Data) -> None:
    """Refuse an argument of `fit` that would not reach the model's `call` as the user means it."""
    net, accepted = adapter.net, inspect.signature(adapter.model.call).parameters
    takes_any = adapter.overridden(["infer", "train_step", "train_step_single"])
    for name, value in fit_params.items():
        if name == "epochs":
            check_count(name, 0 if value is None else value, 0)
        elif name in ("training", "mask") or not (name in accepted or takes_any):
            ours = name if name in net.get_params(deep=False) else SYNONYMS.get(name)
            instead = ours and f"the parameter {ours}"
            instead = "X_val and y_val" if name == "validation_data" else instead
            raise TypeError(
                f"fit got the argument {name!r}, which the model's call does not take."
                + (f" Use {instead}." if instead else "")
            )
        elif np.ndim(value) and as_dataset(X) is None and len(value) == leaves(X)[0].shape[0]:
            raise ValueError(
                f"The fit argument {name!r} has a value per row, but would reach every batch "
                "whole. Put it in a dict with the features, as a further input."
            )


def _check_callbacks(callbacks: object) -> None:
    if callbacks is None or callbacks == "disable":
        return
    if not isinstance(callbacks, list):
        raise TypeError(f"callbacks must be a list, got {callbacks!r}.")
    for item in callbacks:
        callback = item[-1] if isinstance(item, tuple | list) else item
        if callback is not None and not hasattr(callback, "on_epoch_end"):
            raise TypeError(f"callbacks must be skorch or Keras callbacks, got {callback!r}.")
