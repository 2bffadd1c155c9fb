"""Changes to a fitted Keras net, which come by `set_params` or through the model itself.

The latest instruction wins, for what it names and nothing else. The functions here only take note,
in `FittedKerasModel.outdated`. The net rebuilds what is outdated when it next needs it. Its
entries are:

"module", "criterion", "metrics", "optimizer", "callbacks"
    That parameter, or an option of it, was set. The part is built again.
"optimizer option", "rate"
    The optimizer is built again. It keeps its rate in the first case, and its state in the second.
"layers"
    The model has other layers or weights, so its output must be matched to the targets again.
"compilation"
    The loss and the metrics are as they should be, but the form of the targets must follow them.
"""

import math
from collections.abc import Iterable
from typing import Any, NamedTuple

import keras
import numpy as np
from skorch.callbacks import LRScheduler

from .._callbacks.rates import set_rate
from .._callbacks.traits import NamedCallbacks
from .._compat import keras as keras_compat
from .._compat import keras_optimizers
from .._utils.types import Params
from . import compiling
from .model import FittedKerasModel, Structure
from .optimizer import KerasOptimizer
from .parameters import RATES

#: Stands for the value of a parameter that the net did not have, or no longer has.
UNSET = object()
#: Parameters that a Keras optimizer takes up in mid-training, as its attributes of that name.
LIVE_OPTIONS = {"beta_1", "beta_2", "epsilon", "rho", "weight_decay"}
#: The entries of `outdated` for which the optimizer is built again.
OPTIMIZER_CHANGES = {"optimizer", "optimizer option", "rate"}
#: The parameters, with their options, that each argument of `module_.compile` overrules.
OVERRULES = {"loss": {"criterion"}, "metrics": {"metrics"}, "optimizer": {"optimizer", "lr"}}


# Instructions by `set_params`


class Change(NamedTuple):
    """The former and the new value of a parameter."""

    before: object
    value: object


def in_order(params: Params) -> list[str]:
    """Return the names of parameters in the order in which to apply them.

    The effect of a rate depends on the callbacks, so it follows them. The optimizer's other options
    come last, since they are never refused and a rollback would not undo them.
    """
    ranks = {"rate": 1, "optimizer option": 2}
    return sorted(params, key=lambda name: ranks.get(_component_of(name) or "", 0))


def note_parameter(
    model: FittedKerasModel,
    name: str,
    change: Change,
    *,
    callbacks: NamedCallbacks | None,
    in_fit: bool,
) -> None:
    """Apply a new value to the built component that it is for, or note that this is outdated.

    `callbacks` is None for a net that has not been built.
    """
    before, value = change
    component = _component_of(name)
    is_restated = name in model.overruled and value is not None
    is_new = is_restated or not _is_same(before, value)
    if component == "module" and in_fit and is_new:
        raise ValueError(f"{name} cannot be changed in the middle of a fit.")

    if callbacks is not None and component is not None:
        is_applied = value is not UNSET and _set_live(model, callbacks, name, value)
        if is_new and not is_applied:
            model.outdated |= {component}
    if is_new:
        model.overruled -= _no_longer_overruled(name, model.overruled)


def _component_of(name: str) -> str | None:
    """Return the entry of `outdated` for a parameter, or None if nothing is built from it."""
    prefix, _, option = name.partition("__")
    if name in RATES:
        return "rate"
    if prefix == "optimizer" and option:
        return "optimizer option"
    is_component = prefix in ("module", "criterion", "metrics", "optimizer", "callbacks")
    return prefix if is_component else None


def _is_same(before: object, value: object) -> bool:
    is_simple = isinstance(before, str | int | float) and type(before) is type(value)
    return before is value or (is_simple and before == value)


def _no_longer_overruled(name: str, overruled: frozenset[str]) -> set[str]:
    """Return the parameters that count again. A new loss or optimizer gets the net's options."""
    prefixes = {"criterion": OVERRULES["loss"], "optimizer": OVERRULES["optimizer"]}.get(name, ())
    return {name} | _with_prefix(overruled, prefixes)


def _with_prefix(names: Iterable[str], prefixes: Iterable[str]) -> set[str]:
    return {name for name in names if name.partition("__")[0] in prefixes}


def _set_live(model: FittedKerasModel, callbacks: NamedCallbacks, name: str, value: Any) -> bool:
    """Apply a parameter to the built component as it stands, and tell whether that was possible."""
    prefix, _, option = name.partition("__")
    if prefix == "callbacks" and "__" in option:
        return _set_callback_option(callbacks, option, value)

    is_numeric = isinstance(value, float | int | np.floating | tuple)
    if prefix not in ("lr", "optimizer") or not is_numeric:
        return False
    if name in RATES:
        return _set_rate(model, callbacks, value)
    return _set_optimizer_option(model, option, value)


def _set_callback_option(callbacks: NamedCallbacks, path: str, value: object) -> bool:
    callback_name, _, key = path.partition("__")
    callback = dict(callbacks).get(callback_name)
    if callback is None or isinstance(callback, LRScheduler) or isinstance(value, str):
        return False
    callback.set_params(**{key: value})
    return True


def _set_optimizer_option(model: FittedKerasModel, option: str, value: object) -> bool:
    optimizer = model.optimizer
    if not isinstance(optimizer, KerasOptimizer):
        if option not in optimizer.defaults:
            return False
        kept = _groups_with_own(model, option)
        for position, group in enumerate(optimizer.param_groups):
            if position not in kept:
                group[option] = value
        return True

    is_live = option in LIVE_OPTIONS and hasattr(optimizer.inner, option)
    if not is_live or keras_optimizers.is_multi(optimizer.inner):
        return False
    setattr(optimizer.inner, option, value)
    return True


def _groups_with_own(model: FittedKerasModel, option: str) -> set[int]:
    """Return the positions of the groups that `optimizer__param_groups` gives their own value."""
    return {position for position, named in enumerate(model.group_options) if option in named}


def _set_rate(model: FittedKerasModel, callbacks: NamedCallbacks, rate: float) -> bool:
    optimizer = model.optimizer
    if isinstance(optimizer, KerasOptimizer):
        if not (_has_plain_rate(optimizer) and 0 <= rate < math.inf):
            return False
    elif "lr" not in optimizer.defaults:
        return False

    # The schedule among callbacks that have been replaced will not run again.
    if "callbacks" in model.outdated:
        callbacks = []
    set_rate(rate, model, callbacks, kept=_groups_with_own(model, "lr"))
    return True


def _has_plain_rate(optimizer: KerasOptimizer) -> bool:
    """Tell whether a Keras optimizer has one rate, which is a number and no schedule."""
    if keras_optimizers.is_multi(optimizer.inner):
        return False
    return isinstance(keras_optimizers.learning_rate_source(optimizer.inner), keras.Variable)


def carry_over(old: object, new: object, changes: frozenset[str]) -> None:
    """Give a rebuilt Keras optimizer that part of the old one which the changes have not named."""
    if not (isinstance(old, KerasOptimizer) and isinstance(new, KerasOptimizer)):
        return
    if changes == {"rate"} and old.inner.built:
        new.take_over(old.optimizer, old.model)
    elif changes == {"optimizer option"} and _has_plain_rate(old) and _has_plain_rate(new):
        group = old.param_groups[0]
        # A schedule starts again with the new optimizer, from where it first did.
        new.param_groups[0]["lr"] = group.get("initial_lr", group["lr"])


def check_schedules(optimizer: object, callbacks: NamedCallbacks) -> None:
    """Refuse to go on with a fit whose schedule would no longer change the rate."""
    for _, callback in callbacks:
        scheduler = getattr(callback, "lr_scheduler_", None)
        if scheduler and scheduler.optimizer is not optimizer:
            raise ValueError(
                "The optimizer was replaced in the middle of a fit, but LRScheduler drives the old "
                "one. Replace it between calls to partial_fit."
            )


# Instructions through the model


def note_compile(model: FittedKerasModel, parameter_names: list[str]) -> Params:
    """Take note of a call of `module_.compile`, and return the parts that it gives the net.

    The result has "optimizer_" and "criterion_" as far as the call has named them.
    """
    module = model.module
    new_parts: Params = {}
    named = set()
    if keras_compat.has_new_compilation(module):
        named = keras_compat.named_in_compile(module) - {"optimizer"}
        model.outdated |= {"compilation"}

    known_optimizer = getattr(model.optimizer, "optimizer", None)
    if module.optimizer not in (None, known_optimizer):
        named.add("optimizer")
        new_parts["optimizer_"] = KerasOptimizer(module)
        model.group_options = []
        model.outdated = (model.outdated - OPTIMIZER_CHANGES) | {"compilation"}
    elif isinstance(model.optimizer, KerasOptimizer):
        module.optimizer = known_optimizer  # A call that names no optimizer leaves it as it was.
    keras_compat.mark_compilation(module)
    if not named:
        return new_parts

    if "loss" in named:
        new_parts["criterion_"] = module.loss
        model.outdated -= {"criterion"}
    if "metrics" in named:
        model.outdated -= {"metrics"}
    for argument in named:
        model.overruled |= _with_prefix(parameter_names, OVERRULES[argument])

    replaced = (named | {"weighted_metrics"}) if "metrics" in named else named
    arguments = keras_compat.compile_arguments(module)
    model.compiled_with = model.compiled_with | {name: arguments[name] for name in replaced}
    return new_parts


def note_structure(model: FittedKerasModel) -> None:
    """Notice a replaced layer, or weights such as those that `enable_lora` adds."""
    before = model.structure
    model.structure = Structure.of(model.module)
    if not before.matches(model.module):
        model.outdated |= {"layers"}
    if list(map(id, before.learnable)) == list(map(id, model.structure.learnable)):
        return

    model.outdated |= {"layers"}
    if isinstance(model.optimizer, KerasOptimizer):
        model.optimizer.track(model.structure.learnable)
    else:
        model.outdated |= {"optimizer"}


def fit_targets_to_compilation(model: FittedKerasModel) -> None:
    """Give the targets the form that the loss and the metrics take, or raise if there is none."""
    if model.criterion is not None:
        model.targets.adapt(model.criterion)
    model.targets.adapt_to_metrics(model.compiled_metrics())
    compiling.recompile(model.module)  # Keras has fitted both to the output that it first saw.
