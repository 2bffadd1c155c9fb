"""`EpochsAhead`: lets a stack make several epochs of a net in one turn.

The fit still goes through each of those epochs, with its history and its callbacks. In place of
making a pass, it takes the stack's result, which leaves the model as that pass would have. So
whatever the fit does not take, as after an early stop, has never reached the model.
"""

from collections import deque
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from itertools import cycle
from typing import NamedTuple

from .._data import Batch, Loader
from .._data.loading import Order
from .._fit.plan import FitPlan
from .._fit.progress import Progress
from .._tracing.stacking.member import EpochStart, Member, PassResult, PassSteps
from .._utils.devices import CPU
from .._utils.seeding import Stream, torch_generator
from .._utils.types import Tensors
from .stacked import StackRequests

#: Limits on what a net asks for in one turn. The work after an early stop is lost, and is measured
#: by the size of the steps' tensors. Each epoch's result keeps the weights and optimizer's state.
MAX_EPOCHS = 10
MAX_STEP_BYTES = 2**27
MAX_SAVED_BYTES = 2**21


class ReadyPass(NamedTuple):
    """A stack's result for a pass over `batches`. `rows` has all their rows, unshuffled."""

    batches: Loader
    rows: Batch
    result: PassResult


@dataclass(eq=False)
class EpochsAhead:
    """Asks a stack for the next epochs of one fit, and keeps their passes until they are due."""

    plan: FitPlan
    progress: Progress
    stacks: StackRequests

    def __post_init__(self) -> None:
        self._ready: deque[ReadyPass] = deque()
        self._valid_batches: Iterable[Batch] | None = None

    @property
    def has_ready_passes(self) -> bool:
        return bool(self._ready)

    def before_pass(self, batches: Iterable[Batch], training: bool) -> None:
        """Note the validation batches, and discard the results if they are for another pass."""
        if not training:
            self._valid_batches = batches
        if self._ready and self._ready[0].batches is not batches:
            self.forget()

    def forget(self) -> None:
        self._ready.clear()

    def take(self) -> ReadyPass | None:
        return self._ready.popleft() if self._ready else None

    def request(
        self,
        train_batches: Loader,
        steps_on: Callable[..., PassSteps | None],
        metric_variables: Callable[[], Tensors],
    ) -> None:
        """At the start of an epoch, have a stack make it and the next ones, if that is possible.

        `steps_on` takes some rows, their `Order` and `training`. It returns the steps of that pass,
        if all are recorded. `metric_variables` returns those that each pass resets.
        """
        loaders = self._loaders(train_batches)
        if loaders is None or train_batches.in_memory is None:
            return

        all_rows = []
        passes = []
        for loader in loaders:
            assert loader.in_memory is not None
            all_rows.append(loader.in_memory.read())
            steps = steps_on(all_rows[-1], loader.in_memory.order, training=loader is train_batches)
            if steps is None:
                return
            passes.append(steps)

        member = Member(
            passes,
            self.plan.step.device,
            start_epoch=partial(self._start_epoch, train_batches.in_memory.order),
            metric_variables=metric_variables(),
        )
        if member.has_own_update or not self.stacks.may_offer(member):
            return
        n_epochs_left = self.progress.last_epoch - self.progress.epoch + 1
        member.n_epochs = min(n_epochs_left, _affordable_epochs(member))

        results = self.stacks.offer(member, epoch_length=sum(map(len, loaders)))
        self._ready.extend(map(ReadyPass, cycle(loaders), cycle(all_rows), results))

    def _loaders(self, train_batches: Loader) -> list[Loader] | None:
        """Return the batches of each pass of an epoch, or None if they cannot be known ahead."""
        # A callback that scores the training batches would need the rows in the epoch's order.
        if not self.plan.only_observes_epochs or self.plan.collects_outputs(training=True):
            return None
        valid_batches = self._valid_batches
        if valid_batches is None:
            return [train_batches]

        if type(valid_batches) is not Loader or valid_batches.in_memory is None:
            return None
        # The order of shuffled validation rows would depend on what the training steps draw.
        return None if valid_batches.in_memory.order.shuffle else [train_batches, valid_batches]

    def _start_epoch(self, order: Order, index: int) -> EpochStart:
        """Draw what the fit would at the start of an epoch, `index` epochs from the current one."""
        key = (self.progress.seed, Stream.EPOCH, self.progress.epoch + index)
        generator = torch_generator(*key, device=CPU)
        positions = order.draw(generator)

        device = self.plan.step.device
        if device != CPU:
            generator = torch_generator(*key, device=device)
        return EpochStart(order=positions, random_state=generator.get_state())


def _affordable_epochs(member: Member) -> int:
    step_bytes = member.main.chunk.n_steps * member.main.step.n_bytes
    saved_bytes = sum(tensor.nbytes for tensor in member.tensors)
    within_limits = min(MAX_STEP_BYTES // step_bytes, MAX_SAVED_BYTES // saved_bytes, MAX_EPOCHS)
    return max(1, within_limits)
