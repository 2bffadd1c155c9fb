"""Keeps a training step from leaving weights, statistics or optimizer state that are not finite.

Copying the weights before each update would slow a large model down. So a step with a moderate
gradient and a well-known optimizer goes ahead without a copy, because its result is sure to be
finite. Before any other update, a `Savepoint` is made, and restored if the update goes wrong.
"""

import math
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import optim
from torch.optim import Optimizer

from .._compat.torch import foreach_norm, tree_leaves, tree_map_only
from .._utils.seeding import CPU
from .._utils.types import Params

#: Up to this norm, neither a gradient's square nor its product with a moderate rate overflows.
LARGEST_GRADIENT = 1e12
#: Weights and optimizer state beyond this size are copied only for a suspicious gradient.
MOST_BYTES = 2**28
#: A buffer with more values than this is copied only for as long as steps change it.
SMALL_BUFFER = 2**16
#: Optimizers that move each weight by a bounded multiple of its gradient or of the learning rate.
BOUNDED_OPTIMIZERS = {
    *(optim.SGD, optim.Adam, optim.AdamW, optim.Adamax, optim.NAdam, optim.RAdam),
    *(optim.RMSprop, optim.Adagrad),
}

BAD_UPDATE = "The optimizer's state or the weights stopped being finite"
BAD_BUFFER = "A running statistic, such as a batch norm's, stopped being finite"

#: Returns tensors by name. It is called again after a step, which may have replaced or added some.
Finder = Callable[[], Mapping[Hashable, torch.Tensor]]


class Savepoint:
    """The values of some tensors, and the state of some torch optimizers, at one moment."""

    def __init__(
        self, find: Finder, optimizers: Sequence[Optimizer] = (), device: torch.device | None = None
    ) -> None:
        self._find = find
        parts = ((name, local_part(each).detach()) for name, each in find().items())
        self.values = {name: part.to(device=device, copy=True) for name, part in parts}
        self._states = [
            (each, tree_map_only(torch.Tensor, torch.clone, dict(each.state)))
            for each in optimizers
            if type(each.state) is not dict  # A Keras optimizer keeps none here.
        ]

    def is_spoiled(self, counts_new: bool = True) -> bool:
        """Tell whether a value that was finite is no longer. `counts_new` includes new tensors."""
        now = {name: local_part(each) for name, each in self._find().items()}
        slots = [each for optimizer, _ in self._states for each in state_tensors(optimizer)]
        if math.isfinite(total_norm([*now.values(), *slots])):
            return False
        for name, tensor in now.items():  # A mask, for example, may always have been infinite.
            before = self.values.get(name)
            if before is None or before.shape != tensor.shape:
                if counts_new and not tensor.isfinite().all():
                    return True
            elif (before.isfinite().to(tensor.device) & ~tensor.isfinite()).any():
                return True
        return not all(each.isfinite().all() for each in slots)

    def restore(self) -> None:
        """Put the values back. A tensor that is new gets zeros where it is not finite."""
        for name, tensor in self._find().items():
            target, before = local_part(tensor).detach(), self.values.get(name)
            if before is not None and before.shape == target.shape:
                target.copy_(before)
            elif target.is_floating_point():
                target.nan_to_num_(0.0, 0.0, 0.0)
        for optimizer, state in self._states:
            optimizer.state.clear()
            optimizer.state.update(state)


def local_part(tensor: Any) -> torch.Tensor:
    """Return the dense values that this process has of a tensor, which may be sharded or sparse."""
    if hasattr(tensor, "to_local"):
        return tensor.detach().to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def state_tensors(optimizer: Optimizer) -> list[torch.Tensor]:
    """Return the tensors in a torch optimizer's state, without scalars such as step counters."""
    found = tree_leaves(list(optimizer.state.values()))
    return [local_part(each) for each in found if isinstance(each, torch.Tensor) and each.ndim]


def total_norm(tensors: Iterable[torch.Tensor]) -> float:
    """Return the sum of the tensors' norms, reading back one number from each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point() or tensor.is_complex():
            by_device.setdefault(tensor.device, []).append(tensor)
    with torch.no_grad():
        return sum(torch.stack(foreach_norm(each)).sum().item() for each in by_device.values())


def are_moderate(
    rate: float, decay: float, epsilon: float, momenta: Sequence[float], dtype: torch.dtype
) -> bool:
    """Tell whether an optimizer's settings turn a moderate gradient into a finite update."""
    is_slow = 0 <= rate <= 1e3 and 0 <= decay * max(rate, 1e-3) <= 1
    is_stable = epsilon >= 1e-20 and all(0 <= each < 1 for each in momenta)
    return is_slow and is_stable and dtype != torch.float16


def is_bounded(optimizer: Any) -> bool:
    """Tell whether an optimizer is sure to turn a moderate gradient into a finite update."""
    if hasattr(optimizer, "is_bounded"):
        return optimizer.is_bounded()
    return type(optimizer) in BOUNDED_OPTIMIZERS and all(map(_is_moderate, optimizer.param_groups))


def _is_moderate(group: Params) -> bool:
    momenta = [*group.get("betas", ()), group.get("momentum", 0), group.get("alpha", 0)]
    settings = group["lr"], group["weight_decay"], group.get("eps", 1.0), momenta
    dtypes = {param.dtype for param in group["params"]}
    return not group.get("centered") and all(are_moderate(*settings, each) for each in dtypes)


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
        self._constant = {key for key, each in self.buffers().items() if each.nbytes > MOST_BYTES}
        self._before_step: Savepoint | None = None
        self._before_update: Savepoint | None = None
        self._has_checked_buffers = self._has_been_asked = False
        self.symptom: str | None = None

    def begin_step(self, will_ask: bool) -> None:
        """Call this before the forward pass. `will_ask` promises a call to `allows_update`."""
        self.symptom, self._has_checked_buffers = None, False
        self._before_step, self._before_update = Savepoint(self._changing), None
        if not (will_ask or self._has_been_asked) and self.is_small():
            self._before_update = self._save_trained()

    def allows_update(self, gradients: Sequence[torch.Tensor]) -> bool:
        """Call this between the backward pass and the update. If it is False, skip the update."""
        self._has_been_asked = True
        if self._has_spoiled_buffers():
            self.symptom = BAD_BUFFER
            return False
        is_moderate = total_norm(map(local_part, gradients)) <= LARGEST_GRADIENT
        is_sure = not self.is_constrained and all(map(is_bounded, self.optimizers))
        needs_copy = self.in_any_process(not is_moderate or (not is_sure and self.is_small()))
        if needs_copy and self._before_update is None:
            self._before_update = self._save_trained()
        return True

    def end_step(self, loss_has_diverged: bool, was_skipped: bool) -> None:
        """Undo the step if it has gone wrong. `was_skipped` means that a GradScaler refused it."""
        saved = self._before_update
        if saved is not None and self.in_any_process(saved.is_spoiled()):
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

    def _changing(self) -> Mapping[Hashable, torch.Tensor]:
        return {k: v for k, v in self.buffers().items() if k not in self._constant}

    def _has_spoiled_buffers(self) -> bool:
        self._has_checked_buffers, saved = True, self._before_step
        return saved is not None and bool(saved.values) and saved.is_spoiled(counts_new=False)

    def _note_constant_buffers(self) -> None:
        """Stop copying the large buffers that this step has left unchanged."""
        assert self._before_step is not None
        for name, before in self._before_step.values.items():
            if before.numel() > SMALL_BUFFER:
                now = self.buffers().get(name)
                if now is not None and torch.equal(before, local_part(now)):
                    self._constant.add(name)

    def is_small(self) -> bool:
        """Tell whether the weights and optimizer state are cheap enough to copy on each step."""
        slots = [each for optimizer in self.optimizers for each in state_tensors(optimizer)]
        return sum(each.nbytes for each in (*self.trained().values(), *slots)) <= MOST_BYTES

    def _save_trained(self) -> Savepoint:
        return Savepoint(self.trained, self.optimizers, None if self.is_small() else CPU)
