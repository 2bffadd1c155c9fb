"""`DataParallel`: each process computes on its own rows of every batch."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from functools import partial
from typing import Any, NamedTuple

import torch
from accelerate.utils import DistributedDataParallelKwargs

from .._callbacks.traits import BATCH_HOOKS
from .._fit.accumulation import GradientSync, Window, n_rows
from .._fit.adapter import ModelAdapter
from .._fit.setup import FitSetup
from .._storage.fingerprint import fingerprint
from .._utils.seeding import OwnStream, Stream
from .._utils.types import Params, Step, StepFunction, T, Tensors
from . import batch_norm, local_batches, own_step
from .base import Strategy
from .batch_sharder import BatchSharder
from .buffers import Buffers
from .gradients import GradientSum
from .group import Group
from .local_batches import LocalBatch
from .same_data import sampled_fingerprint

#: Parameters that may differ between processes.
PER_PROCESS = {"verbose", "device", "callbacks__print_log__sink"}


class Needs(NamedTuple):
    """What any process needs in a pass, beyond the loss of each batch."""

    batches: bool = True
    outputs: bool = True
    running_metrics: bool = True
    eager_steps: bool = True


class DataParallel(Strategy):
    """Callbacks see the loss of the whole batch, so all processes decide alike."""

    is_distributed = True

    def __init__(self, setup: FitSetup[ModelAdapter], group: Group) -> None:
        super().__init__(setup)
        self.group, self._sharder = group, BatchSharder(group)
        self._gradients = GradientSum(group, _ddp_settings(setup))
        self._stream: OwnStream | None = None
        self._needs = Needs()
        #: The sums of all processes' metrics, when they were last asked for.
        self._totals: Tensors | None = None

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        with self.group.session(), self.setup.hooks.muted(), closing(self._gradients):
            self.adapter.check_shareable()
            self.adapter.state.seed = self.group.first("the seed", seed)
            self.begin_training()
            yield

    def check_same_fit(self, data: object) -> None:
        params = self.setup.net.get_params(deep=False).items()
        plain = {name: value for name, value in params if isinstance(value, int | float | str)}
        shared = {name: plain[name] for name in sorted(plain.keys() - PER_PROCESS)}
        self._agree("parameters", shared)
        exact = fingerprint(data, self.adapter.hashable, follow_hidden=False)
        if len(set(self.group.exchange("the hashes of the data", exact))) > 1:
            self._agree("data", sampled_fingerprint(data, self.adapter.hashable))

    def begin_training(self) -> None:
        tensors = [*self.adapter.learnable(), *self.adapter.buffers()]
        shapes = [(each.shape, each.dtype) for each in tensors]
        self._agree("models or histories", (len(self.setup.net.history), shapes))
        self.group.broadcast(tensors)
        self.adapter.after_broadcast()

    def seed_epoch(self, seed: int, epoch: int) -> None:
        key = seed, Stream.RANK, epoch, self.group.data_parallel_rank
        self._stream = OwnStream(*key, device=self.setup.device)
        self._sharder.own_stream = self._stream.active

    def why_not_traced(self) -> str | None:
        if self.setup.net.sync_batchnorm:
            return "it has sync_batchnorm=True"
        has_hook = self._gradients.settings.comm_hook.value != "no"
        return "DistributedDataParallel has a comm_hook" if has_hook else None

    def begin_pass(self, training: bool, is_stock: bool, is_recorded: bool) -> None:
        having = self.setup.hooks.having
        is_seen = not is_stock or bool(self.adapter.overridden([*BATCH_HOOKS, "notify"]))
        keepers = having("collects_outputs" if training else "collects_valid_outputs")
        readers = keepers if not having("acts_per_batch") else keepers | having("reads_outputs")
        own = having("reads_batches"), readers, having("acts_per_batch")
        own_needs = [*(is_seen or bool(each) for each in own), not is_recorded]
        found = self.group.exchange(f"the {'train' if training else 'valid'} batches", own_needs)
        self._needs, self._totals = Needs(*map(any, zip(*found, strict=True))), None
        self._has_computed = self._has_own_updates = False
        self._survey()

    def batches(self, source: Iterable[Any], training: bool) -> Iterator[Any]:
        sharder, group = self._sharder, self.group
        if 1 < group.size == group.data_parallel_size:
            source = source.sharded(sharder) if hasattr(source, "sharded") else sharder.read(source)
        for batch in super().batches(source, training):
            counts, sharder.counts = sharder.counts, None
            if counts is None:
                yield batch
            elif self._needs.batches:
                parts = group.gather("a whole batch", local_batches.contents(batch))
                yield local_batches.rebuilt(parts[: len(list(filter(None, counts)))], batch)
            else:
                yield LocalBatch(
                    batch, counts, self._divisors(batch, counts), f"{sum(counts)} rows"
                )

    def loss_divisor(self, batch: Any) -> float | None:
        if not isinstance(batch, LocalBatch):
            return super().loss_divisor(batch)
        return None if batch.divisors is None else batch.divisors[1]

    def compute(self, step_fn: StepFunction, batch: Any, ends_window: bool = False) -> Step:
        local_batch = (
            batch if isinstance(batch, LocalBatch) else self._cut(self.adapter.as_batch(batch))
        )
        if self._needs.batches:  # A callback may have changed the model.
            self._survey()
        self._buffers.remember()
        step, loss = self._own_part(step_fn, local_batch, sync := self._sync(ends_window))
        loss = self._settle(local_batch, loss, sync is self._gradients)
        self._has_computed = True
        if self._needs.running_metrics:
            self._add_up_metrics()
        step = {key: value for key, value in step.items() if key != "loss"}
        step = self._joined(step, local_batch) if self._needs.outputs else step
        if (window := self.setup.progress.window) is not None:  # Each has measured its own rows.
            _mark_measured(window.batches[window.position])
        return {"y_pred": None, **step, "loss": torch.full((), loss, device=self.setup.device)}

    def whole_step(self, step_fn: StepFunction, batch: Any) -> Step:
        self._has_own_updates = True
        return self.compute(partial(own_step.run, self.setup, self.group, step_fn), batch)

    def end_pass(self) -> None:
        if self._has_computed and not self._needs.running_metrics:
            self._add_up_metrics()
        if self._has_own_updates:
            own_step.check_same_weights(self.adapter, self.group)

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

    # One batch

    def _survey(self) -> None:
        """Look up the model's tensors, which takes too long to do for each batch."""
        self._learnable = list({id(each): each for each in self.adapter.learnable()}.values())
        self._buffers = Buffers(self.adapter.buffers(), self.group)
        self._counts_rows = self.adapter.counts_rows()
        is_synced = self.setup.net.sync_batchnorm
        self._norms = batch_norm.torch_norms(self.adapter.all_modules()) if is_synced else None

    def _divisors(self, own: Any, counts: list[int]) -> tuple[float, float] | None:
        """Return the divisors of a batch, of which each process knows only its own rows."""
        count = counts[self.group.data_parallel_rank]
        if self._counts_rows:
            return count, sum(counts)
        if (divisor := self.adapter.loss_divisor(own)) is None:
            return None
        divisor = divisor if count else 0
        return divisor, sum(each for (each,) in self.group.signal("a divisor", divisor))

    def _cut(self, batch: Any) -> LocalBatch:
        """Return this process's portion of a whole batch."""
        counts, divisor = (
            local_batches.counts_of(n_rows(batch), self.group.data_parallel_size),
            self.loss_divisor,
        )
        own = local_batches.rows_of(
            batch, local_batches.span(counts, self.group.data_parallel_rank)
        )
        whole = divisor(batch)
        divisors = None if whole is None else (divisor(own) or 0, whole)
        return LocalBatch(own, counts, divisors, _topic(batch))

    def _sync(self, ends_window: bool) -> GradientSync | None:
        """Return what is to happen around the next backward pass."""
        if not ends_window:
            return None
        trained = [each for each in self._learnable if each.requires_grad]
        self._gradients.begin(trained, is_recorded=not self._needs.eager_steps)
        return self._gradients

    def _own_part(
        self, step_fn: StepFunction, local_batch: LocalBatch, sync: GradientSync | None
    ) -> tuple[Step, float]:
        """Run a step on this process's rows. Return its result and its term of the batch's loss."""
        progress, own, divisors = self.setup.progress, local_batch.own, local_batch.divisors
        outer, row_share = (
            progress.window,
            local_batch.counts[self.group.data_parallel_rank] / local_batch.n_rows,
        )
        share = 1.0 if divisors is None else divisors[0] / (divisors[1] or 1)
        if not row_share:  # The others need it in their sums, so it makes a step that counts as 0.
            share = 0.0
            _mark_measured(own)
        window = outer or Window([local_batch])
        row_shares = [window.row_shares[window.position] * row_share]
        progress.window = Window([own], [window.share * share], row_shares, sync)
        try:
            step = self._on_own_rows(step_fn, own, bool(row_share))
        finally:
            progress.window = outer
        # Rows with nothing to count, such as only ignored labels, have a mean of 0 / 0.
        is_all_empty = divisors is not None and not divisors[1]
        factor = row_share if is_all_empty else share
        loss = step["loss"].item() * factor if factor else 0.0
        if divisors is None:  # All processes ask, since that may gather sharded weights.
            loss += self.adapter.penalty() * (row_share - 1 if row_share else 0)
        return step, 0.0 if self.group.repeats_rows else loss

    def _on_own_rows(self, step_fn: StepFunction, rows: Any, counts: bool) -> Step:
        assert self._stream is not None
        with ExitStack() as stack:
            stack.enter_context(self._stream.active())
            stack.enter_context(self.adapter.own_randomness(self.group.data_parallel_rank))
            if not counts:  # The rows are another process's, which measures them.
                stack.enter_context(_metrics_unchanged(self.adapter))
            if self._norms is not None:
                window = self.setup.progress.window
                factor = window.share if window and self._has_own_updates else 1.0
                moments = batch_norm.Moments(self.group, counts, factor)
                stack.enter_context(batch_norm.synchronized(self._norms, moments))
                stack.enter_context(self.adapter.using_moments(moments))
            return step_fn(rows)

    def _settle(self, local_batch: LocalBatch, loss: float, sums_gradients: bool) -> float:
        """Make buffers and gradients those of the whole batch, and return its loss."""
        group, changes = self.group, self._buffers.changes()
        flags = changes + (self._gradients.end_step() if sums_gradients else [])
        may_differ = sums_gradients and self.adapter.overridden(["train_step_single"])
        checksum = self._gradients.checksum() if may_differ else 0.0
        found = group.signal(
            f"a batch of {local_batch.topic}", loss, zlib.crc32(bytes(flags)), checksum
        )
        losses, hashes, checksums = zip(*found, strict=True)
        if len(set(hashes)) > 1:
            flags = group.greatest("what has changed", flags)
        if sums_gradients:
            are_apart = len(set(checksums)) > 1 and all(map(math.isfinite, checksums))
            self._gradients.finish(flags[len(changes) :], are_apart)
        weight = (
            0
            if group.repeats_rows
            else local_batch.counts[group.data_parallel_rank] / local_batch.n_rows
        )
        self._buffers.settle(flags[: len(changes)], weight)
        return sum(losses)

    def _joined(self, step: Step, local_batch: LocalBatch) -> Step:
        """Return a step with the outputs for all rows, and give the portion all targets."""
        count = 0 if self.group.repeats_rows else local_batch.counts[self.group.data_parallel_rank]
        y = None if self._needs.batches else local_batch.own[1]
        sent = [count, local_batches.tensors_in(step), y] if count else None
        found = filter(None, self.group.gather("the outputs", sent))
        counts, outputs, targets = zip(*found, strict=True)
        local_batch[1] = local_batches.concatenated(targets, y)
        return local_batches.joined(step, outputs, counts)

    def _add_up_metrics(self) -> None:
        found = self.group.gather(
            "the metrics", [] if self.group.repeats_rows else self.adapter.metric_totals()
        )
        # A process that has never had rows has not built its metrics.
        built: list[Sequence[torch.Tensor]] = [each for each in found if len(each) == len(found[0])]
        self._totals = [sum(each[1:], each[0]) for each in zip(*built, strict=True)]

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


def _ddp_settings(setup: FitSetup[ModelAdapter]) -> DistributedDataParallelKwargs:
    settings = (
        getattr(setup.net.accelerator, "ddp_handler", None) or DistributedDataParallelKwargs()
    )
    if settings.dim or not settings.broadcast_buffers:
        raise ValueError(
            "DistributedDataParallelKwargs with dim or broadcast_buffers=False is not supported: "
            "rows are the first axis, and all processes keep the same buffers. Remove that option."
        )
    return settings


@contextmanager
def _metrics_unchanged(adapter: ModelAdapter) -> Iterator[None]:
    """Undo what a step adds to the model's metrics, such as the loss of each of its outputs."""
    before = {id(total): total.clone() for total in adapter.metric_totals()}
    yield
    for total in adapter.metric_totals():
        total.detach().copy_(before.get(id(total), torch.zeros_like(total)))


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
    return f"{n_rows(batch)} rows with the targets {labels}"
