"""A new learning rate for a fitted net that has a schedule."""

from collections.abc import Container
from typing import Any

from skorch.callbacks import LRScheduler, WarmRestartLR, lr_scheduler
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, CyclicLR, LambdaLR, OneCycleLR

from .._compat.torch import LAST_RATES
from .._fit.model import FittedModel
from .traits import NamedCallbacks

#: These schedulers have rates of their own, whatever the optimizer's rate is.
IGNORE_THE_RATE = CyclicLR | OneCycleLR | WarmRestartLR
#: These schedulers compute each rate from a base rate. Other schedulers multiply the current rate.
SCALE_A_BASE_RATE = LambdaLR | CosineAnnealingWarmRestarts


def set_rate(
    rate: float, model: FittedModel, callbacks: NamedCallbacks, *, kept: Container[int] = ()
) -> None:
    """Set the learning rate, so that a schedule among the callbacks goes on from it.

    The parameter groups at the `kept` positions keep their rates.
    """
    schedules = {
        name: callback for name, callback in callbacks if isinstance(callback, LRScheduler)
    }
    policies = [_policy_of(callback) for callback in schedules.values()]
    for policy in policies:
        if issubclass(policy, IGNORE_THE_RATE):
            raise ValueError(
                f"lr would have no effect, since LRScheduler's {policy.__name__} sets the rate by "
                "its own parameters. Change those, or remove the callback."
            )

    has_base_rate = any(issubclass(policy, SCALE_A_BASE_RATE) for policy in policies)
    groups = model.optimizer.param_groups
    for position, group in enumerate(groups):
        if position not in kept:
            _set_group_rate(group, rate, has_base_rate=has_base_rate)

    # A scheduler has copies of the rates, and so has the state that waits for the next fit.
    rates = {
        "base_lrs": [group.get("initial_lr", group["lr"]) for group in groups],
        LAST_RATES: [group["lr"] for group in groups],
    }
    states = dict(model.callback_states)
    for name, callback in schedules.items():
        scheduler = callback.lr_scheduler_
        if scheduler is not None:
            scheduler.load_state_dict(_with_rates(scheduler.state_dict(), rates))
        if name in states:
            states[name] = _with_rates(states[name], rates)
    model.callback_states = states


def _set_group_rate(group: dict[str, Any], rate: float, *, has_base_rate: bool) -> None:
    """Set the rate of a parameter group, or its base rate if the schedule scales one."""
    old_base_rate = group.get("initial_lr")
    schedule_factor = group["lr"] / old_base_rate if has_base_rate and old_base_rate else 1
    group["lr"] = rate * schedule_factor
    if old_base_rate is not None:
        group["initial_lr"] = rate


def _policy_of(callback: LRScheduler) -> type:
    """Return the class of a callback's scheduler, or `object` if the policy names no class."""
    policy = callback.policy
    if isinstance(policy, str):
        policy = getattr(lr_scheduler, policy, None)
    return policy if isinstance(policy, type) else object


def _with_rates(state: Any, rates: dict[str, list[float]]) -> Any:
    """Return a scheduler's state with other rates, also for the schedulers inside it."""
    if isinstance(state, list):
        return [_with_rates(item, rates) for item in state]
    if type(state) is not dict:
        return state
    return {
        key: list(rates[key]) if key in rates else _with_rates(item, rates)
        for key, item in state.items()
    }
