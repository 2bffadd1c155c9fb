"""Shards the weights and optimizer state of a model, and gathers them again."""

import gc
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from typing import Any

import keras
import torch
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.experimental import implicit_replication

from ..._compat import keras as keras_compat
from ..._compat.libc import trim_heap
from ..._keras.variables import whole
from ..group import Group
from .plan import Plan

#: For models larger than this many bytes, returning freed memory to the system is worth its time.
LARGE = 2**25

Convert = Callable[[torch.Tensor], torch.Tensor]


class Weight:
    """Holds the value of a Keras variable while it is sharded.

    Attributes
    ----------
    home
        The variable's own tensor, which is empty while the weight is sharded.
    shard
        The `DTensor` that holds this process's part, or None if the weight is not sharded.
    lent
        The tensor that the variable reads as during its layer's call, or else None.
    """

    def __init__(self, variable: keras.Variable, owner: "Shards", placements: list[Any]) -> None:
        self.variable, self.owner, self.placements = variable, owner, placements
        self.home = variable.value
        self.shard: Any = None
        self.lent: torch.Tensor | None = None

    def move_out(self, shard: torch.Tensor | None = None) -> None:
        """Empty the variable and redirect it to a shard, which is cut here if none is given."""
        if shard is None:
            shard = torch.nn.Parameter(self.cut(self.home), self.home.requires_grad)
        self.shard = shard
        self.home.data = self.home.new_empty(0)
        keras_compat.redirect(self.variable, self)
        self.owner.tidy()

    def move_back(self) -> None:
        """Gather the weight into the variable's own tensor, and end the redirection."""
        self.home.data, self.home.requires_grad = whole(self.shard), self.shard.requires_grad
        self.shard = None
        keras_compat.redirect(self.variable, None)
        self.owner.tidy()

    def cut(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this process's part of a tensor that all have. Other shapes are replicated."""
        mesh, fits = self.owner.mesh, tensor.shape == self.variable.shape
        placements = self.placements if fits else [Replicate()] * mesh.ndim
        # A view would keep all of the tensor alive.
        return distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None).clone()

    def read(self) -> torch.Tensor:
        """Return the variable's value: the lent tensor, the whole in a step, or else the shard."""
        if self.owner.is_lost:
            raise RuntimeError(
                "This net's weights were sharded when its fit lost touch with another process, "
                "and are gone. Load a checkpoint, or call fit."
            )
        if self.lent is not None:
            return self.lent
        if self.owner.fetched is None:
            return self.shard
        return self.owner.once(self.variable.path, self, self.gathered)

    def gathered(self) -> torch.Tensor:
        """Return the whole weight. Its gradient is summed over the rows of all processes."""
        return self.local([Replicate()] * len(self.placements))

    def write(self, value: torch.Tensor) -> None:
        """Assign to the variable, and forget any copy that this step has gathered."""
        with torch.no_grad():
            self.shard.copy_(value if isinstance(value, DTensor) else self.cut(value))
            if self.lent is not None:
                self.lent.data.copy_(value)
        if self.owner.fetched is not None:
            self.owner.fetched = {k: v for k, v in self.owner.fetched.items() if k[0] is not self}

    def local(self, placements: list[Any]) -> torch.Tensor:
        """Return the local tensor under other placements. Its gradient is summed over the batch."""
        gradient = list(placements)
        gradient[self.owner.batch_dim] = Partial()
        return self.shard.redistribute(placements=placements).to_local(grad_placements=gradient)


class Shards:
    """A model whose weights and optimizer state are sharded, until `gather` is called.

    Attributes
    ----------
    batch_dim
        The position of the batch axis in the mesh.
    slots
        The variables of a Keras optimizer that belong to single weights, such as momenta.
    fetched
        What the step in progress has already fetched from other processes; None between steps.
    is_lost
        Whether the weights are gone, because the processes lost contact before gathering them.
    """

    def __init__(self, model: keras.Model, plan: Plan, group: Group, device: torch.device) -> None:
        self.model, self.plan, self.group = model, plan, group
        self.mesh = group.mesh(plan.mesh, device.type)
        self.batch_dim = list(plan.mesh).index(plan.batch_axis)
        self.weights = [
            Weight(v, self, [Shard(cuts[a]) if a in cuts else Replicate() for a in plan.mesh])
            for v, cuts in plan.layouts(model)
        ]
        self.slots: list[Weight] = []
        self.fetched: dict[tuple[Any, bool], Any] | None = None
        self.is_lost = False
        self.is_large = sum(weight.home.nbytes for weight in self.weights) > LARGE
        self._undo = ExitStack()

    def spread_slots(self, slots: list[tuple[keras.Variable, keras.Variable]]) -> None:
        """Shard each slot of a Keras optimizer like its variable."""
        by_variable = {id(each.variable): each for each in self.weights}
        for slot, variable in slots:
            like = by_variable[id(variable)] if slot.shape == variable.shape else None
            placements = like.placements if like else [Replicate()] * self.mesh.ndim
            self.slots.append(Weight(slot, self, placements))
            self.slots[-1].move_out()

    def spread_weights(self) -> None:
        """Shard the weights that no unit has sharded."""
        for weight in self.weights:
            if weight.shard is None:
                weight.move_out()
        self.wrap_forward(self.model, self.compute)
        # Optimizers combine plain tensors, such as the learning rate, with sharded ones.
        self._undo.enter_context(implicit_replication())

    def gather(self) -> None:
        """Give every process the whole model, on the CPU. All must call this."""
        self._undo.close()
        self.is_lost = self.group.is_lost
        if self.is_lost:
            return
        for weight in self.weights:
            weight.move_back()
        if self.is_large:
            gc.collect()  # FSDP's state holds the shards, and is in a reference cycle.
        for slot in self.slots:
            slot.move_back()

    def compute(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Call a function in which variables read as whole tensors. All processes must call it."""
        outer, self.fetched = self.fetched, {} if self.fetched is None else self.fetched
        try:
            return function(*args, **kwargs)
        finally:
            if outer is None:
                self.fetched = None

    def tidy(self, *_: object) -> None:
        """Return a large model's freed CPU memory to the system. Also used as a tensor hook."""
        if self.is_large and self.mesh.device_type == "cpu":
            trim_heap()

    def announce(self, name: str) -> None:
        """Check that all processes are about to gather the same weights, which torch does not."""
        self.group.exchange(f"the weights of {name}")

    def once(self, name: str, key: object, fetch: Callable[[], Any]) -> Any:
        """Return `fetch()`, which is computed once for each step, key and grad mode."""
        assert self.fetched is not None
        if (key := (key, torch.is_grad_enabled())) not in self.fetched:
            self.announce(name)
            self.fetched[key] = fetch()
        return self.fetched[key]

    def wrap_forward(self, layer: keras.Layer, around: Callable[..., Any]) -> None:
        """Have a layer's calls go through `around(forward, *args, **kwargs)`, until `gather`."""
        attributes = vars(layer)
        if "forward" in attributes:
            self._undo.callback(attributes.update, forward=attributes["forward"])
        attributes["forward"] = partial(around, layer.forward)
        self._undo.callback(attributes.pop, "forward")

    def wrap_regularizer(self, variable: keras.Variable, penalty: Callable[[], Any]) -> None:
        """Have `penalty` stand for a variable's regularizer, once in each step, until `gather`."""
        self._undo.callback(setattr, variable, "regularizer", variable.regularizer)
        variable.regularizer = lambda _: self.compute(self.once, variable.path, penalty, penalty)


def rebind(optimizer: torch.optim.Optimizer, new: dict[Any, tuple[Any, Convert]]) -> None:
    """Give a torch optimizer another tensor for each parameter, and convert its state to match."""
    for group in optimizer.param_groups:
        group["params"] = [new[param][0] for param in group["params"]]
    for param in list(optimizer.state):
        replacement, convert = new[param]
        state = optimizer.state[replacement] = optimizer.state.pop(param)
        for name, value in state.items():  # Plain scalars, such as step counters, stay as they are.
            if isinstance(value, DTensor) or (isinstance(value, torch.Tensor) and value.ndim > 0):
                state[name] = convert(value)
