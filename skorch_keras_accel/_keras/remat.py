"""Makes the second run of a rematerialized layer equal to the first, and free of effects.

Under `keras.RematScope`, torch runs a layer's `call` again in the backward pass, and restores only
its own generator for that. Left alone, a seeded dropout would draw another mask, a batch norm would
move its statistics twice, and an inner layer would no longer know that it is training.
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
from .._utils.modules import replaced, scratch_buffers
from .._utils.seeding import GeneratorStates
from .object_graph import walk
from .substitutes import Substitute, substituted


class ExactRemat:
    """The rematerialized layers of a model, and the variables that their calls may assign to."""

    def __init__(self, model: keras.Model) -> None:
        self.layers: list[keras.Layer] = []
        self.variables: list[keras.Variable] = []
        if not any(map(keras_calls.remat_mode, keras_compat.all_layers(model))):
            return
        # `model.variables` lacks the states of recurrent layers, and a generator in a closure.
        for node in walk([model]):
            if isinstance(node.obj, keras.Variable):
                self.variables.append(node.obj)
            elif isinstance(node.obj, keras.Layer) and keras_calls.remat_mode(node.obj):
                self.layers.append(node.obj)

    def step(self) -> AbstractContextManager[None]:
        """Span a step with its backward pass, so that rematerialization changes no result."""
        if not self.layers:
            return nullcontext()
        journal = _Journal()
        wrap = partial(_rematerialized_call, journal)
        substitutes = []
        for layer in self.layers:
            substitutes.append(Substitute(layer, keras_calls.REMAT_METHOD, wrap))
            if keras_calls.remat_mode(layer) == "larger_than":
                substitutes.append(Substitute(layer, "compute_output_spec", _output_spec))
        for variable in [*self.variables, *keras_calls.global_seed_variables()]:
            substitutes.append(
                Substitute(variable, keras_calls.ASSIGN_METHOD, journal.keep_old_value)
            )
        return substituted(substitutes)


def _rematerialized_call(
    journal: "_Journal", layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    """Let Keras decide whether to rematerialize `call`, but give it a repeatable form of that."""
    if not torch.is_grad_enabled():
        return NotImplemented  # Nothing runs twice, so Keras's own method will do.
    if keras_calls.remat_mode(layer) == "activations" and vars(layer).get("activation"):
        return partial(_call_with_rematerialized_activation, journal, layer, call)
    wrap = getattr(type(layer), keras_calls.REMAT_METHOD)
    return wrap(layer, _RepeatableCall(layer, call, journal), *args, **kwargs)


def _call_with_rematerialized_activation(
    journal: "_Journal", layer: keras.Layer, call: Callable[..., Any], /, *args: Any, **kwargs: Any
) -> Any:
    activation = layer.activation

    def rematerialized(*args: object, **kwargs: object) -> Any:
        return keras.remat(_RepeatableCall(layer, activation, journal))(*args, **kwargs)

    with replaced(layer, activation=rematerialized):
        return call(*args, **kwargs)


def _output_spec(layer: keras.Layer, /, *args: object, **kwargs: object) -> Any:
    """Find the size of a call's output without a trace of that in the step.

    Keras would try the call on the real inputs, and so draw random numbers once more.
    """
    with without_modes():
        inputs = _tensors_in(args, kwargs)
        args, kwargs = keras.tree.map_structure(_symbolic, (args, kwargs))
        with _Start(layer, inputs).again(inputs):
            return type(layer).compute_output_spec(layer, *args, **kwargs)


def _symbolic(value: object) -> object:
    if not isinstance(value, torch.Tensor):
        return value
    return keras.KerasTensor(tuple(value.shape), keras.backend.standardize_dtype(value.dtype))


def _tensors_in(args: object, kwargs: object) -> list[torch.Tensor]:
    return [leaf for leaf in keras.tree.flatten([args, kwargs]) if isinstance(leaf, torch.Tensor)]


class _Journal:
    """The values that rematerialized calls have overwritten in one step, oldest first.

    Only variables that are assigned to are copied, so frozen weights take no further memory.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[keras.Variable, torch.Tensor]] = []
        self.open_calls = 0

    def keep_old_value(self, variable: keras.Variable, value: torch.Tensor) -> object:
        """Keep a variable's old value. `NotImplemented` leaves the assignment to Keras."""
        if self.open_calls:
            self.entries.append((variable, _copy_of(variable)))
        return NotImplemented

    @contextmanager
    def noting(self) -> Iterator[None]:
        self.open_calls += 1
        try:
            yield
        finally:
            self.open_calls -= 1

    @contextmanager
    def rewound(self, position: int) -> Iterator[None]:
        """In a block, give the variables the values that they had at a position in the journal."""
        length = len(self.entries)
        earliest: dict[int, tuple[keras.Variable, torch.Tensor]] = {}
        for variable, value in self.entries[position:]:
            earliest.setdefault(id(variable), (variable, value))
        try:
            with self.noting():
                for variable, value in earliest.values():
                    getattr(variable, keras_calls.ASSIGN_METHOD)(value)
                yield
        finally:
            self._undo_from(length)

    def _undo_from(self, position: int) -> None:
        for variable, value in reversed(self.entries[position:]):
            getattr(variable, keras_calls.ASSIGN_METHOD)(value)
        del self.entries[position:]


def _copy_of(variable: keras.Variable) -> torch.Tensor:
    return keras_calls.stored_value(variable).detach().clone()


class _RepeatableCall:
    """One call of a layer. Each run after the first starts where that did, and is then undone."""

    def __init__(self, layer: keras.Layer, call: Callable[..., Any], journal: _Journal) -> None:
        self.layer = layer
        self.call = call
        self.journal = journal
        self.position = len(journal.entries)
        self.start: _Start | None = None

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        inputs = _tensors_in(args, kwargs)
        if self.start is None:
            self.start = _Start(self.layer, inputs)
            with self.journal.noting():
                return self.call(*args, **kwargs)
        with self.journal.rewound(self.position), self.start.again(inputs):
            return self.call(*args, **kwargs)


class _Start:
    """All that a call depends on, other than the values of its inputs and of variables."""

    def __init__(self, layer: keras.Layer, inputs: list[torch.Tensor]) -> None:
        # A recurrent cell, for one, finds its dropout mask in an attribute that its layer has set.
        layers = keras_compat.all_layers(layer)
        self.attributes = [(inner, dict(vars(inner))) for inner in layers if inner.built]
        self.masks = [keras_compat.get_keras_mask(tensor) for tensor in inputs]
        self.thread_state = keras_calls.thread_state()
        # Torch would restore the generators of only some devices.
        devices = {tensor.device for tensor in inputs if not tensor.is_meta}
        self.generators = GeneratorStates(devices)

    @contextmanager
    def again(self, inputs: list[torch.Tensor]) -> Iterator[None]:
        """Go back to this start for the length of a block."""
        with ExitStack() as undo:
            for layer, attributes in self.attributes:
                undo.callback(_set_attributes, layer, dict(vars(layer)))
                _set_attributes(layer, {**attributes, keras_calls.ADDED_LOSSES: []})
            undo.enter_context(scratch_buffers(layer for layer, _ in self.attributes))

            for tensor, mask in zip(inputs, self.masks, strict=True):
                present_mask = keras_compat.get_keras_mask(tensor)
                undo.callback(keras_compat.set_keras_mask, tensor, present_mask)
                keras_compat.set_keras_mask(tensor, mask)

            undo.enter_context(keras_calls.in_thread_state(self.thread_state))
            undo.callback(GeneratorStates(self.generators.devices).restore)
            self.generators.restore()
            yield


def _set_attributes(layer: keras.Layer, attributes: dict[str, Any]) -> None:
    vars(layer).clear()
    vars(layer).update(attributes)
