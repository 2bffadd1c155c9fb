"""What the kernels have in common: the tensors that they take, and torch's order of axes."""

from collections.abc import Sequence
from typing import Any

import keras
import torch

#: The types that Keras widens to float32 before it normalizes them.
SINGLE_OR_HALF = (torch.float32, torch.float16, torch.bfloat16)


def is_plain(x: object, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> bool:
    """Tell whether `x` is an ordinary tensor, not empty, with one of the given types."""
    is_dense = type(x) is torch.Tensor and x.layout is torch.strided
    return is_dense and isinstance(x, torch.Tensor) and x.dtype in dtypes and x.numel() > 0


def is_single(layer: keras.Layer, x: Any) -> bool:
    """Tell whether a layer would compute on `x` in float32 throughout."""
    is_float32 = is_plain(x) and layer.dtype_policy.name == "float32"
    return is_float32 and not torch.is_autocast_enabled(x.device.type)


def value(variable: object) -> Any:
    """Read a variable as Keras's operations do, in their scope and on their device; or None."""
    return None if variable is None else keras.ops.convert_to_tensor(variable)


def as_image(x: torch.Tensor) -> torch.Tensor:
    """View channels-last data with the channels second, and a sequence as an image of one row.

    Torch has kernels for images in that layout, but would copy a sequence to another.
    """
    return (x.unsqueeze(1) if x.ndim == 3 else x).movedim(-1, 1)


def from_image(image: torch.Tensor, ndim: int) -> torch.Tensor:
    """Undo `as_image` for data that had `ndim` axes."""
    x = image.movedim(1, -1)
    return x.squeeze(1) if ndim == 3 else x


def for_image(sizes: Sequence[int], first: int = 1) -> list[int]:
    """Return strides or the like for `as_image`, which gives a sequence another axis."""
    return [first, *sizes] if len(sizes) == 1 else list(sizes)
