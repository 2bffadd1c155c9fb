"""Makes the binary cross-entropy of probabilities behave on a GPU as other losses do."""

import math
from typing import Any

import torch
from torch.nn.functional import binary_cross_entropy


class SafeBinaryLoss(torch.overrides.TorchFunctionMode):
    """In this block, `binary_cross_entropy` works under autocast, and gives NaN for a bad input.

    CUDA's autocast forbids that function. And on a NaN, its kernel fails an assertion on the
    device, after which the process cannot use the GPU again, not even to save the weights.
    """

    def __torch_function__(self, func: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        if func is not binary_cross_entropy:
            return func(*args, **(kwargs or {}))

        predicted, target = args  # Torch passes the other arguments by name.
        device_type = predicted.device.type
        if torch.is_autocast_enabled(device_type):
            dtype = torch.promote_types(predicted.dtype, torch.float32)
            predicted = predicted.to(dtype)
            target = target.to(dtype)

        # The kernel gets only values between 0 and 1, so that its assertion cannot fail.
        safe_predicted = predicted.nan_to_num(0.5).clamp(0, 1)
        safe_target = target.nan_to_num(0.5).clamp(0, 1)
        with torch.autocast(device_type, enabled=False):
            loss = func(safe_predicted, safe_target, **kwargs)

        # If any value had to be changed, the loss becomes NaN. An `if` would wait for the GPU.
        is_valid = ((safe_predicted == predicted) & (safe_target == target)).all()
        return loss * torch.where(is_valid, 1.0, math.nan)
