"""Private API of torch: the counter of a tensor's writes."""

import torch


def write_count(tensor: torch.Tensor) -> int | None:
    """Return a number that rises with each write in place, or None if the tensor keeps none.

    It misses a write through `tensor.data` or through a NumPy view.
    """
    return None if tensor.is_inference() else tensor._version
