"""The core of `MultiHeadAttention`, without copying the heads to another layout."""

from typing import Any

import keras
import torch
from torch.nn.functional import scaled_dot_product_attention

from ..._compat.keras_objects import attention_settings
from .operands import computes_in_float32

#: What Keras adds to a masked score. It is finite, so a fully masked row gives no NaN.
MASKED_SCORE = 0.7 * torch.finfo(torch.float32).min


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
    """Return the attention's output, and None in place of its scores.

    The query, the key, the value and the output have the shape (batch, position, head, feature).
    """
    if not all(computes_in_float32(layer, x) and x.ndim == 4 for x in (query, key, value)):
        return NotImplemented
    if not query.is_cpu:  # On a GPU, Keras itself chooses among torch's kernels.
        return NotImplemented
    if layer.dropout or return_attention_scores:
        return NotImplemented
    settings = attention_settings(layer)
    if type(settings.scale) is not float or settings.n_axes != 1 or settings.demands_flash:
        return NotImplemented

    score_bias = None
    if attention_mask is not None:
        is_tensor = isinstance(attention_mask, torch.Tensor)
        if use_causal_mask or not is_tensor or attention_mask.ndim not in (2, 3, 4):
            return NotImplemented
        score_bias = torch.where(attention_mask.bool(), 0.0, MASKED_SCORE).to(query.dtype)
        if score_bias.ndim == 3:
            score_bias = score_bias.unsqueeze(1)  # All heads share the mask.

    # Torch wants the heads before the positions.
    output = scaled_dot_product_attention(
        query.transpose(1, 2),
        key.transpose(1, 2),
        value.transpose(1, 2),
        attn_mask=score_bias,
        is_causal=use_causal_mask,
        scale=settings.scale,
    )
    return output.transpose(1, 2), None
