"""Parameters of a Keras net: storing, checking, changing and cloning them."""

import difflib
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Self, TypeVar

import keras
import torch
from sklearn.base import BaseEstimator, clone
from skorch import NeuralNet

from .._checks import check_count
from .._copying import DetachingCopies
from .._data.split import check_train_split
from .._keras.building import named_parameters
from .._sharding import plan
from ..mixin import AccelerateMixin

ENGINES = ("auto", "eager", "traced")
#: The part of a fitted net that a parameter outdates.
COMPONENT_OF = {
    "module": "module",
    "criterion": "criterion",
    "metrics": "criterion",
    "optimizer": "optimizer",
    "lr": "optimizer",
    "callbacks": "callbacks",
}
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

F = TypeVar("F", bound=Callable[..., None])


def extends(parent: Any) -> Callable[[F], F]:
    """Show the parent's parameters in place of a constructor's `**kwargs`, for help and repr."""

    def decorate(init: F) -> F:
        *inherited, rest = inspect.signature(parent.__init__).parameters.values()
        own = [p for p in inspect.signature(init).parameters.values() if p.kind is p.KEYWORD_ONLY]
        init.__signature__ = inspect.Signature([*inherited, *own, rest])  # type: ignore[attr-defined]
        return init

    return decorate


class Parameters(AccelerateMixin, NeuralNet):
    """scikit-learn's rules for parameters, with skorch's `prefix__name` routing."""

    prefixes_: ClassVar = [*NeuralNet.prefixes_, "module", "criterion", "optimizer"]
    _modules: ClassVar = ["module"]
    _criteria: ClassVar = ["criterion"]
    _optimizers: ClassVar = ["optimizer"]

    # scikit-learn wants no fitted attributes on a new instance.
    history_: Any = None
    initialized_ = False
    virtual_params_: ClassVar[dict[str, Any]] = {}

    #: Components to build again before the next training, after `set_params`.
    _outdated: frozenset[str] = frozenset()

    __repr__ = BaseEstimator.__repr__

    def set_params(self, **params: Any) -> Self:
        """Set parameters. A fitted net predicts as before until it is trained again.

        Then a new `module` or `module__*` starts from new weights, and a new optimizer or
        criterion keeps them. `lr` and an optimizer's numeric settings also keep its state.
        """
        for name in params:
            if name not in self._get_param_names() and "__" not in name:
                raise self._invalid(name)
        outdated = set(self._outdated)
        if self.initialized_ and params.get("device") is not None:
            self._move_to(torch.device(params["device"]))
            self._placed_on = None
        for name, value in params.items():
            component = COMPONENT_OF.get(name.partition("__")[0])
            before = self.__dict__.get(name, self)
            same = before is value or (
                isinstance(before, str | int | float)
                and type(before) is type(value)
                and before == value
            )
            if component == "module" and not same and self._runtime is not None:
                raise ValueError(f"{name} cannot be changed in the middle of a fit.")
            if self.initialized_ and component and not self._set_live(name, value) and not same:
                outdated.add(component)
            self.__dict__[name] = value
        if self.initialized_:
            self._outdated = frozenset(outdated)
        return self

    def check_is_fitted(self, attributes: Any = None, *args: Any, **kwargs: Any) -> None:
        """Raise a `NotInitializedError` unless the net has a model, or the given attributes."""
        if attributes is not None or "module_" not in self.__dict__:
            super().check_is_fitted(attributes, *args, **kwargs)

    def _set_live(self, name: str, value: Any) -> bool:
        """Apply a parameter to the built component as it stands, if that is possible."""
        raise NotImplementedError

    def __sklearn_clone__(self) -> Self:
        params = {name: _cloned(value) for name, value in self.get_params(deep=False).items()}
        twin = type(self)(**params)
        for name in ("_inherited", "_metadata_request", "_sklearn_output_config"):
            if name in self.__dict__:
                setattr(twin, name, clone(self.__dict__[name], safe=False))
        return self._with_like_history(twin)

    def _get_params_callbacks(self, deep: bool = True) -> dict[str, Any]:
        return {}  # skorch lists the default callbacks, which `set_params` would then pin.

    def _validate_params(self) -> None:
        builder = named_parameters(self.module)
        is_builder = callable(self.module) and not isinstance(self.module, keras.Layer)
        takes_any = not is_builder or any(p.kind is p.VAR_KEYWORD for p in builder.values())
        for name in self._get_param_names():
            prefix, _, rest = name.partition("__")
            if not rest:
                known = name not in self._params_to_validate
            elif prefix == "module":
                known = takes_any or rest in builder
            else:
                known = prefix in self.prefixes_
            if not known:
                raise self._invalid(name)
        check_count("max_epochs", self.max_epochs, 0)
        if self.batch_size != -1:
            check_count("batch_size", self.batch_size, 1)
        check_train_split(self.train_split)
        _check_one_rate({name: self.__dict__.get(name) for name in RATES})
        _check_callbacks(self.callbacks)
        plan.check_distribution(self.distribution)
        if not isinstance(self.engine, str) or self.engine not in ENGINES:
            raise ValueError(f"engine must be one of {ENGINES}, got {self.engine!r}.")
        super()._validate_params()

    def _invalid(self, name: str) -> ValueError:
        """Return the error for a parameter that would have no effect, with its likely spelling."""
        routed = [f"module__{each}" for each in named_parameters(self.module)]
        known = [each for each in self._get_param_names() if each not in self._params_to_validate]
        prefix, _, rest = name.partition("__")
        if rest and prefix not in self.prefixes_:
            prefixes = [SYNONYMS.get(prefix), *difflib.get_close_matches(prefix, self.prefixes_)]
            guesses = [f"{each}__{rest}" for each in prefixes if each]
        elif name in SYNONYMS:
            guesses = [SYNONYMS[name]]
        elif f"module__{name}" in routed:
            guesses = [f"module__{name}"]
        else:
            split = [name.replace(f"{p}_", f"{p}__", 1) for p in self.prefixes_ if not rest]
            guesses = [each for each in split if each != name]
            guesses += difflib.get_close_matches(name, {*known, *routed} - {name})
        hint = f" Did you mean {guesses[0]!r}?" if guesses else ""
        return ValueError(f"Invalid parameter {name!r} for {type(self).__name__}.{hint}")


def _check_one_rate(rates: dict[str, object]) -> None:
    given = [(name, rate) for name, rate in rates.items() if rate is not None]
    for name, rate in given[1:]:
        if rate != given[0][1]:
            raise ValueError(
                f"{given[0][0]}={given[0][1]!r} and {name}={rate!r} both set the learning rate. "
                "Set one of them to None."
            )


def _check_callbacks(callbacks: Any) -> None:
    if callbacks is None or callbacks == "disable":
        return
    if not isinstance(callbacks, list):
        raise TypeError(f"callbacks must be a list, got {callbacks!r}.")
    for item in callbacks:
        callback = item[-1] if isinstance(item, tuple | list) else item
        if callback is not None and not hasattr(callback, "on_epoch_end"):
            raise TypeError(f"callbacks must be skorch or Keras callbacks, got {callback!r}.")


def _cloned(value: Any) -> Any:
    """Clone a parameter, but share Keras objects: a net only ever changes its copies of them."""
    if isinstance(
        value,
        keras.Layer
        | keras.Variable
        | keras.Optimizer
        | keras.Metric
        | keras.Loss
        | plan.KINDS
        | keras.optimizers.OptimizerMap,
    ):
        return value
    if type(value) is dict:
        return {key: _cloned(item) for key, item in value.items()}
    if type(value) in (list, tuple):
        return type(value)(map(_cloned, value))
    with DetachingCopies():
        return clone(value, safe=False)
