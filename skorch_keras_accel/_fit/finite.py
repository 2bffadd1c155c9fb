"""Keeps a training step from leaving weights, statistics or optimizer state that are not finite.

Copying the weights before each update would slow a large model down. So a step with a moderate
gradient and a well-known optimizer goes ahead without a copy, because its result is sure to be
finite. Before any other update, a `Savepoint` is made, and restored if the update goes wrong.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from .._utils.devices import CPU
from .._utils.tensors import local_part, total_norm
from .._utils.types import Params
from .savepoint import Finder, Savepoint, state_tensors

#: Up to this norm, neither a gradient's square nor its product with a moderate rate overflows.
LARGEST_GRADIENT = 1e12
#: Weights and optimizer state beyond this size are copied only for a suspicious gradient.
MOST_BYTES = 2**28
#: A buffer with more values than this is copied only for as long as steps change it.
SMALL_BUFFER = 2**16
#: Optimizers that move each weight by a bounded multiple of its gradient or of the learning rate.
BOUNDED_OPTIMIZERS = {
    optim.SGD,
    optim.Adam,
    optim.AdamW,
    optim.Adamax,
    optim.NAdam,
    optim.RAdam,
    optim.RMSprop,
    optim.Adagrad,
}

BAD_UPDATE = "The optimizer's state or the weights stopped being finite"
BAD_BUFFER = "A running statistic, such as a batch norm's, stopped being finite"


def are_moderate(
    rate: float, decay: float, epsilon: float, momenta: Sequence[float], dtype: torch.dtype
) -> bool:
    """Tell whether an optimizer's settings turn a moderate gradient into a finite update."""
    has_small_steps = 0 <= rate <= 1e3 and 0 <= decay * max(rate, 1e-3) <= 1
    is_stable = epsilon >= 1e-20 and all(0 <= momentum < 1 for momentum in momenta)
    return has_small_steps and is_stable and dtype != torch.float16


def is_bounded(optimizer: Any) -> bool:
    """Tell whether an optimizer is sure to turn a moderate gradient into a finite update."""
    if hasattr(optimizer, "is_bounded"):
        return optimizer.is_bounded()
    if type(optimizer) not in BOUNDED_OPTIMIZERS:
        return False
    return all(_has_moderate_settings(group) for group in optimizer.param_groups)


def _has_moderate_settings(group: Params) -> bool:
    # Centered RMSprop takes the root of a difference, which rounding can make negative.
    if group.get("centered"):
        return False

    momenta = [*group.get("betas", ()), group.get("momentum", 0), group.get("alpha", 0)]
    dtypes = {param.dtype for param in group["params"]}
    return all(
        are_moderate(
            rate=group["lr"],
            decay=group["weight_decay"],
            epsilon=group.get("eps", 1.0),
            momenta=momenta,
            dtype=dtype,
        )
        for dtype in dtypes
    )


@dataclass(eq=False)
class StepGuard:
    """Undoes any training step of one epoch that leaves values which are not finite.

    Parameters
    ----------
    buffers, trained : callable
        Return the tensors that a forward pass may change, and those that an update changes.
    optimizers : list of torch.optim.Optimizer
        The optimizers, whose state is restored together with the weights.
    is_constrained : bool
        Whether code other than the optimizers changes the weights in an update.
    in_any_process : callable
        Tells whether a condition holds in any process that has other shards of the weights.

    Attributes
    ----------
    symptom : str or None
        What has gone wrong in the current step, as the start of an error message.
    """

    buffers: Finder
    trained: Finder
    optimizers: Sequence[Optimizer]
    is_constrained: bool
    in_any_process: Callable[[bool], bool]

    def __post_init__(self) -> None:
        self.symptom: str | None = None
        # The names of the buffers that are too large to copy, or are large and found constant.
        self._uncopied = {
            name for name, buffer in self.buffers().items() if buffer.nbytes > MOST_BYTES
        }
        # The buffers before the current step, and the weights and optimizer state if need be.
        self._saved_buffers: Savepoint | None = None
        self._saved_weights: Savepoint | None = None
        # Whether the current step has checked the buffers.
        self._has_checked_buffers = False
        # Whether any step of the epoch has called `allows_update`.
        self._has_been_asked = False

    def begin_step(self, will_ask: bool) -> None:
        """Save what a step may spoil. Call this before the forward pass.

        `will_ask` promises a call to `allows_update`, which then decides whether to copy the
        weights. Without that call, this is the last chance to copy them.
        """
        self.symptom = None
        self._has_checked_buffers = False
        self._saved_buffers = Savepoint(self._buffers_to_copy)
        self._saved_weights = None

        expects_to_be_asked = will_ask or self._has_been_asked
        if not expects_to_be_asked and self.is_small():
            self._saved_weights = self._save_weights()

    def allows_update(self, gradients: Sequence[torch.Tensor]) -> bool:
        """Tell whether to make the update, and copy the weights first if it could spoil them.

        Call this between the backward pass and the update.
        """
        self._has_been_asked = True
        if self._check_buffers_spoiled():
            self.symptom = BAD_BUFFER
            return False

        is_gradient_moderate = total_norm(map(local_part, gradients)) <= LARGEST_GRADIENT
        is_update_bounded = not self.is_constrained and all(map(is_bounded, self.optimizers))
        wants_copy = not is_gradient_moderate or (not is_update_bounded and self.is_small())
        if self.in_any_process(wants_copy) and self._saved_weights is None:
            self._saved_weights = self._save_weights()
        return True

    def end_step(self, loss_has_diverged: bool, was_skipped: bool) -> None:
        """Undo the step if it has gone wrong. `was_skipped` means that a GradScaler refused it."""
        saved_weights = self._saved_weights
        must_check_buffers = saved_weights is not None or not self._has_checked_buffers
        if saved_weights is not None and self.in_any_process(saved_weights.is_spoiled()):
            self.symptom = self.symptom or BAD_UPDATE
        elif must_check_buffers and self._check_buffers_spoiled():
            if was_skipped:  # An overflow in fp16 is no error, but must not stay in the statistics.
                self.undo_step()
                return
            self.symptom = BAD_BUFFER

        if self.symptom is not None or loss_has_diverged:
            self.undo_step()
        else:
            self._note_constant_buffers()
            self._drop_savepoints()

    def undo_step(self) -> None:
        """Restore all that has been saved since `begin_step`."""
        for savepoint in (self._saved_buffers, self._saved_weights):
            if savepoint is not None:
                savepoint.restore()
        self._drop_savepoints()

    def is_small(self) -> bool:
        """Tell whether the weights and optimizer state are cheap enough to copy on each step."""
        tensors = list(self.trained().values())
        for optimizer in self.optimizers:
            tensors += state_tensors(optimizer)
        return sum(tensor.nbytes for tensor in tensors) <= MOST_BYTES

    def _save_weights(self) -> Savepoint:
        # A second copy of a large model may not fit on its device.
        device = None if self.is_small() else CPU
        return Savepoint(self.trained, self.optimizers, device)

    def _drop_savepoints(self) -> None:
        self._saved_buffers = None
        self._saved_weights = None

    def _buffers_to_copy(self) -> Mapping[Hashable, torch.Tensor]:
        buffers = self.buffers()
        return {name: buffer for name, buffer in buffers.items() if name not in self._uncopied}

    def _check_buffers_spoiled(self) -> bool:
        """Tell whether this step has spoiled a buffer, and note that the step has checked."""
        self._has_checked_buffers = True
        saved = self._saved_buffers
        if saved is None or not saved.values:
            return False
        return saved.is_spoiled(counts_new=False)

    def _note_constant_buffers(self) -> None:
        """Stop copying the large buffers that this step has left unchanged."""
        assert self._saved_buffers is not None
        for name, saved in self._saved_buffers.values.items():
            if saved.numel() <= SMALL_BUFFER:
                continue
            buffer = self.buffers().get(name)
            if buffer is not None and torch.equal(saved, local_part(buffer)):
                self._uncopied.add(name)
