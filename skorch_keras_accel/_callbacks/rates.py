"""A new learning rate for a fitted net that has a schedule."""

from typing import Any

from skorch import NeuralNet
from skorch.callbacks import Callback, LRScheduler, WarmRestartLR, lr_scheduler
from torch.optim.lr_scheduler import CosineAnnealingWarmRestarts, CyclicLR, LambdaLR, OneCycleLR

from .._fit.progress import NetState

Named = list[tuple[str, Callback]]
#: These have rates of their own, whatever the optimizer's is.
IGNORE_THE_RATE = CyclicLR | OneCycleLR | WarmRestartLR
#: These compute each rate from a base rate. The others multiply the current one.
SCALE_A_BASE_RATE = LambdaLR | CosineAnnealingWarmRestarts


def set_rate(rate: float, net: NeuralNet, state: NetState, callbacks: Named) -> None:
    """Set the learning rate, so that a schedule among the callbacks goes on from it."""
    schedules = {name: each for name, each in callbacks if isinstance(each, LRScheduler)}
    policies = [_policy_of(callback) for callback in schedules.values()]
    for policy in policies:
        if issubclass(policy, IGNORE_THE_RATE):
            raise ValueError(
                f"lr would have no effect, since LRScheduler's {policy.__name__} sets the rate by "
                "its own parameters. Change those, or remove the callback."
            )

    has_base_rate = any(issubclass(policy, SCALE_A_BASE_RATE) for policy in policies)
    groups = net.optimizer_.param_groups
    for group in groups:
        old_base_rate = group.get("initial_lr")
        factor = group["lr"] / old_base_rate if has_base_rate and old_base_rate else 1
        group["lr"] = rate * factor
        if old_base_rate is not None:
            group["initial_lr"] = rate

    rates = {"base_lrs": [rate] * len(groups), "_last_lr": [group["lr"] for group in groups]}
    states = dict(state.callback_states)
    for name, callback in schedules.items():
        scheduler = callback.lr_scheduler_
        if scheduler is not None:
            scheduler.load_state_dict(_with_rates(scheduler.state_dict(), rates))
        if name in states:
            states[name] = _with_rates(states[name], rates)
    state.callback_states = states


def _policy_of(callback: LRScheduler) -> type:
    policy = callback.policy
    found = getattr(lr_scheduler, policy, None) if isinstance(policy, str) else policy
    return found if isinstance(found, type) else object


def _with_rates(value: Any, rates: dict[str, list[float]]) -> Any:
    """Return a scheduler's state with other rates, also for the schedulers inside it."""
    if isinstance(value, list):
        return [_with_rates(item, rates) for item in value]
    if type(value) is not dict:
        return value
    return {
        key: list(rates[key]) if key in rates else _with_rates(item, rates)
        for key, item in value.items()
    }
