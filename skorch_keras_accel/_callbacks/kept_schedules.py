"""Lets a learning rate schedule go on when `set_params` has the callbacks made anew.

skorch would place the schedule by the number of epochs, and `StepLR` would repeat its last step.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skorch import NeuralNet
from skorch.callbacks import LRScheduler
from torch.optim.lr_scheduler import MultiStepLR, StepLR

from .._compat.torch import LAST_RATES
from .._fit.model import FittedModel
from .._storage.plain import from_plain
from .._utils.types import Params
from . import states


@contextmanager
def keeping_schedules(net: NeuralNet, model: FittedModel) -> Iterator[None]:
    """Keep the place of each schedule over a block that initializes the callbacks."""
    callbacks = getattr(net, "callbacks_", [])
    earlier_states = states.schedules(callbacks, model.callback_states)
    # The user may have edited a callback since its scheduler was made.
    earlier_settings = {
        name: getattr(callback, "settings_", None) or states.schedule_settings(callback)
        for name, callback in callbacks
        if earlier_states.get(name)
    }
    yield

    kept = {}
    for name, callback in net.callbacks_:
        if name in earlier_settings and isinstance(callback, LRScheduler):
            now = states.schedule_settings(callback)
            kept[name] = _state_to_keep(earlier_states[name], earlier_settings[name], now)
    model.callback_states = kept


def _state_to_keep(state: Params, earlier: Params, now: Params) -> Params:
    if _is_equal(earlier, now):
        return state

    is_same_kind = all(earlier[name] == now[name] for name in ("policy", "step_every"))
    if is_same_kind and _has_just_lowered_rate(from_plain(state), earlier):
        return {name: state[name] for name in ("last_epoch", LAST_RATES)}
    return {}


def _has_just_lowered_rate(state: Any, settings: Params) -> bool:
    """Tell whether the last step was a decay, which a new scheduler would apply once more."""
    if settings["policy"] is StepLR:
        return bool(state["last_epoch"] % settings["step_size"] == 0)
    return settings["policy"] is MultiStepLR and state["last_epoch"] in settings["milestones"]


def _is_equal(first: Params, second: Params) -> bool:
    try:
        return first == second
    except (ValueError, RuntimeError):  # An array or a tensor has no single truth value.
        return False
