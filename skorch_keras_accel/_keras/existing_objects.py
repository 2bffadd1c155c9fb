"""Finds the user's layers, torch modules and tensors that a builder could put into a new model.

A model that shared any of them would train it, and so one fold of a search would train the next.
"""

import weakref
from dataclasses import dataclass, field
from itertools import islice
from typing import Any, NamedTuple

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._compat.torch import read_only
from .._utils import disk
from .._utils.cheap_copies import cheap_copy
from .._utils.preserving import is_ordinary
from .._utils.types import Params, Tensors
from . import variables
from .object_graph import is_library, walk

#: The search for existing weights stops here, since a build function may refer to whole libraries.
MAX_SEARCHED_OBJECTS = 5_000


class ModuleState(NamedTuple):
    """What Keras changes in a torch module by wrapping it, freezing that, and trying it out.

    Attributes
    ----------
    parameters
        Each parameter with its `requires_grad` and its device.
    buffers
        Each buffer by name, with a copy of its values.
    """

    module: torch.nn.Module
    training: bool
    parameters: list[tuple[torch.Tensor, bool, torch.device]]
    buffers: dict[str, tuple[torch.Tensor, torch.Tensor]]

    @classmethod
    def of(cls, module: torch.nn.Module) -> "ModuleState":
        parameters = filter(is_ordinary, module.parameters(recurse=False))
        buffers = module.named_buffers(recurse=False)
        return cls(
            module,
            module.training,
            [(param, param.requires_grad, param.device) for param in parameters],
            {name: (buffer, cheap_copy(buffer)) for name, buffer in buffers if is_ordinary(buffer)},
        )

    def restore(self) -> None:
        self.module.training = self.training
        for param, requires_grad, device in self.parameters:
            param.requires_grad_(requires_grad)
            param.data = param.data.to(device)
        for name, (buffer, values) in self.buffers.items():
            if buffer.shape == values.shape and not torch.equal(buffer, values):
                buffer.detach().copy_(values)
            setattr(self.module, name, buffer)


@dataclass
class ExistingObjects:
    """What a builder can reach at one moment, and so could put into a model. The keys are ids.

    Attributes
    ----------
    keras_parts
        Layers, trainable variables and symbolic tensors.
    modules
        Torch modules other than Keras layers, each with its state at that moment.
    arrays
        Tensors and NumPy arrays, whose memory a new weight may use.
    of_variables
        The tensors of Keras variables. A model may share one that does not train with a callback.
    """

    keras_parts: dict[int, Any] = field(default_factory=dict)
    modules: dict[int, ModuleState] = field(default_factory=dict)
    arrays: dict[int, Any] = field(default_factory=dict)
    of_variables: dict[int, Any] = field(default_factory=dict)

    @classmethod
    def reached_by(
        cls, builder: object, arguments: Params, *, follow_weakrefs: bool = True
    ) -> "ExistingObjects":
        """Search a builder and its arguments. Weak references count only with `follow_weakrefs`."""

        def is_dead_end(obj: object) -> bool:
            # A model lists its parts faster than the walk, whose limit a large one would use up.
            return _lists_its_parts(obj) or (not follow_weakrefs and isinstance(obj, weakref.ref))

        existing = cls()
        # The builder gets only copies of the torch modules among its arguments.
        others = [value for value in arguments.values() if not is_torch_module(value)]
        nodes = walk([builder, *others], stop_at=is_dead_end)
        for node in islice(nodes, MAX_SEARCHED_OBJECTS):
            existing._add(node.obj)
        return existing

    def _add(self, obj: object) -> None:
        if id(obj) in self.keras_parts or id(obj) in self.modules:
            return
        if isinstance(obj, keras.Layer):
            layers = keras_compat.all_layers(obj)
            self.keras_parts |= {id(layer): layer for layer in layers}
            for part in [*obj.variables, *(wrapper.module for wrapper in wrappers_in(obj))]:
                self._add(part)
        elif isinstance(obj, torch.nn.Module):
            self.modules[id(obj)] = ModuleState.of(obj)
            for part in [*obj.children(), *obj.parameters(recurse=False)]:
                self._add(part)
        elif isinstance(obj, keras.Variable):
            tensor = keras_compat.own_tensor(obj)
            self.of_variables[id(tensor)] = tensor
            if obj.trainable:
                self.keras_parts[id(obj)] = obj
        elif isinstance(obj, keras.KerasTensor):
            self.keras_parts[id(obj)] = obj
        elif isinstance(obj, torch.Tensor | np.ndarray):
            self.arrays[id(obj)] = obj

    def __or__(self, later: "ExistingObjects") -> "ExistingObjects":
        """Join what two searches have found. A module keeps its earlier state."""
        return ExistingObjects(
            later.keras_parts | self.keras_parts,
            later.modules | self.modules,
            later.arrays | self.arrays,
            later.of_variables | self.of_variables,
        )

    def layers(self) -> list[keras.Layer]:
        return [part for part in self.keras_parts.values() if isinstance(part, keras.Layer)]

    def shares_layers_with(self, model: keras.Model) -> bool:
        """Tell whether a model has any of these layers or variables."""
        return bool(self.keras_parts) and not self.keras_parts.keys().isdisjoint(_keras_ids(model))

    def has_part_of(self, model: keras.Model, *, apart_from: "ExistingObjects") -> bool:
        """Tell whether a model uses any of these objects that an earlier search has not found."""
        new = ExistingObjects(
            _without(self.keras_parts, apart_from.keras_parts),
            _without(self.modules, apart_from.modules),
            _without(self.arrays, apart_from.arrays),
            self.of_variables,
        )
        return new.shares_layers_with(model) or bool(new.modules_in(model) or new.tensors_in(model))

    def modules_in(self, model: keras.Model) -> list[ModuleState]:
        """Return those of the torch modules that a model has wrapped anew."""
        if not self.modules:
            return []
        wrappers = [layer for layer in wrappers_in(model) if id(layer) not in self.keras_parts]
        wrapped = [module for wrapper in wrappers for module in wrapper.module.modules()]
        return [self.modules[id(module)] for module in wrapped if id(module) in self.modules]

    def tensors_in(self, model: keras.Model) -> Tensors:
        """Return those of a model's tensors that are these tensors, or use their memory."""
        if not self.arrays:
            return []
        storages = {array.untyped_storage() for array in self.arrays.values() if is_ordinary(array)}
        tensors = [
            tensor for tensor in variables.tensors(model) if id(tensor) not in self.of_variables
        ]
        return [
            tensor
            for tensor in filter(is_ordinary, tensors)
            if tensor.untyped_storage() in storages or self._is_view_of_array(tensor)
        ]

    def _is_view_of_array(self, tensor: torch.Tensor) -> bool:
        storage = tensor.untyped_storage()
        if storage.resizable() or not tensor.is_cpu:  # The memory is torch's own.
            return False
        memory = disk.as_bytes(read_only(tensor[(slice(0, 1),) * tensor.ndim])).numpy()
        arrays = [array for array in self.arrays.values() if isinstance(array, np.ndarray)]
        return any(np.may_share_memory(memory, array) for array in arrays)


def _without(found: dict[int, Any], earlier: dict[int, Any]) -> dict[int, Any]:
    return {key: value for key, value in found.items() if key not in earlier}


def is_torch_module(obj: object) -> bool:
    """Tell a module of torch's own kind from a Keras layer, which is a torch module too."""
    return isinstance(obj, torch.nn.Module) and not isinstance(obj, keras.Layer)


def _lists_its_parts(obj: object) -> bool:
    return is_torch_module(obj) or (isinstance(obj, keras.Layer) and is_library(obj))


def wrappers_in(model: keras.Layer) -> list[keras.layers.TorchModuleWrapper]:
    layers = keras_compat.all_layers(model)
    return [layer for layer in layers if isinstance(layer, keras.layers.TorchModuleWrapper)]


def _keras_ids(model: keras.Model) -> set[int]:
    """Return the ids of a model's layers and variables, and of their symbolic outputs.

    A builder that goes on from a global such as `features = base(inputs)` reaches only the latter.
    """
    layers = keras_compat.all_layers(model)
    parts = [*layers, *model.variables]
    for layer in layers:
        if isinstance(layer, keras.Function):
            for operation, _args, _kwargs, outputs in keras_compat.wiring(layer):
                if not isinstance(operation, keras.layers.InputLayer):
                    parts += outputs
    return {id(part) for part in parts}
