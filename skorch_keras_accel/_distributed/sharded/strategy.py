"""`Sharded`: data parallelism in which each process also holds only a part of the weights."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import torch

from ..._compat import keras as keras_compat
from ..._fit.accelerator_settings import fsdp_plugin
from ..._fit.adapter import needs_closure
from ..._fit.setup import FitSetup
from ..._keras import variables
from ..._keras.adapter import KerasAdapter
from ..._keras.optimizer import KerasOptimizer, ensure_built
from ..._utils.seeding import CPU
from ..._utils.types import Step, StepFunction
from ..data_parallel import DataParallel
from ..group import Group
from . import units
from .plan import ShardingPlan, make_plan
from .weights import Convert, Shards, rebind


def choose_plan(adapter: KerasAdapter, n_processes: int) -> ShardingPlan | None:
    """Return how a fit is to be sharded, if it is, or refuse what cannot be."""
    net = adapter.net
    given = net.distribution
    if given is None and net.num_processes != 1:
        given = keras_compat.distribution()
    plugin = fsdp_plugin(net.accelerator) if n_processes > 1 else None
    if plugin is None:
        plan = make_plan(given, n_processes)
    else:
        plan = make_plan(given or "fsdp", n_processes, plugin.reshard_after_forward)
        if plan is None or plan.reshards is None:
            raise ValueError(
                f"accelerate is set to its FSDP mode, but the distribution is {given!r}. "
                "Remove one of the two."
            )
    if plan is not None:
        plan.layouts(adapter.model)  # Refuses a key that matches nothing.
        _check_shardable(adapter)
    return plan


def _check_shardable(adapter: KerasAdapter) -> None:
    layers = keras_compat.all_layers(adapter.model)
    savers = (getattr(each, "callback", None) for _, each in adapter.net.callbacks_)
    conflicts = {
        "a TorchModuleWrapper": any(isinstance(x, keras.layers.TorchModuleWrapper) for x in layers),
        "a model that has its own train_step": adapter.has_own("train_step"),
        "a torch criterion that has parameters": adapter.torch_params(),
        "an optimizer that needs a closure": needs_closure(adapter.net.optimizer_),
        "a second optimizer": len(adapter.optimizer_names) > 1,
        "a ModelCheckpoint that saves between batches": any(
            isinstance(each, keras.callbacks.ModelCheckpoint) and each.save_freq != "epoch"
            for each in savers
        ),
    }
    for name in (name for name, applies in conflicts.items() if applies):
        raise ValueError(
            f"A sharded fit cannot be combined with {name}. Remove that, or train without a "
            "distribution."
        )


class Sharded(DataParallel):
    """Shards the weights for the batches. Any other code that touches them finds them whole."""

    is_sharded = True
    adapter: KerasAdapter

    def __init__(self, setup: FitSetup[KerasAdapter], group: Group, plan: ShardingPlan) -> None:
        super().__init__(setup, group)
        self.plan = plan
        #: The shards, while the weights are apart.
        self._shards: Shards | None = None
        self.adapter.state.placed_on = None

    def move_to(self, device: torch.device) -> None:
        self.adapter.move_to(CPU)  # The whole weights may not fit on the device.
        variables.move([*self.adapter.buffers(), *self.adapter.metric_totals()], device)

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        try:
            with super().session(seed):
                mesh = self.group.mesh(self.plan.mesh, self.setup.device.type)
                self.group.share_rows_along(mesh, self.plan.batch_axis)
                yield
        finally:
            self.adapter.state.placed_on = None

    @contextmanager
    def epochs(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:
            self._gather(error)
            raise
        self._gather()

    def before_hook(self, hook: str) -> None:
        if self._shards is not None:
            needs = self.setup.hooks.need_weights(hook) or bool(self.adapter.model_state.outdated)
            if any(self.group.exchange(f"the hook {hook}", needs)):
                self._gather()

    def why_not_traced(self) -> str:
        return "its weights are sharded"

    def begin_pass(self, training: bool, is_stock: bool, is_recorded: bool) -> None:
        if self._shards is None:
            self._spread()
        super().begin_pass(training, is_stock, is_recorded)

    def _sync(self, ends_window: bool) -> None:
        """Shards get the sums of their gradients in the backward pass."""

    def _on_own_rows(self, step_fn: StepFunction, rows: Any, counts: bool) -> Step:
        on_rows = partial(super()._on_own_rows, counts=counts)
        if self._shards is None:
            return on_rows(step_fn, rows)
        return self._shards.compute(on_rows, step_fn, rows)

    def any_shard(self, found: bool) -> bool:
        return any(self.group.exchange("an update", found))

    def check_whole(self) -> None:
        if self._shards is not None:
            raise RuntimeError(
                "A net cannot be saved or loaded between the batches of a sharded fit. Do that in "
                "on_epoch_begin or on_epoch_end, where the weights are whole."
            )

    def _spread(self) -> None:
        model, optimizer, slots = self.adapter.model, self.setup.net.optimizer_, []
        shards = Shards(model, self.plan, self.group, self.setup.device)
        shards.tidy()
        if isinstance(optimizer, KerasOptimizer):
            with keras.device("cpu"):
                ensure_built(optimizer.optimizer, model, model.trainable_weights)
            slots = keras_compat.slot_owners(optimizer.inner)
        self.group.exchange(f"sharding as {[each.placements for each in shards.weights]}")
        shards.spread_slots(slots)
        for unit in (units.products if self.plan.reshards is None else units.fully_sharded)(shards):
            unit.install()
        shards.spread_weights()
        if isinstance(optimizer, KerasOptimizer):
            rest = (v for v in optimizer.optimizer.variables if not keras_compat.source_of(v))
            variables.move([each.value for each in rest], self.setup.device)
        self._shards = shards
        self._follow({each.home: (each.shard, each.cut) for each in shards.weights})

    def _gather(self, error: BaseException | None = None) -> None:
        shards, self._shards, optimizer = self._shards, None, self.setup.net.optimizer_
        if shards is None:
            return
        try:
            self.group.regroup(error)
        finally:
            if self.group.is_lost:
                self.setup.progress.n_updates = 0  # So that an earlier fit's model comes back.
            else:
                self.adapter.zero_grad()
                self._follow({each.shard: (each.home, variables.whole) for each in shards.weights})
            shards.gather()
            if not shards.is_lost and isinstance(optimizer, KerasOptimizer):
                optimizer.track(optimizer.variables)

    def _follow(self, new: dict[torch.Tensor, tuple[torch.Tensor, Convert]]) -> None:
        """Tell whoever holds the weights what replaces each, and how to convert its state."""
        if isinstance(optimizer := self.setup.net.optimizer_, KerasOptimizer):
            optimizer.track(optimizer.variables)
        else:
            rebind(optimizer, new)
        for callback in self.setup.hooks.own():
            callback._follow([each for each, _ in new.values()], [each for _, each in new.values()])
