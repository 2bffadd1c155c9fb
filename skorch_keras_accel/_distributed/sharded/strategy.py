"""`Sharded`: data parallelism in which each process also holds only a part of the weights."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import keras
import torch

from ..._compat import keras as keras_compat
from ..._compat import keras_optimizers
from ..._fit.plan import FitPlan, StepOwner
from ..._keras import variables
from ..._keras.model import FittedKerasModel
from ..._keras.optimizer import KerasOptimizer, ensure_built
from ..._storage.files import read_state
from ..._utils import disk
from ..._utils.devices import CPU
from ..._utils.types import Params, Step, StepFunction, Tensors
from ..data_parallel import DataParallel
from . import units
from .files import SharedFiles
from .weights import Convert, Shards, rebind


@dataclass(eq=False, kw_only=True)
class Sharded(DataParallel):
    """Shards the weights for the batches. Any other code that touches them finds them whole.

    The whole weights of a large model are mapped from files, so that no process has to hold them.

    Attributes
    ----------
    on_weights_replaced
        Is given the new weights, and for each a function that converts a copy of the old one.
    """

    model: FittedKerasModel
    zero_grad: Callable[[], None]
    on_weights_replaced: Callable[[Tensors, list[Convert]], None]

    def __post_init__(self) -> None:
        super().__post_init__()
        self.sharding = self.plan.sharding
        #: The shards, while the weights are apart.
        self._shards: Shards | None = None
        #: Where the whole weights go, if the model is large.
        self._files: SharedFiles | None = None
        self.model.placed_on = None

    def move_to(self, device: torch.device) -> None:
        self.model.move_to(CPU)  # The whole weights may not fit on the device.
        variables.move([*self.model.buffers(), *self.model.metric_totals()], device)

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        try:
            with super().session(seed):
                mesh = self.group.mesh(self.sharding.mesh, self.plan.step.device.type)
                self.group.share_rows_along(mesh, self.sharding.batch_axis)
                is_large = disk.is_large_model(self.model.weights())
                if any(self.group.all_gather_object("the size of the model", is_large)):
                    self._files = SharedFiles(self.group)
                yield
        finally:
            self.model.placed_on = None

    def _broadcast(self, tensors: Tensors) -> None:
        in_memory = []
        for tensor in tensors:
            if self._files is not None and tensor.is_cpu and disk.is_large(tensor):
                tensor.data = self._files.from_first(tensor)
            else:
                in_memory.append(tensor)
        super()._broadcast(in_memory)

    def read_checkpoint(self, path: Path | None) -> Params | None:
        if self._files is None:
            return super().read_checkpoint(path)
        state = None if path is None else read_state(path, to_disk=True)
        return self._files.state_from_first(state)

    @contextmanager
    def epochs(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._gather(error)
            raise
        self._gather()

    def before_hook(self, hook: str, plan: FitPlan) -> None:
        if self._shards is None:
            return
        needs_weights = plan.needs_weights_in(hook) or bool(self.model.outdated)
        if any(self.group.all_gather_object(f"the hook {hook}", needs_weights)):
            self._gather()

    def begin_pass(
        self, plan: FitPlan, owner: StepOwner, *, training: bool, is_replayed: bool
    ) -> None:
        if self._shards is None:
            self._shard()
        super().begin_pass(plan, owner, training=training, is_replayed=is_replayed)

    def _gradient_sync_for_step(self, ends_window: bool) -> None:
        """Shards get the sums of their gradients in the backward pass."""

    def _on_own_rows(self, step_fn: StepFunction, rows: Any, has_rows: bool) -> Step:
        on_rows = partial(super()._on_own_rows, has_rows=has_rows)
        if self._shards is None:
            return on_rows(step_fn, rows)
        return self._shards.compute(on_rows, step_fn, rows)

    def any_shard(self, found: bool) -> bool:
        return any(self.group.all_gather_object("an update", found))

    def check_whole(self) -> None:
        if self._shards is not None:
            raise RuntimeError(
                "A net cannot be saved or loaded between the batches of a sharded fit. Do that in "
                "on_epoch_begin or on_epoch_end, where the weights are whole."
            )

    def _shard(self) -> None:
        """Cut up the weights and the optimizer's state, and leave this process its part."""
        module = self.model.module
        optimizer = self.model.optimizer
        device = self.plan.step.device
        shards = Shards(module, self.sharding, self.group, device, self._files)
        shards.trim_memory()

        slots = []
        if isinstance(optimizer, KerasOptimizer):
            with keras.device("cpu"):
                ensure_built(optimizer.optimizer, module, module.trainable_weights)
            slots = keras_optimizers.slot_owners(optimizer.inner)
        if self._files is not None:
            trained = [*module.trainable_weights, *(slot for slot, _ in slots)]
            self._files.check_room_once([variable.value for variable in trained])
        placements = [weight.placements for weight in shards.weights]
        self.group.check_same_topic(f"sharding as {placements}")
        shards.spread_slots(slots)

        is_fsdp = self.sharding.reshards is not None
        for unit in units.fsdp_units(shards) if is_fsdp else units.tensor_parallel_units(shards):
            unit.install()
        shards.spread_weights()

        if isinstance(optimizer, KerasOptimizer):
            all_slots = optimizer.optimizer.variables
            unsharded = [slot.value for slot in all_slots if not keras_compat.source_of(slot)]
            variables.move(unsharded, device)
        self._shards = shards
        self._replace_weights(
            {weight.home: (weight.shard, weight.cut) for weight in shards.weights}
        )

    def _gather(self, error: BaseException | None = None) -> None:
        """Make the weights whole again, also after an error in this process or another."""
        shards = self._shards
        if shards is None:
            return
        self._shards = None
        optimizer = self.model.optimizer

        try:
            self.group.regroup(error)
        finally:
            if self.group.is_lost:
                self.progress.weights_are_lost = True
            else:
                self.zero_grad()
                self._replace_weights(
                    {weight.shard: (weight.home, shards.whole) for weight in shards.weights}
                )
            shards.gather()
            if not shards.is_lost and isinstance(optimizer, KerasOptimizer):
                optimizer.track(optimizer.variables)

    def _replace_weights(
        self, replacements: dict[torch.Tensor, tuple[torch.Tensor, Convert]]
    ) -> None:
        """Tell whoever holds the weights what replaces each, and how to convert its state."""
        optimizer = self.model.optimizer
        if isinstance(optimizer, KerasOptimizer):
            optimizer.track(optimizer.variables)
        else:
            rebind(optimizer, replacements)
        new_weights = [weight for weight, _ in replacements.values()]
        converters = [convert for _, convert in replacements.values()]
        self.on_weights_replaced(new_weights, converters)
