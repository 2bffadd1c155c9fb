"""`EpochBar`: the progress of an epoch that lasts long enough for somebody to wait for it."""

import sys
import time
from collections import deque
from contextlib import suppress
from statistics import fmean
from typing import Any

import torch
from tqdm import tqdm

#: The seconds before the bar appears, and between two drawings.
DELAY, INTERVAL = 2.0, 0.2
#: The loss that is shown is the mean over this many batches.
RECENT = 50


class _Bar(tqdm):
    monitor_interval = 0  # Else tqdm starts a thread that it never ends.


class EpochBar:
    """Counts the batches of one epoch. It only reads their losses when it draws."""

    def __init__(self, epoch: int) -> None:
        self._epoch, self._done, self._name = epoch, 0, "loss"
        self._total: int | None = None
        self._start = time.monotonic()
        self._due = self._start + DELAY
        self._losses: deque[float | torch.Tensor] = deque(maxlen=RECENT)
        self._bar: _Bar | None = None

    def begin_pass(self, prefix: str, batches: Any) -> None:
        self._name, self._total = f"{prefix}_loss", None
        self._losses.clear()
        with suppress(TypeError):  # A stream has no length.
            self._total = self._done + len(batches)

    def tick(self, loss: float | torch.Tensor) -> None:
        """Count one batch."""
        self._done += 1
        self._losses.append(loss)
        if (now := time.monotonic()) >= self._due:
            self._due = now + INTERVAL
            self._draw(now - self._start)

    def _draw(self, elapsed: float) -> None:
        if self._bar is None:
            # The line is made below, since its clock has to start with the epoch.
            self._bar = _Bar(file=sys.stdout, leave=False, bar_format="{desc}")
        done = min(self._done, self._total or self._done)  # Undone steps are made twice.
        loss = f"{self._name}={fmean(map(float, self._losses)):.4f}"
        width, label = self._bar.ncols or 80, f"Epoch {self._epoch}"
        line = _Bar.format_meter(
            done, self._total, elapsed, width, label, unit="batch", postfix=loss
        )
        self._bar.set_description_str(line)

    def close(self) -> None:
        """Wipe the bar, to make way for the epoch's line."""
        if self._bar is not None:
            self._bar.close()
