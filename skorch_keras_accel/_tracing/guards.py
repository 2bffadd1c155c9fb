"""Guards notice when the Python state behind a recorded step has changed."""

import operator
import random
from collections.abc import Collection, Hashable, Iterable, Iterator
from itertools import chain, zip_longest
from types import FunctionType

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


class Guards:
    """A snapshot of all that a model's code can reach: attributes, closures and globals.

    The constructor raises `Untraceable` if any of that cannot be watched completely.

    `change` may run before every batch, so it avoids reading each object again. Most objects have
    live views, such as `dict.values()`, which can be compared in bulk in a tenth of the time. The
    views include the layers' `training` flags, so there is one snapshot of them for each
    combination of flags.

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
        objects = [node.obj for node in self.nodes]
        self.tensors = [obj for obj in objects if isinstance(obj, torch.Tensor)]
        self.has_user_code = any(_is_user_code(obj) for obj in objects)
        self.settings = _library_settings()
        self._modules = [obj for obj in objects if isinstance(obj, torch.nn.Module)]

        self._properties: list[tuple[Node, Hashable]] = []
        self._nodes_without_views: list[Node] = []
        self._views: list[Collection[object]] = []
        self._owners_of_views: list[Node] = []
        self._instances: list[object] = []
        for node in self.nodes:
            self._watch(node)

        self._latest_snapshot = _Snapshot(self._views)
        self._snapshots = {self.modes(): self._latest_snapshot}
        self._classes_and_dicts = self._current_classes_and_dicts()

    def _watch(self, node: Node) -> None:
        """Enter an object in the lists that `change` goes through."""
        obj = node.obj
        properties = _properties_of(obj)
        if properties:
            self._properties.append((node, properties))

        views = live_views(obj)
        if views is None:
            self._nodes_without_views.append(node)
            return
        for view in views:
            self._views.append(view)
            self._owners_of_views.append(node)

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

        for node, properties in self._properties:
            if _properties_of(node.obj) != properties:
                return node.label
        if not _are_identical(self._current_classes_and_dicts(), self._classes_and_dicts):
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
            self._latest_snapshot = _Snapshot(self._views)
            self._snapshots[modes] = self._latest_snapshot
        return changed

    def _current_classes_and_dicts(self) -> list[object]:
        return [*map(type, self._instances), *map(vars, self._instances)]


class _Snapshot:
    """The objects in some live views, such as the values of dicts, at one moment.

    `is_current` goes through thousands of objects, so it uses `map` and `chain`, which loop in C.
    """

    def __init__(self, views: list[Collection[object]]) -> None:
        self._views = views
        self._lengths = list(map(len, views))
        # Most views, such as those of torch's hooks, are empty and so need only a quick check.
        self._empty_views = [view for view in views if not view]
        self._filled_views = [view for view in views if view]
        self._filled_lengths = list(map(len, self._filled_views))
        self._values = list(chain.from_iterable(self._filled_views))

    def is_current(self) -> bool:
        """Tell whether all views still hold the same objects."""
        if any(self._empty_views):
            return False
        if list(map(len, self._filled_views)) != self._filled_lengths:
            return False
        return _are_identical(chain.from_iterable(self._filled_views), self._values)

    def changed_positions(self) -> Iterator[int]:
        """Yield the position of each view that has changed."""
        start = 0
        for position, view in enumerate(self._views):
            end = start + self._lengths[position]
            before = self._values[start:end]
            if len(view) != len(before) or not _are_identical(view, before):
                yield position
            start = end


def _are_identical(first: Iterable[object], second: Iterable[object]) -> bool:
    """Tell whether two sequences of one length hold the very same objects."""
    return all(map(operator.is_, first, second))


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


def _properties_of(obj: object) -> Hashable:
    """Return what a replay relies on beside an object's contents, such as a tensor's shape."""
    if type(obj) in PLAIN_CONTAINERS:
        return None
    if isinstance(obj, torch.Tensor):
        # A tensor's values may change, because a replay reads the current ones.
        strides = obj.stride() if obj.layout is torch.strided else None
        return obj.requires_grad, obj.shape, strides, obj.dtype, has_gradient_hooks(obj)
    if isinstance(obj, np.ndarray):
        return obj.shape, obj.dtype, np.asarray(obj).tobytes()
    if isinstance(obj, type) and not is_library(obj):
        return obj.__bases__
    if isinstance(obj, FunctionType) and not is_library(obj):
        return obj.__code__  # IPython's autoreload replaces the code of a function in place.
    return None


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
