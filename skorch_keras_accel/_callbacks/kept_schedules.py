"""Lets a learning rate schedule go on when `set_params` has the callbacks made anew.

skorch would place the schedule by the number of epochs, and `StepLR` would repeat its last step.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from skorch import NeuralNet
from skorch.callbacks import LRScheduler
from torch.optim.lr_scheduler import CosineAnnealingLR, CyclicLR, MultiStepLR, OneCycleLR, StepLR

from .._compat.torch import LAST_RATES
from .._fit.model import FittedModel
from .._storage.plain import from_plain
from .._utils.types import Params
from . import states
from .traits import NamedCallbacks

#: The entries of a scheduler's state that say where it stands, and that no setting determines.
PLACE = ("last_epoch", "T_cur", LAST_RATES)
#: These schedulers give their rates to the optimizer only when they start from their beginning.
SET_RATES_AT_START = (CyclicLR, OneCycleLR)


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
    schedules = {name: item for name, item in net.callbacks_ if isinstance(item, LRScheduler)}
    for name, callback in schedules.items():
        # A net's only schedule is the same one under another name.
        is_only_one = len(schedules) == len(earlier_states) == 1
        earlier_name = next(iter(earlier_states)) if is_only_one else name
        if earlier_name not in earlier_settings:
            continue

        earlier = earlier_settings[earlier_name]
        now = states.schedule_settings(callback)
        if _is_equal(earlier, now):
            kept[name] = earlier_states[earlier_name]
        elif now["policy"] in SET_RATES_AT_START:
            _start_from_beginning(net)
        else:
            kept[name] = _place_to_keep(earlier_states[earlier_name], earlier, now)
    model.callback_states = kept


def extend_finished_cosines(callbacks: NamedCallbacks) -> None:
    """Give a cosine schedule that has reached `eta_min` the rate that its `T_max` now asks for.

    torch multiplies the distance from `eta_min`, so a longer schedule would stay there.
    """
    for _, callback in callbacks:
        scheduler = callback.lr_scheduler_ if isinstance(callback, LRScheduler) else None
        if type(scheduler) is not CosineAnnealingLR or scheduler.last_epoch == 0:
            continue

        groups = scheduler.optimizer.param_groups
        factor = (1 + math.cos(math.pi * scheduler.last_epoch / scheduler.T_max)) / 2
        for group, base_rate in zip(groups, scheduler.base_lrs, strict=True):
            if group["lr"] == scheduler.eta_min:
                group["lr"] = scheduler.eta_min + factor * (base_rate - scheduler.eta_min)
                setattr(scheduler, LAST_RATES, [group["lr"] for group in groups])


def _start_from_beginning(net: NeuralNet) -> None:
    """Remove the mark that a schedule leaves on the optimizer. See `states.begin_schedule`."""
    for group in net.optimizer_.param_groups:
        group.pop("initial_lr", None)


def _place_to_keep(state: Params, earlier: Params, now: Params) -> Params:
    """Return where a changed schedule stands, or nothing if the number of epochs tells that."""
    if any(earlier[name] != now[name] for name in ("policy", "step_every")):
        return {}
    if now["step_every"] == "batch" or _has_just_lowered_rate(from_plain(state), earlier):
        return {name: state[name] for name in PLACE if name in state}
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
