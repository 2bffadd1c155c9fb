"""What callbacks have learnt in the course of training, and how it outlasts `on_train_begin`."""

from collections.abc import Callable, Iterable
from contextlib import nullcontext
from functools import partial
from types import SimpleNamespace

from skorch import NeuralNet
from skorch.callbacks import Callback, EpochTimer, LRScheduler, PrintLog
from skorch.history import History

from .._fit.progress import NetState
from .._utils.modules import replaced
from .._utils.types import Params
from .plain import from_plain, plain_items, to_plain

#: Training data that scoring callbacks hold during an epoch, what follows from settings, and what
#: `ResumeCheckpoint` knows of the fit's start.
NOT_STATE = {"y_trues_", "y_preds_", "name_", "scoring_", "_identity_", "_initial_weights_"}

Named = Iterable[tuple[str, Callback]]


def state_of(callback: Callback) -> Params:
    """Return a callback's own `state_dict`, or else its data attributes that end in `_`."""
    if hasattr(callback, "state_dict"):
        return to_plain(callback.state_dict())
    if isinstance(callback, EpochTimer | PrintLog):
        return {}
    if isinstance(callback, LRScheduler):
        scheduler = callback.lr_scheduler_
        return {} if scheduler is None else plain_items(scheduler.state_dict())
    learnt = (name for name in vars(callback) if name.endswith("_") and name not in NOT_STATE)
    return plain_items({name: vars(callback)[name] for name in learnt})


def restore_all(callbacks: Named, states: dict[str, Params]) -> None:
    """Give each callback the state that is stored under its name, if there is one."""
    for callback, state in ((each, from_plain(states[k])) for k, each in callbacks if k in states):
        if hasattr(callback, "load_state_dict"):
            callback.load_state_dict(state)
        elif not isinstance(callback, LRScheduler):
            vars(callback).update(state)
        elif state and callback.lr_scheduler_ is not None:
            callback.lr_scheduler_.load_state_dict(state)


def schedules(callbacks: Named, known: dict[str, Params]) -> dict[str, Params]:
    """Return where each schedule stands. skorch would guess it from the number of epochs."""
    return {k: state_of(c) or known.get(k, {}) for k, c in callbacks if isinstance(c, LRScheduler)}


def forget_schedules(net: NeuralNet, state: NetState, in_fit: bool) -> None:
    """Leave it to skorch to place each schedule, after a change of history or optimizer."""
    state.callback_states = {}
    for _, callback in () if in_fit else getattr(net, "callbacks_", ()):
        if isinstance(callback, LRScheduler):
            callback.lr_scheduler_ = None


def placing_schedules(state: NetState) -> Callable[[str, Callback], Callback]:
    """Return a wrapper for `on_train_begin`, in which skorch makes each scheduler anew."""

    def wrap(name: str, callback: Callback) -> Callback:
        if not isinstance(callback, LRScheduler):
            return callback
        is_resumed = bool(state.callback_states.get(name))
        return SimpleNamespace(on_train_begin=partial(_begin_schedule, callback, is_resumed))

    return wrap


def _begin_schedule(
    callback: LRScheduler, is_resumed: bool, net: NeuralNet, **kwargs: object
) -> None:
    groups = net.optimizer_.param_groups
    before = [{key: group[key] for key in group if key != "params"} for group in groups]
    # skorch places a schedule by the history. On an optimizer that has had none, it must start.
    is_first = not all("initial_lr" in group for group in groups)
    with replaced(net, history_=History()) if is_first and net.history else nullcontext():
        callback.on_train_begin(net, **kwargs)
    if is_resumed:  # A new scheduler moves the rate, but this one is about to get its state back.
        for group, values in zip(groups, before, strict=True):
            for key, value in values.items():
                group[key] = value
