"""When the weights of a fit are sharded, and when every process has them whole."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, Self

import keras
import torch

from .._compat import keras as keras_compat
from .._data.loading import Batch
from .._keras import storage, variables
from .._keras.optimizer import KerasOptimizer, ensure_built
from .._mixin.settings import needs_closure
from .._parallel.group import find_group
from .._random import CPU
from .._runtime import Runtime, Step, fsdp_plugin
from .._sharding.plan import Plan, make_plan
from .._sharding.weights import Convert, Shards, rebind
from ..callbacks._bridge import may_need_weights
from ..callbacks.ema import EMA
from .spreading import Spreading


class Sharding(Spreading):
    """Shards for the batches. Whatever else may touch the weights finds an ordinary model."""

    _can_shard = True
    #: How the fit in progress is sharded, if it is, and its shards while they are apart.
    _plan: Plan | None = None
    _shards: Shards | None = None

    # Planning

    def _make_plan(self, n_processes: int) -> Plan | None:
        given = self.distribution
        if given is None and self.num_processes != 1:
            given = keras_compat.distribution()
        plugin = fsdp_plugin(self.accelerator) if n_processes > 1 else None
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
            plan.layouts(self.module_)  # Refuses a key that matches nothing.
            self._check_shardable()
        return plan if n_processes > 1 else None

    def _check_shardable(self) -> None:
        layers = keras_compat.all_layers(self.module_)
        savers = (getattr(each, "callback", None) for _, each in self.callbacks_)
        conflicts = {
            "a TorchModuleWrapper": any(
                isinstance(x, keras.layers.TorchModuleWrapper) for x in layers
            ),
            "a torch criterion that has parameters": any(True for _ in self._other_params()),
            "an optimizer that needs a closure": needs_closure(self.optimizer_),
            "a second optimizer": len(self._optimizers) > 1,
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

    def _in_workers(self, method: str, *args: Any) -> Self:
        if not callable(self.distribution):  # A function needs the workers' process group.
            self._make_plan(self.num_processes or 1)
        return super()._in_workers(method, *args)

    def _process_settings(self) -> Callable[[], Any]:
        ambient = storage.freeze(keras_compat.distribution())
        return partial(_set_up, super()._process_settings(), ambient)

    def _resolve_runtime(self, training: bool = True) -> Runtime:
        if training:
            group = find_group(self.accelerator, self.num_processes)
            if plan := self._make_plan(1 if group is None else group.size):
                self._plan, self._placed_on = plan, None
        runtime = super()._resolve_runtime(training)
        runtime.sharded = self._plan is not None
        return runtime

    def _move_to(self, device: torch.device) -> None:
        if self._plan is None:
            return super()._move_to(device)
        # The whole weights may not fit on the device.
        super()._move_to(CPU)
        variables.move([*self._buffers(), *self._totals()], device)

    @contextmanager
    def _undone_if_refused(self) -> Iterator[None]:
        with keras_compat.without_distribution(), super()._undone_if_refused():
            yield

    def _unpack(self, state: dict[str, Any]) -> None:
        with keras_compat.without_distribution():
            super()._unpack(state)

    # The fit

    @contextmanager
    def _new_training(self) -> Iterator[Runtime]:
        try:
            with super()._new_training() as runtime:
                if self._plan is not None and runtime.group is not None:
                    mesh = runtime.group.mesh(self._plan.mesh, runtime.device.type)
                    runtime.group.share_rows_along(mesh, self._plan.batch_axis)
                yield runtime
        finally:
            if self.__dict__.pop("_plan", None) is not None:
                self._placed_on = None

    def fit_loop(self, X: Any, y: Any = None, epochs: int | None = None, **fit_params: Any) -> Self:
        """Run the epochs."""
        with self._training():
            try:
                super().fit_loop(X, y, epochs, **fit_params)
            except BaseException as error:
                self._gather(error)
                raise
            self._gather()
        return self

    def run_single_epoch(self, iterator: Any, *args: Any, **kwargs: Any) -> None:
        """Run one pass over the training or validation batches, and record the metrics."""
        if self._plan is not None and self._shards is None and iterator is not None:
            self._spread(self._plan)
        super().run_single_epoch(iterator, *args, **kwargs)

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net and on each callback."""
        if self._shards is not None and method_name in ("on_epoch_begin", "on_epoch_end"):
            needs = bool(self._overridden([method_name]) or self._outdated)
            needs = needs or any(may_need_weights(cb, method_name) for _, cb in self.callbacks_)
            if any(self._shards.group.exchange(f"the hook {method_name}", needs)):
                self._gather()
        super().notify(method_name, **cb_kwargs)

    def _end_test(self, listeners: list[Any], results: dict[str, Any]) -> None:
        if self._shards is not None:
            needs = any(may_need_weights(each, "on_test_end") for each in listeners)
            if any(self._shards.group.exchange("the hook on_test_end", needs)):
                self._gather()
        super()._end_test(listeners, results)

    def _on_own_rows(self, step_fn: Callable[[Any], Step], rows: Batch) -> Step:
        if self._shards is None:
            return super()._on_own_rows(step_fn, rows)
        return self._shards.compute(super()._on_own_rows, step_fn, rows)

    def _part(self, name: str) -> Any:
        self._check_whole()
        return super()._part(name)

    def _pack(self, state: dict[str, Any]) -> dict[str, Any]:
        self._check_whole()
        return super()._pack(state)

    def _check_whole(self) -> None:
        if self._shards is not None:
            raise RuntimeError(
                "A net cannot be saved or loaded between the batches of a sharded fit. Do that in "
                "on_epoch_begin or on_epoch_end, where the weights are whole."
            )

    # Cutting up and putting together

    def _spread(self, plan: Plan) -> None:
        runtime, optimizer, slots = self._current_runtime(), self.optimizer_, []
        assert runtime.group is not None
        shards = Shards(self.module_, plan, runtime.group, runtime.device)
        shards.tidy()
        if isinstance(optimizer, KerasOptimizer):
            with keras.device("cpu"):
                ensure_built(optimizer.optimizer, self.module_, self.module_.trainable_weights)
            slots = keras_compat.slot_owners(optimizer.inner)
        runtime.group.exchange(f"sharding as {[each.placements for each in shards.weights]}")
        shards.spread(slots)
        if isinstance(optimizer, KerasOptimizer):
            rest = (v for v in optimizer.optimizer.variables if not keras_compat.source_of(v))
            variables.move([each.value for each in rest], runtime.device)
        self._shards = shards
        self._follow({each.home: (each.shard, each.cut) for each in shards.weights})

    def _gather(self, error: BaseException | None = None) -> None:
        if (shards := self.__dict__.pop("_shards", None)) is None:
            return
        try:
            shards.group.regroup(error)
        finally:
            if shards.group.is_lost:
                self._current_runtime().n_updates = 0  # So that an earlier fit's model comes back.
            else:
                self._zero_grad_optimizer()
                self._follow({each.shard: (each.home, variables.whole) for each in shards.weights})
            shards.gather()
            if not shards.is_lost and isinstance(self.optimizer_, KerasOptimizer):
                self.optimizer_.track(self.optimizer_.variables)

    def _follow(self, new: dict[torch.Tensor, tuple[torch.Tensor, Convert]]) -> None:
        """Tell whoever holds the weights what replaces each, and how to convert its state."""
        if isinstance(self.optimizer_, KerasOptimizer):
            self.optimizer_.track(self.optimizer_.variables)
        else:
            rebind(self.optimizer_, new)
        for _, callback in self.callbacks_:
            if isinstance(callback, EMA):
                callback._follow(*map(list, zip(*new.values(), strict=True)))
        if self._engine is not None:
            self._engine.learnable = self._engine.params = []


def _set_up(inherited: Callable[[], Any], distribution: Any) -> None:
    inherited()
    if distribution is not None:
        keras.distribution.set_distribution(storage.thaw(distribution))
