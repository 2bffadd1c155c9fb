"""What a Keras model needs to train in several processes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._data.loading import Batch
from .._keras import losses, probe, variables
from .._runtime import Runtime, Step
from ..callbacks._bridge import KerasCallback, keeps_files
from .running import Running


class Spreading(Running):
    """Keras's state, metrics and seeds across the processes of a fit."""

    @contextmanager
    def _together(self, runtime: Runtime) -> Iterator[None]:
        with super()._together(runtime), keras_compat.without_collectives(self.module_):
            yield

    def _process_settings(self) -> Callable[[], Any]:
        return partial(_set_up, super()._process_settings(), keras_compat.global_settings())

    def _check_shareable(self) -> None:
        super()._check_shareable()
        for name in ("train_step", "get_metrics_result"):
            if probe.overrides(self.module_, name):
                raise ValueError(
                    f"{type(self.module_).__name__} has its own {name}, which cannot be combined "
                    "with several processes. Set num_processes=1, or override compute_loss instead."
                )

    def _buffers(self) -> list[torch.Tensor]:
        learnable = {id(param) for _, param in self.get_all_learnable_params()}
        others = [each for each in variables.tensors(self.module_) if id(each) not in learnable]
        return [*others, *super()._buffers()]

    def _start_alike(self, group: Any) -> None:
        super()._start_alike(group)
        variables.refresh_copies(self.module_)

    def _only_writes(self, callback: Any) -> bool:
        is_keras = isinstance(callback, KerasCallback)
        return keeps_files(callback) if is_keras else super()._only_writes(callback)

    def _reads_training_outputs(self, callback: Any) -> bool:
        return not isinstance(callback, KerasCallback) and super()._reads_training_outputs(callback)

    def _rows_of(self, batch: Any, rows: slice, count: int) -> Batch:
        own = batch.rows(rows.start, rows.stop)
        own.measured = batch.measured
        return own

    def _shared_step(
        self, step_fn: Callable[..., Step], batch: Any, *args: Any, **kwargs: Any
    ) -> Step:
        step = super()._shared_step(step_fn, self._as_batch(batch), *args, **kwargs)
        runtime = self._current_runtime()
        if runtime.window is not None:  # Each process has measured its own rows.
            runtime.window.batches[runtime.window.position].measured = True
        return step

    def _on_own_rows(self, step_fn: Callable[[Any], Step], rows: Batch) -> Step:
        engine = self._current_engine()
        assert engine.runtime.group is not None
        # Keras adds the step's number to a layer's seed, so the ranks' must be far apart.
        offset = engine.runtime.group.place * 0x9E3779B1 % 2**30
        seeds = [each.value.detach()[:1] for each in keras_compat.seed_variables(self.module_)]
        for seed in seeds:
            seed += offset
        try:
            step = step_fn(rows)
        finally:
            for seed in seeds:
                seed -= offset
        engine.measure(rows, step["y_pred"])
        return step

    def _penalty(self) -> float:
        with torch.no_grad():
            return float(losses.penalty(self.module_))

    def _totals(self) -> list[torch.Tensor]:
        return [variable.value for variable in self.module_.metrics_variables]

    def _metric_results(self) -> dict[str, Any]:
        own, totals = self.module_.metrics_variables, self._current_runtime().totals
        if totals is None:
            return super()._metric_results()
        if len(own) != len(totals):
            return {}
        convert = partial(torch.Tensor.to, device=self._placed_on)
        with keras.StatelessScope(list(zip(own, map(convert, totals), strict=True))):
            return super()._metric_results()

    def _epoch_results(self) -> dict[str, Any]:
        results, group = super()._epoch_results(), self._current_runtime().group
        return results if group is None else group.first("the metrics", results)


def _set_up(inherited: Callable[[], Any], settings: list[Any]) -> None:
    inherited()
    keras_compat.adopt_global_settings(settings)
