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
    """Computes means and variances over the rows of all processes, with their gradients.

    Parameters
    ----------
    group
        The processes, all of which must make each call.
    has_rows
        Whether this process's rows count. A process that has no rows computes on another's.
    factor
        What this process's gradients will be multiplied by after the backward pass.
    """

    def __init__(self, group: Group, has_rows: bool, factor: float) -> None:
        self.group = group
        self.has_rows = has_rows
        self.factor = factor

    def __call__(self, x: Tensor, axes: list[int], mask: Tensor | None = None) -> list[Tensor]:
        """Return the mean and variance over some axes, and the number of values behind them."""
        if mask is None:
            variance, mean = torch.var_mean(x, axes, correction=0)
            count = torch.full_like(mean, x.numel() // mean.numel())
        else:
            mean, variance, count = _masked_moments(x, axes, mask)
        if not self.has_rows:
            count = torch.zeros_like(count)

        # In double precision, the mean of the squares loses nothing against the square of the mean.
        count = count.double()
        mean = mean.double()
        variance = variance.double()
        local_sums = torch.stack([count, count * mean, count * (variance + mean.square())])
        sums = _SumOverProcesses.apply(local_sums, self.group, self.factor)
        total_count, sum_of_values, sum_of_squares = sums

        divisor = total_count.clamp(min=1)
        total_mean = sum_of_values / divisor
        total_variance = (sum_of_squares / divisor - total_mean.square()).clamp(min=0)
        return [total_mean.to(x.dtype), total_variance.to(x.dtype), total_count.to(x.dtype)]


def _masked_moments(x: Tensor, axes: list[int], mask: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean, the variance and the number of this process's unmasked values."""
    is_kept = mask.bool().expand_as(x)
    count = is_kept.sum(axes, keepdim=True).to(x.dtype)
    divisor = count.clamp(min=1)
    mean = x.where(is_kept, 0).sum(axes, keepdim=True) / divisor
    variance = (x - mean).where(is_kept, 0).square().sum(axes, keepdim=True) / divisor
    return mean.squeeze(axes), variance.squeeze(axes), count.squeeze(axes)


class _SumOverProcesses(torch.autograd.Function):
    """An all-reduce that autograd can differentiate."""

    @staticmethod
    def forward(ctx: Any, values: Tensor, group: Group, factor: float) -> Tensor:
        ctx.group = group
        ctx.factor = factor
        return group.all_sum("a batch norm", values)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None, None]:
        # Each process's gradient must enter the sum with that process's factor. The sum is divided
        # by the local factor, because the local gradients are multiplied by it later.
        total = _SumOverProcesses.apply(gradients[0] * ctx.factor, ctx.group, ctx.factor)
        return total / (ctx.factor or 1), None, None


def torch_norms(modules: Iterable[torch.nn.Module]) -> list[torch.nn.Module]:
    """Return torch's batch norms among some modules and their submodules, each once."""
    norms: list[torch.nn.Module] = []
    for module in modules:
        norms += [layer for layer in module.modules() if isinstance(layer, BatchNorm)]
    return list(dict.fromkeys(norms))


@contextmanager
def synchronized(norms: Iterable[torch.nn.Module], moments: Moments) -> Iterator[None]:
    """In a block, make some of torch's batch norms take their statistics from `moments`."""
    with ExitStack() as undo:
        for norm in norms:
            forward = partial(_synchronized_forward, norm.forward, moments)
            undo.enter_context(replaced(norm, forward=forward))
        yield


def _synchronized_forward(
    forward: Callable[..., Any], moments: Moments, *args: object, **kwargs: object
) -> Any:
    with _SynchronizedBatchNormMode(moments):
        return forward(*args, **kwargs)


class _SynchronizedBatchNormMode(torch.overrides.TorchFunctionMode):
    """Takes the place of `torch.nn.functional.batch_norm` in training."""

    def __init__(self, moments: Moments) -> None:
        super().__init__()
        self.moments = moments

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        # A mode gets the first three arguments of `batch_norm` by position, and the rest by name.
        if func is batch_norm and kwargs["training"]:
            return self._batch_norm(*args, **kwargs)
        return func(*args, **(kwargs or {}))

    def _batch_norm(
        self,
        inputs: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        *,
        weight: Tensor | None,
        bias: Tensor | None,
        momentum: float,
        eps: float,
        **_: object,
    ) -> Tensor:
        dtype = torch.promote_types(inputs.dtype, torch.float32)
        x = inputs.to(dtype).movedim(1, -1)  # With the channels last, the statistics broadcast.
        mean, variance, count = self.moments(x, axes=list(range(x.ndim - 1)))

        if running_mean is not None and running_var is not None:
            unbiased_variance = variance * count / (count - 1)
            running_mean.lerp_(mean.detach().to(running_mean.dtype), momentum)
            running_var.lerp_(unbiased_variance.detach().to(running_var.dtype), momentum)

        y = (x - mean) * (variance + eps).rsqrt()
        if weight is not None:
            y = y * weight
        if bias is not None:
            y = y + bias
        return y.movedim(-1, 1).to(inputs.dtype)
