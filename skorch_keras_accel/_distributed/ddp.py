"""Sums the gradients of an eager backward pass through `DistributedDataParallel` (DDP)."""

from collections.abc import Callable
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from accelerate.utils import DistributedDataParallelKwargs
from torch.autograd.graph import get_gradient_edge
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from .._compat.torch import remove_reducer_hooks
from .._utils.modules import ParameterHolder
from .._utils.types import Tensors
from .buckets import NO_GRADIENT, gradient_kind
from .group import Group

#: Those of the user's `DistributedDataParallelKwargs` that are passed on to DDP as they are.
FORWARDED_OPTIONS = ("bucket_cap_mb", "gradient_as_bucket_view")

#: A communication hook that has been given its state. It averages a bucket over the processes.
CommHook = Callable[[dist.GradBucket], Future[torch.Tensor]]


def asks_for_ddp(settings: DistributedDataParallelKwargs) -> bool:
    """Tell whether the user has set an option that is passed on to DDP."""
    has_option = not settings.to_kwargs().keys().isdisjoint(FORWARDED_OPTIONS)
    return has_option or _comm_hook_of(settings) is not None


class DDPSum:
    """`DistributedDataParallel` around the trained parameters, whichever modules they are in.

    DDP is called only for the backward pass that ends a window, so the earlier passes run as under
    `no_sync`. The gradients are added up and not averaged, because each loss is already weighted
    by its share.
    """

    def __init__(
        self, params: Tensors, group: Group, settings: DistributedDataParallelKwargs
    ) -> None:
        self.params = params
        self.group = group
        self._n_passes = 0
        #: The kind of gradient of each parameter that the current pass has reached, by its id.
        self._kinds: dict[int, int] = {}
        #: What a signal has raised inside the backward pass.
        self._error: BaseException | None = None

        given = settings.to_kwargs()
        options = {name: given[name] for name in FORWARDED_OPTIONS if name in given}
        self._ddp = DistributedDataParallel(ParameterHolder(params), init_sync=False, **options)
        self._ddp.register_comm_hook(None, self._sum_bucket)
        self._users_hook = _comm_hook_of(settings)

        self._hook_handles = []
        for param in params:
            accumulator = get_gradient_edge(param).node
            self._hook_handles.append(accumulator.register_hook(partial(self._note_kind, param)))

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> dict[int, int]:
        """Run a backward pass. Return the kind of each parameter's local gradient, by its id."""
        if self._n_passes == 1:  # Before its second pass, DDP broadcasts a new order of buckets.
            self.group.signal("the order of the buckets")
        self._n_passes += 1
        self._kinds = {}

        with torch.enable_grad():
            run(self._ddp(loss))
            # DDP sends its last bucket only when a backward pass has reached every parameter.
            unused = [param for param in self.params if id(param) not in self._kinds]
            if unused:
                torch.autograd.backward(_ReachWithoutGradient.apply(*unused))

        if self._error is not None:
            raise self._error
        return {id(param): self._kinds.get(id(param), NO_GRADIENT) for param in self.params}

    def close(self) -> None:
        """Take all hooks off the parameters, which outlive the fit."""
        remove_reducer_hooks(self._ddp)
        for handle in self._hook_handles:
            handle.remove()

    def _note_kind(self, param: torch.Tensor, *_: object) -> None:
        self._kinds[id(param)] = gradient_kind(param.grad)

    def _sum_bucket(self, state: object, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """Begin a bucket's sum. DDP waits for the sums once the last has been begun."""
        if self._error is not None:
            return _unsummed(bucket)

        if self._users_hook is None:
            all_reduce = self.group.start_sum(bucket.buffer())
            total = all_reduce.get_future().then(lambda done: done.value()[0])
            if bucket.is_last():
                self._signal()
            return total

        # A process that has failed cannot join the hook's collective calls, so all signal first.
        self._signal()
        if self._error is not None:
            return _unsummed(bucket)
        mean = self._users_hook(bucket)
        return mean.then(lambda done: done.value().mul_(self.group.size))

    def _signal(self) -> None:
        """Check that all processes have come this far, and keep any error for `backward`."""
        try:
            self.group.signal("the end of a backward pass under DDP")
        except BaseException as error:  # Autograd would mangle an error that passes through it.
            self._error = error


def _comm_hook_of(settings: DistributedDataParallelKwargs) -> CommHook | None:
    """Return the hook that the settings ask for. accelerate reveals it only by registering it."""
    hooks: list[CommHook] = []

    def register_comm_hook(state: object, hook: Callable[..., Future[torch.Tensor]]) -> None:
        hooks.append(partial(hook, state))

    settings.register_comm_hook(SimpleNamespace(register_comm_hook=register_comm_hook))
    return hooks[0] if hooks else None


def _unsummed(bucket: dist.GradBucket) -> Future[torch.Tensor]:
    """Return a bucket as it is, so that DDP can finish a pass that has failed."""
    future = Future[torch.Tensor]()
    future.set_result(bucket.buffer())
    return future


class _ReachWithoutGradient(torch.autograd.Function):
    """Makes a backward pass reach some parameters, without giving them a gradient."""

    @staticmethod
    def forward(ctx: Any, *params: torch.Tensor) -> torch.Tensor:
        ctx.n_params = len(params)
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:
        return (None,) * ctx.n_params
