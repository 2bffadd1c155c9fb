"""The one place that chooses a strategy."""

from typing import Any

from .._fit.settings import Settings
from .._fit.setup import FitSetup
from .base import Strategy
from .data_parallel import DataParallel
from .group import Group
from .prepared import Prepared


def select_strategy(setup: FitSetup[Any], group: Group | None) -> Strategy:
    """Return the strategy for a fit on a group of processes, or on this one alone."""
    if mode := Settings(setup.adapter).prepared_mode():
        return Prepared(setup, group or Group(writes=True, is_alone=True), mode)
    if setup.adapter.can_shard:
        from .sharded.strategy import Sharded, choose_plan  # It imports Keras.

        plan = choose_plan(setup.adapter, 1 if group is None else group.size)
        if plan is not None and group is not None:
            return Sharded(setup, group, plan)
    return Strategy(setup) if group is None else DataParallel(setup, group)
