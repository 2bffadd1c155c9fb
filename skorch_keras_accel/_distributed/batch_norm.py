"""`sync_batchnorm`: batch norm by the statistics of all processes' rows."""

from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import batch_norm

from .._compat.torch import BatchNorm
from .._utils.modules import replaced
from .group import Group


class Moments:
    """Computes means and variances over all processes, with their gradients.

    `counts` is False in a process that computes on another's rows, for lack of its own. `factor`
    is what this process's gradients will be multiplied by after the backward pass.
    """

    def __init__(self, group: Group, counts: bool, factor: float) -> None:
        self.group, self.counts, self.factor = group, counts, factor

    def __call__(self, x: Tensor, axes: list[int], mask: Tensor | None = None) -> list[Tensor]:
        """Return the mean and variance over some axes, and the number of values in each."""
        if mask is None:
            variance, mean = torch.var_mean(x, axes, correction=0)
            count = torch.full_like(mean, x.numel() // mean.numel())
        else:
            seen = mask.bool().expand_as(x)
            divisor = (count := seen.sum(axes, keepdim=True).to(x.dtype)).clamp(min=1)
            mean = x.where(seen, 0).sum(axes, keepdim=True) / divisor
            variance = (x - mean).where(seen, 0).square().sum(axes, keepdim=True) / divisor
            count, mean, variance = (each.squeeze(axes) for each in (count, mean, variance))
        # In double precision, the mean of the squares loses nothing against the square of the mean.
        count, mean, variance = count.double() * self.counts, mean.double(), variance.double()
        sums = torch.stack([count, count * mean, count * (variance + mean.square())])
        count, total, squares = _Sum.apply(sums, self.group, self.factor)
        mean = total / count.clamp(min=1)
        variance = (squares / count.clamp(min=1) - mean.square()).clamp(min=0)
        return [each.to(x.dtype) for each in (mean, variance, count)]


class _Sum(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Group, factor: float) -> Tensor:
        ctx.group, ctx.factor = group, factor
        return group.summed("a batch norm", values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        total = _Sum.apply(gradients[0] * ctx.factor, ctx.group, ctx.factor)
        return total / (ctx.factor or 1), None, None


def torch_norms(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    found = (each for module in modules for each in module.modules())
    return list(dict.fromkeys(each for each in found if isinstance(each, BatchNorm)))


@contextmanager
def synchronized(norms: Iterable[torch.nn.Module], moments: Moments) -> Iterator[None]:
    """In a block, make some of torch's batch norms use `moments`."""
    with ExitStack() as undo:
        for norm in norms:
            undo.enter_context(replaced(norm, forward=partial(_forward, norm.forward, moments)))
        yield


def _forward(forward: Callable[..., Any], moments: Moments, *args: object, **kwargs: object) -> Any:
    with _Synchronizing(moments):
        return forward(*args, **kwargs)


class _Synchronizing(torch.overrides.TorchFunctionMode):
    def __init__(self, moments: Moments) -> None:
        super().__init__()
        self.moments = moments

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is not batch_norm or not kwargs["training"]:  # Torch passes most of it by name.
            return func(*args, **kwargs or {})
        given, running_mean, running_variance = args
        x = given.to(torch.promote_types(given.dtype, torch.float32)).movedim(1, -1)
        mean, variance, count = self.moments(x, [*range(x.ndim - 1)])
        if running_mean is not None:
            unbiased = variance * count / (count - 1)
            for running, value in ((running_mean, mean), (running_variance, unbiased)):
                running.lerp_(value.detach().to(running.dtype), kwargs["momentum"])
        y = (x - mean) * (variance + kwargs["eps"]).rsqrt()
        y = y if kwargs["weight"] is None else y * kwargs["weight"]
        y = y if kwargs["bias"] is None else y + kwargs["bias"]
        return y.movedim(-1, 1).to(given.dtype)
