"""The steps of an `LSTM` through `torch.lstm`, which reaches oneDNN or cuDNN."""

import keras
import torch

from ..._utils.types import Tensors
from .operands import value

#: Added to a gate, this makes its sigmoid 1, whatever else the gate is given.
SATURATING = 1e9


def run(
    cell: keras.Layer, x: torch.Tensor, states: Tensors, seen: torch.Tensor | None
) -> tuple[torch.Tensor, Tensors]:
    kernel, recurrent_kernel = value(cell.kernel), value(cell.recurrent_kernel)
    if seen is not None:
        # One more feature shuts the input gate and opens the forget gate on each hidden step, so
        # that the cell state of the last visible step lasts to the end.
        gates = kernel.new_tensor([[-SATURATING, SATURATING, 0, 0]])
        kernel = torch.cat([kernel, gates[..., None].expand(1, 4, cell.units).flatten(1)])
        x = torch.cat([x, (~seen).to(x.dtype)], 2)
    zeros = kernel.new_zeros(4 * cell.units)
    weights = [kernel.T.contiguous(), recurrent_kernel.T.contiguous()]
    weights += [value(cell.bias) if cell.use_bias else zeros, zeros]
    outputs, _, cell_state = torch.lstm(
        *(x.contiguous(), [each[None].contiguous() for each in states], weights),
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=torch.is_grad_enabled(),
        bidirectional=False,
        batch_first=False,
    )
    return outputs, [cell_state[0]]
