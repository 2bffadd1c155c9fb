"""Reads tensors that may be sharded, sparse or on several devices."""

from collections.abc import Iterable
from typing import Any

import torch

from .._compat.torch import foreach_norm


def local_part(tensor: Any) -> torch.Tensor:
    """Return the dense values that this process has of a tensor, which may be sharded or sparse."""
    if hasattr(tensor, "to_local"):
        return tensor.detach().to_local()
    return tensor.coalesce().values() if tensor.is_sparse else tensor


def total_norm(tensors: Iterable[torch.Tensor]) -> float:
    """Return the sum of the tensors' norms, reading back one number from each device."""
    by_device: dict[torch.device, list[torch.Tensor]] = {}
    for tensor in tensors:
        if tensor.is_floating_point() or tensor.is_complex():
            by_device.setdefault(tensor.device, []).append(tensor)

    device_totals = []
    with torch.no_grad():
        for on_device in by_device.values():
            norms = torch.stack(foreach_norm(on_device))
            device_totals.append(norms.sum().item())
    return sum(device_totals)
