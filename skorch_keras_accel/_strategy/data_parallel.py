"""`DataParallel`: all processes see every batch, and each computes on a part of its rows."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import torch

from .._step import FitSetup, ModelAdapter, Window, fsdp_plugin, n_rows
from .._storage.fingerprint import fingerprint
from .._utils.seeding import OwnStream, Stream
from .._utils.types import Params, Step, StepFunction, T, Tensors
from . import portions
from .base import Strategy
from .group import Group

#: Parameters that may differ between processes.
PER_PROCESS = {"verbose", "device", "callbacks__print_log__sink"}


@dataclass
class Part:
    """What one process has made of its rows of a batch, and sends to the others.

    Attributes
    ----------
    loss, step
        Its term of the batch's loss, and the rest of the step's result if a callback wants it.
    gradients
        Whether each gradient that it has is sparse, by the parameter's position.
    totals
        The sums that its metrics keep over the epoch.
    """

    n_rows: int = 0
    loss: float = 0.0
    step: Step = field(default_factory=dict)
    buffers: dict[int, torch.Tensor] = field(default_factory=dict)
    gradients: dict[int, bool] = field(default_factory=dict)
    totals: Tensors = field(default_factory=list)


def check_shareable(adapter: ModelAdapter) -> None:
    """Refuse a net that cannot train on several processes."""
    if fsdp_plugin(adapter.net.accelerator) is not None and not adapter.can_shard:
        raise NotImplementedError(
            "accelerate is set to its FSDP mode, but only Keras nets can be sharded. Create "
            "the accelerator, or launch the script, without it."
        )
    adapter.check_shareable()


class DataParallel(Strategy):
    """Callbacks see whole batches and their whole loss, so all processes decide alike."""

    is_shared = True

    def __init__(self, setup: FitSetup[ModelAdapter], group: Group) -> None:
        super().__init__(setup)
        self.group = group
        self._stream: OwnStream | None = None
        self._buffers = portions.Buffers([])
        self._joins_outputs = True
        #: The sums of all processes' metrics, as of the last batch.
        self._totals: Tensors | None = None

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        with self.group.session(), self.setup.hooks.muted():
            check_shareable(self.adapter)
            self.adapter.state.seed = self.group.first("the seed", seed)
            self.begin_training()
            yield

    def check_same_fit(self, data: object) -> None:
        params = self.setup.net.get_params(deep=False).items()
        plain = {name: value for name, value in params if isinstance(value, int | float | str)}
        shared = {name: plain[name] for name in sorted(plain.keys() - PER_PROCESS)}
        self._agree("parameters", shared)
        self._agree("data", fingerprint(data, self.adapter.hashable, follow_hidden=False))

    def begin_training(self) -> None:
        tensors = [*self.adapter.learnable(), *self.adapter.buffers()]
        shapes = [(each.shape, each.dtype) for each in tensors]
        self._agree("models or histories", (len(self.setup.net.history), shapes))
        self.group.broadcast(tensors)
        self.adapter.after_broadcast()

    def seed_epoch(self, seed: int, epoch: int) -> None:
        key = seed, Stream.RANK, epoch, self.group.place
        self._stream = OwnStream(*key, device=self.setup.device)

    def begin_pass(self, training: bool) -> None:
        readers = [*self.setup.hooks.having("reads_outputs")]
        readers += self.adapter.overridden(["on_batch_end"])
        topic = f"the {'train' if training else 'valid'} batches"
        self._joins_outputs = any(self.group.exchange(topic, bool(readers) or not training))
        self._buffers, self._totals = portions.Buffers(self.adapter.buffers()), None

    def compute(self, step_fn: StepFunction, batch: Any, ends_window: bool = False) -> Step:
        group, device, batch = self.group, self.setup.device, self.adapter.as_batch(batch)
        self._buffers.remember()
        part, step = self._own_part(step_fn, batch)
        part.buffers = self._buffers.changes()
        part.totals = portions.on_cpu(self.adapter.metric_totals())
        # Shards get the sums of their gradients in the backward pass.
        params = self.adapter.learnable() if ends_window and not self.is_sharded else []
        part.gradients = {i: p.grad.is_sparse for i, p in enumerate(params) if p.grad is not None}
        parts = group.exchange(_topic(batch), Part() if group.echoes else part)

        active = [each for each in parts if each.n_rows]
        counts = [each.n_rows for each in active]
        self._buffers.settle([each.buffers for each in active], counts)
        kinds = {index: sparse for each in parts for index, sparse in each.gradients.items()}
        self._sum_gradients({params[index]: kinds[index] for index in sorted(kinds)})
        # A process that has never had rows has not built its metrics.
        totals = [each.totals for each in parts if len(each.totals) == len(parts[0].totals)]
        self._totals = [sum(each[1:], each[0]) for each in zip(*totals, strict=True)]
        if self._joins_outputs:
            step = portions.joined([each.step for each in active], counts, device)
        if (window := self.setup.progress.window) is not None:  # Each has measured its own rows.
            _mark_measured(window.batches[window.position])
        loss = torch.tensor(sum(each.loss for each in active), device=device)
        return {"y_pred": None, **step, "loss": loss}

    def _own_part(self, step_fn: StepFunction, batch: Any) -> tuple[Part, Step]:
        """Run a step on this process's rows, with its loss weighted by their share of the batch."""
        progress, divisor, count = self.setup.progress, self.adapter.loss_divisor, n_rows(batch)
        rows = portions.shard(count, self.group.place, self.group.places)
        own, outer = _rows_of(batch, rows, count), progress.window
        part, window = Part(rows.stop - rows.start), outer or Window([batch])
        if not part.n_rows and not self.is_sharded:
            return part, {}
        if not part.n_rows:  # The others need its shards, so it computes a step that counts as 0.
            _mark_measured(own := _rows_of(batch, slice(0, count), count))
        whole, row_share = divisor(batch), part.n_rows / count
        share = 1.0 if whole is None else (divisor(own) or 0) / (whole or 1)
        share = share if part.n_rows else 0.0
        row_shares = [window.row_shares[window.position] * row_share]
        progress.window = Window([own], [window.share * share], row_shares)
        try:
            step = self._on_own_rows(step_fn, own)
        finally:
            progress.window = outer
        # Rows with nothing to count, such as only ignored labels, have a mean of 0 / 0.
        if share or not whole:
            part.loss = step["loss"].item() * (share or row_share)
        if whole is None:
            part.loss += self.adapter.penalty() * (row_share - 1)
        if self._joins_outputs:
            part.step = portions.on_cpu({key: step[key] for key in step if key != "loss"})
        return part, step

    def _on_own_rows(self, step_fn: StepFunction, rows: Any) -> Step:
        assert self._stream is not None
        with self._stream.active(), self.adapter.own_randomness(self.group.place):
            return step_fn(rows)

    def _sum_gradients(self, is_sparse: dict[torch.Tensor, bool]) -> None:
        own = [torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in is_sparse]
        for (param, sparse), total in zip(is_sparse.items(), self.group.summed(own), strict=True):
            if not sparse and not param.is_contiguous():
                total = torch.empty_like(param).copy_(total)  # Fused optimizers need its layout.
            param.grad = total.to_sparse(1) if sparse else total

    def metrics(self, read: Callable[[], Params]) -> Params:
        totals = self._totals
        return read() if totals is None else self.adapter.read_metrics_from(totals, read)

    def end_epoch(self, stops: bool) -> bool:
        history = self.setup.net.history
        found = self.group.exchange("the end of an epoch", (stops, history[-1].get("dur")))
        if (duration := found[0][1]) is not None:  # All histories get the first process's timing.
            history.record("dur", duration)
        return any(each for each, _ in found)

    def from_first(self, topic: str, value: T) -> T:
        return self.group.first(topic, value)

    def _agree(self, what: str, value: object) -> None:
        first, *others = self.group.exchange(f"the {what}", value)
        if (other := next((each for each in others if repr(each) != repr(first)), None)) is None:
            return
        if isinstance(value, dict):
            names = [k for k in {**other, **first} if repr(other.get(k)) != repr(first.get(k))]
            what += f" ({', '.join(names)})"
        raise ValueError(
            f"The processes of this fit have different {what}. Each must get the same, and takes "
            "its own rows of every batch. Seed whatever shuffles or samples, such as a search or "
            "its cv."
        )


def _rows_of(batch: Any, rows: slice, count: int) -> Any:
    if not hasattr(batch, "measured"):
        return portions.take(batch, rows, count)
    own = batch.rows(rows.start, rows.stop)  # A Keras net's batch has its weights beside it.
    own.measured = batch.measured
    return own


def _mark_measured(batch: object) -> None:
    """Keep a Keras net from updating its metrics with a batch."""
    if hasattr(batch, "measured"):
        batch.measured = True


def _topic(batch: object) -> str:
    """Name a batch so that another one is likely to get another name."""
    y = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    # Larger targets, such as masks, may be augmented by a generator of the dataset's own.
    is_small = getattr(y, "ndim", 0) in (1, 2)
    labels = fingerprint(y, lambda each: each)[:8] if is_small else "unknown"
    return f"a batch of {n_rows(batch)} rows with the targets {labels}"
