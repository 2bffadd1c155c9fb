"""Copies of tensors that take no memory until the copy or its original is written to.

Such a copy behaves like any other, so nothing here needs to know which weights are frozen. Large
CPU tensors use torch's copy-on-write storage, and tensors on disk share their file.

`numpy()` and `data_ptr()` count as writes, and so end the sharing. Which function to use:

- `cheap_copy`, for a copy that is kept or written to;
- `for_sharing`, for a value that will be passed to `assign`;
- `for_reading`, for a value whose `numpy()` other code may call;
- `read_only` of `_compat/torch.py`, to call `numpy()` yourself without any copy.
"""

import torch

from .._compat.torch import is_copy_on_write, is_sole_user_of_memory, lazy_clone, read_only
from . import disk


def cheap_copy(tensor: torch.Tensor) -> torch.Tensor:
    """Return a detached copy. Pass a weight itself: `weight.detach()` may get a full copy."""
    shared = _shared_copy(tensor)
    return disk.copy(tensor) if shared is None else shared


def for_sharing(tensor: torch.Tensor) -> torch.Tensor:
    """Like `detach`, but `cheap_copy` and `assign` share the result's memory if that is possible.

    The result may or may not be a view, so the caller must only read it.
    """
    shared = _shared_copy(tensor)
    return tensor.detach() if shared is None else shared


def for_reading(tensor: torch.Tensor) -> torch.Tensor:
    """Like `detach`, but a shared tensor stays shared when the result's `numpy()` is called."""
    return for_sharing(tensor) if is_copy_on_write(tensor) else tensor.detach()


def assign(target: torch.Tensor, value: torch.Tensor) -> None:
    """Give a tensor the values of another. If those are shared already, it shares them too."""
    is_alike = target.dtype == value.dtype and target.shape == value.shape
    if is_alike and is_copy_on_write(value) and _is_replaceable(target):
        target.data = cheap_copy(value).contiguous()
        torch.autograd.graph.increment_version(target)
        return

    # Writing the values that a shared tensor has already would only end the sharing.
    if not (is_copy_on_write(target) and are_identical(target, value)):
        disk.assign(target, read_only(value))


def are_identical(tensor: torch.Tensor, other: torch.Tensor) -> bool:
    """Tell whether two dense tensors have the same device, dtype, shape and bits."""
    if (tensor.device, tensor.dtype, tensor.shape) != (other.device, other.dtype, other.shape):
        return False
    return torch.equal(disk.as_bytes(tensor), disk.as_bytes(other))


def _shared_copy(tensor: torch.Tensor) -> torch.Tensor | None:
    if not is_large_block(tensor):
        return None
    # A NumPy view writes without torch's knowledge, and would dangle once the tensor has moved to
    # memory of its own. Memory that is copy-on-write already has no such view.
    if not is_copy_on_write(tensor) and not is_sole_user_of_memory(tensor):
        return None
    return lazy_clone(tensor)


def _is_replaceable(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor can get other memory without any view or process missing that."""
    return is_large_block(tensor) and is_sole_user_of_memory(tensor) and not tensor.is_shared()


def is_large_block(tensor: torch.Tensor) -> bool:
    """Tell whether a tensor is a large, ordinary one in RAM that fills all of its storage."""
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter) or not tensor.is_cpu:
        return False
    if not disk.is_large(tensor) or disk.is_on_disk(tensor):
        return False
    return tensor.is_contiguous() and tensor.nbytes == tensor.untyped_storage().nbytes()
