"""What a torch device can do, and moving data to and from it without stalling it."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from skorch.utils import to_tensor

from .._compat.torch import tree_map_only
from .types import Device, Tensors

CPU = torch.device("cpu")


def accelerator_type() -> str | None:
    """Return the type of this machine's accelerator, such as "cuda" or "mps", if it has one."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return None if accelerator is None else accelerator.type


def resolved(given: Device) -> torch.device:
    """Return the name that tensors on a device report, so that "cuda" equals "cuda:0"."""
    device = torch.device(given)
    if device.type == "cpu":
        return CPU  # Keras cannot build on "cpu:0".
    if device.index is None and device.type == accelerator_type():
        return torch.device(device.type, torch.accelerator.current_device_index())
    return device


def is_present(given: Device) -> bool:
    """Tell whether this process can put a tensor on a device."""
    try:
        device = torch.device(given)
    except RuntimeError:  # The package that adds this type of device is not installed.
        return False

    if device.type in ("cpu", "meta"):
        return True
    index = device.index or 0
    return device.type == accelerator_type() and index < torch.accelerator.device_count()


def collective_backend(device: torch.device) -> str | None:
    """Return the library through which devices of a type exchange tensors, such as "nccl"."""
    backend = dist.Backend.default_device_backend_map.get(device.type)
    return None if backend == "gloo" and device != CPU else backend


def free_bytes(device: torch.device) -> int:
    """Return how much of an accelerator's memory is free, or 0 if it does not say."""
    try:
        free, _ = torch.accelerator.get_memory_info(device)
    except (RuntimeError, ValueError):
        return 0
    return free


def upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    """Move a tensor to a device. If the device has a queue of work, do not wait for the copy."""
    if device == CPU or not tensor.is_cpu or tensor.layout is not torch.strided:
        return tensor.to(device)
    if device.type != accelerator_type() or not hasattr(torch.get_device_module(device), "Stream"):
        return tensor.to(device)

    # The tensor is copied first, since the caller may refill it before the device has read it.
    pinned = torch.empty_like(tensor, pin_memory=True).copy_(tensor)
    return pinned.to(device, non_blocking=True)


def to_device(data: object, device: torch.device | None) -> Any:
    """Convert a batch's features or targets as skorch does, but `upload` them."""
    if device is None or device == CPU:
        return to_tensor(data, device)
    if type(data) in (dict, list, tuple, torch.Tensor):
        data = tree_map_only(torch.Tensor, lambda tensor: upload(tensor, device), data)
    return to_tensor(data, device)


def download(tensors: Sequence[torch.Tensor]) -> Tensors:
    """Return tensors on the CPU, with one transfer for all that have the same device and dtype."""
    groups: dict[tuple[torch.device, torch.dtype], list[int]] = {}
    for index, tensor in enumerate(tensors):
        if not tensor.is_cpu:
            groups.setdefault((tensor.device, tensor.dtype), []).append(index)

    on_cpu = list(tensors)
    for indices in groups.values():
        flat = torch.cat([tensors[index].detach().flatten() for index in indices]).cpu()
        parts = flat.split([tensors[index].numel() for index in indices])
        for index, part in zip(indices, parts, strict=True):
            on_cpu[index] = part.view(tensors[index].shape)
    return on_cpu
