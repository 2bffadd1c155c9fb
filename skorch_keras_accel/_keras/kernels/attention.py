"""The core of `MultiHeadAttention`, without copying the heads to another layout."""

from typing import Any

import keras
import torch
from torch.nn.functional import scaled_dot_product_attention

from ..._compat.keras_objects import attention_settings
from .operands import is_single

#: What Keras adds to a hidden score. It is finite, so a row with nothing to see gives no NaN.
HIDDEN = 0.7 * torch.finfo(torch.float32).min


def attend(
    layer: keras.Layer,
    query: Any,
    key: Any,
    value: Any,
    attention_mask: Any = None,
    training: bool | None = None,
    return_attention_scores: bool = False,
    use_causal_mask: bool = False,
) -> Any:
    """Take and return tensors of shape (batch, position, head, feature), and return no scores."""
    is_covered = all(is_single(layer, each) and each.ndim == 4 for each in (query, key, value))
    # On a GPU, Keras itself chooses among torch's kernels.
    if not is_covered or not query.is_cpu or layer.dropout or return_attention_scores:
        return NotImplemented
    settings = attention_settings(layer)
    if type(settings.scale) is not float or settings.n_axes != 1 or settings.demands_flash:
        return NotImplemented

    bias = None
    if attention_mask is not None:
        is_tensor = isinstance(attention_mask, torch.Tensor)
        if use_causal_mask or not is_tensor or attention_mask.ndim not in (2, 3, 4):
            return NotImplemented
        bias = torch.where(attention_mask.bool(), 0.0, HIDDEN).to(query.dtype)
        bias = bias.unsqueeze(1) if bias.ndim == 3 else bias
    q, k, v = (each.transpose(1, 2) for each in (query, key, value))
    output = scaled_dot_product_attention(
        q, k, v, bias, is_causal=use_causal_mask, scale=settings.scale
    )
    return output.transpose(1, 2), None
