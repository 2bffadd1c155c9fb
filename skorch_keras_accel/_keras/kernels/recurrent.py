"""What `LSTM` and `GRU` share, also inside `Bidirectional`: direction, dropout and masks.

As in Keras, a mask is True on the steps that count. A "masked" step is one where it is False.
"""

from collections.abc import Callable
from typing import Any

import keras
import torch
from torch import Tensor

from ..._utils.types import Tensors
from ..stock import has_hooks, is_stock
from .operands import computes_in_float32

#: Runs a cell over a sequence. It takes the cell, inputs of shape (time, batch, feature), the
#: initial states, and None or a mask of shape (time, batch, 1). In each row the masked steps come
#: last, and their inputs are zeros. It returns all outputs, and the last states besides the output.
RunCell = Callable[[Any, Tensor, Tensors, Tensor | None], tuple[Tensor, Tensors]]

CELL_CLASSES = {keras.layers.LSTM: keras.layers.LSTMCell, keras.layers.GRU: keras.layers.GRUCell}


def inner_loop(
    run_cell: RunCell,
    layer: keras.Layer,
    sequences: Any,
    initial_state: Any,
    mask: Any,
    training: bool = False,
) -> Any:
    """Return the last output, all outputs and the last states, as Keras's method does."""
    if not _is_covered(layer, sequences, mask, training=training):
        return NotImplemented

    cell = layer.cell
    if training and cell.dropout:  # All steps share one dropout mask.
        dropout_mask = cell.get_dropout_mask(sequences[:, 0, :])
        sequences = sequences * dropout_mask[:, None]

    states = list(initial_state)
    if layer.stateful:  # The layer assigns to its states before the backward pass needs them.
        states = [state.clone() for state in states]

    # From here on, time is the first axis.
    x = sequences.transpose(0, 1)
    if mask is not None:
        mask = mask.bool().T[..., None]
    if layer.go_backwards:
        x = x.flip(0)
        mask = None if mask is None else mask.flip(0)

    if mask is None:
        outputs, other_states = run_cell(cell, x, states, None)
        last_output = outputs[-1]
        hidden_state = last_output
    else:
        outputs, other_states = _run_unmasked_steps(run_cell, cell, x, states, mask)
        # A row whose steps are all masked keeps its initial state.
        hidden_state = torch.where(mask.any(0), outputs[-1], states[0])
        if layer.zero_output_for_mask:
            outputs = torch.where(mask, outputs, 0)
        last_output = outputs[-1]
    return last_output, outputs.transpose(0, 1), [hidden_state, *other_states]


def is_standard(layer: keras.Layer) -> bool:
    """Tell whether an `LSTM` or a `GRU` has the options that fused operators assume."""
    cell = layer.cell
    return (
        layer.use_cudnn == "auto"
        and not layer.unroll
        and cell.implementation == 2
        and cell.activation == keras.activations.tanh
        and cell.recurrent_activation == keras.activations.sigmoid
        and getattr(cell, "reset_after", True)  # Only a GRU has this option.
    )


def _is_covered(layer: keras.Layer, sequences: Any, mask: Any, *, training: bool) -> bool:
    if not computes_in_float32(layer, sequences):
        return False
    if mask is None and not sequences.is_cpu:  # Keras itself calls cuDNN for this case.
        return False
    if mask is not None and getattr(mask, "shape", None) != sequences.shape[:2]:
        return False
    if not _may_bypass_cell(layer) or not is_standard(layer):
        return False

    has_uncovered_dropout = layer.cell.recurrent_dropout or layer.cell.dropout >= 1
    return not (training and has_uncovered_dropout)


def _may_bypass_cell(layer: keras.Layer) -> bool:
    """Tell whether calling the layer's cell would do nothing but Keras's float32 arithmetic."""
    cell = layer.cell
    return (
        type(cell) is CELL_CLASSES[type(layer)]
        and is_stock(cell)
        and not has_hooks(cell)
        and cell.activity_regularizer is None
        and cell.dtype_policy.name == "float32"
        and bool(cell.use_bias) == (cell.bias is not None)
    )


def _run_unmasked_steps(
    run_cell: RunCell, cell: keras.Layer, x: Tensor, states: Tensors, mask: Tensor
) -> tuple[Tensor, Tensors]:
    """Run a cell on the steps that count. A masked step repeats the output before it, or zeros."""
    # Each row's unmasked steps are moved to the front, so no shape depends on the mask's values.
    order = mask.to(torch.uint8).argsort(dim=0, descending=True, stable=True)
    packed_x = torch.where(mask, x, 0).gather(0, order.expand_as(x))
    packed_mask = mask.gather(0, order)
    packed_outputs, other_states = run_cell(cell, packed_x, states, packed_mask)

    # With zeros in front, position n holds a row's output after n unmasked steps.
    outputs_by_count = torch.cat([torch.zeros_like(packed_outputs[:1]), packed_outputs])
    n_steps_so_far = mask.cumsum(0).expand(-1, -1, cell.units)
    return outputs_by_count.gather(0, n_steps_so_far), other_states
