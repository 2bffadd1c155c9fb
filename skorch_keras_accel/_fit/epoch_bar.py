"""`EpochBar`: the progress of an epoch that lasts long enough for somebody to wait for it."""

import sys
import time
from collections import deque
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

#: The seconds before the bar appears.
DELAY = 2.0
#: The seconds between two drawings.
INTERVAL = 0.2
#: The loss that is shown is the mean over this many batches.
RECENT_BATCHES = 50


class _Bar(tqdm):
    monitor_interval = 0  # Otherwise tqdm starts a thread that it never ends.


class EpochBar:
    """A progress bar over the training and validation batches of one epoch.

    A loss may be a tensor on a GPU, so the bar reads the losses only when it is drawn.
    """

    def __init__(self, epoch: int) -> None:
        self._epoch = epoch
        self._batches_done = 0
        self._total_batches: int | None = None
        self._loss_name = "loss"
        self._losses: deque[float | torch.Tensor] = deque(maxlen=RECENT_BATCHES)
        self._start_time = time.monotonic()
        self._next_draw_time = self._start_time + DELAY
        self._bar: _Bar | None = None

    def begin_pass(self, prefix: str, batches: Any) -> None:
        """Add the batches of the "train" or "valid" pass to the total, and show their loss."""
        self._loss_name = f"{prefix}_loss"
        self._losses.clear()
        try:
            self._total_batches = self._batches_done + len(batches)
        except TypeError:  # A stream has no length.
            self._total_batches = None

    def tick(self, loss: float | torch.Tensor) -> None:
        """Count one batch, and draw the bar if that is due."""
        self._batches_done += 1
        self._losses.append(loss)

        now = time.monotonic()
        if now >= self._next_draw_time:
            self._next_draw_time = now + INTERVAL
            self._draw(elapsed=now - self._start_time)

    def _draw(self, elapsed: float) -> None:
        if self._bar is None:
            # tqdm's clock would start now and not with the epoch, so the whole line is made below.
            self._bar = _Bar(file=sys.stdout, leave=False, bar_format="{desc}")

        batches_done = self._batches_done
        if self._total_batches:
            # A step that is undone and made again is counted twice.
            batches_done = min(batches_done, self._total_batches)

        mean_loss = fmean(float(loss) for loss in self._losses)
        line = _Bar.format_meter(
            n=batches_done,
            total=self._total_batches,
            elapsed=elapsed,
            ncols=self._bar.ncols or 80,
            prefix=f"Epoch {self._epoch}",
            unit="batch",
            postfix=f"{self._loss_name}={mean_loss:.4f}",
        )
        self._bar.set_description_str(line)

    def close(self) -> None:
        """Wipe the bar, to make way for the epoch's line."""
        if self._bar is not None:
            self._bar.close()
