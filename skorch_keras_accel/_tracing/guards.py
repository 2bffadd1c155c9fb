"""Guards notice when the Python state behind a recorded step has changed."""

import random
from collections.abc import Callable, Collection, Hashable, Iterable
from itertools import zip_longest
from operator import attrgetter
from types import FunctionType
from typing import Any

import numpy as np
import torch

from .._compat import keras as keras_compat
from .._compat.torch import global_module_hooks, has_gradient_hooks
from .._keras.object_graph import (
    PLAIN_CONTAINERS,
    Contents,
    Node,
    contents,
    is_atom,
    is_library,
    live_views,
)
from .reachable import find_reachable
from .snapshot import Snapshot, are_same_objects

#: Returns what a replay relies on beside an object's contents, such as a tensor's shape.
PropertyReader = Callable[[Any], Hashable]


class Guards:
    """A snapshot of all that a model's code can reach: attributes, closures and globals.

    The constructor raises `Untraceable` if any of that cannot be watched completely.

    `change` may run before every batch, so it avoids reading each object again. Most objects have
    live views, such as `dict.values()`, which a `Snapshot` compares in bulk. The views include the
    layers' `training` flags, so there is one snapshot of them for each combination of flags.

    Attributes
    ----------
    nodes
        Each object that the code can reach, with its contents at the time of the snapshot.
    tensors
        The tensors among those objects.
    has_user_code
        Whether any of those objects is a function or a class of the user's.
    settings
        The global settings of Keras and torch at the time of the snapshot.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.nodes, self._wanted = find_reachable([*roots, *global_module_hooks()])
        objects = [node.obj for node in self.nodes if type(node.obj) not in PLAIN_CONTAINERS]
        self.tensors = [obj for obj in objects if isinstance(obj, torch.Tensor)]
        self.has_user_code = any(_is_user_code(obj) for obj in objects)
        self.settings = _library_settings()
        self._modules = [obj for obj in objects if isinstance(obj, torch.nn.Module)]

        self._properties: list[tuple[Node, PropertyReader, Hashable]] = []
        self._nodes_without_views: list[Node] = []
        self._views: list[Collection[object]] = []
        self._owners_of_views: list[Node] = []
        self._instances: list[object] = []
        for node in self.nodes:
            self._watch(node)

        self._latest_snapshot = Snapshot(self._views)
        self._snapshots = {self.modes(): self._latest_snapshot}
        self._classes_and_dicts = self._current_classes_and_dicts()

    def _watch(self, node: Node) -> None:
        """Enter an object in the lists that `change` goes through."""
        obj = node.obj
        views = live_views(obj)
        if views is None:
            self._nodes_without_views.append(node)
        else:
            for view in views:
                self._views.append(view)
                self._owners_of_views.append(node)
        if type(obj) in PLAIN_CONTAINERS:
            return

        read_properties = _property_reader(obj)
        if read_properties is not None:
            self._properties.append((node, read_properties, read_properties(obj)))

        # A view does not show that its owner has been given another class or another `__dict__`.
        has_dict = bool(views) and hasattr(obj, "__dict__")
        if has_dict and (isinstance(obj, torch.nn.Module) or not is_library(obj)):
            self._instances.append(obj)

    def modes(self) -> tuple[bool, ...]:
        """Return the `training` flag of each layer. Each combination needs its own recording."""
        return tuple([module.training for module in self._modules])

    def change(self) -> str | None:
        """Return the name of something that has changed since the snapshot, or None."""
        changed = self._change_in(self._nodes_without_views) or self._change_in_views()
        if changed is not None:
            return changed

        for node, read_properties, properties in self._properties:
            if read_properties(node.obj) != properties:
                return node.label
        if not are_same_objects(self._current_classes_and_dicts(), self._classes_and_dicts):
            return "the class or the __dict__ of an object"
        if _library_settings() != self.settings:
            return "a setting of Keras or torch"
        return None

    def _change_in(self, nodes: Iterable[Node]) -> str | None:
        """Read the contents of some objects again, and name the first entry that has changed."""
        for node in nodes:
            name = _first_difference(before=node.contents, now=contents(node.obj, self._wanted))
            if name is not None:
                return f"{node.label}.{name}"
        return None

    def _change_in_views(self) -> str | None:
        """Like `_change_in`, but read only the objects whose live views have changed."""
        modes = self.modes()
        snapshot = self._snapshots.get(modes)
        if snapshot is not None and snapshot.is_current():
            return None

        positions = self._latest_snapshot.changed_positions()
        changed = self._change_in([self._owners_of_views[position] for position in positions])
        if changed is None:
            # The views differ only in bookkeeping that no step reads.
            self._latest_snapshot = Snapshot(self._views)
            self._snapshots[modes] = self._latest_snapshot
        return changed

    def _current_classes_and_dicts(self) -> list[object]:
        return [*map(type, self._instances), *map(vars, self._instances)]


def generator_states() -> object:
    """Return the state of Python's and NumPy's generators, whose draws cannot be replayed."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def _library_settings() -> Hashable:
    """Return the global settings that decide which operators a step runs."""
    return (
        *keras_compat.global_settings(),
        torch.get_default_dtype(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.cudnn.enabled,
        torch.backends.mkldnn.enabled,
        torch.backends.cuda.flash_sdp_enabled(),
        torch.backends.cuda.mem_efficient_sdp_enabled(),
        torch.backends.cuda.math_sdp_enabled(),
        torch.backends.cuda.cudnn_sdp_enabled(),
    )


def _is_user_code(obj: object) -> bool:
    return isinstance(obj, FunctionType | type) and not is_library(obj)


def _property_reader(obj: object) -> PropertyReader | None:
    """Return the reader for an object, or None if its contents are all that a replay relies on."""
    if isinstance(obj, torch.Tensor):
        return _tensor_properties
    if isinstance(obj, np.ndarray):
        return _array_properties
    if isinstance(obj, type) and not is_library(obj):
        return attrgetter("__bases__")
    if isinstance(obj, FunctionType) and not is_library(obj):
        # IPython's autoreload replaces the code of a function in place.
        return attrgetter("__code__")
    return None


def _tensor_properties(tensor: torch.Tensor) -> Hashable:
    # A tensor's values may change, because a replay reads the current ones.
    strides = tensor.stride() if tensor.layout is torch.strided else None
    return tensor.requires_grad, tensor.shape, strides, tensor.dtype, has_gradient_hooks(tensor)


def _array_properties(array: np.ndarray) -> Hashable:
    return array.shape, array.dtype, np.asarray(array).tobytes()


def _first_difference(*, before: Contents, now: Contents) -> str | None:
    """Name the first entry in which two lists of contents differ."""
    for old_entry, new_entry in zip_longest(before, now):
        if old_entry is None:
            return str(new_entry[0])
        old_name, old_value = old_entry
        if new_entry is None:
            return str(old_name)
        new_name, new_value = new_entry
        if not (_is_same(old_name, new_name) and _is_same(old_value, new_value)):
            return str(old_name)
    return None


def _is_same(old: object, new: object) -> bool:
    if old is new:
        return True
    # Unlike `==`, `repr` tells 0.0 from -0.0.
    return type(old) is type(new) and is_atom(new) and repr(old) == repr(new)
