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
from .._utils.types import Tensors

#: Earlier releases translate torch's LSTM or GRU into a graph that onnxruntime cannot run.
HAS_RECURRENT_OPERATORS = Version(onnxscript.__version__) >= Version("0.7.1")


@contextmanager
def exportable(modules: list[torch.nn.Module]) -> Iterator[None]:
    with ExitStack() as stack:
        models = (each for each in modules if isinstance(each, keras.Layer))
        for layer in (each for model in models for each in keras_compat.all_layers(model)):
            if isinstance(layer, keras.layers.RNN):
                stack.enter_context(replaced(layer, inner_loop=partial(_inner_loop, layer)))
        yield


def _inner_loop(
    layer: keras.Layer, sequences: Any, initial_state: Any, mask: Any, training: bool = False
) -> Any:
    """Use ONNX's own operator where it applies, and else write out each step."""
    if layer.go_backwards:  # Keras's unrolled loop would fail to reverse the mask.
        sequences, mask = sequences.flip(1), None if mask is None else mask.long().flip(1).bool()
    run = {keras.layers.LSTM: lstm.run, keras.layers.GRU: _gru}.get(type(layer))
    if (
        run
        and HAS_RECURRENT_OPERATORS
        and mask is None
        and layer.dtype_policy.name == "float32"
        and recurrent.is_standard(layer)
    ):
        outputs, others = run(layer.cell, sequences.transpose(0, 1), initial_state, None)
        return outputs[-1], outputs.transpose(0, 1), [outputs[-1], *others]
    with replaced(layer, unroll=True, go_backwards=False):
        return type(layer).inner_loop(layer, sequences, initial_state, mask, training)


def _gru(cell: keras.Layer, x: torch.Tensor, states: Tensors, _: object) -> tuple[Any, Tensors]:
    biases = cell.bias.value if cell.use_bias else x.new_zeros(2, 3 * cell.units)
    weights = []
    for each in (cell.kernel.value.T, cell.recurrent_kernel.value.T, *biases):
        update, reset, new = each.split(cell.units)
        weights.append(torch.cat([reset, update, new]))  # This is torch's order of the gates.
    options = {"dropout": 0.0, "train": False, "bidirectional": False, "batch_first": False}
    return torch.gru(x, states[0][None], weights, True, 1, **options)[0], []  # type: ignore[call-overload]
