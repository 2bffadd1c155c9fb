"""What callbacks have learnt in the course of training."""

from typing import Any

from skorch.callbacks import EpochTimer, LRScheduler, PrintLog

from .plain import from_plain, plain_items, to_plain

#: Training data that scoring callbacks hold during an epoch, and what follows from settings.
NOT_STATE = {"y_trues_", "y_preds_", "name_", "scoring_"}


def state_of(callback: Any) -> dict[str, Any]:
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


def restore(callback: Any, state: dict[str, Any]) -> None:
    state = from_plain(state)
    if hasattr(callback, "load_state_dict"):
        callback.load_state_dict(state)
    elif not isinstance(callback, LRScheduler):
        vars(callback).update(state)
    elif state and callback.lr_scheduler_ is not None:
        callback.lr_scheduler_.load_state_dict(state)
