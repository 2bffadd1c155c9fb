"""A stand-in for cuDNN's LSTM, behind the operators and the autograd formula that torch has for it.

So, like the real one, it has no second derivative and no meta kernel for its gradient.
"""

from contextlib import contextmanager

import torch


def plain_lstm(x, hidden, cell, weights):
    """Return the outputs and the last states of one layer, for time-major inputs."""
    hidden, cell, outputs = hidden[0], cell[0], []
    for step in x:
        gates = step @ weights[0].T + hidden @ weights[1].T + weights[2] + weights[3]
        write, keep, new, show = gates.chunk(4, 1)
        cell = keep.sigmoid() * cell + write.sigmoid() * new.tanh()
        hidden = show.sigmoid() * cell.tanh()
        outputs.append(hidden)
    return torch.stack(outputs), hidden[None].clone(), cell[None].clone()


def cudnn_lstm(x, hidden, cell, weights):
    """Like `plain_lstm`, through `aten._cudnn_rnn`."""
    sizes = {"mode": 2, "hidden_size": hidden.shape[-1], "proj_size": 0, "num_layers": 1}
    options = {"batch_first": False, "dropout": 0.0, "train": True, "bidirectional": False}
    results = torch._cudnn_rnn(
        x, weights, 4, None, hidden, cell, **sizes, **options, batch_sizes=[], dropout_state=None
    )
    return results[:3]


def _forward(x, weights, _, __, hidden, cell, *options):
    reserve = x.new_zeros(7, dtype=torch.uint8)
    return *plain_lstm(x, hidden, cell, weights), reserve, x.new_zeros(5)


def _backward(x, weights, _, __, hidden, cell, outputs, d_outputs, d_hidden, d_cell, *options):
    """Backpropagate by hand, since autograd is switched off inside an operator."""
    before = torch.cat([hidden, outputs[:-1]])
    gates = x @ weights[0].T + before @ weights[1].T + weights[2] + weights[3]
    write, keep, _, show = gates.sigmoid().chunk(4, 2)
    new = gates.chunk(4, 2)[2].tanh()
    cells = [cell[0]]
    for step in range(len(x)):
        cells.append(keep[step] * cells[-1] + write[step] * new[step])

    d_hidden = torch.zeros_like(hidden[0]) if d_hidden is None else d_hidden[0]
    d_cell = torch.zeros_like(cell[0]) if d_cell is None else d_cell[0]
    d_gates = torch.zeros_like(gates)
    for step in reversed(range(len(x))):
        d_hidden = d_hidden if d_outputs is None else d_hidden + d_outputs[step]
        squashed = cells[step + 1].tanh()
        d_cell = d_cell + d_hidden * show[step] * (1 - squashed**2)
        d_write = d_cell * new[step] * write[step] * (1 - write[step])
        d_keep = d_cell * cells[step] * keep[step] * (1 - keep[step])
        d_new = d_cell * write[step] * (1 - new[step] ** 2)
        d_show = d_hidden * squashed * show[step] * (1 - show[step])
        d_gates[step] = torch.cat([d_write, d_keep, d_new, d_show], 1)
        d_hidden = d_gates[step] @ weights[1]
        d_cell = d_cell * keep[step]

    rows = d_gates.flatten(0, 1)
    d_weights = [rows.T @ x.flatten(0, 1), rows.T @ before.flatten(0, 1), rows.sum(0), rows.sum(0)]
    return d_gates @ weights[0], d_hidden[None], d_cell[None], d_weights


@contextmanager
def installed(dispatch_key):
    """In a block, give cuDNN's two operators a kernel for a device."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        library.impl("_cudnn_rnn", _forward, dispatch_key)
        library.impl("_cudnn_rnn_backward", _backward, dispatch_key)
        yield
