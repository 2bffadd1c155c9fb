"""Runs a layer's call again as it ran the first time, and then undoes what the repeat has changed.

Besides its arguments, a call depends on two kinds of state, which are brought back in two ways:

- Variables may be large, so one is copied only when a call assigns to it (`AssignmentLog`).
- All other state is small, and is copied before the first run (`CallSnapshot`).
"""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import keras
import torch

from .._compat import keras as keras_compat
from .._compat import keras_calls
from .._compat.libc import trim_heap
from .._utils.modules import replaced, scratch_buffers
from .._utils.seeding import GeneratorStates
from .._utils.types import Tensors

#: For a call on more values than this, returning freed memory to the system is worth its time.
MANY_VALUES = 2**16


class RepeatableCall:
    """One call of a layer. Each run after the first starts where that did, and is then undone.

    Attributes
    ----------
    loans
        Each `ShardedWeight` that was lent to this layer or an outer one, and the tensor lent. A
        repeat comes after that loan has ended, and would otherwise gather a second copy and keep it
        for the rest of the step.
    """

    def __init__(
        self,
        layer: keras.Layer,
        call: Callable[..., Any],
        *,
        log: "AssignmentLog",
        sharded_weights: list[Any],
    ) -> None:
        self.layer = layer
        self.call = call
        self.log = log
        self.log_position = len(log.entries)
        self.snapshot: CallSnapshot | None = None
        self.loans = [
            (weight, weight.lent) for weight in sharded_weights if weight.lent is not None
        ]

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        inputs = tensor_arguments(args, kwargs)

        # On a CPU the process would keep most of the memory that earlier checkpoints have freed.
        if sum(tensor.numel() for tensor in inputs if tensor.is_cpu) > MANY_VALUES:
            trim_heap()

        if self.snapshot is None:  # This is the first run, in the forward pass.
            self.snapshot = CallSnapshot(self.layer, inputs)
            with self.log.recording():
                return self.call(*args, **kwargs)

        with ExitStack() as scopes:
            for weight, tensor in self.loans:
                scopes.enter_context(replaced(weight, lent=tensor))
            scopes.enter_context(self.log.rewound_to(self.log_position))
            scopes.enter_context(self.snapshot.restored(inputs))
            return self.call(*args, **kwargs)


def tensor_arguments(args: object, kwargs: object) -> Tensors:
    """Return the tensors among a call's arguments, at any depth."""
    return [leaf for leaf in keras.tree.flatten([args, kwargs]) if isinstance(leaf, torch.Tensor)]


class AssignmentLog:
    """An undo log of the assignments that repeatable calls make to variables in one step.

    Only variables that are assigned to are copied, so frozen weights take no further memory.

    Attributes
    ----------
    entries
        For each assignment, oldest first, the variable and the value that was overwritten.
    depth
        The number of open `recording` blocks. They nest when one repeatable call makes another.
    """

    def __init__(self) -> None:
        self.entries: list[tuple[keras.Variable, torch.Tensor]] = []
        self.depth = 0

    def before_assign(self, variable: keras.Variable, value: torch.Tensor) -> object:
        """Log a variable's old value. This must be the `Substitute` for its assigning method."""
        if self.depth > 0:
            old_value = keras_calls.stored_value(variable).detach().clone()
            self.entries.append((variable, old_value))
        return NotImplemented  # This leaves the assignment itself to Keras.

    @contextmanager
    def recording(self) -> Iterator[None]:
        """Log the assignments in a block."""
        self.depth += 1
        try:
            yield
        finally:
            self.depth -= 1

    @contextmanager
    def rewound_to(self, position: int) -> Iterator[None]:
        """In a block, give the variables the values that they had when the log had that length.

        Afterwards the variables have their present values again, whatever the block has assigned.
        """
        present_position = len(self.entries)

        # A variable's first entry after the position holds the value that it had there.
        first_entries: dict[int, tuple[keras.Variable, torch.Tensor]] = {}
        for variable, old_value in self.entries[position:]:
            first_entries.setdefault(id(variable), (variable, old_value))

        # The rewinding is logged like the block's own assignments, so one undo takes back both.
        try:
            with self.recording():
                for variable, old_value in first_entries.values():
                    _assign(variable, old_value)
                yield
        finally:
            self._undo_to(present_position)

    def _undo_to(self, position: int) -> None:
        for variable, old_value in reversed(self.entries[position:]):
            _assign(variable, old_value)
        del self.entries[position:]


def _assign(variable: keras.Variable, value: torch.Tensor) -> None:
    """Write to a variable's own tensor, also inside a stateless scope."""
    getattr(variable, keras_calls.ASSIGN_METHOD)(value)


class CallSnapshot:
    """All that a layer's call depends on, other than the values of its inputs and of variables.

    Attributes
    ----------
    attributes
        The layer and its sublayers, each with a copy of its `__dict__`. A recurrent cell, for one,
        finds its dropout mask in an attribute that its layer has set.
    masks
        The Keras mask of each input, or None.
    thread_state
        Keras's thread-local state, such as whether the outer call is training.
    generators
        The states of the random generators. Torch would restore those of only some devices.
    """

    def __init__(self, layer: keras.Layer, inputs: Tensors) -> None:
        built_layers = [inner for inner in keras_compat.all_layers(layer) if inner.built]
        devices = {tensor.device for tensor in inputs if not tensor.is_meta}

        self.attributes = [(inner, dict(vars(inner))) for inner in built_layers]
        self.masks = [keras_compat.get_keras_mask(tensor) for tensor in inputs]
        self.thread_state = keras_calls.thread_state()
        self.generators = GeneratorStates(devices)

    @contextmanager
    def restored(self, inputs: Tensors) -> Iterator[None]:
        """Bring the snapshot back for a block, and return to the present state afterwards.

        `inputs` are the tensors that the call is given this time.
        """
        with ExitStack() as undo:
            for layer, attributes in self.attributes:
                present_attributes = dict(vars(layer))
                undo.callback(_set_attributes, layer, present_attributes)
                # What the block gives to `add_loss` goes to a list that is thrown away.
                _set_attributes(layer, {**attributes, keras_calls.ADDED_LOSSES: []})

            # A torch module inside a layer, such as a batch norm, may update its buffers.
            undo.enter_context(scratch_buffers(layer for layer, _ in self.attributes))

            for tensor, mask in zip(inputs, self.masks, strict=True):
                present_mask = keras_compat.get_keras_mask(tensor)
                undo.callback(keras_compat.set_keras_mask, tensor, present_mask)
                keras_compat.set_keras_mask(tensor, mask)

            undo.enter_context(keras_calls.in_thread_state(self.thread_state))

            present_generators = GeneratorStates(self.generators.devices)
            undo.callback(present_generators.restore)
            self.generators.restore()
            yield


def _set_attributes(layer: keras.Layer, attributes: dict[str, Any]) -> None:
    vars(layer).clear()
    vars(layer).update(attributes)
