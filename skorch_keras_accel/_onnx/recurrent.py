"""Recurrent layers for torch's exporter. Keras's general loop would fix the number of rows."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import keras
import onnxscript
import torch
from packaging.version import Version

from .._compat import keras as keras_compat
from .._keras.kernels import lstm, recurrent
from .._utils.modules import replaced

#: Earlier releases translate torch's LSTM or GRU into a graph that onnxruntime cannot run.
HAS_RECURRENT_OPERATORS = Version(onnxscript.__version__) >= Version("0.7.1")


@contextmanager
def exportable(modules: list[torch.nn.Module]) -> Iterator[None]:
    """In a block, give the recurrent layers of Keras models a loop that can be exported."""
    layers = []
    for module in modules:
        if isinstance(module, keras.Layer):
            layers.extend(keras_compat.all_layers(module))

    with ExitStack() as stack:
        for layer in layers:
            if isinstance(layer, keras.layers.RNN):
                stack.enter_context(replaced(layer, inner_loop=partial(_inner_loop, layer)))
        yield


def _inner_loop(
    layer: keras.Layer, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    """Return the last output, all outputs and the last states, as `RNN.inner_loop` does."""
    if layer.go_backwards:  # Keras's unrolled loop would fail to reverse the mask.
        sequences = sequences.flip(1)
        if mask is not None:
            mask = mask.long().flip(1).bool()

    if mask is not None or not _has_onnx_operator(layer):
        with replaced(layer, unroll=True, go_backwards=False):  # Each step is written out.
            return type(layer).inner_loop(layer, sequences, initial_state, mask, training)

    time_major = sequences.transpose(0, 1)
    if type(layer) is keras.layers.LSTM:
        outputs, cell_states = lstm.run(layer.cell, time_major, initial_state, None)
    else:
        outputs = _run_gru(layer.cell, time_major, initial_state[0])
        cell_states = []
    return outputs[-1], outputs.transpose(0, 1), [outputs[-1], *cell_states]


def _has_onnx_operator(layer: keras.Layer) -> bool:
    return (
        HAS_RECURRENT_OPERATORS
        and type(layer) in (keras.layers.LSTM, keras.layers.GRU)
        and layer.dtype_policy.name == "float32"
        and recurrent.is_standard(layer)
    )


def _run_gru(cell: keras.Layer, time_major: torch.Tensor, state: torch.Tensor) -> torch.Tensor:
    """Return the output of each step, computed by torch's own GRU."""
    biases = cell.bias.value if cell.use_bias else time_major.new_zeros(2, 3 * cell.units)
    weights = []
    for weight in (cell.kernel.value.T, cell.recurrent_kernel.value.T, *biases):
        update, reset, new = weight.split(cell.units)
        weights.append(torch.cat([reset, update, new]))  # This is torch's order of the gates.

    outputs, _ = torch.gru(
        time_major,
        state[None],
        weights,
        has_biases=True,
        num_layers=1,
        dropout=0.0,
        train=False,
        bidirectional=False,
        batch_first=False,
    )
    return outputs
