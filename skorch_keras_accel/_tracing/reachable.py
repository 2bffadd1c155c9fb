"""Finds the Python objects that a step may read, and refuses those that guards cannot watch."""

import inspect
from collections.abc import Iterator
from functools import partial
from types import FunctionType

import keras
import numpy as np
import torch

from .._compat import keras as keras_compat
from .._compat.keras import TORCH_PARAMS
from .._compat.python import METADATA
from .._compat.torch import has_gradient_hooks
from .._keras.object_graph import (
    PLAIN_CONTAINERS,
    Contents,
    Node,
    home,
    is_library,
    is_opaque,
    walk,
)
from .._utils.code_names import mentioned_names
from .._utils.introspection import THIS_PACKAGE

#: A model that reaches more Python values than this is not traced: checking would cost too much.
MOST_VALUES = 500_000

#: Methods that a step is assumed not to run, unless its code names them or their class.
SET_UP_METHODS = {
    "__init__", "__new__", "build", "build_from_config", "compile", "get_config",
    "from_config", "compute_output_shape", "compute_output_spec", "__repr__",
}  # fmt: skip
#: Code that uses one of these names can get an object's class, and so make new instances.
CLASS_GETTERS = {"type", "__class__"}
#: The names that widen the search if the user's code mentions them. Two names are exempt, because
#: `Guards.modes` already watches `training`, and only set-up methods call `__init__`.
WIDENING_NAMES = keras_compat.MODEL_BOOKKEEPING | SET_UP_METHODS | CLASS_GETTERS | METADATA
WIDENING_NAMES -= {"training", "__init__"}

#: Library code whose results depend on their arguments alone. Torch's randomness is recorded.
PURE_PACKAGES = {
    THIS_PACKAGE,
    "keras", "keras_hub", "torch", "numpy", "scipy", "optree", "ml_dtypes",
    "builtins", "math", "cmath", "operator", "itertools", "functools", "collections", "abc",
    "typing", "types", "dataclasses", "enum", "contextlib", "copy", "numbers", "re", "string",
    "warnings", "inspect", "fractions", "statistics", "bisect", "heapq", "argparse",
    "weakref", "reprlib",
}  # fmt: skip
#: The modules and functions within those packages that are not pure.
IMPURE_MODULES = ("numpy.random", "scipy.stats", "scipy.io", "torch.distributed")
IMPURE_FUNCTIONS = (
    print, input, eval, exec, globals, __import__, torch.initial_seed,
    np.load, np.loadtxt, np.genfromtxt, np.fromfile, torch.load,
)  # fmt: skip
_IMPURE_FUNCTION_IDS = {id(function) for function in IMPURE_FUNCTIONS}
#: Paths count as constants, so code that reads a file through one is detected by these names.
FILE_METHODS = {"read_text", "read_bytes", "exists", "is_file", "stat", "iterdir", "open"}


class Untraceable(Exception):
    """A recording of some code could not be trusted. The message says why."""


def find_reachable(roots: list[object]) -> tuple[list[Node], set[object]]:
    """Find all that a step can reach from `roots`. Raise `Untraceable` if it cannot be watched.

    The walk leaves out bookkeeping, such as a model's optimizer, and set-up methods. If the user's
    code turns out to name any of that, the walk is repeated with it.

    Returns
    -------
    nodes
        One for each object.
    wanted
        The names and classes that widened the search.
    """
    wanted: set[object] = set()
    while True:
        nodes = _watchable_nodes(roots, wanted)

        named: set[object] = set()
        for node in nodes:
            if node.contents:  # Most nodes are empty containers.
                named.update(_wanted_by(node))
        if named <= wanted:
            return nodes, wanted
        wanted |= named


def _watchable_nodes(roots: list[object], wanted: set[object]) -> list[Node]:
    nodes = []
    n_values = 0
    for node in walk(roots, wanted=wanted, follow=partial(_contents_to_follow, wanted=wanted)):
        _check_watchable(node)
        n_values += len(node.contents)
        if n_values > MOST_VALUES:
            raise Untraceable(
                f"its code reaches too much Python data to watch, such as {node.label}"
            )
        nodes.append(node)
    return nodes


def _contents_to_follow(node: Node, wanted: set[object]) -> Contents:
    obj = node.obj
    if isinstance(obj, keras.Function):
        # A functional model may call its layers with constant arguments.
        return [*node.contents, ("<calls>", tuple(keras_compat.wiring(obj)))]
    if _is_table_of_submodules(node) and TORCH_PARAMS not in wanted:
        return [(name, value) for name, value in node.contents if name != TORCH_PARAMS]
    if not isinstance(obj, type) or _may_be_instantiated(obj, wanted):
        return node.contents

    skipped = SET_UP_METHODS - wanted
    return [(name, value) for name, value in node.contents if name not in skipped]


def _is_table_of_submodules(node: Node) -> bool:
    holder, _ = node.origin
    if holder is None or not isinstance(holder.obj, keras.Layer):
        return False
    return node.obj is keras_compat.submodules(holder.obj)


def _may_be_instantiated(cls: type, wanted: set[object]) -> bool:
    """Tell whether a step may make an instance of a class, and so run its set-up methods."""
    if any(isinstance(named, type) and issubclass(named, cls) for named in wanted):
        return True
    return bool(wanted & CLASS_GETTERS) and not issubclass(cls, torch.nn.Module)


def _wanted_by(node: Node) -> Iterator[object]:
    """Yield the classes that an object may call, and the left-out names that it may use."""
    for name, value in node.contents:
        if isinstance(value, type) and _may_be_called(value, name):
            yield value
    if isinstance(node.obj, FunctionType) and not is_library(node.obj):
        # A layer lists its weights once more for torch. Keras's own code does not read that list,
        # but the user's can reach it in many ways, such as by `parameters()`.
        yield TORCH_PARAMS
        yield from mentioned_names(node.obj.__code__) & WIDENING_NAMES


def _may_be_called(cls: type, name: object) -> bool:
    """Tell whether a class is the user's, and code that holds it as `name` may instantiate it."""
    if is_library(cls):
        return False
    if name == "__class__":  # Python gives `__class__` to each method that calls `super()`.
        return False
    # A name such as "Settings.factor" only reads an attribute of the class.
    attribute = str(name).rpartition(".")[2]
    return callable(getattr(cls, attribute, cls))


def _check_watchable(node: Node) -> None:
    """Raise `Untraceable` if an object can affect a step in a way that guards cannot see."""
    obj = node.obj
    if type(obj) in PLAIN_CONTAINERS:
        return
    if _is_impure(obj):
        raise Untraceable(
            f"its code uses {node.label}, which is not torch and may differ each step"
        )
    if is_opaque(obj):
        raise Untraceable(f"its code uses {node.label}, a {type(obj).__name__} with hidden state")
    if isinstance(obj, torch.Tensor) and has_gradient_hooks(obj):
        raise Untraceable(f"{node.label} has a gradient hook")


def _is_impure(obj: object) -> bool:
    """Tell whether code may depend on, or change, more than its arguments."""
    if id(obj) in _IMPURE_FUNCTION_IDS:
        return True
    if not is_library(obj):
        return isinstance(obj, FunctionType) and bool(mentioned_names(obj.__code__) & FILE_METHODS)
    if inspect.isgenerator(obj):
        return True

    module = home(obj).lstrip("_")  # `_functools` is part of `functools`.
    package = module.partition(".")[0]
    return package not in PURE_PACKAGES or module.startswith(IMPURE_MODULES)
