"""A new learning rate for a fitted net that has a schedule."""

from typing import Any

from skorch import NeuralNet
from skorch.callbacks import LRScheduler
from torch.optim import lr_scheduler
from torch.optim.lr_scheduler import CyclicLR, OneCycleLR

from .progress import NetState


def set_rate(rate: float, net: NeuralNet, state: NetState) -> None:
    """Set the learning rate, so that a schedule goes on from it and does not undo it.

    Most of torch's schedulers multiply the current rate. The others compute it from a base rate.
    """
    callbacks = {name: each for name, each in net.callbacks_ if isinstance(each, LRScheduler)}
    for callback in callbacks.values():
        if issubclass(_policy_of(callback), CyclicLR | OneCycleLR):
            raise ValueError(
                f"lr would have no effect, since LRScheduler's {_policy_of(callback).__name__} "
                "sets the rate by its own parameters. Change those, or remove the callback."
            )

    groups = net.optimizer_.param_groups
    for group in groups:
        group["lr"] = rate
        if callbacks and "initial_lr" in group:
            group["initial_lr"] = rate
    base_rates = [rate] * len(groups)
    states = dict(state.callback_states)
    for name, callback in callbacks.items():
        if callback.lr_scheduler_ is not None:
            scheduler_state = _with_base_rates(callback.lr_scheduler_.state_dict(), base_rates)
            callback.lr_scheduler_.load_state_dict(scheduler_state)
        if name in states:
            states[name] = _with_base_rates(states[name], base_rates)
    state.callback_states = states


def _policy_of(callback: LRScheduler) -> type:
    policy = callback.policy
    found = getattr(lr_scheduler, policy, None) if isinstance(policy, str) else policy
    return found if isinstance(found, type) else object


def _with_base_rates(value: Any, rates: list[float]) -> Any:
    """Return a scheduler's state with other base rates, also for the schedulers inside it."""
    if isinstance(value, list):
        return [_with_base_rates(item, rates) for item in value]
    if type(value) is not dict:
        return value
    return {
        key: list(rates) if key == "base_lrs" else _with_base_rates(item, rates)
        for key, item in value.items()
    }
