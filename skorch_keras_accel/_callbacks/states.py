"""What callbacks have learnt in the course of training, and how it outlasts `on_train_begin`."""

import copy
from contextlib import nullcontext

from skorch import NeuralNet
from skorch.callbacks import Callback, EpochTimer, LRScheduler, PrintLog
from skorch.history import History

from .._storage.plain import from_plain, plain_items, to_plain
from .._utils.modules import replaced
from .._utils.types import Params
from .traits import NamedCallbacks

#: Training data that scoring callbacks hold during an epoch, what follows from settings, and what
#: `ResumeCheckpoint` knows of the fit's start.
NOT_STATE = {"y_trues_", "y_preds_", "name_", "scoring_", "_identity_", "_initial_weights_"}


def state_of(callback: Callback) -> Params:
    """Return a callback's own `state_dict`, or else its data attributes that end in `_`."""
    if hasattr(callback, "state_dict"):
        return to_plain(callback.state_dict())
    if isinstance(callback, EpochTimer | PrintLog):
        return {}
    if isinstance(callback, LRScheduler):
        scheduler = callback.lr_scheduler_
        return {} if scheduler is None else plain_items(scheduler.state_dict())
    learnt = {
        name: value
        for name, value in vars(callback).items()
        if name.endswith("_") and name not in NOT_STATE
    }
    return plain_items(learnt)


def states_of(callbacks: NamedCallbacks, waiting: dict[str, Params]) -> dict[str, Params]:
    """Return each callback's state by its name, or else the one that is `waiting` for it."""
    return {name: state_of(callback) or waiting.get(name, {}) for name, callback in callbacks}


def restore_all(callbacks: NamedCallbacks, states: dict[str, Params]) -> None:
    """Give each callback the state that is stored under its name, if there is one."""
    for name, callback in callbacks:
        if name not in states:
            continue
        state = from_plain(states[name])
        if hasattr(callback, "load_state_dict"):
            callback.load_state_dict(state)
        elif not isinstance(callback, LRScheduler):
            vars(callback).update(state)
        elif state and callback.lr_scheduler_ is not None:
            # The state of a changed schedule has only its place.
            scheduler = callback.lr_scheduler_
            scheduler.load_state_dict(scheduler.state_dict() | state)


def schedules(callbacks: NamedCallbacks, waiting: dict[str, Params]) -> dict[str, Params]:
    """Return where each schedule stands. skorch would guess it from the number of epochs."""
    schedulers = [named for named in callbacks if isinstance(named[1], LRScheduler)]
    return states_of(schedulers, waiting)


def schedule_settings(callback: LRScheduler) -> Params:
    """Return all that decides which rates a schedule gives."""
    options = {
        name: copy.copy(value) if isinstance(value, list) else value
        for name, value in callback.kwargs.items()
    }
    return options | {
        "policy": getattr(callback, "policy_", None),
        "monitor": callback.monitor,
        "step_every": callback.step_every,
    }


def drop_schedulers(callbacks: NamedCallbacks) -> None:
    """Have skorch make each scheduler anew."""
    for _, callback in callbacks:
        if isinstance(callback, LRScheduler):
            callback.lr_scheduler_ = None


def begin_schedule(callback: LRScheduler, net: NeuralNet, kwargs: Params, is_resumed: bool) -> None:
    """Call a schedule's `on_train_begin`, in which skorch makes its scheduler anew."""
    groups = net.optimizer_.param_groups
    settings_before = [{key: group[key] for key in group if key != "params"} for group in groups]

    # skorch places a schedule by the history. On an optimizer that has had none, it must start.
    is_first_schedule = not all("initial_lr" in group for group in groups)
    hides_history = is_first_schedule and net.history
    with replaced(net, history_=History()) if hides_history else nullcontext():
        callback.on_train_begin(net, **kwargs)
    callback.settings_ = schedule_settings(callback)

    if is_resumed:  # A new scheduler moves the rate, but this one is about to get its state back.
        for group, settings in zip(groups, settings_before, strict=True):
            for key, value in settings.items():
                group[key] = value
