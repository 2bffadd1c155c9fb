"""Sums gradients over the processes in buckets, each of which is sent as soon as it is full."""

from collections import deque
from collections.abc import Sequence

import torch
from torch.distributed import Work

from .._utils.types import Tensors
from .group import Group

#: The kinds of gradient that a parameter may have. Where processes differ, the greatest counts.
NO_GRADIENT = 0
DENSE = 1
SPARSE = 2

#: The first bucket is small, so that sending begins early. `DistributedDataParallel` does the same.
FIRST_BUCKET_BYTES = 2**20
#: On a CPU, copying a gradient of this size into a bucket takes longer than sending it alone.
LARGE_ON_CPU_BYTES = 2**20

Gradients = Sequence[torch.Tensor | None]


def gradient_kind(gradient: torch.Tensor | None) -> int:
    """Return `NO_GRADIENT`, `DENSE` or `SPARSE`."""
    if gradient is None:
        return NO_GRADIENT
    return SPARSE if gradient.is_sparse else DENSE


def assign_buckets(params: Tensors, max_bytes: float) -> list[Tensors]:
    """Group parameters from last to first, which is about the order of a backward pass."""
    full_buckets: list[Tensors] = []
    # A bucket becomes one flat tensor, so each dtype and device fills a bucket of its own.
    open_buckets: dict[tuple[torch.dtype, torch.device], tuple[Tensors, int]] = {}

    for param in reversed(params):
        capacity = max_bytes if full_buckets else min(max_bytes, FIRST_BUCKET_BYTES)
        is_large_on_cpu = param.is_cpu and param.nbytes >= LARGE_ON_CPU_BYTES
        if param.nbytes >= capacity or is_large_on_cpu:
            full_buckets.append([param])
            continue

        key = (param.dtype, param.device)
        bucket, n_bytes = open_buckets.pop(key, ([], 0))
        bucket.append(param)
        n_bytes += param.nbytes
        if n_bytes >= capacity:
            full_buckets.append(bucket)
        else:
            open_buckets[key] = (bucket, n_bytes)

    return full_buckets + [bucket for bucket, _ in open_buckets.values()]


class BucketedSum:
    """One sum of the parameters' `.grad`. All processes send the same buckets in the same order.

    Attributes
    ----------
    local_kinds
        The kind of gradient that each parameter had in this process when it was sent, by its id.
    """

    def __init__(self, buckets: list[Tensors], group: Group) -> None:
        self.group = group
        self.local_kinds: dict[int, int] = {}
        self._unsent = deque(buckets)
        self._ready_ids: set[int] = set()
        #: The parameters, the flat gradients and the all-reduce of each bucket that is on its way.
        self._in_flight: list[tuple[Tensors, torch.Tensor, Work]] = []

    def mark_ready(self, param: torch.Tensor) -> None:
        """Note that a parameter's gradient is complete, and send the buckets that are due."""
        self._ready_ids.add(id(param))
        while self._unsent and self._ready_ids.issuperset(map(id, self._unsent[0])):
            self._send_next()

    def send_rest(self) -> None:
        """Send all remaining buckets, with zeros for a parameter that has no gradient."""
        _separate_gradients([param for bucket in self._unsent for param in bucket])
        while self._unsent:
            self._send_next()

    def wait(self) -> None:
        """Give each parameter its sum, dense even if it had none. Call this after a signal."""
        for params, flat, all_reduce in self._in_flight:
            with self.group.as_peer_error():
                all_reduce.wait()
            for param, total in zip(params, _unflatten(flat, params), strict=True):
                if param.is_contiguous():
                    param.grad = total
                else:  # Fused optimizers need the gradient in the memory layout of the parameter.
                    param.grad = torch.empty_like(param).copy_(total)
        self._in_flight = []

    def _send_next(self) -> None:
        params = self._unsent.popleft()
        for param in params:
            self.local_kinds[id(param)] = gradient_kind(param.grad)

        flat = _flatten([_as_dense(param.grad, param) for param in params])
        all_reduce = self.group.start_sum(flat)
        self._in_flight.append((params, flat, all_reduce))


def sum_in_one_bucket(
    group: Group, factor: float, params: Sequence[torch.Tensor], gradients: Gradients
) -> Gradients:
    """Return the sums of gradients that are in no `.grad`, as in a model's own `train_step`.

    This process's gradients count `factor` times. A sum is None if no process has a gradient.
    """
    if not params:
        return gradients
    kinds = group.all_max("the used weights", [gradient_kind(grad) for grad in gradients])

    dense = [_as_dense(grad, param) for grad, param in zip(gradients, params, strict=True)]
    flat = group.all_sum("the gradient", _flatten(dense) * factor)

    sums: list[torch.Tensor | None] = []
    for total, local, kind in zip(_unflatten(flat, dense), dense, kinds, strict=True):
        sums.append(None if kind == NO_GRADIENT else total.to(local.dtype))
    return sums


def _separate_gradients(params: Tensors) -> None:
    """Copy gradients that share memory, because a sum in place would change all of them.

    Autograd makes such gradients if views of two parameters are added, as in `a.T + b.T`.
    """
    addresses = set()
    for param in params:
        if param.grad is None or param.grad.is_sparse:
            continue
        address = param.grad.untyped_storage().data_ptr()
        if address in addresses:
            param.grad = param.grad.clone()
        addresses.add(address)


def _as_dense(gradient: torch.Tensor | None, param: torch.Tensor) -> torch.Tensor:
    if gradient is None:
        return torch.zeros_like(param)
    return gradient.to_dense().detach()


def _flatten(tensors: Tensors) -> torch.Tensor:
    """Join tensors into one flat tensor. A single contiguous tensor is not copied."""
    if len(tensors) == 1:
        return tensors[0].reshape(-1).contiguous()
    return torch.cat([tensor.reshape(-1) for tensor in tensors])


def _unflatten(flat: torch.Tensor, like: Tensors) -> Tensors:
    """Undo `_flatten`, with views of `flat`."""
    parts = flat.split([tensor.numel() for tensor in like])
    return [part.view(tensor.shape) for part, tensor in zip(parts, like, strict=True)]
