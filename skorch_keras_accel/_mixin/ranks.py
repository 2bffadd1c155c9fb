"""One fit in several processes, which all see every batch and each compute on part of it."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from skorch.callbacks import (
    Callback,
    Checkpoint,
    EpochScoring,
    EpochTimer,
    LRScheduler,
    ProgressBar,
    TrainEndCheckpoint,
)

from .._accumulation import Window, n_rows
from .._parallel import shards
from .._parallel.group import Group
from .._random import OwnStream, Stream
from .._runtime import Runtime, Step, fsdp_plugin
from .._state.fingerprint import fingerprint
from ..callbacks.ema import EMA
from ..callbacks.plot import LivePlot
from .loop import Loop

#: Parameters that may differ between processes.
PER_PROCESS = {"verbose", "device", "callbacks__print_log__sink"}
#: Callbacks that act after each batch without looking at its predictions.
BLIND = (EMA, LRScheduler, ProgressBar)


@dataclass
class Part:
    """What one process made of its rows of a batch."""

    n_rows: int = 0
    #: Its term of the batch's loss.
    loss: float = 0.0
    #: The rest of the step's result, if anyone wants it.
    step: Step = field(default_factory=dict)
    buffers: dict[int, torch.Tensor] = field(default_factory=dict)
    #: Whether each gradient that it has is sparse, by the parameter's position.
    gradients: dict[int, bool] = field(default_factory=dict)
    #: Sums that it keeps over the epoch.
    totals: list[torch.Tensor] = field(default_factory=list)


class Ranks(Loop):
    """Callbacks see whole batches and their whole loss, so all processes decide alike."""

    _can_shard = False

    # Beginning and end

    @contextmanager
    def _together(self, runtime: Runtime) -> Iterator[None]:
        if (group := runtime.group) is None:
            yield
            return
        with group.session(), _muted([each for _, each in self.callbacks_], group):
            self._check_shareable()
            self._drawn_seed = group.first("the seed", self._seed())
            self._start_alike(group)
            yield

    def _check_shareable(self) -> None:
        if fsdp_plugin(self.accelerator) is not None and not self._can_shard:
            raise NotImplementedError(
                "accelerate is set to its FSDP mode, but only Keras nets can be sharded. Create "
                "the accelerator, or launch the script, without it."
            )
        if any(map(torch.nn.parameter.is_lazy, self._state_tensors())):
            raise ValueError(
                "A lazy module cannot train on several processes, as each would draw its own "
                "weights. Give it its sizes."
            )

    def _start_alike(self, group: Group) -> None:
        tensors = self._state_tensors()
        shapes = [(each.shape, each.dtype) for each in tensors]
        _agree(group, "models or histories", (len(self.history), shapes))
        group.broadcast(tensors)

    def _check_same_fit(self, runtime: Runtime) -> None:
        if runtime.group is None:
            return
        params = self.get_params(deep=False).items()
        plain = {name: value for name, value in params if isinstance(value, int | float | str)}
        settings = {name: plain[name] for name in sorted(plain.keys() - PER_PROCESS)}
        _agree(runtime.group, "parameters", settings)
        _agree(
            runtime.group, "data", fingerprint(runtime.data, self._hashable, follow_hidden=False)
        )

    def _hashable(self, value: Any) -> Any:
        """Return what stands for a value in a hash of the net's settings or data."""
        return value

    def _state_tensors(self) -> list[torch.Tensor]:
        return [*(param for _, param in self.get_all_learnable_params()), *self._buffers()]

    def _buffers(self) -> list[torch.Tensor]:
        return [buffer for module in self._torch_modules() for buffer in module.buffers()]

    # Callbacks

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net and on each callback."""
        group = self._runtime and self._runtime.group
        if not group or method_name not in ("on_train_begin", "on_epoch_end"):
            return super().notify(method_name, **cb_kwargs)
        if method_name == "on_train_begin":
            super().notify(method_name, **cb_kwargs)
            return self._start_alike(group)  # A callback may have loaded a file.
        try:
            super().notify(method_name, **cb_kwargs)
        except KeyboardInterrupt:
            self._end_epoch_alike(group, True)
            raise
        stops = bool(getattr(self.module_, "stop_training", False))
        if self._end_epoch_alike(group, stops) and not stops:
            raise KeyboardInterrupt

    def _end_epoch_alike(self, group: Group, stops: bool) -> bool:
        """Take the first process's timing. Tell whether any process stops."""
        row = self.history[-1]
        found = group.exchange("the end of an epoch", (stops, row.get("dur")))
        if found[0][1] is not None:
            self.history.record("dur", found[0][1])
        return any(each for each, _ in found)

    def _callbacks_for(self, method_name: str) -> list[Any]:
        callbacks = super()._callbacks_for(method_name)
        group = self._runtime and self._runtime.group
        if not group or not group.rank:
            return callbacks
        return [
            (name, each)
            for name, each in callbacks
            if not _logs(each) and (group.writes or not self._only_writes(each))
        ]

    def _only_writes(self, callback: Any) -> bool:
        return isinstance(callback, TrainEndCheckpoint)

    def _reads_training_outputs(self, callback: Any) -> bool:
        if type(callback) is EpochScoring:
            return callback.on_train
        hook = getattr(callback.on_batch_end, "__func__", None)
        return hook is not Callback.on_batch_end and type(callback) not in BLIND

    # Steps

    def _seed_epoch(self, epoch: int, device: torch.device) -> None:
        super()._seed_epoch(epoch, device)
        runtime = self._current_runtime()
        if runtime.group is not None:
            key = self._seed(), Stream.RANK, epoch, runtime.group.place
            runtime.own_stream = OwnStream(*key, device=device)

    def _run_batches(
        self,
        iterator: Iterable[Any],
        training: bool,
        prefix: str,
        step_fn: Callable[..., Step],
        fit_params: dict[str, Any],
    ) -> list[float]:
        runtime = self._current_runtime()
        if runtime.group is not None:
            reads = not training or not _is_ours(type(self).on_batch_end)
            reads = reads or any(self._reads_training_outputs(each) for _, each in self.callbacks_)
            runtime.joins_outputs = any(runtime.group.exchange(f"the {prefix} batches", reads))
            runtime.buffers, runtime.totals = shards.Buffers(self._buffers()), None
            if not training and step_fn == self.validation_step:
                step_fn = partial(self._shared_step, step_fn)
        return super()._run_batches(iterator, training, prefix, step_fn, fit_params)

    def _add_gradient(self, window: Window, batch: Any, fit_params: dict[str, Any]) -> Step:
        alone, runtime = super()._add_gradient, self._current_runtime()
        if runtime.group is None:
            return alone(window, batch, fit_params)

        def own_rows(rows: Any) -> Step:
            assert runtime.window is not None
            return alone(runtime.window, rows, fit_params)

        step = self._shared_step(own_rows, batch, _updates=window.at_end)
        window.losses.append(step["loss"])
        return step

    def _shared_step(
        self, step_fn: Callable[..., Step], batch: Any, _updates: bool = False, **fit_params: Any
    ) -> Step:
        """Run a step on this process's rows, and return it as if it had run on all."""
        runtime = self._current_runtime()
        group, buffers = runtime.group, runtime.buffers
        assert group is not None and buffers is not None
        buffers.remember()
        part, step = self._own_part(partial(step_fn, **fit_params), batch, group)
        part.buffers, part.totals = buffers.changes(), shards.on_cpu(self._totals())
        sums = _updates and not runtime.sharded  # Shards get their sums in the backward pass.
        params = [param for _, param in self.get_all_learnable_params()] if sums else []
        part.gradients = {i: p.grad.is_sparse for i, p in enumerate(params) if p.grad is not None}
        parts = group.exchange(_topic(batch), Part() if group.echoes else part)

        active = [each for each in parts if each.n_rows]
        counts = [each.n_rows for each in active]
        buffers.settle([each.buffers for each in active], counts)
        kinds = {index: sparse for each in parts for index, sparse in each.gradients.items()}
        _sum_gradients(group, {params[index]: kinds[index] for index in sorted(kinds)})
        # A process that has never had rows has not built its sums.
        totals = [each.totals for each in parts if len(each.totals) == len(parts[0].totals)]
        runtime.totals = [sum(each[1:], each[0]) for each in zip(*totals, strict=True)]
        if runtime.joins_outputs:
            step = shards.joined([each.step for each in active], counts, runtime.device)
        loss = torch.tensor(sum(each.loss for each in active), device=runtime.device)
        return {"y_pred": None, **step, "loss": loss}

    def _own_part(
        self, step_fn: Callable[[Any], Step], batch: Any, group: Group
    ) -> tuple[Part, Step]:
        runtime, count = self._current_runtime(), n_rows(batch)
        rows = shards.shard(count, group.place, group.places)
        own, outer = self._rows_of(batch, rows, count), runtime.window
        part, window = Part(rows.stop - rows.start), outer or Window([batch])
        if not part.n_rows and not runtime.sharded:
            return part, {}
        if not part.n_rows:  # The others need its shards, so it goes through the motions.
            own = self._rows_of(batch, slice(0, count), count)
            own.measured = True
        whole, row_share = self._loss_divisor(batch), part.n_rows / count
        share = 1.0 if whole is None else (self._loss_divisor(own) or 0) / (whole or 1)
        share = share if part.n_rows else 0.0
        row_shares = [window.row_shares[window.position] * row_share]
        runtime.window = Window([own], [window.share * share], row_shares)
        try:
            assert runtime.own_stream is not None
            with runtime.own_stream.active():
                step = self._on_own_rows(step_fn, own)
        finally:
            runtime.window = outer
        # Rows with nothing to count, such as only ignored labels, have a mean of 0 / 0.
        if share or not whole:
            part.loss = step["loss"].item() * (share or row_share)
        if whole is None:
            part.loss += self._penalty() * (row_share - 1)
        if runtime.joins_outputs:
            part.step = shards.on_cpu({key: step[key] for key in step if key != "loss"})
        return part, step

    # What a Keras net does in its own way

    def _rows_of(self, batch: Any, rows: slice, count: int) -> Any:
        return shards.take(batch, rows, count)

    def _on_own_rows(self, step_fn: Callable[[Any], Step], rows: Any) -> Step:
        return step_fn(rows)

    def _penalty(self) -> float:
        """Return the part of the last step's loss that is not a sum over its rows."""
        return 0.0

    def _totals(self) -> list[torch.Tensor]:
        return []


def _agree(group: Group, what: str, value: Any) -> None:
    found = group.exchange(f"the {what}", value)
    if (other := next((each for each in found if repr(each) != repr(found[0])), None)) is None:
        return
    if isinstance(value, dict):
        names = [k for k in {**other, **found[0]} if repr(other.get(k)) != repr(found[0].get(k))]
        what += f" ({', '.join(names)})"
    raise ValueError(
        f"The processes of this fit have different {what}. Each must get the same, and takes its "
        "own rows of every batch. Seed whatever shuffles or samples, such as a search or its cv."
    )


def _topic(batch: Any) -> str:
    """Name a batch so that another one is likely to get another name."""
    y = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    # Larger targets, such as masks, may be augmented by a generator of the dataset's own.
    is_small = getattr(y, "ndim", 0) in (1, 2)
    labels = fingerprint(y, lambda each: each)[:8] if is_small else "unknown"
    return f"a batch of {n_rows(batch)} rows with the targets {labels}"


def _sum_gradients(group: Group, is_sparse: dict[torch.Tensor, bool]) -> None:
    own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in is_sparse]
    for (param, sparse), total in zip(is_sparse.items(), group.summed(own), strict=True):
        if sparse:
            param.grad = total.to_sparse(1)
        else:  # Fused optimizers want it laid out like its parameter.
            param.grad = total if param.is_contiguous() else torch.empty_like(param).copy_(total)


def _logs(callback: Any) -> bool:
    homes = {cls.__module__ for cls in type(callback).__mro__}
    is_skorchs = EpochTimer.__module__ in homes and not isinstance(callback, EpochTimer)
    return is_skorchs or isinstance(callback, LivePlot)


def _is_ours(method: Any) -> bool:
    return method.__module__.partition(".")[0] in (__name__.partition(".")[0], "skorch")


@contextmanager
def _muted(callbacks: list[Any], group: Group) -> Iterator[None]:
    """In all processes but the first, let callbacks decide without printing or saving."""
    before: list[tuple[Any, str, Any]] = []
    for callback in callbacks if group.rank else ():
        saves = isinstance(callback, Checkpoint) and not group.writes
        for name in [*(vars(callback).keys() & {"sink"}), *(["save_model"] if saves else [])]:
            before.append((callback, name, vars(callback).get(name)))
            setattr(callback, name, id)  # It takes one argument, does nothing and pickles.
    try:
        yield
    finally:
        for callback, name, value in before:
            if value is None:
                delattr(callback, name)
            else:
                setattr(callback, name, value)
