"""Makes training under `keras.RematScope` give the same results as training without it.

Rematerialization is Keras's word for activation checkpointing. Torch frees a layer's activations,
runs the layer's `call` again in the backward pass, and restores only its own generator for that.
Left alone, a seeded dropout would draw another mask, a batch norm would move its statistics twice,
and an inner layer would no longer know that it is training.

So for the length of a step, each function that Keras would checkpoint is first wrapped in a
`RepeatableCall`, whose second run equals its first and leaves no effect.

The `activation_checkpointing` of accelerate's FSDP plugin puts the model's blocks into the mode
"full", also for the length of a step.
"""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from functools import partial
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat import keras_calls
from .._compat.torch import without_modes
from .._fit.plan import FitPlan
from .._utils.modules import replaced
from .blocks import divide
from .object_graph import walk
from .repeatable_call import AssignmentLog, CallSnapshot, RepeatableCall, tensor_arguments
from .substitutes import Substitute, substituted

#: Makes a function that a layer calls repeatable.
MakeRepeatable = Callable[[keras.Layer, Callable[..., Any]], RepeatableCall]


class ExactRemat:
    """Makes the second run of each rematerialized layer equal its first.

    Attributes
    ----------
    layers, variables
        All those of the model, or none if no layer is rematerialized.
    changed_modes
        The layers that get another mode in a step than they were created with, and that mode.
    """

    def __init__(self, model: keras.Model, plan: FitPlan) -> None:
        self.layers: list[keras.Layer] = []
        self.variables: list[keras.Variable] = []
        self.changed_modes: list[tuple[keras.Layer, str | None]] = []
        has_scope = any(keras_calls.remat_mode(layer) for layer in keras_compat.all_layers(model))
        if not has_scope and not plan.checkpoints_blocks:
            return

        # `model.variables` lacks the states of recurrent layers, and a generator in a closure.
        for node in walk([model]):
            if isinstance(node.obj, keras.Variable):
                self.variables.append(node.obj)
            elif isinstance(node.obj, keras.Layer):
                self.layers.append(node.obj)

        division = divide(model)
        if plan.checkpoints_blocks:
            self.changed_modes += [(block, "full") for block in division.blocks]
        if plan.sharding is not None:
            # FSDP keeps what a second run gathers until it has its gradient. For a stack, that
            # would be most of the model. Only a stack that the user has named is left as it is.
            for stack in division.stacks:
                if keras_calls.remat_mode(stack) in ("full", "larger_than"):
                    self.changed_modes.append((stack, None))

    def step(self) -> AbstractContextManager[None]:
        """Return a scope for one step, which must include the backward pass."""
        return self._step() if self.layers else nullcontext()

    @contextmanager
    def _step(self) -> Iterator[None]:
        with ExitStack() as scopes:
            for layer, mode in self.changed_modes:
                scopes.enter_context(keras_calls.in_remat_mode(layer, mode))
            scopes.enter_context(substituted(self._substitutes()))
            yield

    def _substitutes(self) -> list[Substitute]:
        log = AssignmentLog()
        substitutes = []
        for variable in [*self.variables, *keras_calls.global_seed_variables()]:
            substitutes.append(Substitute(variable, keras_calls.ASSIGN_METHOD, log.before_assign))

        # A sharded weight is a source that lends its tensor to a layer, also for the second run.
        sources = map(keras_compat.source_of, self.variables)
        sharded_weights = [source for source in sources if hasattr(source, "lent")]
        repeatable = partial(RepeatableCall, log=log, sharded_weights=sharded_weights)

        wrap_call = partial(_wrap_call, repeatable)
        for layer in self.layers:
            mode = keras_calls.remat_mode(layer)
            if mode is not None:
                substitutes.append(Substitute(layer, keras_calls.REMAT_METHOD, wrap_call))
            if mode == "larger_than":
                substitutes.append(Substitute(layer, "compute_output_spec", _compute_output_spec))
        return substitutes


def _wrap_call(
    repeatable: MakeRepeatable,
    layer: keras.Layer,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    """Return the function that Keras is to run in place of a layer's `call`.

    This stands in for Keras's `rematerialized_call`, which gets `call` and the call's arguments.
    """
    if not torch.is_grad_enabled():
        return NotImplemented  # Nothing runs twice, so Keras's own method will do.

    # In this mode only the activation function runs twice, so that is what must be repeatable.
    if keras_calls.remat_mode(layer) == "activations" and vars(layer).get("activation"):
        return partial(_call_with_checkpointed_activation, repeatable, layer, call)

    # Keras still decides whether this call is checkpointed.
    keras_method = getattr(type(layer), keras_calls.REMAT_METHOD)
    return keras_method(layer, repeatable(layer, call), *args, **kwargs)


def _call_with_checkpointed_activation(
    repeatable: MakeRepeatable,
    layer: keras.Layer,
    call: Callable[..., Any],
    /,
    *args: Any,
    **kwargs: Any,
) -> Any:
    activation = layer.activation

    def checkpointed_activation(*args: object, **kwargs: object) -> Any:
        checkpointed = keras.remat(repeatable(layer, activation))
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
