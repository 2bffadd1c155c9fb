"""On a GPU, the loop reads the results of its steps only now and then.

Reading a loss makes the host wait for the device, which then idles while the next batch is loaded.
This is for any net and any engine; a traced Keras net on arrays has the faster chunks.
"""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice
from typing import NamedTuple

import torch

from .._compat.torch import tree_flatten, tree_leaves, tree_unflatten
from .._utils.devices import download
from .._utils.types import Params, Step
from .accumulation import Window, is_keras_batch
from .progress import Progress
from .savepoint import Savepoint
from .unchecked import run_unchecked

#: A run ends after so many windows, or once its batches and outputs take so much memory.
MOST_WINDOWS = 64
MOST_BYTES = 2**27


class _Made(NamedTuple):
    """A step that has been made, with its batch and that batch's share of its window."""

    batch: object
    step: Step
    share: float


@dataclass
class _Run:
    """The windows whose steps are read together. `first_row` is their place in the history."""

    first_row: int
    windows: list[Window]
    made: list[_Made] = field(default_factory=list)
    n_finished_windows: int = 0
    n_bytes: int = 0


@dataclass
class DeferredSteps:
    """Makes the steps of one pass, and records them in runs of many windows.

    Attributes
    ----------
    compute
        Makes the step for the current batch of a window.
    record
        Takes the index of a batch's row in the history, the batch, its step and its loss.
    history_rows
        Returns the history's rows for the batches of the epoch.
    keeps_outputs
        Whether a callback needs the model's outputs.
    """

    compute: Callable[[Window, object], Step]
    record: Callable[[int, object, Step, float], None]
    history_rows: Callable[[], list[Params]]
    progress: Progress
    keeps_outputs: bool

    def validate(self, windows: Iterable[Window]) -> None:
        """Make all steps. There is nothing to check or to undo."""
        windows = iter(windows)
        for first in windows:
            run = _Run(len(self.history_rows()), [first])
            try:
                self._make_steps(run, windows)
            finally:
                self._read(run)
                self._record(run)

    def train(
        self,
        windows: Iterable[Window],
        *,
        save: Callable[[], Savepoint],
        zero_grad: Callable[[], None],
        device: torch.device,
    ) -> Iterator[Window]:
        """Make the steps, but yield the windows that the loop must make one by one.

        Those are the windows of a run that has left values which are not finite, and the first of
        the fit, whose step creates the optimizer's state for a savepoint to hold.
        """
        windows = iter(windows)
        if not self.progress.n_updates:
            yield from islice(windows, 1)
        for first in windows:
            run = _Run(len(self.history_rows()), [first])
            if not self._train_run(run, windows, save(), zero_grad, device):
                yield from run.windows

    def _train_run(
        self,
        run: _Run,
        further: Iterator[Window],
        savepoint: Savepoint,
        zero_grad: Callable[[], None],
        device: torch.device,
    ) -> bool:
        def read_losses() -> list[float]:
            self._read(run)
            # A batch with nothing to count, such as only ignored labels, has a mean of 0 / 0.
            return [made.step["loss"].item() for made in run.made if made.share]

        def keep() -> None:
            self.progress.n_updates += run.n_finished_windows
            self._record(run)

        def undo() -> None:
            del self.history_rows()[run.first_row :]
            zero_grad()
            for window in run.windows:
                for batch in window.batches:
                    if is_keras_batch(batch):  # The savepoint has restored the metrics too.
                        batch.measured = False

        return run_unchecked(
            lambda: self._make_steps(run, further),
            read_losses=read_losses,
            keep=keep,
            undo=undo,
            savepoint=savepoint,
            device=device,
        )

    def _make_steps(self, run: _Run, further: Iterator[Window]) -> None:
        """Make the steps of a run's window, and take further windows until the run is full."""
        while run.n_finished_windows < len(run.windows):
            self._make_window(run, run.windows[-1])
            run.n_finished_windows += 1
            if len(run.windows) < MOST_WINDOWS and run.n_bytes < MOST_BYTES:
                run.windows.extend(islice(further, 1))

    def _make_window(self, run: _Run, window: Window) -> None:
        self.progress.checks_steps = False
        try:
            for position, batch in enumerate(window.batches):
                window.position = position
                step = self.compute(window, batch)
                if not self.keeps_outputs:
                    step = {"loss": step["loss"].detach(), "y_pred": None}
                run.made.append(_Made(batch, step, window.share))
                run.n_bytes += _n_bytes(batch, step)
        finally:
            self.progress.checks_steps = True
            window.losses.clear()

    def _read(self, run: _Run) -> None:
        """Bring the results of all steps to the host, in one transfer."""
        values, structure = tree_flatten([made.step for made in run.made])
        on_host = iter(download([value for value in values if torch.is_tensor(value)]))
        values = [next(on_host) if torch.is_tensor(value) else value for value in values]
        steps = tree_unflatten(values, structure)
        run.made = [made._replace(step=step) for made, step in zip(run.made, steps, strict=True)]

    def _record(self, run: _Run) -> None:
        # A step that was interrupted has left an empty row.
        del self.history_rows()[run.first_row + len(run.made) :]
        for row, made in enumerate(run.made, start=run.first_row):
            self.record(row, made.batch, made.step, made.step["loss"].item())


def _n_bytes(batch: object, step: Step) -> int:
    """Return how much memory the tensors of a batch and of its step take."""
    # torch does not look into a subclass of tuple, such as a Keras net's batch.
    contents = list(batch) if isinstance(batch, tuple) else batch
    tensors = [value for value in tree_leaves([contents, step]) if torch.is_tensor(value)]
    return sum(tensor.numel() * tensor.itemsize for tensor in tensors)
