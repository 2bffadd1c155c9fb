"""`steps_per_epoch`: epochs of a fixed number of batches, however many the data have."""

from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import count, islice
from typing import Any

from .._distributed.batch_sharder import BatchSharder
from .._utils.checks import check_count
from .._utils.devices import CPU
from .._utils.modules import replaced
from .._utils.seeding import OwnStream, Stream
from .._utils.types import Params

_END = object()


@dataclass(eq=False, kw_only=True)
class FixedEpochs:
    """Yields the next `n_steps` training batches on each iteration.

    Data that run out are started again. A cycle is one run through the data, and may span several
    epochs. Each cycle draws from a random stream of its own, so the batches do not depend on what
    the model or the callbacks draw, and a resumed fit finds its place by reading them again.

    Attributes
    ----------
    batches
        Yields the batches of one cycle, anew on each iteration.
    first_epoch
        How many epochs the net had behind it when the fit began. A further fit thus shuffles anew.
    resumed_epochs
        How many of the fit's epochs an earlier run has done.
    """

    batches: Iterable[Any]
    n_steps: int
    seed: int
    first_epoch: int
    resumed_epochs: int

    def __post_init__(self) -> None:
        self._remaining: Generator[Any, None, None] | None = None

    @property
    def batch_size(self) -> int | None:
        """The loader's batch size, or None if a dataset of the user's makes the batches."""
        return getattr(self.batches, "batch_size", None)

    def __len__(self) -> int:
        return self.n_steps

    def __iter__(self) -> Iterator[Any]:
        return self._next_epoch(sharder=None)

    def sharded(self, sharder: BatchSharder) -> Iterator[Any]:
        """Like iterating, but this process loads only its own rows where that is possible."""
        return self._next_epoch(sharder)

    def close(self) -> None:
        """End the threads and processes that are reading ahead."""
        if self._remaining is not None:
            self._remaining.close()

    def _next_epoch(self, sharder: BatchSharder | None) -> Iterator[Any]:
        if self._remaining is None:
            self._remaining = self._all_cycles(sharder)
            for _ in range(self.resumed_epochs * self.n_steps):
                next(self._remaining)
                if sharder is not None:
                    sharder.forget_batch()
        # Whatever reads ahead in the loop, such as accumulation, cannot take more than these.
        return islice(self._remaining, self.n_steps)

    def _all_cycles(self, sharder: BatchSharder | None) -> Generator[Any, None, None]:
        for number in count():
            is_empty = True
            for batch in self._cycle(number, sharder):
                is_empty = False
                yield batch
            if is_empty:
                raise ValueError(
                    f"The training data gave no further batch for steps_per_epoch={self.n_steps}. "
                    "Check that the dataset can be iterated again, and that drop_last leaves a "
                    "full batch."
                )

    def _cycle(self, number: int, sharder: BatchSharder | None) -> Iterator[Any]:
        """Load each batch of a cycle on the cycle's random streams, but yield it outside them."""
        key = (self.first_epoch, number)
        stream = OwnStream(self.seed, Stream.CYCLE, *key, device=CPU)
        own_rows_scope: Callable[[], Any] = nullcontext
        if sharder is not None:
            rank = sharder.group.data_parallel_rank
            rank_stream = OwnStream(self.seed, Stream.CYCLE_OF_RANK, *key, rank, device=CPU)
            own_rows_scope = partial(replaced, sharder, own_stream=rank_stream.active)

        with stream.active(), own_rows_scope():
            batches = iter(self.batches if sharder is None else sharder.share(self.batches))
        while True:
            with stream.active(), own_rows_scope():
                batch = next(batches, _END)
            if batch is _END:
                return
            yield batch


def checked_steps(steps_per_epoch: object) -> int | None:
    """Return the parameter `steps_per_epoch` as an `int` or None, or raise."""
    return None if steps_per_epoch is None else check_count("steps_per_epoch", steps_per_epoch, 1)


def check_call(steps_per_epoch: object, fit_params: Params) -> None:
    """Refuse a wrong `steps_per_epoch` before anything has tried to read endless data."""
    checked_steps(steps_per_epoch)
    if "steps_per_epoch" in fit_params:
        raise TypeError(
            "steps_per_epoch is no argument of fit. Use the parameter steps_per_epoch, in the "
            "constructor or with set_params."
        )


def own_loop_error(net_name: str) -> ValueError:
    return ValueError(
        f"{net_name} has a fit_loop that runs the epochs in place of AccelerateMixin's, so "
        "steps_per_epoch cannot be honoured. Set it to None, or override fit_loop in a class "
        "before the mixin and call super().fit_loop."
    )
