"""Sums gradients over the processes in buckets, each of which is sent as soon as it is full."""

from collections import deque

import torch
from torch.distributed import Work

from .._utils.types import Tensors
from .group import Group

#: What a process has for a parameter. Where processes differ, the greatest counts.
NONE, DENSE, SPARSE = range(3)
#: The first bucket is small, so that sending begins early. `DistributedDataParallel` does the same.
FIRST_BUCKET_BYTES = 2**20
#: On a CPU, copying a gradient of this size into a bucket takes longer than sending it alone.
LARGE_ON_CPU = 2**20


def kind_of(param: torch.Tensor) -> int:
    return NONE if param.grad is None else SPARSE if param.grad.is_sparse else DENSE


def make_buckets(params: Tensors, most_bytes: float) -> list[Tensors]:
    """Group parameters from last to first, which is about the order of a backward pass."""
    full: list[Tensors] = []
    filling: dict[object, tuple[Tensors, int]] = {}
    for param in reversed(params):
        limit = most_bytes if full else min(most_bytes, FIRST_BUCKET_BYTES)
        if param.nbytes >= (min(limit, LARGE_ON_CPU) if param.is_cpu else limit):
            full.append([param])
            continue
        bucket, size = filling.pop(kind := (param.dtype, param.device), ([], 0))
        bucket.append(param)
        if size + param.nbytes >= limit:
            full.append(bucket)
        else:
            filling[kind] = bucket, size + param.nbytes
    return full + [bucket for bucket, _ in filling.values()]


class Sending:
    """One sum of the gradients. All processes send the same buckets in the same order.

    Attributes
    ----------
    kinds
        The kind of gradient that each parameter had in this process when it was sent, by its id.
    """

    def __init__(self, buckets: list[Tensors], group: Group) -> None:
        self.left, self.group = deque(buckets), group
        self.kinds: dict[int, int] = {}
        self._ready: set[int] = set()
        self._sent: list[tuple[Tensors, torch.Tensor, Work]] = []

    def ready(self, param: torch.Tensor) -> None:
        """Take note that a parameter's gradient is complete."""
        self._ready.add(id(param))
        while self.left and self._ready.issuperset(map(id, self.left[0])):
            self._send(self.left.popleft())

    def send_rest(self) -> None:
        while self.left:
            self._send(self.left.popleft())

    def wait(self) -> None:
        """Give each parameter its sum, dense even if it had none. Call this after a signal."""
        for params, flat, work in self._sent:
            with self.group.as_peer_error():
                work.wait()
            for param, part in zip(params, flat.split([p.numel() for p in params]), strict=True):
                total = part.view(param.shape)
                # Fused optimizers need the layout of the parameter.
                param.grad = (
                    total if param.is_contiguous() else torch.empty_like(param).copy_(total)
                )
        self._sent = []

    def _send(self, params: Tensors) -> None:
        self.kinds.update((id(each), kind_of(each)) for each in params)
        dense = (torch.zeros_like(p) if p.grad is None else p.grad.to_dense() for p in params)
        own = [each.detach().reshape(-1) for each in dense]
        flat = torch.cat(own) if own[1:] else own[0].contiguous()
        self._sent.append((params, flat, self.group.start_sum(flat)))
