"""On a GPU, steps run without being read back, and are checked together afterwards.

Reading a loss makes the host wait for the device, which then idles while the next batch is loaded.
This is for any net and any engine; a traced Keras net on arrays has the faster chunks.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from itertools import islice
from typing import Any

import torch
from skorch.history import History

from .._callbacks.traits import BATCH_HOOKS
from .._compat.torch import tree_flatten, tree_leaves, tree_unflatten
from .._utils.devices import download
from .._utils.history import batch_rows
from .._utils.seeding import CPU, set_torch_state, torch_state
from .._utils.types import Step
from .accumulation import Window
from .adapter import needs_closure
from .context import FitContext
from .finite import Savepoint

#: A run ends after so many updates, or once its batches and outputs take so much memory.
MOST_WINDOWS, MOST_BYTES = 64, 2**27
#: A net that overrides one of these may look at each step as it is made.
LOOP_METHODS = (*BATCH_HOOKS, "notify", "train_step", "_step_optimizer")


def is_possible(fit: FitContext, training: bool) -> bool:
    """Tell whether nothing needs a step's result before the next step."""
    if fit.device == CPU or fit.strategy.is_distributed or type(fit.net.history) is not History:
        return False
    traits = map(fit.hooks.traits, fit.hooks.having("acts_per_batch").values())
    only_clips = all(each.uses_gradients and not each.may_change_model for each in traits)
    if not only_clips or fit.adapter.overridden(LOOP_METHODS) or fit.progress.stopping:
        return False
    has_closure = any(map(needs_closure, fit.adapter.optimizers()))
    return not training or (
        fit.precision.scaler is None and not has_closure and fit.guard.is_small()
    )


class UncheckedRuns:
    """Runs windows of batches unchecked.

    Parameters
    ----------
    compute : callable
        Makes the step for the current batch of a window.
    finish : callable
        Takes the index of a batch's row in the history, the batch, its step and its loss.
    """

    def __init__(
        self,
        fit: FitContext,
        training: bool,
        compute: Callable[[Window, object], Step],
        finish: Callable[[int, object, Step, float], None],
    ) -> None:
        self.fit, self.training, self.compute, self.finish = fit, training, compute, finish
        readers = "collects_outputs" if training else "collects_valid_outputs"
        self.keeps_outputs = bool(fit.hooks.having(readers))

    def __call__(self, windows: Iterable[Window]) -> Iterator[Window]:
        """Yield the windows that are left to checked steps: the first, and those of a failed run.

        The first step creates the optimizer's state, which a savepoint must have.
        """
        windows = iter(windows)
        yield from islice(windows, self.training and not self.fit.progress.n_updates)
        while (first := next(windows, None)) is not None:
            yield from self._run(first, windows)

    def _run(self, first: Window, further: Iterator[Window]) -> list[Window]:
        fit, rows, start = self.fit, batch_rows(self.fit.net.history), self._starting_point()
        taken, steps, first_row, size = [first], list[tuple[object, Step, float]](), len(rows), 0
        error: BaseException | None = None
        try:
            for window in taken:
                size += self._compute(window, steps)
                if len(taken) < MOST_WINDOWS and size < MOST_BYTES:
                    taken += islice(further, 1)
        except BaseException as caught:
            error = caught
        results = _on_host([step for _, step, _ in steps])
        losses = [step["loss"].item() for step in results]
        # A batch with nothing to count, such as only ignored labels, has a mean of 0 / 0.
        counted = (loss for loss, (_, _, share) in zip(losses, steps, strict=True) if share)
        if start is not None and (not all(map(math.isfinite, counted)) or start[0].is_spoiled()):
            del rows[first_row:]
            self._go_back(*start, taken)
            if error is None or isinstance(error, Exception):  # The checked steps meet it again.
                return taken
        else:
            del rows[first_row + len(steps) :]
            fit.progress.n_updates += self.training * (len(taken) - (error is not None))
            for index, ((batch, _, _), step) in enumerate(zip(steps, results, strict=True)):
                self.finish(first_row + index, batch, step, losses[index])
        if error is not None:
            raise error
        return []

    def _compute(self, window: Window, steps: list[tuple[object, Step, float]]) -> int:
        """Add the steps of a window to a list, and return how many bytes that keeps alive."""
        size, progress = 0, self.fit.progress
        progress.checks_steps = False
        try:
            for position, batch in enumerate(window.batches):
                window.position = position
                step = self.compute(window, batch)
                if not self.keeps_outputs:
                    step = {"loss": step["loss"].detach(), "y_pred": None}
                steps.append((batch, step, window.share))
                kept = tree_leaves([list(batch) if isinstance(batch, tuple) else batch, step])
                size += sum(each.numel() * each.itemsize for each in kept if torch.is_tensor(each))
        finally:
            progress.checks_steps = True
            window.losses.clear()
        return size

    def _starting_point(self) -> tuple[Savepoint, torch.Tensor] | None:
        if not self.training:
            return None
        adapter, guard = self.fit.adapter, self.fit.guard
        totals: Any = {id(each): each for each in adapter.metric_totals()}
        saved = Savepoint(
            lambda: {**guard.buffers(), **guard.trained(), **totals}, guard.optimizers
        )
        return saved, torch_state(self.fit.device)

    def _go_back(self, saved: Savepoint, random_state: torch.Tensor, taken: list[Window]) -> None:
        saved.restore()
        set_torch_state(random_state, self.fit.device)
        self.fit.adapter.zero_grad()
        for batch in (batch for window in taken for batch in window.batches):
            if hasattr(batch, "measured"):
                batch.measured = False


def _on_host(steps: list[Step]) -> list[Step]:
    values, structure = tree_flatten(steps)
    on_host = iter(download([each for each in values if torch.is_tensor(each)]))
    return tree_unflatten([next(on_host) if torch.is_tensor(v) else v for v in values], structure)
