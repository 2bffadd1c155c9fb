"""Carries an optimizer's state between whole weights and the shards that torch's FSDP trains.

`torch.distributed.checkpoint.state_dict` is not used for this. It fills an empty state by making a
step, which would count as the first update of Adam, and it needs a state for every trained weight.
"""

import copy
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Replicate, distribute_tensor
from torch.optim import Optimizer

from ..._utils.types import Params
from ..group import Group
from .elementwise import COUNTERS


class FSDP2State:
    """Links an optimizer with its copy under `fully_shard`. All processes must make each call.

    Parameters
    ----------
    original
        The net's optimizer, whose state belongs to whole weights.
    inner
        The prepared optimizer, which has a `DTensor` in the place of each sharded weight.
    """

    def __init__(self, *, original: Optimizer, inner: Optimizer) -> None:
        self.original = original
        self.inner = inner
        self.pairs = list(zip(_params(original), _params(inner), strict=True))

    def scatter(self) -> None:
        """Give the prepared optimizer the state of the original."""
        for weight, sharded in self.pairs:
            for key, value in self.original.state.get(weight, {}).items():
                self.inner.state[sharded][key] = _distributed_like(sharded, value)
        _place_state(self.inner)

    def gather(self) -> None:
        """Give the original optimizer the state of the prepared one."""
        for weight, sharded in self.pairs:
            for key, value in self.inner.state.get(sharded, {}).items():
                self.original.state[weight][key] = _whole(value)
        _place_state(self.original)


def _distributed_like(weight: Tensor, value: Any) -> Any:
    """Return this process's own copy of its part of a value in a weight's state."""
    if not (isinstance(weight, DTensor) and isinstance(value, Tensor) and value.dim() > 0):
        return copy.deepcopy(value)

    placements = weight.placements
    if value.shape != weight.shape:  # An optimizer may keep one number for each row, for example.
        placements = tuple(Replicate() for _ in placements)
    # Each process has the whole value, so none sends it. The shard may then be a view of it.
    sharded = distribute_tensor(value, weight.device_mesh, placements, src_data_rank=None)
    return sharded.clone()


def _whole(value: Any) -> Any:
    """Return a copy of a value in a weight's state, joined on the CPU if it is sharded."""
    if not isinstance(value, DTensor):
        return copy.deepcopy(value)
    # With `cpu_offload`, the shards are not on the devices that communicate.
    on_mesh: Any = value.to(value.device_mesh.device_type)
    return on_mesh.full_tensor().to("cpu", copy=True)


class _Piece(NamedTuple):
    """This process's range of a flattened weight. `is_repeat` if a lower rank has it too."""

    weight: Tensor
    shard: Tensor
    span: slice
    is_repeat: bool


class FSDP1State:
    """Links an elementwise optimizer with its copy under FSDP1. All processes must make each call.

    With `use_orig_params`, the copy has a piece of each flattened weight, which may be empty. In
    the order of the ranks, these pieces make up the weight: once, or once for each replica.
    """

    def __init__(self, *, original: Optimizer, inner: Optimizer, group: Group) -> None:
        self.original = original
        self.inner = inner
        self.group = group

        weights = _params(original)
        shards = _params(inner)
        own_sizes = [shard.numel() for shard in shards]
        sizes_of_ranks = group.all_gather_object("the sizes of the shards", own_sizes)

        self.pieces = []
        for index, (weight, shard) in enumerate(zip(weights, shards, strict=True)):
            n_before = sum(sizes[index] for sizes in sizes_of_ranks[: group.rank])
            start = n_before % max(weight.numel(), 1)
            span = slice(start, start + shard.numel())
            self.pieces.append(_Piece(weight, shard, span, is_repeat=n_before >= weight.numel()))

    def scatter(self) -> None:
        """Give the prepared optimizer the state of the original."""
        for piece in self.pieces:
            for key, value in self.original.state.get(piece.weight, {}).items():
                if _is_sharded(key, value):
                    own_value = value.flatten()[piece.span].view(piece.shard.shape).clone()
                else:
                    own_value = copy.deepcopy(value)
                self.inner.state[piece.shard][key] = own_value
        _place_state(self.inner)

    def gather(self) -> None:
        """Give the original optimizer the state of the prepared one, one weight at a time."""
        for piece in self.pieces:
            # An empty piece gets no gradient, so its counters have stood still.
            is_needed = piece.span.stop > piece.span.start and not piece.is_repeat
            own_state = self.inner.state.get(piece.shard, {}) if is_needed else {}
            states = self.group.all_gather("the optimizer's state", own_state)
            states = [state for state in states if state]
            if states:
                self.original.state[piece.weight] = _joined(states, piece.weight.shape)
        _place_state(self.original)


def _joined(states: list[Params], shape: torch.Size) -> Params:
    """Return the state of a whole weight, given those of its pieces in order."""
    joined = dict(states[0])
    for key, value in states[0].items():
        if _is_sharded(key, value):
            joined[key] = torch.cat([state[key].flatten() for state in states]).view(shape)
    return joined


def _is_sharded(key: str, value: object) -> bool:
    return key not in COUNTERS and isinstance(value, Tensor)


def _params(optimizer: Optimizer) -> list[Tensor]:
    return [param for group in optimizer.param_groups for param in group["params"]]


def _place_state(optimizer: Optimizer) -> None:
    """Give each value of an optimizer's state the device and the dtype that torch wants for it."""
    optimizer.load_state_dict(optimizer.state_dict())
