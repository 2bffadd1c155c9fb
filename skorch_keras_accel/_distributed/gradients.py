"""`GradientSum`: how the gradients of a window become those of all processes."""

from collections.abc import Callable, Sequence

import torch
from accelerate.utils import DistributedDataParallelKwargs

from .._fit.accumulation import GradientSync
from .._utils.tensors import local_part, total_norm
from .._utils.types import Tensors
from .buckets import NO_GRADIENT, SPARSE, BucketedSum, assign_buckets
from .ddp import DDPSum, asks_for_ddp
from .group import Group
from .shared_sum import SharedSum, shared_sum


class GradientSum(GradientSync):
    """Sums the gradients over the processes, in the last step of each window.

    For a few processes on the CPUs of one machine, `SharedSum` takes all steps, unless the user has
    set an option of `DistributedDataParallel` (DDP). Otherwise an eager step goes through DDP,
    which sends gradients while the backward pass goes on, and runs the user's `comm_hook`.
    `BucketedSum` takes the steps that DDP cannot:

    - A recorded step, which has no backward pass for DDP to hook into.
    - Steps with sparse gradients, which DDP would have to know of beforehand.
    - The first step, which shows whether any gradient is sparse.

    A strategy calls `begin`, runs the step, and calls `end_step` and `finish`. The step itself
    calls `backward` if it is eager, and `ready` if it is recorded.
    """

    def __init__(self, group: Group, settings: DistributedDataParallelKwargs) -> None:
        self.group = group
        self.settings = settings
        self.params: Tensors = []
        #: The id, the shape, the dtype and the device of each parameter, as they were last seen.
        self._layout: Sequence[object] = []
        self._buckets: list[Tensors] = []
        self._shared: SharedSum | None = None
        self._ddp: DDPSum | None = None
        #: Whether a step with these parameters has shown that no gradient is sparse.
        self._is_known_dense = False

        # The state of the step in progress.
        self._sum: BucketedSum | SharedSum = BucketedSum([], group)
        self._is_read_in_step = False
        self._is_summed = False
        #: The kind of gradient that each parameter had in this process before the sum, by its id.
        self._local_kinds: dict[int, int] = {}

    def begin(self, params: Tensors, *, is_replayed: bool, is_read_in_step: bool) -> None:
        """Call this before the last step of a window, with the parameters that are trained.

        `is_read_in_step` tells that code of the user's may read the gradients before the step ends.
        """
        layout = [(id(param), param.shape, param.dtype, param.device) for param in params]
        if layout != self._layout:
            self._set_params(params)
            self._layout = layout
        uses_ddp = self._shared is None and self._is_known_dense and not is_replayed
        if uses_ddp and self._ddp is None:
            self._ddp = DDPSum(params, self.group, self.settings)

        self._sum = self._next_sum()
        self._is_read_in_step = is_read_in_step
        self._is_summed = False
        self._local_kinds = {}

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> None:
        """Run a backward pass. If the step may read the gradients, leave the sums in `.grad`."""
        if self._ddp is None and not self._is_read_in_step:
            # `end_step` sends the gradients, so that one signal serves for them and for the loss.
            run(loss)
            return

        if self._is_summed:  # A step may have several backward passes.
            kinds = self.group.all_max("the kinds", self._local_kinds_in_order())
            self._restore_kinds(kinds)
            self._undo_sum()

        if self._ddp is not None:
            self._local_kinds = self._ddp.backward(loss, run)
        else:
            run(loss)
            self._send_rest()
            self.group.signal("the end of a backward pass")
            self._sum.wait()
        self._is_summed = True

    def ready(self, param: torch.Tensor) -> None:
        self._sum.mark_ready(param)

    def end_step(self) -> list[int]:
        """Send what is left, and return the kind of each parameter's gradient in this process."""
        if not self._is_summed:
            self._send_rest()
        return self._local_kinds_in_order()

    def checksum(self) -> float:
        """Return a number that differs between processes if a step has edited their sums apart."""
        if not self._is_summed:
            return 0.0
        return total_norm(local_part(param.grad) for param in self.params if param.grad is not None)

    def finish(self, kinds: Sequence[int], checksums_differ: bool) -> None:
        """Leave each gradient as a single process would have it. Call this after a signal.

        Parameters
        ----------
        kinds
            For each parameter, the greatest kind that `end_step` has returned in any process.
        checksums_differ
            Whether the processes' checksums differ. Their gradients are then averaged.
        """
        if checksums_differ:
            self._undo_sum()
            self._sum.send_rest()
            self.group.signal("the edited gradients")
        self._sum.wait()

        self._restore_kinds(kinds)
        self._is_known_dense = len(kinds) > 0 and SPARSE not in kinds

    def close(self) -> None:
        """Take DDP's hooks off the parameters, and give up the shared memory."""
        if self._ddp is not None:
            self._ddp.close()
        self._ddp = None
        self._shared = None
        self._sum = BucketedSum([], self.group)

    def _set_params(self, params: Tensors) -> None:
        """Start anew with other parameters, as when a callback has frozen some."""
        self.close()
        sizes = [(param.numel(), param.dtype) for param in params]
        self.group.signal(f"training weights of the sizes {sizes}")

        self.params = params
        self._is_known_dense = False
        self._buckets = assign_buckets(params, max_bytes=self.settings.bucket_cap_mb * 2**20)
        self._shared = shared_sum(params, self.group, is_allowed=not asks_for_ddp(self.settings))

    def _next_sum(self) -> BucketedSum | SharedSum:
        return self._shared or BucketedSum(self._buckets, self.group)

    def _send_rest(self) -> None:
        self._sum.send_rest()
        self._local_kinds = self._sum.local_kinds

    def _local_kinds_in_order(self) -> list[int]:
        return [self._local_kinds[id(param)] for param in self.params]

    def _restore_kinds(self, kinds: Sequence[int]) -> None:
        """Make gradients sparse or None again, since a sum leaves them all dense."""
        for param, kind in zip(self.params, kinds, strict=True):
            if kind == NO_GRADIENT:
                param.grad = None
            elif kind == SPARSE and param.grad is not None:
                param.grad = param.grad.to_sparse(sparse_dim=1)

    def _undo_sum(self) -> None:
        """Leave each process an equal part of the gradient, so that the next sum counts it once."""
        for param in self.params:
            if param.grad is not None:
                param.grad.div_(self.group.size)
        self._sum = self._next_sum()
