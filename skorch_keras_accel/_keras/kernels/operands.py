"""What the kernels have in common: the tensors that they take, and torch's order of axes."""

from collections.abc import Sequence
from typing import Any

import keras
import torch

from ..._compat.keras import source_of
from ..._compat.keras_calls import stored_dtype, stored_value

#: The types that Keras normalizes in float32.
FLOAT32_OR_HALF = (torch.float32, torch.float16, torch.bfloat16)


def is_plain_tensor(x: object, dtypes: Sequence[torch.dtype] = (torch.float32,)) -> bool:
    """Tell whether `x` is an ordinary dense tensor, not empty, with one of the given types."""
    if type(x) is not torch.Tensor:
        return False
    return x.layout is torch.strided and x.dtype in dtypes and x.numel() > 0


def computes_in_float32(layer: keras.Layer, x: Any) -> bool:
    """Tell whether `x` is a plain tensor on which a layer would compute in float32 throughout."""
    return (
        is_plain_tensor(x)
        and layer.dtype_policy.name == "float32"
        and not torch.is_autocast_enabled(x.device.type)
    )


def has_cast_weights(layer: keras.Layer) -> bool:
    """Tell whether torch has cast a weight, as in `module.double()`, without Keras's knowledge."""
    return any(map(is_cast, layer.weights))


def is_cast(variable: keras.Variable) -> bool:
    """Tell whether a variable's tensor has another dtype than the variable declares."""
    if source_of(variable) is not None:  # Reading it would fetch the weight.
        return False
    return stored_value(variable).dtype is not getattr(torch, stored_dtype(variable), None)


def read_variable(variable: object) -> Any:
    """Return a variable's tensor as Keras's operations see it, in their scope and on their device.

    None, which a layer has for a weight that is switched off, stays None.
    """
    return None if variable is None else keras.ops.convert_to_tensor(variable)


def as_image(x: torch.Tensor) -> torch.Tensor:
    """View channels-last data with the channels second, and a sequence as an image of one row.

    Torch has operators for images with their channels last in memory, but would copy a sequence to
    another layout.
    """
    if x.ndim == 3:
        x = x.unsqueeze(1)
    return x.movedim(-1, 1)


def from_image(image: torch.Tensor, ndim: int) -> torch.Tensor:
    """Undo `as_image` for data that had `ndim` axes."""
    x = image.movedim(1, -1)
    return x.squeeze(1) if ndim == 3 else x


def image_sizes(sizes: Sequence[int]) -> list[int]:
    """Return strides or the like for the result of `as_image`, where a sequence has a new axis."""
    return [1, *sizes] if len(sizes) == 1 else list(sizes)
