"""`DataParallel`: each process computes on its own rows of every batch."""

import math
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from accelerate.utils import DistributedDataParallelKwargs
from skorch.history import History

from .._fit.accumulation import GradientSync, Window, is_keras_batch, n_rows, rows_of_output
from .._fit.model import FittedModel
from .._fit.plan import FitPlan, PassNeeds, StepOwner
from .._fit.progress import Progress
from .._storage.fingerprint import fingerprint
from .._utils.seeding import OwnStream, Stream
from .._utils.types import Params, Step, StepFunction, T, Tensors
from . import agreement, batch_norm, local_batches, own_step
from .base import Strategy
from .batch_sharder import BatchSharder
from .buffers import Buffers
from .gradients import GradientSum
from .group import Group
from .local_batches import LocalBatch
from .replica import Replica


@dataclass(kw_only=True)
class _PassState:
    """What `DataParallel` knows for the length of one pass over the batches.

    Attributes
    ----------
    needs
        What the user's code in any process needs of each batch.
    is_replayed
        Whether all processes replay a recorded step.
    counts_rows
        Whether the loss is divided by the number of rows.
    synced_norms
        Torch's batch norms, if the net has `sync_batchnorm`.
    has_own_updates
        Whether the model has applied gradients itself.
    totals
        The sums of all processes' metrics, when they were last asked for.
    """

    needs: PassNeeds = field(default_factory=PassNeeds)
    is_replayed: bool = False
    learnable: Tensors = field(default_factory=list)
    buffers: Buffers
    counts_rows: bool = False
    synced_norms: list[torch.nn.Module] | None = None
    has_computed: bool = False
    has_own_updates: bool = False
    totals: Tensors | None = None


@dataclass(eq=False, kw_only=True)
class DataParallel(Strategy):
    """Splits each batch among the processes, and sums their gradients.

    Several processes are one more kind of accumulation: each weights its loss by its share of the
    batch. Callbacks see the loss of the whole batch, so that all processes decide alike.
    """

    group: Group
    replica: Replica
    plan: FitPlan
    progress: Progress
    overrides_step_single: Callable[[], bool]
    ddp_settings: DistributedDataParallelKwargs

    def __post_init__(self) -> None:
        has_fixed_epochs = self.plan.steps_per_epoch is not None
        self._sharder = BatchSharder(self.group, has_fixed_epochs=has_fixed_epochs)
        self._gradients = GradientSum(self.group, self.ddp_settings)
        #: The random stream of this process's own rows in the current epoch.
        self._stream: OwnStream | None = None
        self._pass = _PassState(buffers=Buffers([], self.group))

    # The fit and its epochs

    @contextmanager
    def session(self, seed: int) -> Iterator[None]:
        with self.group.session(), closing(self._gradients):
            self.replica.check_shareable()
            self.model.seed = self.group.from_first("the seed", seed)
            yield

    def synchronize(self, n_past_epochs: int) -> None:
        tensors = [*self.model.learnable(), *self.model.buffers()]
        shapes = [(tensor.shape, tensor.dtype) for tensor in tensors]
        agreement.check_same(self.group, "models or histories", (n_past_epochs, shapes))
        self._broadcast(tensors)
        self.replica.after_broadcast()

    def _broadcast(self, tensors: Tensors) -> None:
        self.group.broadcast(tensors)

    def check_same_fit(self, params: Params, data: object, hashable: Callable[..., object]) -> None:
        agreement.check_same_parameters(self.group, params)
        agreement.check_same_data(self.group, data, hashable)

    def seed_epoch(self, seed: int, epoch: int) -> None:
        rank = self.group.data_parallel_rank
        self._stream = OwnStream(seed, Stream.RANK, epoch, rank, device=self.plan.step.device)
        self._sharder.own_stream = self._stream.active

    def end_epoch(self, history: History, stops: bool) -> bool:
        own_report = (stops, history[-1].get("dur"))
        reports = self.group.all_gather_object("the end of an epoch", own_report)
        _, first_duration = reports[0]
        if first_duration is not None:  # All histories get the first process's timing.
            history.record("dur", first_duration)
        return any(rank_stops for rank_stops, _ in reports)

    def from_first(self, topic: str, value: T) -> T:
        return self.group.from_first(topic, value)

    # A pass

    def begin_pass(
        self, plan: FitPlan, owner: StepOwner, *, training: bool, is_replayed: bool
    ) -> None:
        self.plan = plan

        # Ranks may have different callbacks, but must make the same collective calls.
        topic = f"the {'train' if training else 'valid'} batches"
        reports = self.group.all_gather_object(
            topic, (plan.pass_needs(training, owner), is_replayed)
        )
        self._pass = _PassState(
            needs=PassNeeds.union([needs for needs, _ in reports]),
            is_replayed=all(rank_replays for _, rank_replays in reports),
            buffers=self._pass.buffers,
        )
        self._survey()
        if self.group.data_parallel_size > 1:
            self.replica.begin_pass(training)

    def _survey(self) -> None:
        """Look up the model's tensors, which takes too long to do for each batch."""
        state = self._pass
        state.learnable = list({id(param): param for param in self.model.learnable()}.values())
        state.buffers = Buffers(self.model.changing_buffers(), self.group)
        state.counts_rows = self.model.counts_rows()
        if self.plan.step.sync_batchnorm:
            state.synced_norms = batch_norm.torch_norms(self.replica.all_modules())

    def batches(self, source: Iterable[Any], training: bool) -> Iterator[Any]:
        """Yield a `LocalBatch` for each batch, or the whole batch if any code needs that."""
        group = self.group
        sharder = self._sharder
        if group.size > 1 and group.size == group.data_parallel_size:
            source = sharder.share(source)

        for batch in super().batches(source, training):
            counts = sharder.counts
            whole_y = sharder.whole_y
            sharder.forget_batch()
            if counts is None:  # This process has loaded the whole batch.
                yield batch
            elif self._pass.needs.whole_batches:
                parts = group.all_gather("a whole batch", local_batches.to_plain_batch(batch))
                n_ranks_with_rows = sum(1 for count in counts if count)
                yield local_batches.join_batches(parts[:n_ranks_with_rows], batch)
            else:
                divisors = self._divisors(batch, counts, whole_y)
                yield LocalBatch(batch, counts, divisors, f"{sum(counts)} rows")

    def _divisors(
        self, own_rows: Any, counts: list[int], whole_y: torch.Tensor | None
    ) -> tuple[float, float] | None:
        """Return the divisors of this process's rows and of the whole batch; None for a sum."""
        n_own_rows = counts[self.group.data_parallel_rank]
        if self._pass.counts_rows:
            return n_own_rows, sum(counts)

        own_divisor = self.model.loss_divisor(own_rows)
        if own_divisor is None:
            return None
        if not n_own_rows:
            own_divisor = 0
        if whole_y is not None and self.replica.divisor_depends_only_on_y:
            # The targets stand in for X, which has the same length.
            return own_divisor, self.model.loss_divisor((whole_y, whole_y)) or 0
        signals = self.group.signal("a divisor", own_divisor)
        return own_divisor, sum(divisor for (divisor,) in signals)

    def loss_divisor(self, batch: Any) -> float | None:
        if not isinstance(batch, LocalBatch):
            return super().loss_divisor(batch)
        return None if batch.divisors is None else batch.divisors[1]

    def end_pass(self) -> None:
        if self._pass.has_computed and not self._pass.needs.running_metrics:
            self._add_up_metrics()
        if self._pass.has_own_updates:
            own_step.check_same_weights(self.model, self.group)

    def metrics(self, read: Callable[[], Params]) -> Params:
        if self._pass.totals is None:
            return read()
        return self.replica.read_metrics_from(self._pass.totals, read)

    def _add_up_metrics(self) -> None:
        own_totals = [] if self.group.repeats_rows else self.model.metric_totals()
        sums, *totals_of_others = self.group.all_gather("the metrics", own_totals)
        for totals in totals_of_others:
            if len(totals) == len(sums):  # A process that has never had rows has no metrics yet.
                sums = [so_far + total for so_far, total in zip(sums, totals, strict=True)]
        self._pass.totals = list(sums)

    # One batch

    def compute(self, step_fn: StepFunction, batch: Any, ends_window: bool = False) -> Step:
        if isinstance(batch, LocalBatch):
            local = batch
        else:
            local = self._cut(self.as_batch(batch, training=False))
        if self._pass.needs.whole_batches:  # A callback may have changed the model.
            self._survey()

        self._pass.buffers.remember()
        sync = self._gradient_sync_for_step(ends_window)
        with self.replica.measuring(self.group, self._row_share(local)):
            step, own_loss = self._step_on_own_rows(step_fn, local, sync)
            loss = self._combine(local, own_loss, sums_gradients=sync is self._gradients)

        self._pass.has_computed = True
        if self._pass.needs.running_metrics:
            self._add_up_metrics()
        step = {key: value for key, value in step.items() if key != "loss"}
        window = self.progress.window
        if self._pass.needs.outputs:
            step = self._with_all_outputs(step, local)
            if self._pass.needs.whole_batches and window is not None:
                self._note_rows_of_output(step, local, given=batch, original=window.batch)

        if window is not None:  # Each process has updated the metrics with its own rows.
            _mark_measured(window.batch)
        return {"y_pred": None, **step, "loss": torch.full((), loss, device=self.plan.step.device)}

    def whole_step(self, step_fn: StepFunction, batch: Any) -> Step:
        self._pass.has_own_updates = True
        combined_step = partial(own_step.run, self.replica, self.progress, self.group, step_fn)
        return self.compute(combined_step, batch)

    def _cut(self, batch: Any) -> LocalBatch:
        """Return this process's part of a whole batch."""
        counts = local_batches.counts_of(n_rows(batch), self.group.data_parallel_size)
        span = local_batches.span(counts, self.group.data_parallel_rank)
        own_rows = local_batches.rows_of(batch, span)

        whole_divisor = self.loss_divisor(batch)
        divisors = None
        if whole_divisor is not None:
            divisors = (self.loss_divisor(own_rows) or 0, whole_divisor)
        return LocalBatch(own_rows, counts, divisors, _topic(batch))

    def _gradient_sync_for_step(self, ends_window: bool) -> GradientSync | None:
        """Return what is to happen around the next backward pass."""
        if not ends_window:
            return None
        trained = [param for param in self._pass.learnable if param.requires_grad]
        self._gradients.begin(
            trained,
            is_replayed=self._pass.is_replayed,
            is_read_in_step=self.overrides_step_single(),
        )
        return self._gradients

    def _row_share(self, local: LocalBatch) -> float:
        return local.counts[self.group.data_parallel_rank] / local.n_rows

    def _loss_share(self, local: LocalBatch) -> float:
        """Return the factor for the loss of this process's rows, which is 1 if that is a sum."""
        if not self._row_share(local):
            return 0.0
        own_divisor, whole_divisor = local.divisors or (1, 1)
        return own_divisor / (whole_divisor or 1)

    def _step_on_own_rows(
        self, step_fn: StepFunction, local: LocalBatch, sync: GradientSync | None
    ) -> tuple[Step, float]:
        """Run a step on this process's rows. Return its result and its term of the batch's loss."""
        row_share = self._row_share(local)
        if not row_share:
            # This rank has no rows. It runs a zero-weight step, or the all-reduce would hang.
            _mark_measured(local.own)

        outer_window = self.progress.window
        window = outer_window or Window([local])
        own_window = Window(
            [local.own],
            shares=[window.share * self._loss_share(local)],
            row_shares=[window.row_share * row_share],
            sync=sync,
            needs_python=self.replica.watches_next_step(),
            needs_added_loss=self._weighs_added_loss_apart(local),
        )
        self.progress.window = own_window
        try:
            step = self._on_own_rows(step_fn, local.own, has_rows=bool(row_share))
        finally:
            self.progress.window = outer_window

        term = self._term_of_loss(step["loss"], local, own_window)
        return step, 0.0 if self.group.repeats_rows else term

    def _weighs_added_loss_apart(self, local: LocalBatch) -> bool:
        """Tell whether layers may add means over rows to a loss that is a mean over other units."""
        if self._pass.counts_rows or self._pass.has_own_updates or local.divisors is None:
            return False
        return self.replica.can_add_losses

    def _term_of_loss(self, own_loss: torch.Tensor, local: LocalBatch, window: Window) -> float:
        """Return what this process contributes to the loss of the whole batch."""
        row_share = self._row_share(local)
        if local.divisors is None:
            # Each process's sum has the whole penalty, of which it must keep its share only. All
            # processes ask for the penalty, since that may gather sharded weights.
            penalty = self.replica.penalty()
            return own_loss.item() - penalty * (1 - row_share) if row_share else 0.0

        # Rows with nothing to count, such as only ignored labels, have a mean of 0 / 0. If that
        # holds for the whole batch, its loss is what a single process would report.
        _, whole_divisor = local.divisors
        loss_share = self._loss_share(local) if whole_divisor else row_share
        term = own_loss.item() * loss_share if loss_share else 0.0

        if window.needs_added_loss and loss_share != row_share:
            # What layers have added counts by rows. The regularizers of weights need no such
            # correction, since they are the same in all processes.
            of_replay = window.added_loss
            added = self.replica.added_loss() if of_replay is None else of_replay.item()
            term += added * (row_share - loss_share)
        return term

    def _on_own_rows(self, step_fn: StepFunction, rows: Any, has_rows: bool) -> Step:
        """Run a step with this process's own random numbers, and with synchronized batch norms."""
        assert self._stream is not None
        with ExitStack() as scopes:
            scopes.enter_context(self._stream.active())
            scopes.enter_context(self.replica.own_randomness(self.group.data_parallel_rank))
            if not has_rows:  # The rows are another process's, which measures them.
                scopes.enter_context(_metrics_unchanged(self.model))
            if self._pass.synced_norms is not None:
                window = self.progress.window
                factor = window.share if window and self._pass.has_own_updates else 1.0
                moments = batch_norm.Moments(self.group, has_rows, factor)
                scopes.enter_context(batch_norm.synchronized(self._pass.synced_norms, moments))
                scopes.enter_context(self.replica.using_moments(moments))
            return step_fn(rows)

    def _combine(self, local: LocalBatch, own_loss: float, sums_gradients: bool) -> float:
        """Make buffers and gradients those of the whole batch, and return its loss."""
        # The flags say which buffers have changed, and what kind of gradient each weight has.
        flags = self._pass.buffers.changes()
        n_buffers = len(flags)
        own_checksum = 0.0
        if sums_gradients:
            flags = flags + self._gradients.end_step()
            if self.overrides_step_single():  # That method may have edited the gradients.
                own_checksum = self._gradients.checksum()

        # One small message is enough, unless it shows that the flags differ between processes.
        own_hash = zlib.crc32(bytes(flags))
        signals = self.group.signal(f"a batch of {local.topic}", own_loss, own_hash, own_checksum)
        if len({flags_hash for _, flags_hash, _ in signals}) > 1:
            flags = self.group.all_max("what has changed", flags)

        if sums_gradients:
            checksums = [checksum for _, _, checksum in signals]
            checksums_differ = len(set(checksums)) > 1 and all(map(math.isfinite, checksums))
            self._gradients.finish(flags[n_buffers:], checksums_differ)
        weight = 0 if self.group.repeats_rows else self._row_share(local)
        self._pass.buffers.average_changed(flags[:n_buffers], weight)
        return sum(loss for loss, _, _ in signals)

    def _with_all_outputs(self, step: Step, local: LocalBatch) -> Step:
        """Return a step with the outputs for all rows, and give the local batch all targets."""
        group = self.group
        rows = rows_of_output(local.own)
        n_own_rows = n_rows(rows) if self._has_own_rows(local) else 0
        own_y = None
        if not self._pass.needs.whole_batches:
            _, own_y, *_ = rows
        own_message = [n_own_rows, local_batches.tensors_in(step), own_y] if n_own_rows else None
        messages = [message for message in group.all_gather("the outputs", own_message) if message]

        counts = [count for count, _, _ in messages]
        outputs = [tensors for _, tensors, _ in messages]
        local.set_y(local_batches.concat_rows([y for _, _, y in messages], own_y))
        return local_batches.join_outputs(step, outputs, counts)

    def _note_rows_of_output(
        self, step: Step, local: LocalBatch, given: Any, original: Any
    ) -> None:
        """Tell the loop's whole batch which rows an override has passed on in its place."""
        has_override = self.plan.overridden("train_step", "train_step_single", "validation_step")
        if not (has_override and hasattr(original, "add_replacement")):
            return

        rows = rows_of_output(local.own)
        is_replaced = given is not original or rows is not local.own
        if not any(self.group.all_gather_object("whether rows were replaced", is_replaced)):
            return

        own_part = local_batches.to_plain_batch(rows) if self._has_own_rows(local) else None
        parts = [part for part in self.group.all_gather("the replaced rows", own_part) if part]
        replacement = original.add_replacement(local_batches.join_batches(parts, rows))
        replacement.y_pred = step.get("y_pred")

    def _has_own_rows(self, local: LocalBatch) -> bool:
        return local.counts[self.group.data_parallel_rank] > 0 and not self.group.repeats_rows


@contextmanager
def _metrics_unchanged(model: FittedModel) -> Iterator[None]:
    """Undo what a step adds to the model's metrics, such as the loss of each of its outputs."""
    before = {id(total): total.clone() for total in model.metric_totals()}
    yield
    for total in model.metric_totals():
        total.detach().copy_(before.get(id(total), torch.zeros_like(total)))


def _mark_measured(batch: Any) -> None:
    """Keep a Keras net from updating its metrics with a batch."""
    if is_keras_batch(batch):
        batch.measured = True


def _topic(batch: object) -> str:
    """Name a batch so that another one is likely to get another name."""
    y = batch[1] if isinstance(batch, tuple | list) and len(batch) > 1 else None
    # Larger targets, such as masks, may be augmented by a generator of the dataset's own.
    is_small = getattr(y, "ndim", 0) in (1, 2)
    labels = fingerprint(y, lambda value: value)[:8] if is_small else "unknown"
    return f"{n_rows(batch)} rows with the targets {labels}"
