"""Guards notice when the Python state behind a recorded step has changed."""

import inspect
import operator
import random
from collections.abc import Collection, Hashable, Iterable, Iterator
from functools import partial
from itertools import chain, zip_longest
from types import FunctionType

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._compat.python import METADATA
from .._compat.torch import global_module_hooks, has_gradient_hooks
from .._keras import object_graph
from .._keras.object_graph import PLAIN_CONTAINERS, Contents, Node, is_atom, is_library, walk
from .._storage.keras_model.code_names import mentioned_names

#: A model that reaches more Python values than this is not traced: checking would cost too much.
MOST_VALUES = 500_000
#: Methods that a step is assumed not to run, unless its code names them or their class.
SET_UP_METHODS = {
    *("__init__", "__new__", "build", "build_from_config", "compile", "get_config"),
    *("from_config", "compute_output_shape", "compute_output_spec", "__repr__"),
}
#: Code that uses one of these names can get an object's class, and so make new instances.
CLASS_GETTERS = {"type", "__class__"}
#: Library code whose results depend on their arguments alone. Torch's randomness is recorded.
PURE_PACKAGES = {
    __name__.partition(".")[0],
    *("keras", "keras_hub", "torch", "numpy", "scipy", "optree", "ml_dtypes"),
    *("builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "abc"),
    *("typing", "types", "dataclasses", "enum", "contextlib", "copy", "numbers", "re", "string"),
    *("warnings", "inspect", "fractions", "statistics", "bisect", "heapq", "argparse"),
    *("weakref", "reprlib"),
}
#: The exceptions within those packages.
IMPURE_MODULES = ("numpy.random", "scipy.stats", "scipy.io", "torch.distributed")
FILE_LOADERS = (np.load, np.loadtxt, np.genfromtxt, np.fromfile, torch.load)
IMPURE_BUILTINS = (print, input, eval, exec, globals, __import__)
IMPURE_FUNCTIONS = set(map(id, (*IMPURE_BUILTINS, *FILE_LOADERS, torch.initial_seed)))
#: Paths count as constants, so code that reads a file through one is detected by these names.
FILE_METHODS = {"read_text", "read_bytes", "exists", "is_file", "stat", "iterdir", "open"}


class Untraceable(Exception):
    """A recording of some code could not be trusted. The message says why."""


class Guards:
    """A snapshot of all that a model's code can reach: attributes, closures and globals.

    The constructor raises `Untraceable` if any of that cannot be watched completely.

    Most objects have live views, such as `dict.values()`, which can be compared in bulk in a tenth
    of the time. The others are compared one by one. The views include the layers' `training` flags,
    so there is one snapshot for each combination of flags. State that is not a Python object, such
    as a tensor's shape, is compared through `_traits`.
    """

    def __init__(self, roots: Iterable[object]) -> None:
        self.nodes, self._wanted = _reachable([*roots, *global_module_hooks()])
        objects = [node.obj for node in self.nodes]
        self.tensors = [each for each in objects if isinstance(each, torch.Tensor)]
        self.has_user_code = any(map(_is_user_code, objects))
        self.settings = _library_settings()
        self._modules = [each for each in objects if isinstance(each, torch.nn.Module)]
        self._traits = [(node, found) for node in self.nodes if (found := _traits(node.obj))]

        views = [(node, object_graph.live_views(node.obj)) for node in self.nodes]
        self._unviewed = [node for node, found in views if found is None]
        self._owners = [node for node, found in views for _ in found or ()]
        self._views = [view for _, found in views for view in found or ()]
        self._latest = _Snapshot(self._views)
        self._snapshots = {self.modes(): self._latest}
        with_dict = (node.obj for node, found in views if found and hasattr(node.obj, "__dict__"))
        self._instances = [
            each for each in with_dict if isinstance(each, torch.nn.Module) or not is_library(each)
        ]
        self._identities = self._current_identities()

    def modes(self) -> tuple[bool, ...]:
        """Return the `training` flag of each layer. Each combination needs its own recording."""
        return tuple([module.training for module in self._modules])

    def change(self) -> str | None:
        """Return the name of something that has changed since the snapshot, or None."""
        snapshot, moved = self._snapshots.get(modes := self.modes()), None
        if snapshot is None or not snapshot.is_current():
            moved = [self._owners[position] for position in self._latest.changed()]
        for node in (*self._unviewed, *(moved or ())):
            now = object_graph.contents(node.obj, self._wanted)
            if (name := _difference(node.contents, now)) is not None:
                return f"{node.label}.{name}"
        if moved is not None:  # The views differ only in bookkeeping that no step reads.
            self._snapshots[modes] = self._latest = _Snapshot(self._views)
        for node, traits in self._traits:
            if _traits(node.obj) != traits:
                return node.label
        if not all(map(operator.is_, self._current_identities(), self._identities)):
            return "the class or the __dict__ of an object"
        return None if _library_settings() == self.settings else "a setting of Keras or torch"

    def _current_identities(self) -> list[object]:
        return [*map(type, self._instances), *map(vars, self._instances)]


class _Snapshot:
    """The objects in some live views, such as the values of dicts, at one moment."""

    def __init__(self, views: list[Collection[object]]) -> None:
        self._views, self._lengths = views, list(map(len, views))
        self._empty = [view for view in self._views if not view]  # Most, such as torch's hooks.
        self._filled = [view for view in self._views if view]
        self._sizes = list(map(len, self._filled))
        self._values = list(chain.from_iterable(self._filled))

    def is_current(self) -> bool:
        same_sizes = not any(self._empty) and list(map(len, self._filled)) == self._sizes
        values = chain.from_iterable(self._filled)
        return same_sizes and all(map(operator.is_, values, self._values))

    def changed(self) -> Iterator[int]:
        """Yield the position of each view that has changed."""
        start = 0
        for position, (view, length) in enumerate(zip(self._views, self._lengths, strict=True)):
            before = self._values[start : (start := start + length)]
            if len(view) != length or not all(map(operator.is_, view, before)):
                yield position


def generator_states() -> object:
    """Return the state of Python's and NumPy's generators, whose draws cannot be replayed."""
    _, key, *position = np.random.get_state()
    return random.getstate(), np.asarray(key).tobytes(), position


def _library_settings() -> Hashable:
    """Return the global settings that decide which operators a step runs."""
    cuda = torch.backends.cuda
    return (
        *keras_compat.global_settings(),
        *(torch.get_default_dtype(), torch.are_deterministic_algorithms_enabled()),
        *(torch.backends.cudnn.enabled, torch.backends.mkldnn.enabled),
        *(cuda.flash_sdp_enabled(), cuda.mem_efficient_sdp_enabled()),
        *(cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()),
    )


def _reachable(roots: list[object]) -> tuple[list[Node], set[object]]:
    """Return all that a step can reach, and the names and classes that widened the search.

    The walk leaves out bookkeeping, such as a model's optimizer, and set-up methods. If the user's
    code turns out to name any of that, the walk is repeated with it.
    """
    wanted: set[object] = set()
    while True:
        nodes, named, size = [], set(), 0
        for node in walk(roots, wanted=wanted, further=partial(_followed, wanted=wanted)):
            _check_watchable(node)
            if (size := size + len(node.contents)) > MOST_VALUES:
                reason = f"its code reaches too much Python data to watch, such as {node.label}"
                raise Untraceable(reason)
            nodes.append(node)
            named |= _named_by(node)
        if named <= wanted:
            return nodes, wanted
        wanted |= named


def _followed(node: Node, wanted: set[object]) -> Contents:
    """Return the contents of a node that the walk should go on to."""
    obj = node.obj
    if isinstance(obj, keras.Function):  # The calls of its layers may have constant arguments.
        return [*node.contents, ("<calls>", tuple(keras_compat.wiring(obj)))]
    if not isinstance(obj, type):
        return node.contents
    is_named = any(isinstance(each, type) and issubclass(each, obj) for each in wanted)
    if is_named or (wanted & CLASS_GETTERS and not issubclass(obj, torch.nn.Module)):
        return node.contents
    return [each for each in node.contents if each[0] not in SET_UP_METHODS or each[0] in wanted]


def _named_by(node: Node) -> set[object]:
    """Return the skipped attributes and methods that an object names, and classes it may call."""
    named: set[object] = {value for name, value in node.contents if _may_be_called(name, value)}
    if isinstance(node.obj, FunctionType) and not is_library(node.obj):
        names = mentioned_names(node.obj.__code__)
        left_out = keras_compat.MODEL_BOOKKEEPING | SET_UP_METHODS | CLASS_GETTERS | METADATA
        # `Guards.modes` already watches `training`, and only set-up methods call `__init__`.
        named |= (names & left_out) - {"training", "__init__"}
    return named


def _may_be_called(name: object, value: object) -> bool:
    """Tell whether `value` is a user's class that code holding it as `name` may instantiate."""
    if not isinstance(value, type) or is_library(value) or name == "__class__":
        return False  # Python gives `__class__` to each method that calls `super()`.
    return callable(getattr(value, str(name).rpartition(".")[2], value))


def _check_watchable(node: Node) -> None:
    """Raise `Untraceable` if an object can affect a step in a way that guards cannot see."""
    label, obj, _ = node
    if type(obj) in PLAIN_CONTAINERS:
        return
    if _is_impure(obj):
        raise Untraceable(f"its code uses {label}, which is not torch and may differ each step")
    if object_graph.is_opaque(obj):
        raise Untraceable(f"its code uses {label}, a {type(obj).__name__} with hidden state")
    if isinstance(obj, torch.Tensor) and has_gradient_hooks(obj):
        raise Untraceable(f"{label} has a gradient hook")


def _is_impure(obj: object) -> bool:
    """Tell whether code may depend on, or change, more than its arguments."""
    if id(obj) in IMPURE_FUNCTIONS:
        return True
    if not is_library(obj):
        return isinstance(obj, FunctionType) and bool(mentioned_names(obj.__code__) & FILE_METHODS)
    module = object_graph.home(obj).lstrip("_")  # `_functools` is part of `functools`.
    is_pure = module.partition(".")[0] in PURE_PACKAGES and not module.startswith(IMPURE_MODULES)
    return inspect.isgenerator(obj) or not is_pure


def _is_user_code(obj: object) -> bool:
    return isinstance(obj, FunctionType | type) and not is_library(obj)


def _traits(obj: object) -> Hashable:
    """Return the properties of an object, other than its contents, that a replay relies on."""
    if type(obj) in PLAIN_CONTAINERS:
        return None
    if isinstance(obj, torch.Tensor):  # Its values may change: a replay reads the current ones.
        strides = obj.stride() if obj.layout is torch.strided else None
        return obj.requires_grad, obj.shape, strides, obj.dtype, has_gradient_hooks(obj)
    if isinstance(obj, np.ndarray):
        return obj.shape, obj.dtype, np.asarray(obj).tobytes()
    if _is_user_code(obj):  # IPython's autoreload replaces the code of a function in place.
        return obj.__bases__ if isinstance(obj, type) else obj.__code__  # type: ignore[attr-defined]
    return None


def _difference(before: Contents, now: Contents) -> str | None:
    """Name the first entry in which two lists of contents differ."""
    for old, new in zip_longest(before, now):
        if old is None or new is None or not all(map(_is_same, old, new)):
            return str((old or new)[0])
    return None


def _is_same(old: object, new: object) -> bool:
    # Unlike `==`, `repr` tells 0.0 from -0.0.
    return old is new or (type(old) is type(new) and is_atom(new) and repr(old) == repr(new))
