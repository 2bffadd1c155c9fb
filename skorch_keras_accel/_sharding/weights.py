"""The shards of a model and its optimizer, from cutting them up to putting them together."""

import gc
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

from .._compat import keras as keras_compat
from .._compat.libc import trim_heap
from .._keras.variables import whole
from .._parallel.group import Group
from . import units
from .plan import Plan

#: Bytes of weights from which freeing memory is worth its time.
LARGE = 2**25

Convert = Callable[[torch.Tensor], torch.Tensor]


class Weight:
    """Holds the value of a Keras variable while it is sharded."""

    def __init__(self, variable: Any, owner: "Shards", placements: list[Any]) -> None:
        self.variable, self.owner, self.placements = variable, owner, placements
        #: The variable's own tensor, which stands empty meanwhile.
        self.home = variable.value
        self.shard: Any = None
        #: What its layer computes with, during that layer's call.
        self.lent: Any = None

    def move_out(self, shard: Any = None) -> None:
        if shard is None:
            shard = torch.nn.Parameter(self.cut(self.home), self.home.requires_grad)
        self.shard = shard
        self.home.data = self.home.new_empty(0)
        keras_compat.redirect(self.variable, self)
        self.owner.tidy()

    def move_back(self) -> None:
        self.home.data, self.home.requires_grad = whole(self.shard), self.shard.requires_grad
        self.shard = None
        keras_compat.redirect(self.variable, None)
        self.owner.tidy()

    def cut(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this process's part of a tensor that all have, cut like the weight if it can."""
        mesh, fits = self.owner.mesh, tensor.shape == self.variable.shape
        placements = self.placements if fits else [Replicate()] * mesh.ndim
        # A view would keep all of the tensor alive.
        return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None).clone()

    def read(self) -> torch.Tensor:
        if self.owner.is_lost:
            raise RuntimeError(
                "This net's weights were sharded when its fit lost touch with another process, "
                "and are gone. Load a checkpoint, or call fit."
            )
        if self.lent is not None:
            return self.lent
        if self.owner.known is None:
            return self.shard
        return self.owner.once(self.variable.path, self, self.gathered)

    def write(self, value: Any) -> None:
        with torch.no_grad():
            self.shard.copy_(value if isinstance(value, DTensor) else self.cut(value))
            if self.lent is not None:
                self.lent.data.copy_(value)
        if self.owner.known is not None:
            self.owner.known = {k: v for k, v in self.owner.known.items() if k[0] is not self}

    def gathered(self) -> torch.Tensor:
        """Return the whole weight. Its gradient is summed over the rows of all processes."""
        return self.local([Replicate()] * len(self.placements))

    def local(self, placements: list[Any]) -> torch.Tensor:
        gradient = list(placements)
        gradient[self.owner.batch_dim] = Partial()
        return self.shard.redistribute(placements=placements).to_local(grad_placements=gradient)


class Shards:
    """A model whose weights and optimizer state are sharded, until `gather` is called."""

    def __init__(self, model: Any, plan: Plan, group: Group, device: torch.device) -> None:
        self.model, self.plan, self.group = model, plan, group
        self.mesh = group.mesh(plan.mesh, device.type)
        self.batch_dim = list(plan.mesh).index(plan.batch_axis)
        self.weights = [
            Weight(v, self, [Shard(cuts[a]) if a in cuts else Replicate() for a in plan.mesh])
            for v, cuts in plan.layouts(model)
        ]
        self.slots: list[Weight] = []
        #: What the step in progress has already fetched from the others; None between steps.
        self.known: dict[tuple[Any, bool], Any] | None = None
        self.is_lost = False
        self.is_large = sum(weight.home.nbytes for weight in self.weights) > LARGE
        self._undo = ExitStack()

    def spread(self, slots: list[tuple[Any, Any]]) -> None:
        """Shard the weights, and each slot of a Keras optimizer like its variable."""
        by_variable = {id(each.variable): each for each in self.weights}
        for slot, variable in slots:
            like = by_variable[id(variable)] if slot.shape == variable.shape else None
            placements = like.placements if like else [Replicate()] * self.mesh.ndim
            self.slots.append(Weight(slot, self, placements))
            self.slots[-1].move_out()
        kind = units.products if self.plan.reshards is None else units.fully_sharded
        for layer, unit in kind(self):
            self._undo.enter_context(_calling(layer, unit.call))
            for weight in unit.weights:
                self._regularize_in(unit, weight.variable)
        for weight in self.weights:
            if weight.shard is None:
                weight.move_out()
        self._undo.enter_context(_calling(self.model, self.compute))
        self._undo.enter_context(implicit_replication())  # For an optimizer's own numbers.

    def gather(self) -> None:
        """Give every process the whole model, on the CPU. All must call this."""
        self._undo.close()
        self.is_lost = self.group.is_lost
        if self.is_lost:
            return
        for weight in self.weights:
            weight.move_back()
        if self.is_large:
            gc.collect()  # FSDP's state, which holds the shards, refers to itself.
        for slot in self.slots:
            slot.move_back()

    def compute(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Call a function for which variables read as whole tensors, as all processes must."""
        outer, self.known = self.known, {} if self.known is None else self.known
        try:
            return function(*args, **kwargs)
        finally:
            if outer is None:
                self.known = None

    def tidy(self, *_: Any) -> None:
        if self.is_large and self.mesh.device_type == "cpu":
            trim_heap()

    def announce(self, name: str) -> None:
        """Make sure that all are about to send the same thing: torch would mix up any two."""
        self.group.exchange(f"the weights of {name}")

    def once(self, name: str, key: Any, fetch: Callable[[], Any]) -> Any:
        assert self.known is not None
        if (key := (key, torch.is_grad_enabled())) not in self.known:
            self.announce(name)
            self.known[key] = fetch()
        return self.known[key]

    def _regularize_in(self, unit: units.Unit, variable: Any) -> None:
        if (regularizer := variable.regularizer) is None:
            return
        inside = partial(unit.penalty, partial(regularizer, variable))
        variable.regularizer = lambda _: self.compute(self.once, variable.path, inside, inside)
        self._undo.callback(setattr, variable, "regularizer", regularizer)


def rebind(optimizer: torch.optim.Optimizer, new: dict[Any, tuple[Any, Convert]]) -> None:
    """Give a torch optimizer another tensor for each parameter, and convert its state to match."""
    for group in optimizer.param_groups:
        group["params"] = [new[param][0] for param in group["params"]]
    for param in list(optimizer.state):
        replacement, convert = new[param]
        state = optimizer.state[replacement] = optimizer.state.pop(param)
        for name in state:
            state[name] = convert(state[name]) if _is_laid_out(state[name]) else state[name]


def _is_laid_out(value: Any) -> bool:
    return isinstance(value, DTensor) or (isinstance(value, torch.Tensor) and value.ndim > 0)


@contextmanager
def _calling(layer: Any, around: Callable[..., Any]) -> Iterator[None]:
    """Have a layer's calls go through `around(forward, *args, **kwargs)`."""
    before = dict(vars(layer))
    vars(layer)["forward"] = partial(around, layer.forward)
    try:
        yield
    finally:
        del vars(layer)["forward"]
        vars(layer).update({key: before[key] for key in before.keys() & {"forward"}})
