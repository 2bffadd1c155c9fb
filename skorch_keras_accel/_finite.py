"""Keeps a training step from leaving weights, statistics or optimizer state that are not finite.

Copying the weights before each update would slow a large model down. So a step with a moderate
gradient and a well-known optimizer goes ahead without a copy: its result is sure to be finite.
Any other step is made from a `Savepoint`, and undone if it goes wrong.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any

import torch
from torch import optim

from ._random import CPU
from ._savepoint import Finder, Savepoint, local_part, state_tensors, total_norm

#: Neither the square of a smaller gradient nor its product with a moderate rate can overflow.
LARGEST_GRADIENT = 1e12
#: Weights and optimizer state beyond this size are copied only for a suspicious gradient.
MOST_BYTES = 2**28
#: A buffer with more values than this is copied only for as long as steps change it.
SMALL_BUFFER = 2**16
#: These move each weight by a bounded multiple of its gradient, or of the learning rate.
BOUNDED_OPTIMIZERS = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad),
}

BAD_UPDATE = "The optimizer's state or the weights stopped being finite"
BAD_BUFFER = "A running statistic, such as a batch norm's, stopped being finite"


def are_moderate(
    rate: float, decay: float, epsilon: float, momenta: Sequence[float], dtype: torch.dtype
) -> bool:
    """Tell whether an optimizer's settings turn a moderate gradient into a finite update."""
    return (
        0 <= rate <= 1e3
        and 0 <= decay * max(rate, 1e-3) <= 1
        and epsilon >= 1e-20
        and all(0 <= each < 1 for each in momenta)
        and dtype != torch.float16
    )


def is_bounded(optimizer: Any) -> bool:
    """Tell whether an optimizer is sure to turn a moderate gradient into a finite update."""
    if hasattr(optimizer, "is_bounded"):
        return optimizer.is_bounded()
    return type(optimizer) in BOUNDED_OPTIMIZERS and all(
        are_moderate(
            group["lr"],
            group["weight_decay"],
            group.get("eps", 1.0),
            [*group.get("betas", ()), group.get("momentum", 0), group.get("alpha", 0)],
            dtype,
        )
        and not group.get("centered")
        for group in optimizer.param_groups
        for dtype in {param.dtype for param in group["params"]}
    )


class StepGuard:
    """Watches the training steps of one epoch.

    Parameters
    ----------
    buffers, trained : callable
        Return the tensors that a forward pass may change, and those that an update changes.
    optimizers : list of torch.optim.Optimizer
    is_constrained : bool
        Whether code other than the optimizers changes the weights in an update.
    in_any_process : callable
        Tells whether a condition holds in any process that has other shards of the weights.
    """

    def __init__(
        self,
        buffers: Finder,
        trained: Finder,
        optimizers: Sequence[optim.Optimizer],
        is_constrained: bool = False,
        in_any_process: Callable[[bool], bool] = bool,
    ) -> None:
        self._all_buffers, self._trained, self._optimizers = buffers, trained, optimizers
        self._is_constrained, self._in_any_process = is_constrained, in_any_process
        self._constant = {name for name, each in buffers().items() if each.nbytes > MOST_BYTES}
        self._before_step: Savepoint | None = None
        self._before_update: Savepoint | None = None
        self._has_checked_buffers = self._has_been_asked = False
        #: What has gone wrong in the current step, as the start of a sentence.
        self.symptom: str | None = None

    def begin_step(self, will_ask: bool) -> None:
        """Call this before the forward pass. `will_ask` promises a call to `allows_update`."""
        self.symptom, self._has_checked_buffers = None, False
        self._before_step, self._before_update = Savepoint(self._buffers), None
        if not (will_ask or self._has_been_asked) and self._is_small():
            self._before_update = self._save_trained()

    def allows_update(self, gradients: Sequence[torch.Tensor]) -> bool:
        """Call this between the backward pass and the update, and make none if it says no."""
        self._has_been_asked = True
        if self._has_spoiled_buffers():
            self.symptom = BAD_BUFFER
            return False
        is_moderate = total_norm(map(local_part, gradients)) <= LARGEST_GRADIENT
        is_sure = not self._is_constrained and all(map(is_bounded, self._optimizers))
        needs_copy = self._in_any_process(not is_moderate or (not is_sure and self._is_small()))
        if needs_copy and self._before_update is None:
            self._before_update = self._save_trained()
        return True

    def end_step(self, loss_has_diverged: bool, was_skipped: bool) -> None:
        """Undo the step if it has gone wrong. `was_skipped` means that a GradScaler refused it."""
        saved = self._before_update
        if saved is not None and self._in_any_process(saved.is_spoiled()):
            self.symptom = self.symptom or BAD_UPDATE
        elif (saved is not None or not self._has_checked_buffers) and self._has_spoiled_buffers():
            if was_skipped:  # An overflow in fp16 is no error, but must not stay in the statistics.
                return self.undo_step()
            self.symptom = BAD_BUFFER
        if self.symptom is not None or loss_has_diverged:
            return self.undo_step()
        self._note_constant_buffers()
        self._before_step = self._before_update = None

    def undo_step(self) -> None:
        for saved in (self._before_step, self._before_update):
            if saved is not None:
                saved.restore()
        self._before_step = self._before_update = None

    def _buffers(self) -> Mapping[Hashable, torch.Tensor]:
        return {k: v for k, v in self._all_buffers().items() if k not in self._constant}

    def _has_spoiled_buffers(self) -> bool:
        self._has_checked_buffers, saved = True, self._before_step
        return saved is not None and bool(saved.values) and saved.is_spoiled(counts_new=False)

    def _note_constant_buffers(self) -> None:
        assert self._before_step is not None
        for name, before in self._before_step.values.items():
            if before.numel() > SMALL_BUFFER:
                now = self._all_buffers().get(name)
                if now is not None and torch.equal(before, local_part(now)):
                    self._constant.add(name)

    def _is_small(self) -> bool:
        slots = [each for optimizer in self._optimizers for each in state_tensors(optimizer)]
        return sum(each.nbytes for each in (*self._trained().values(), *slots)) <= MOST_BYTES

    def _save_trained(self) -> Savepoint:
        return Savepoint(self._trained, self._optimizers, None if self._is_small() else CPU)
