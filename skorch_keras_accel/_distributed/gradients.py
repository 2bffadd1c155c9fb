"""`GradientSum`: how the gradients of a window become those of all processes."""

from collections.abc import Callable, Sequence

import torch
from accelerate.utils import DistributedDataParallelKwargs

from .._fit.accumulation import GradientSync
from .._fit.finite import local_part, total_norm
from .._utils.types import Tensors
from .buckets import DENSE, NONE, SPARSE, Sending, make_buckets
from .ddp import Wrapper
from .group import Group


class GradientSum(GradientSync):
    """Sums through `DistributedDataParallel` where it can, and else in buckets of our own.

    Ours serve a recorded step, which has no backward pass for DDP to hook into. They also serve the
    first step, which shows whether any gradient is sparse: DDP would have to know that beforehand.
    """

    def __init__(self, group: Group, settings: DistributedDataParallelKwargs) -> None:
        self.group, self.settings = group, settings
        self.params: Tensors = []
        self._buckets: list[Tensors] = []
        self._wrapper: Wrapper | None = None
        self._is_dense = False

    def begin(self, params: Tensors, is_recorded: bool) -> None:
        """Call this before the last step of a window, with the parameters that are trained."""
        if list(map(id, params)) != list(map(id, self.params)):
            self.close()
            self.group.signal(f"training weights of the sizes {[p.numel() for p in params]}")
            self.params, self._is_dense = params, False
            self._buckets = make_buckets(params, self.settings.bucket_cap_mb * 2**20)
        if self._is_dense and not is_recorded and self._wrapper is None:
            self._wrapper = Wrapper(params, self.group, self.settings)
        self._sending, self._is_summed = Sending(self._buckets, self.group), False
        self._kinds: dict[int, int] = {}

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> None:
        if self._is_summed:  # A step may have several backward passes.
            self._restore(self._agreed_kinds())
            self._undo_sum()
        if self._wrapper is not None:
            self._kinds = self._wrapper.backward(loss, run)
        else:
            run(loss)
            self._sending.send_rest()
            self._kinds = self._sending.kinds
            self.group.signal("the end of a backward pass")
            self._sending.wait()
        self._is_summed = True

    def ready(self, param: torch.Tensor) -> None:
        self._sending.ready(param)

    def end_step(self) -> list[int]:
        """Send what is left, and return the kind of gradient that each parameter got here."""
        if not self._is_summed:
            self._sending.send_rest()
            self._kinds = self._sending.kinds
        return [self._kinds[id(each)] for each in self.params]

    def checksum(self) -> float:
        """Return a number that differs between processes if a step has edited their sums apart."""
        gradients = (local_part(each.grad) for each in self.params if each.grad is not None)
        return total_norm(gradients) if self._is_summed else 0.0

    def finish(self, kinds: Sequence[int], are_apart: bool) -> None:
        """Leave each gradient as one process would have it, given its kind in any process."""
        if are_apart:
            self._undo_sum()
            self._sending.send_rest()
            self.group.signal("the edited gradients")
        self._sending.wait()
        self._restore(kinds)
        self._is_dense = bool(kinds) and SPARSE not in kinds

    def close(self) -> None:
        if self._wrapper is not None:
            self._wrapper.close()
        self._wrapper = None

    def _agreed_kinds(self) -> list[int]:
        return self.group.greatest("the kinds", [self._kinds[id(each)] for each in self.params])

    def _restore(self, kinds: Sequence[int]) -> None:
        """After a sum, all gradients are dense. Take back those that were sparse or missing."""
        for param, kind in zip(self.params, kinds, strict=True):
            if kind != DENSE and param.grad is not None:
                param.grad = None if kind == NONE else param.grad.to_sparse(1)

    def _undo_sum(self) -> None:
        """Leave each process a part of the gradient, so that the next sum counts it once."""
        for param in self.params:
            if param.grad is not None:
                param.grad.div_(self.group.size)
        self._sending = Sending(self._buckets, self.group)
