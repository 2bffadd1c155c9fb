"""Makes the strategy that the plan of a fit names."""

from collections.abc import Callable

from accelerate import Accelerator

from .._fit.accelerator_settings import ddp_settings
from .._fit.methods import LoopMethods
from .._fit.plan import FitPlan
from .._fit.progress import Progress
from .._utils.types import Params
from .base import Strategy
from .data_parallel import DataParallel
from .group import Group
from .prepared.strategy import Prepared
from .replica import Replica, StandIn


def make_strategy(
    plan: FitPlan,
    replica: Replica,
    progress: Progress,
    methods: LoopMethods,
    *,
    group: Group | None,
    accelerator: Accelerator | None,
    stand_in: StandIn,
    on_weights_replaced: Callable[..., None],
) -> Strategy:
    """Return the strategy for a fit on a group of processes, or on this one alone."""
    if plan.strategy == "single":
        return Strategy(model=replica.model, as_batch=methods.as_batch)

    common: Params = {
        "model": replica.model,
        "as_batch": methods.as_batch,
        "group": group or Group(writes=True, is_alone=True),
        "replica": replica,
        "plan": plan,
        "progress": progress,
        "overrides_step_single": methods.overrides_step_single,
        "ddp_settings": ddp_settings(accelerator),
    }
    if plan.strategy == "prepared":
        return Prepared(**common, given_accelerator=accelerator, stand_in=stand_in)
    if plan.strategy == "sharded":
        from .sharded.strategy import Sharded  # It imports Keras, which the mixin must not.

        return Sharded(
            **common, zero_grad=methods.zero_grad, on_weights_replaced=on_weights_replaced
        )
    return DataParallel(**common)
