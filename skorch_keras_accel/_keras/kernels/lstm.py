"""The steps of an `LSTM` through `torch.lstm`, which reaches oneDNN or cuDNN."""

import keras
import torch
from torch import Tensor

from ..._utils.types import Tensors
from .operands import read_variable

#: Added to a gate, this makes its sigmoid 1, whatever else the gate is given.
SATURATING = 1e9


def run(
    cell: keras.Layer, x: Tensor, states: Tensors, mask: Tensor | None
) -> tuple[Tensor, Tensors]:
    """Run an `LSTMCell` over a sequence, as `recurrent.RunCell` describes."""
    kernel = read_variable(cell.kernel)
    recurrent_kernel = read_variable(cell.recurrent_kernel)
    if mask is not None:
        # One more feature, which is 1 on a masked step, shuts the input gate and opens the forget
        # gate. So the cell state of the last unmasked step lasts to the end.
        kernel = torch.cat([kernel, _weights_that_keep_the_state(kernel, cell.units)])
        x = torch.cat([x, (~mask).to(x.dtype)], 2)

    zero_bias = kernel.new_zeros(4 * cell.units)
    weights = [
        kernel.T.contiguous(),
        recurrent_kernel.T.contiguous(),
        read_variable(cell.bias) if cell.use_bias else zero_bias,
        zero_bias,  # Torch has a second bias, for the recurrent kernel.
    ]
    outputs, _, cell_state = torch.lstm(
        x.contiguous(),
        [state[None].contiguous() for state in states],  # Torch's states have an axis of layers.
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=False,
    )
    return outputs, [cell_state[0]]


def _weights_that_keep_the_state(kernel: Tensor, units: int) -> Tensor:
    """Return a row for the kernel. Its gates are in the order input, forget, cell, output."""
    weight_of_gates = kernel.new_tensor([[-SATURATING, SATURATING, 0, 0]])
    return weight_of_gates[..., None].expand(1, 4, units).flatten(1)
