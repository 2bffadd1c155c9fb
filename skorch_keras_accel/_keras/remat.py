"""Makes training under `keras.RematScope` give the same results as training without it.

Rematerialization is Keras's word for activation checkpointing. Torch frees a layer's activations,
runs the layer's `call` again in the backward pass, and restores only its own generator for that.
Left alone, a seeded dropout would draw another mask, a batch norm would move its statistics twice,
and an inner layer would no longer know that it is training.

So for the length of a step, each function that Keras would checkpoint is first wrapped in a
`RepeatableCall`, whose second run equals its first and leaves no effect.
"""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat import keras_calls
from .._compat.torch import without_modes
from .._utils.modules import replaced
from .object_graph import walk
from .repeatable_call import AssignmentLog, CallSnapshot, RepeatableCall, tensor_arguments
from .substitutes import Substitute, substituted


class ExactRemat:
    """The rematerialized layers of a model, and the variables that their calls may assign to."""

    def __init__(self, model: keras.Model) -> None:
        self.layers: list[keras.Layer] = []
        self.variables: list[keras.Variable] = []
        if not any(keras_calls.remat_mode(layer) for layer in keras_compat.all_layers(model)):
            return

        # `model.variables` lacks the states of recurrent layers, and a generator in a closure.
        for node in walk([model]):
            if isinstance(node.obj, keras.Variable):
                self.variables.append(node.obj)
            elif isinstance(node.obj, keras.Layer) and keras_calls.remat_mode(node.obj):
                self.layers.append(node.obj)

    def step(self) -> AbstractContextManager[None]:
        """Return a scope for one step, which must include the backward pass."""
        if not self.layers:
            return nullcontext()

        log = AssignmentLog()
        substitutes = []
        for variable in [*self.variables, *keras_calls.global_seed_variables()]:
            substitutes.append(Substitute(variable, keras_calls.ASSIGN_METHOD, log.before_assign))

        wrap_call = partial(_wrap_call, log)
        for layer in self.layers:
            substitutes.append(Substitute(layer, keras_calls.REMAT_METHOD, wrap_call))
            if keras_calls.remat_mode(layer) == "larger_than":
                substitutes.append(Substitute(layer, "compute_output_spec", _compute_output_spec))
        return substituted(substitutes)


def _wrap_call(
    log: AssignmentLog, layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Return the function that Keras is to run in place of a layer's `call`.

    This stands in for Keras's `rematerialized_call`, which gets `call` and the call's arguments.
    """
    if not torch.is_grad_enabled():
        return NotImplemented  # Nothing runs twice, so Keras's own method will do.

    # In this mode only the activation function runs twice, so that is what must be repeatable.
    if keras_calls.remat_mode(layer) == "activations" and vars(layer).get("activation"):
        return partial(_call_with_checkpointed_activation, log, layer, call)

    # Keras still decides whether this call is checkpointed.
    keras_method = getattr(type(layer), keras_calls.REMAT_METHOD)
    return keras_method(layer, RepeatableCall(layer, call, log), *args, **kwargs)


def _call_with_checkpointed_activation(
    log: AssignmentLog, layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    activation = layer.activation

    def checkpointed_activation(*args: object, **kwargs: object) -> Any:
        checkpointed = keras.remat(RepeatableCall(layer, activation, log))
        return checkpointed(*args, **kwargs)

    with replaced(layer, activation=checkpointed_activation):
        return call(*args, **kwargs)


def _compute_output_spec(layer: keras.Layer, /, *args: object, **kwargs: object) -> Any:
    """Find the shape of a call's output, without any effect on the step or on its recording.

    In the mode "larger_than", Keras asks for that shape before each call. It would try the call on
    the real inputs, and so draw random numbers once more.
    """
    with without_modes():
        inputs = tensor_arguments(args, kwargs)
        args, kwargs = keras.tree.map_structure(_as_symbolic, (args, kwargs))

        # A snapshot of the present state changes nothing on entry, but undoes the block on exit.
        with CallSnapshot(layer, inputs).restored(inputs):
            return type(layer).compute_output_spec(layer, *args, **kwargs)


def _as_symbolic(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    return keras.KerasTensor(tuple(value.shape), keras.backend.standardize_dtype(value.dtype))
