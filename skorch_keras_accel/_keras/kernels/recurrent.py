"""What `LSTM` and `GRU` share, also inside `Bidirectional`: direction, dropout and masks."""

from collections.abc import Callable
from typing import Any

import keras
import torch

from ..._utils.types import Tensors
from ..stock import has_hooks, is_stock
from .operands import is_single

#: From a cell, time-major inputs, initial states and a time-major mask, to all outputs and the
#: last states other than the output. The steps that the mask hides come last, and are all zeros.
Run = Callable[[Any, torch.Tensor, Tensors, torch.Tensor | None], tuple[torch.Tensor, Tensors]]

CELLS = {keras.layers.LSTM: keras.layers.LSTMCell, keras.layers.GRU: keras.layers.GRUCell}


def inner_loop(
    run: Run,
    layer: keras.Layer,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: bool = False,
) -> Any:
    """Return the last output, all outputs and the last states, as Keras's method does."""
    if not _is_covered(layer, sequences, mask, training):
        return NotImplemented
    cell = layer.cell
    if training and cell.dropout:
        sequences = sequences * cell.get_dropout_mask(sequences[:, 0, :])[:, None]
    # A stateful layer assigns to its states before the backward pass needs them.
    states = [each.clone() if layer.stateful else each for each in initial_state]
    x, seen = sequences.transpose(0, 1), None if mask is None else mask.bool().T[..., None]
    if layer.go_backwards:
        x, seen = x.flip(0), None if seen is None else seen.flip(0)
    if seen is None:
        outputs, others = run(cell, x, states, None)
        last = hidden = outputs[-1]
    else:
        outputs, others = _skipping_hidden_steps(run, cell, x, states, seen)
        hidden = torch.where(seen.any(0), outputs[-1], states[0])
        outputs = torch.where(seen, outputs, 0) if layer.zero_output_for_mask else outputs
        last = outputs[-1]
    return last, outputs.transpose(0, 1), [hidden, *others]


def is_standard(layer: keras.Layer) -> bool:
    """Tell whether an `LSTM` or a `GRU` has the options that fused operators assume."""
    cell, activations = layer.cell, keras.activations
    return (
        (layer.use_cudnn, layer.unroll, cell.implementation) == ("auto", False, 2)
        and (cell.activation, cell.recurrent_activation) == (activations.tanh, activations.sigmoid)
        and getattr(cell, "reset_after", True)
    )


def _is_covered(layer: keras.Layer, sequences: Any, mask: Any, training: bool) -> bool:
    return (
        is_single(layer, sequences)
        and (sequences.is_cpu or mask is not None)  # Otherwise Keras itself calls cuDNN.
        and (mask is None or getattr(mask, "shape", None) == sequences.shape[:2])
        and _may_bypass_cell(layer)
        and is_standard(layer)
        and not (training and (layer.cell.recurrent_dropout or layer.cell.dropout >= 1))
    )


def _may_bypass_cell(layer: keras.Layer) -> bool:
    """Tell whether calling the layer's cell would do nothing but Keras's float32 arithmetic."""
    cell = layer.cell
    return (
        type(cell) is CELLS[type(layer)]
        and is_stock(cell)
        and not has_hooks(cell)
        and cell.activity_regularizer is None
        and cell.dtype_policy.name == "float32"
        and bool(cell.use_bias) == (cell.bias is not None)
    )


def _skipping_hidden_steps(
    run: Run, cell: keras.Layer, x: torch.Tensor, states: Tensors, seen: torch.Tensor
) -> tuple[torch.Tensor, Tensors]:
    """Run on the steps that the mask shows. A hidden step repeats the last output, or zeros.

    Each row's visible steps are moved to the front, so no shape depends on the mask's values.
    """
    order = seen.to(torch.uint8).argsort(dim=0, descending=True, stable=True)
    packed = torch.where(seen, x, 0).gather(0, order.expand_as(x))
    outputs, others = run(cell, packed, states, seen.gather(0, order))
    outputs = torch.cat([torch.zeros_like(outputs[:1]), outputs])
    return outputs.gather(0, seen.cumsum(0).expand(-1, -1, cell.units)), others
