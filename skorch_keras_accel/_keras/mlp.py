"""Calls a multilayer perceptron without going through Keras's `Layer.__call__`.

That method converts arguments, checks shapes, passes masks on and opens scopes, for the model and
for each layer. For a small model it takes several times as long as the arithmetic, and a fit of a
few steps is over before a recording could save that time. The operators here are those that Keras
would run, so the output has the same bits.
"""

from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat import keras_calls
from .._compat.torch import call_hooks
from .kernels import dense
from .kernels.operands import computes_in_float32, is_cast, read_variable
from .stock import has_replaced_methods, is_stock

LAYERS = (keras.layers.Dense, keras.layers.Dropout)
_ACTIVATION_IDS = {id(function) for function in vars(keras.activations).values()}


def bypassable_layers(model: keras.Model, x: Any) -> list[keras.Layer] | None:
    """Return the layers to `run` for a model's output, or None if Keras has to make the call.

    The model must be a chain of stock `Dense` and `Dropout` layers in float32.
    """
    chain = keras_calls.chain_of(model)
    if chain is None or not all(type(layer) in LAYERS for layer in chain.layers):
        return None
    if not _needs_no_preparation(x, model, chain.input):
        return None
    return chain.layers if all(_is_plain_layer(layer, x) for layer in chain.layers) else None


def run(model: keras.Model, layers: list[keras.Layer], x: Any, *, training: bool) -> torch.Tensor:
    """Return a model's output, given its `bypassable_layers` for rows like those of `x`."""
    keras_calls.mark_called(model)
    x = keras.ops.convert_to_tensor(x)  # This moves it to the device that Keras computes on.
    for layer in layers:
        x = _dense(layer, x) if _is_small_dense(layer, x) else layer.call(x, training=training)
    return x


def _needs_no_preparation(x: Any, model: keras.Model, declared: keras.KerasTensor) -> bool:
    """Tell whether a call of the model would hand `x` to the first layer, and do nothing else."""
    return (
        _only_passes_on(model, x)
        and x.shape[1:] == declared.shape[1:]
        and declared.dtype == "float32"
        and not declared.sparse
        and keras_compat.get_keras_mask(x) is None
        and not has_replaced_methods(model)
        and keras_calls.is_plain_outermost_call(model)
    )


def _is_plain_layer(layer: keras.Layer, x: torch.Tensor) -> bool:
    if not is_stock(layer) or not _only_passes_on(layer, x):
        return False
    if type(layer) is keras.layers.Dropout:
        return True

    # An activation of the user's may add a loss, set a mask or change the dtype.
    has_keras_activation = id(layer.activation) in _ACTIVATION_IDS
    if not has_keras_activation or layer.lora_enabled:
        return False
    return _is_float32(layer.kernel) and (layer.bias is None or _is_float32(layer.bias))


def _is_float32(variable: keras.Variable) -> bool:
    return variable.dtype == "float32" and not is_cast(variable)


def _only_passes_on(layer: keras.Layer, x: Any) -> bool:
    """Tell whether a layer's `__call__` would neither cast a tensor nor add to what `call` does."""
    return (
        computes_in_float32(layer, x)
        and layer.activity_regularizer is None
        and not keras_calls.own_losses(layer)  # Keras would have to clear these.
        and keras_calls.remat_mode(layer) is None
        and keras_calls.has_unpatched_class(layer)
        and not call_hooks(layer)
    )


def _is_small_dense(layer: keras.Layer, x: torch.Tensor) -> bool:
    """Tell whether a layer is a `Dense` whose product is too small for its kernel."""
    return type(layer) is keras.layers.Dense and x.numel() * layer.units < dense.FEWEST_PRODUCTS


def _dense(layer: keras.layers.Dense, x: torch.Tensor) -> torch.Tensor:
    y = torch.matmul(x, read_variable(layer.kernel))
    if layer.bias is not None:
        y = torch.add(y, read_variable(layer.bias))
    return layer.activation(y)
