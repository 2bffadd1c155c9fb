"""Arranges an optimizer's parameter groups so that DeepSpeed can make one flat tensor of each."""

import copy
from collections import defaultdict
from collections.abc import Hashable
from typing import Any

from torch import Tensor
from torch.optim import Adagrad, Optimizer

from ..._utils.types import Params, Tensors
from .elementwise import COUNTERS, ELEMENTWISE_OPTIMIZERS

#: The entries of a parameter group that list its weights. All others are settings, such as `lr`.
MEMBER_KEYS = ("params", "param_names")


class Regrouped:
    """An optimizer for the same weights as another, in parameter groups that suit DeepSpeed.

    DeepSpeed counts updates for a whole group, and cannot take a group without trained weights. So
    frozen weights are left out, and a group is split if some of its weights have had fewer updates,
    as after they were unfrozen.

    Attributes
    ----------
    original
        The net's optimizer, whose groups stay as they are.
    optimizer
        The optimizer with the new groups. It starts with the state of the original.
    """

    def __init__(self, original: Optimizer) -> None:
        self.original = original
        self.optimizer = copy.copy(original)
        self.optimizer.param_groups = []
        self.optimizer.state = defaultdict(dict)
        #: For each new group, the index of the original group that it is a part of.
        self._sources: list[int] = []

        for index, group in enumerate(original.param_groups):
            for params in _split_by_updates(original, group):
                self.optimizer.param_groups.append({"params": params, **_settings(group)})
                self._sources.append(index)
        if not self._sources:
            raise ValueError(
                "All weights of the optimizer are frozen, so DeepSpeed has nothing to train. "
                "Unfreeze some before the fit."
            )
        self._copy_state(source=original, target=self.optimizer)

    def restore_groups(self, engine: Any, inner: Optimizer) -> None:
        """Give the optimizer inside DeepSpeed's engine the groups again, if ZeRO has merged them.

        ZeRO replaces an Adagrad by a new one, which has one group with the default settings.
        """
        stage = engine.zero_optimization_stage()
        if stage == 0 or not isinstance(inner, Adagrad):
            return
        groups = self.optimizer.param_groups

        if stage == 3:  # This stage puts a shard into its group only for the length of an update.
            inner.param_groups = [{"params": [], **_settings(group)} for group in groups]
        elif len(groups) == 1:
            inner.param_groups[0].update(_settings(groups[0]))
        else:
            raise ValueError(
                f"ZeRO stage {stage} runs Adagrad only if all trained weights are in one parameter "
                "group and, with lr_decay, have had equally many updates. Use stage 3 or another "
                "optimizer. Or keep to one group, and call net.initialize_optimizer() after you "
                "unfreeze weights."
            )

    def follow_settings(self) -> None:
        """Give each new group the present settings of its original group."""
        for group, index in zip(self.optimizer.param_groups, self._sources, strict=True):
            group.update(_settings(self.original.param_groups[index]))

    def write_back(self) -> None:
        """Give the original the state of the trained weights. Frozen weights keep theirs."""
        self._copy_state(source=self.optimizer, target=self.original)

    def _copy_state(self, *, source: Optimizer, target: Optimizer) -> None:
        for group in self.optimizer.param_groups:
            for param in group["params"]:
                if param in source.state:
                    target.state[param] = source.state[param]
                else:
                    target.state.pop(param, None)


def _settings(group: Params) -> Params:
    return {key: value for key, value in group.items() if key not in MEMBER_KEYS}


def _split_by_updates(optimizer: Optimizer, group: Params) -> list[Tensors]:
    """Split a group's trained weights into lists whose members can share their counters."""
    parts: dict[Hashable, Tensors] = {}
    for param in group["params"]:
        if param.requires_grad:
            parts.setdefault(_progress(optimizer, group, param), []).append(param)
    return list(parts.values())


def _progress(optimizer: Optimizer, group: Params, param: Tensor) -> Hashable:
    """Return a value that is equal for weights with the same kinds of state and equal counters."""
    if type(optimizer) not in ELEMENTWISE_OPTIMIZERS:  # ZeRO starts any other state anew.
        return None
    state = optimizer.state.get(param, {})
    if type(optimizer) is Adagrad and not group["lr_decay"]:  # Only the decay reads its counter.
        return frozenset(state)
    counters = [float(state[key]) for key in sorted(COUNTERS) if key in state]
    return frozenset(state), tuple(counters)
