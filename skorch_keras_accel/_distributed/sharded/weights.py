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
from ..._utils import disk
from ..._utils.modules import replaced
from ..._utils.tensors import local_part
from ..group import Group
from .files import SharedFiles
from .plan import ShardingPlan, SplitDims

#: Turns a whole tensor into a shard, or a shard into a whole tensor.
Convert = Callable[[torch.Tensor], torch.Tensor]


class ShardedWeight:
    """Holds the value of a Keras variable while it is sharded.

    Between `move_out` and `move_back`, the variable gets its value from `read` and passes
    assignments to `write`.

    Attributes
    ----------
    placements
        How each axis of the mesh splits or replicates the weight.
    home
        The variable's own tensor, which is empty while the weight is sharded.
    shard
        The `DTensor` that holds this process's part, or None if the weight is not sharded.
    lent
        The tensor that the variable reads as during its layer's call, or else None.
    frozen_on_disk
        The value that a frozen weight had on disk, whose file need not be written again.
    """

    def __init__(self, variable: keras.Variable, shards: "Shards", placements: list[Any]) -> None:
        self.variable = variable
        self.shards = shards
        self.placements = placements
        self.home = variable.value
        self.shard: Any = None
        self.lent: torch.Tensor | None = None
        is_frozen_on_disk = disk.is_on_disk(self.home) and not self.home.requires_grad
        self.frozen_on_disk = self.home.data if is_frozen_on_disk else None

    def move_out(self, shard: torch.Tensor | None = None) -> None:
        """Empty the variable and redirect it to a shard, which is cut here if none is given."""
        if shard is None:
            shard = torch.nn.Parameter(self.cut(self.home), requires_grad=self.home.requires_grad)
        self.shard = shard
        self.home.data = self.home.new_empty(0)
        keras_compat.redirect(self.variable, self)
        if disk.is_large(shard):
            self.shards.trim_memory()

    def move_back(self, *, keeps_file: bool = False) -> None:
        """Give the variable's own tensor its whole value again, and end the redirection."""
        self.home.data = self.frozen_on_disk if keeps_file else self.shards.whole(self.shard)
        self.frozen_on_disk = None
        self.home.requires_grad = self.shard.requires_grad
        self.shard = None
        keras_compat.redirect(self.variable, None)
        if disk.is_large(self.home):
            self.shards.trim_memory()

    def equals_file(self) -> bool:
        """Tell whether the weight was frozen on disk, and its shard here is still the same."""
        if self.frozen_on_disk is None:
            return False
        return torch.equal(local_part(self.cut(self.frozen_on_disk)), local_part(self.shard))

    def cut(self, tensor: torch.Tensor) -> torch.Tensor:
        """Return this process's part of a tensor that is the same in all processes.

        A tensor of the variable's shape is split like the weight, and any other is replicated.
        """
        mesh = self.shards.mesh
        if tensor.shape == self.variable.shape:
            placements = self.placements
        else:
            placements = [Replicate()] * mesh.ndim
        part = distribute_tensor(tensor.detach(), mesh, placements, src_data_rank=None)
        return part.clone()  # A view would keep all of the tensor alive.

    def read(self) -> torch.Tensor:
        """Return the variable's value: the lent tensor, the whole in a step, or else the shard."""
        if self.shards.is_lost:
            raise RuntimeError(
                "This net's weights were sharded when its fit lost touch with another process, "
                "and are gone. Load a checkpoint, or call fit."
            )
        if self.lent is not None:
            return self.lent
        if self.shards.is_in_step:
            return self.shards.fetch_once(self.variable.path, key=self, fetch=self.gathered)
        return self.shard

    def write(self, value: torch.Tensor) -> None:
        """Assign to the variable, and forget any copy that this step has gathered."""
        with torch.no_grad():
            self.shard.copy_(value if isinstance(value, DTensor) else self.cut(value))
            if self.lent is not None:
                self.lent.data.copy_(value)
        self.shards.forget_fetched(key=self)

    def gathered(self) -> torch.Tensor:
        """Return the whole weight. Its gradient is summed over the rows of all processes."""
        return self.local([Replicate()] * len(self.placements))

    def local(self, placements: list[Any]) -> torch.Tensor:
        """Return the local tensor under other placements. Its gradient is summed over the batch."""
        grad_placements = list(placements)
        grad_placements[self.shards.batch_dim] = Partial()
        redistributed = self.shard.redistribute(placements=placements)
        return redistributed.to_local(grad_placements=grad_placements)


class Shards:
    """A model whose weights and optimizer state are sharded, until `gather` is called.

    Attributes
    ----------
    batch_dim
        The position of the batch axis in the mesh.
    weights
        The model's variables that may train.
    slots
        The variables of a Keras optimizer that belong to single weights, such as momenta.
    files
        Where the weights of a large model go when they are whole. None for a small model.
    is_in_step
        Whether a call of `compute` is in progress.
    is_lost
        Whether the weights are gone, because the processes lost contact before gathering them.
    """

    def __init__(
        self,
        model: keras.Model,
        plan: ShardingPlan,
        group: Group,
        device: torch.device,
        files: SharedFiles | None,
    ) -> None:
        self.files = files
        self.model = model
        self.plan = plan
        self.group = group
        self.mesh = group.mesh(plan.mesh, device.type)
        self.batch_dim = list(plan.mesh).index(plan.batch_axis)

        self.weights = [
            ShardedWeight(variable, self, self._placements(split_dims))
            for variable, split_dims in plan.layouts(model)
        ]
        self.slots: list[ShardedWeight] = []

        self.is_in_step = False
        self.is_lost = False
        #: What the step in progress has fetched from other processes, by key and then by grad mode.
        self._fetched: dict[object, dict[bool, Any]] = {}
        self._undo = ExitStack()

    def _placements(self, split_dims: SplitDims) -> list[Any]:
        return [
            Shard(split_dims[axis]) if axis in split_dims else Replicate()
            for axis in self.plan.mesh
        ]

    # Sharding and gathering

    def spread_slots(self, slots: list[tuple[keras.Variable, keras.Variable]]) -> None:
        """Shard each slot of a Keras optimizer like the variable that it is paired with."""
        weights_by_variable = {id(weight.variable): weight for weight in self.weights}
        for slot, variable in slots:
            if slot.shape == variable.shape:
                placements = weights_by_variable[id(variable)].placements
            else:
                placements = [Replicate()] * self.mesh.ndim
            sharded_slot = ShardedWeight(slot, self, placements)
            self.slots.append(sharded_slot)
            sharded_slot.move_out()

    def spread_weights(self) -> None:
        """Shard the weights that no unit has sharded."""
        for weight in self.weights:
            if weight.shard is None:
                weight.move_out()

        self.wrap_forward(self.model, self.compute)
        # Optimizers combine plain tensors, such as the learning rate, with sharded ones.
        self._undo.enter_context(implicit_replication())

    def gather(self) -> None:
        """Make the model whole again, one variable at a time. All processes must call this."""
        self._undo.close()
        self.is_lost = self.group.is_lost
        if self.is_lost:
            return

        unchanged_here = [weight.equals_file() for weight in self.weights]
        unchanged_by_rank = self.group.all_gather_object("the frozen weights", unchanged_here)
        for position, weight in enumerate(self.weights):
            is_unchanged = all(unchanged[position] for unchanged in unchanged_by_rank)
            weight.move_back(keeps_file=is_unchanged)
        if self.files is not None:
            gc.collect()  # FSDP's state holds the shards, and is in a reference cycle.
        for slot in self.slots:
            slot.move_back()

    def whole(self, shard: Any) -> torch.Tensor:
        """Put a tensor together: on disk if it and the model are large, and else in CPU memory."""
        if self.files is not None and isinstance(shard, DTensor) and disk.is_large(shard):
            return self.files.store(shard.full_tensor().detach())
        return whole(shard)

    def trim_memory(self) -> None:
        """Return a large model's freed CPU memory to the system."""
        if self.files is not None and self.mesh.device_type == "cpu":
            trim_heap()

    # Computing with sharded weights

    def compute(self, function: Callable[..., Any], /, *args: object, **kwargs: object) -> Any:
        """Call a function in which variables read as whole tensors. All processes must call it."""
        if self.is_in_step:
            return function(*args, **kwargs)

        self.is_in_step = True
        try:
            return function(*args, **kwargs)
        finally:
            self.is_in_step = False
            self._fetched.clear()

    def announce(self, name: str) -> None:
        """Check that all processes are about to gather the same weights, which torch does not."""
        self.group.check_same_topic(f"the weights of {name}")

    def fetch_once(self, name: str, key: object, fetch: Callable[[], Any]) -> Any:
        """Return `fetch()`, which is computed once for each step, key and grad mode."""
        assert self.is_in_step
        by_grad_mode = self._fetched.setdefault(key, {})
        grad_mode = torch.is_grad_enabled()
        if grad_mode not in by_grad_mode:
            self.announce(name)
            by_grad_mode[grad_mode] = fetch()
        return by_grad_mode[grad_mode]

    def forget_fetched(self, key: object) -> None:
        """Make the next `fetch_once` for a key fetch again."""
        self._fetched.pop(key, None)

    def wrap_forward(self, layer: keras.Layer, around: Callable[..., Any]) -> None:
        """Have a layer's calls go through `around(forward, *args, **kwargs)`, until `gather`."""
        self._undo.enter_context(replaced(layer, forward=partial(around, layer.forward)))

    def wrap_regularizer(self, variable: keras.Variable, penalty: Callable[[], Any]) -> None:
        """Have `penalty` stand for a variable's regularizer, once in each step, until `gather`."""

        def regularizer(_: object) -> Any:
            return self.compute(self.fetch_once, variable.path, key=penalty, fetch=penalty)

        self._undo.callback(setattr, variable, "regularizer", variable.regularizer)
        variable.regularizer = regularizer


def rebind(optimizer: torch.optim.Optimizer, new: dict[Any, tuple[Any, Convert]]) -> None:
    """Give a torch optimizer other parameters, and convert its state to match.

    For each present parameter, `new` holds its replacement and a function that converts its state.
    """
    replacements = {param: replacement for param, (replacement, _) in new.items()}
    for param_group in optimizer.param_groups:
        param_group["params"] = [replacements[param] for param in param_group["params"]]

    for param in list(optimizer.state):
        replacement, convert = new[param]
        state = optimizer.state.pop(param)
        optimizer.state[replacement] = state
        for name, value in state.items():
            # Plain scalars, such as step counters, stay as they are.
            has_dimensions = isinstance(value, torch.Tensor) and value.ndim > 0
            if has_dimensions or isinstance(value, DTensor):
                state[name] = convert(value)
