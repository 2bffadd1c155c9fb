"""Sums the gradients of an eager backward pass through `DistributedDataParallel`."""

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
from .._utils.modules import Owner
from .._utils.types import Tensors
from .buckets import NONE, kind_of
from .group import Group


class Wrapper:
    """`DistributedDataParallel` around the trained parameters, whichever modules they are in.

    It is called only before the backward pass that ends a window, so the others run as under
    `no_sync`. It adds the gradients up, since each loss is already weighted by its share.
    """

    def __init__(self, params: Tensors, group: Group, settings: DistributedDataParallelKwargs):
        self.params, self.group, self.passes = params, group, 0
        names = {"bucket_cap_mb", "gradient_as_bucket_view"}
        options = {name: value for name, value in settings.to_kwargs().items() if name in names}
        self.module = DistributedDataParallel(Owner(params), init_sync=False, **options)
        self.module.register_comm_hook(None, self._send)
        self._mean: Callable[[dist.GradBucket], Future[torch.Tensor]] | None = None
        settings.register_comm_hook(SimpleNamespace(register_comm_hook=self._take_hook))
        self._kinds: dict[int, int] = {}
        self._error: BaseException | None = None
        nodes = (get_gradient_edge(each).node for each in params)
        pairs = zip(nodes, params, strict=True)
        self._hooks = [node.register_hook(partial(self._note, each)) for node, each in pairs]

    def backward(self, loss: torch.Tensor, run: Callable[[torch.Tensor], None]) -> dict[int, int]:
        """Run a backward pass, and return the kind of gradient that each parameter got here."""
        if self.passes == 1:  # Now the module sorts its buckets, with a broadcast.
            self.group.signal("the order of the buckets")
        self.passes, self._kinds = self.passes + 1, {}
        with torch.enable_grad():
            run(self.module(loss))
            if unused := [each for each in self.params if id(each) not in self._kinds]:
                torch.autograd.backward(_Touch.apply(*unused))  # The module waits for them all.
        if self._error is not None:
            raise self._error
        return {id(each): self._kinds.get(id(each), NONE) for each in self.params}

    def close(self) -> None:
        remove_reducer_hooks(self.module)
        for hook in self._hooks:
            hook.remove()

    def _take_hook(self, state: object, hook: Callable[..., Future[torch.Tensor]]) -> None:
        self._mean = partial(hook, state)

    def _note(self, param: torch.Tensor, *_: object) -> None:
        self._kinds[id(param)] = kind_of(param)

    def _send(self, state: object, bucket: dist.GradBucket) -> Future[torch.Tensor]:
        """Begin a bucket's sum. The module waits for the sums once the last has been begun."""
        values, result = bucket.buffer(), None
        if self._error is None and self._mean is None:
            result = self.group.start_sum(values).get_future().then(lambda done: done.value()[0])
        if self._error is None and (self._mean is not None or bucket.is_last()):
            try:
                self.group.signal("the end of a backward pass under DDP")
            except BaseException as error:  # Raised after the backward pass, which would mangle it.
                self._error = error
        if self._error is None and self._mean is not None:
            result = self._mean(bucket).then(lambda done: done.value().mul_(self.group.size))
        if result is None:
            (result := Future[torch.Tensor]()).set_result(values)
        return result


class _Touch(torch.autograd.Function):
    """Makes a backward pass reach some parameters, without giving them a gradient."""

    @staticmethod
    def forward(ctx: Any, *params: torch.Tensor) -> torch.Tensor:
        ctx.count = len(params)
        return params[0].new_zeros(())

    @staticmethod
    def backward(ctx: Any, *_: torch.Tensor) -> tuple[None, ...]:
        return (None,) * ctx.count
