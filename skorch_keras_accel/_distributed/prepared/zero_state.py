"""Carries an optimizer's state between whole weights and DeepSpeed's flat shards of them.

DeepSpeed can gather and scatter its float32 weights at any time, but its optimizer's state only
after a step. The two are laid out alike, so each kind of state travels in the place of the weights.
"""

import copy
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
from torch import Tensor, optim

from ..._compat import deepspeed
from .elementwise import COUNTERS, ELEMENTWISE_OPTIMIZERS


def equals_cpu_adam(optimizer: optim.Optimizer) -> bool:
    """Tell whether DeepSpeed's Adam for the CPU makes the same updates as an optimizer."""
    if type(optimizer) not in (optim.Adam, optim.AdamW):
        return False

    # accelerate chooses the kind of weight decay by the class alone.
    is_adamw = type(optimizer) is optim.AdamW
    for group in optimizer.param_groups:
        if group["amsgrad"] or group["maximize"] or group["decoupled_weight_decay"] != is_adamw:
            return False
    return True


class _ParamGroup(NamedTuple):
    """A parameter group: its trained weights, their prepared copies, and this process's shards."""

    originals: list[Tensor]
    prepared: list[Tensor]
    shards: list[Tensor]


class ZeroState:
    """Links an optimizer with the copy that DeepSpeed runs. All processes must make each call.

    Parameters
    ----------
    engine
        DeepSpeed's engine, which is the prepared module.
    original
        An optimizer whose state belongs to whole weights. Its groups are those of `Regrouped`.
    inner
        The torch optimizer inside DeepSpeed's wrappers, whose state belongs to flat shards.
    copies
        The prepared module's parameter for each of the net's parameters.
    """

    def __init__(
        self, engine: Any, original: optim.Optimizer, inner: Any, copies: dict[Tensor, Tensor]
    ) -> None:
        self.engine = engine
        self.original = original
        self.inner = inner

        self.groups = []
        for index, group in enumerate(original.param_groups):
            originals = list(group["params"])
            prepared = [copies[param] for param in originals]
            shards = deepspeed.master_shards(engine, inner, index)
            self.groups.append(_ParamGroup(originals=originals, prepared=prepared, shards=shards))

    @staticmethod
    def is_possible(engine: Any, original: optim.Optimizer, inner: object) -> bool:
        """Tell whether the state can be carried. DeepSpeed may have replaced the optimizer."""
        if deepspeed.is_cpu_adam(inner):  # It has the state of torch's Adam, under the same keys.
            is_known = equals_cpu_adam(original)
        else:
            is_known = type(original) in ELEMENTWISE_OPTIMIZERS and type(inner) is type(original)
        return is_known and deepspeed.has_shards_in_memory(engine)

    def scatter(self) -> None:
        """Give DeepSpeed's optimizer the state of the original."""
        for group in self.groups:
            states = [self.original.state.get(param, {}) for param in group.originals]
            for key, example in states[0].items():
                if key == "step" and deepspeed.is_cpu_adam(self.inner):
                    values: list[Any] = [int(example) for _ in group.shards]
                elif key in COUNTERS or example is None:
                    values = [copy.deepcopy(example) for _ in group.shards]
                else:
                    values = self._scattered(group, [state[key] for state in states])
                for shard, value in zip(group.shards, values, strict=True):
                    self.inner.state[shard][key] = value

    def gather(self) -> None:
        """Give the original optimizer the state of DeepSpeed's."""
        for group in self.groups:
            states = [self.inner.state.get(shard, {}) for shard in group.shards]
            first_state = states[0] if states else {}
            for key, example in first_state.items():
                if key in COUNTERS or example is None:
                    values = [copy.deepcopy(example) for _ in group.originals]
                else:
                    values = self._gathered(group, [state[key] for state in states])
                for param, value in zip(group.originals, values, strict=True):
                    self.original.state[param][key] = value

        # Loading puts each counter on the device where torch wants it.
        self.original.load_state_dict(self.original.state_dict())

    def _scattered(self, group: _ParamGroup, values: list[Tensor]) -> list[Tensor]:
        """Cut one value for each weight into shards, whose padding gets zeros."""
        with _borrowed(group.shards):
            for shard in group.shards:
                shard.detach().zero_()
            for prepared, value in zip(group.prepared, values, strict=True):
                deepspeed.set_master_weight(self.engine, prepared, value.to(prepared.device))
            return [shard.detach().clone() for shard in group.shards]

    def _gathered(self, group: _ParamGroup, values: list[Tensor]) -> list[Tensor]:
        """Join one value for each shard into whole tensors, on the devices of the originals."""
        with _borrowed(group.shards):
            for shard, value in zip(group.shards, values, strict=True):
                shard.detach().copy_(value)

            gathered = []
            for original, prepared in zip(group.originals, group.prepared, strict=True):
                whole = deepspeed.master_weight(self.engine, prepared)
                gathered.append(whole.to(original, copy=True))
            return gathered


@contextmanager
def _borrowed(shards: list[Tensor]) -> Iterator[None]:
    """Let a block overwrite the shards. Their values wait on the CPU meanwhile."""
    before = [shard.detach().to("cpu", copy=True) for shard in shards]
    try:
        yield
    finally:
        with torch.no_grad():
            for shard, value in zip(shards, before, strict=True):
                shard.copy_(value)
