"""Deep copies of torch modules that keep a computed tensor, as `weight_norm` makes them do."""

from typing import Any

import torch
from torch.overrides import TorchFunctionMode


class DetachingCopies(TorchFunctionMode):
    """Inside this block, `deepcopy` takes the values of a tensor that autograd has computed."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().to("cpu", copy=True)
        return func(*args, **kwargs or {})
