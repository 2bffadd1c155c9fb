"""Changes to a fitted Keras net, which come by `set_params` or through the model itself.

The latest instruction wins, for what it names and nothing else. The functions here only take note,
in `ModelState.outdated`. The net rebuilds what is outdated when it next needs it. The entries:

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
from typing import Any

import keras
import numpy as np
from skorch import NeuralNet
from skorch.callbacks import LRScheduler

from .._callbacks.rates import set_rate
from .._compat import keras as keras_compat
from .._utils.devices import resolved
from .._utils.types import Params
from . import compiling, sources
from .adapter import KerasAdapter, Structure
from .optimizer import KerasOptimizer
from .parameters import RATES

#: Parameters that a Keras optimizer takes up in mid-training, as its attributes of that name.
LIVE_OPTIONS = {"beta_1", "beta_2", "epsilon", "rho", "weight_decay"}
#: The entries of `outdated` for which the optimizer is built again.
OPTIMIZER_CHANGES = {"optimizer", "optimizer option", "rate"}
#: The parameters, with their options, that each argument of `module_.compile` overrules.
OVERRULES = {"loss": {"criterion"}, "metrics": {"metrics"}, "optimizer": {"optimizer", "lr"}}


# Instructions by `set_params`


def set_params(adapter: KerasAdapter, params: Params, in_fit: bool) -> None:
    """Store parameters, and note which built components they outdate."""
    net, state = adapter.net, adapter.model_state
    if net.initialized_ and params.get("device") is not None:
        adapter.move_to(resolved(params["device"]))
        adapter.move_training_state()
        adapter.state.placed_on = None

    # A new rate comes last, since what it does depends on the callbacks.
    for name, value in sorted(params.items(), key=lambda item: item[0] in RATES):
        component = _component_of(name)
        is_overruled = name in state.overruled and value is not None
        is_new = is_overruled or not _is_same(vars(net).get(name, net), value)
        if component == "module" and in_fit and is_new:
            raise ValueError(f"{name} cannot be changed in the middle of a fit.")
        if net.initialized_ and component is not None:
            is_applied = _set_live(adapter, name, value)
            if is_new and not is_applied:
                state.outdated |= {component}
        if is_new:
            state.overruled -= _restated_by(name, state.overruled)
        vars(net)[name] = value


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


def _restated_by(name: str, overruled: frozenset[str]) -> set[str]:
    """Return the parameters that count again. A new loss or optimizer gets the net's options."""
    prefixes = {"criterion": OVERRULES["loss"], "optimizer": OVERRULES["optimizer"]}.get(name, ())
    return {name} | {other for other in overruled if other.partition("__")[0] in prefixes}


def _set_live(adapter: KerasAdapter, name: str, value: Any) -> bool:
    """Apply a parameter to the built component as it stands, and tell whether that was possible."""
    prefix, _, option = name.partition("__")
    if prefix == "callbacks" and "__" in option:
        callback_name, _, key = option.partition("__")
        callback = dict(adapter.net.callbacks_).get(callback_name)
        if callback is None or isinstance(callback, LRScheduler) or isinstance(value, str):
            return False
        callback.set_params(**{key: value})
        return True

    is_numeric = isinstance(value, float | int | np.floating | tuple)
    if prefix not in ("lr", "optimizer") or not is_numeric:
        return False
    if name in RATES:
        return _set_rate(adapter, value)

    optimizer = adapter.net.optimizer_
    if not isinstance(optimizer, KerasOptimizer):
        if option not in optimizer.defaults:
            return False
        for group in optimizer.param_groups:
            group[option] = value
        return True
    is_live = option in LIVE_OPTIONS and hasattr(optimizer.inner, option)
    if not is_live or keras_compat.is_multi(optimizer.inner):
        return False
    setattr(optimizer.inner, option, value)
    return True


def _set_rate(adapter: KerasAdapter, rate: float) -> bool:
    optimizer = adapter.net.optimizer_
    if isinstance(optimizer, KerasOptimizer):
        if not (_has_plain_rate(optimizer) and 0 <= rate < math.inf):
            return False
    elif "lr" not in optimizer.defaults:
        return False
    # The schedule among callbacks that have been replaced will not run again.
    callbacks = [] if "callbacks" in adapter.model_state.outdated else adapter.net.callbacks_
    set_rate(rate, adapter.net, adapter.state, callbacks)
    return True


def _has_plain_rate(optimizer: KerasOptimizer) -> bool:
    """Tell whether a Keras optimizer has one rate, which is a number and no schedule."""
    if keras_compat.is_multi(optimizer.inner):
        return False
    return isinstance(keras_compat.learning_rate_source(optimizer.inner), keras.Variable)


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


def check_schedules(net: NeuralNet) -> None:
    schedulers = (getattr(callback, "lr_scheduler_", None) for _, callback in net.callbacks_)
    if any(scheduler and scheduler.optimizer is not net.optimizer_ for scheduler in schedulers):
        raise ValueError(
            "The optimizer was replaced in the middle of a fit, but LRScheduler drives the old "
            "one. Replace it between calls to partial_fit."
        )


# Instructions through the model


def note_model(adapter: KerasAdapter) -> bool:
    """Take note of what the user has done to the model. Tell whether it has a new optimizer."""
    state = adapter.model_state
    state.sources = sources.follow_freezing(state.sources, adapter.model)
    has_new_optimizer = _note_compile(adapter)
    _note_structure(adapter)
    return has_new_optimizer


def _note_compile(adapter: KerasAdapter) -> bool:
    net, model, state = adapter.net, adapter.model, adapter.model_state
    known_optimizer = getattr(net.optimizer_, "optimizer", None)
    named = set()
    if keras_compat.has_new_compilation(model):
        named = keras_compat.named_in_compile(model) - {"optimizer"}
        state.outdated |= {"compilation"}
    has_new_optimizer = model.optimizer not in (None, known_optimizer)
    if has_new_optimizer:
        named.add("optimizer")
        net.optimizer_ = KerasOptimizer(model)
        state.outdated = (state.outdated - OPTIMIZER_CHANGES) | {"compilation"}
    elif isinstance(net.optimizer_, KerasOptimizer):
        model.optimizer = known_optimizer
    keras_compat.mark_compilation(model)
    if not named:
        return False

    if "loss" in named:
        net.criterion_ = model.loss
        state.outdated -= {"criterion"}
    if "metrics" in named:
        state.outdated -= {"metrics"}
    prefixes = set().union(*(OVERRULES[argument] for argument in named))
    state.overruled |= {name for name in vars(net) if name.partition("__")[0] in prefixes}
    arguments = keras_compat.compile_arguments(model)
    kept = named | ({"weighted_metrics"} if "metrics" in named else set())
    state.compiled_with = state.compiled_with | {name: arguments[name] for name in kept}
    return has_new_optimizer


def _note_structure(adapter: KerasAdapter) -> None:
    """Notice a replaced layer, or weights such as those that `enable_lora` adds."""
    net, state = adapter.net, adapter.model_state
    before, state.structure = state.structure, Structure.of(adapter.model)
    if not before.has_layers_of(adapter.model):
        state.outdated |= {"layers"}
    if list(map(id, before.learnable)) == list(map(id, state.structure.learnable)):
        return
    state.outdated |= {"layers"}
    if isinstance(net.optimizer_, KerasOptimizer):
        net.optimizer_.track(state.structure.learnable)
    else:
        state.outdated |= {"optimizer"}


def fit_targets_to_compilation(adapter: KerasAdapter) -> None:
    """Give the targets the form that the loss and the metrics take, or raise if there is none."""
    targets, criterion = adapter.model_state.targets, adapter.net.criterion_
    if criterion is not None:
        targets.adapt(criterion)
    targets.adapt_to_metrics(adapter.compiled_metrics())
    compiling.recompile(adapter.model)  # Keras has fitted both to the output that it first saw.
