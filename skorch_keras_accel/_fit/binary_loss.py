"""Makes the binary cross-entropy of probabilities behave on a GPU as other losses do."""

import math
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy


class SafeBinaryLoss(torch.overrides.TorchFunctionMode):
    """In this block, `binary_cross_entropy` works under autocast, and gives NaN for a bad input.

    CUDA's autocast forbids it. And on a NaN, its kernel fails an assertion on the device, after
    which the process cannot use the GPU again, not even to save the weights.
    """

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is not binary_cross_entropy:
            return func(*args, **kwargs or {})
        predicted, target = args  # Torch passes the other arguments by name.
        device = predicted.device.type
        if torch.is_autocast_enabled(device):
            dtype = torch.promote_types(predicted.dtype, torch.float32)
            predicted, target = predicted.to(dtype), target.to(dtype)
        inside = [each.nan_to_num(0.5).clamp(0, 1) for each in (predicted, target)]
        with torch.autocast(device, enabled=False):
            loss = func(*inside, **kwargs)
        is_valid = ((inside[0] == predicted) & (inside[1] == target)).all()
        return loss * torch.where(is_valid, 1.0, math.nan)
