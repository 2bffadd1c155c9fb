"""Objects that a net's callbacks share with its model or its loss, such as an annealed variable.

The user means both sides to see the same object. So a clone must not copy it, a pickle must join
the two sides again, and fits that share it cannot take turns.
"""

import dis
from collections import deque
from collections.abc import Iterable, Iterator
from itertools import islice, pairwise
from types import FunctionType, MethodType, ModuleType
from typing import Any

import keras
import torch
from skorch import NeuralNet
from skorch.callbacks import Callback

from .._compat import keras as keras_compat
from .._keras.object_graph import contents, is_atom, is_library
from .._storage.keras_model.serialization import Distribution
from .._utils.introspection import is_installed
from .._utils.types import Params

#: A search stops here, since code may refer to large data.
MOST_OBJECTS = 20_000
#: Clones share these, since a net only ever changes its own copies of them.
KERAS_OBJECTS = keras.Layer | keras.Variable | keras.Optimizer | keras.Metric | keras.Loss
KERAS_OBJECTS |= keras.optimizers.OptimizerMap | Distribution
CODE = FunctionType | type | ModuleType
#: The parameters and attributes that decide what a step computes. The built ones come first.
STEP_PARTS = ("criterion_", "module_", "criterion", "module", "lr", "metrics", "optimizer")

#: The names of the attributes, items and globals that lead from a net to an object.
Path = tuple[Any, ...]
#: A callback's position in `_callbacks`, one of its attributes, and the object that it must hold.
Link = tuple[int, str, Path]


def kept_by_clones(net: NeuralNet) -> list[object]:
    """Return the objects that a clone gets as they are: Keras's, and those that code refers to."""
    params = net.get_params(deep=False)
    leaves = list(_leaves(params))
    kept = [leaf for leaf in leaves if isinstance(leaf, KERAS_OBJECTS)]
    if _user_callbacks(vars(net)):
        uncopied = [leaf for leaf in leaves if isinstance(leaf, CODE | KERAS_OBJECTS)]
        uncopied += [type(leaf) for leaf in leaves]
        kept += [obj for _, obj in _reach(enumerate(uncopied))]
    return kept


def shared_state(attributes: Params) -> list[object]:
    """Return the changeable objects that both a net's callbacks and its step can reach."""
    callbacks = _user_callbacks(attributes)
    if not callbacks:
        return []
    # A callback may well keep parts of the model that the net has built, which are the net's own.
    parts = _step_parts(attributes)
    given = {id(obj) for _, obj in _reach(part for part in parts if not part[0].endswith("_"))}
    own = _parts_of(attributes.get("module_")) - given
    of_callbacks = {id(obj) for _, obj in _reach(enumerate(callbacks), stop_at=own)} - own
    of_step = _reach(parts, stop_at=of_callbacks)
    return [obj for _, obj in of_step if id(obj) in of_callbacks and _is_state(obj)]


def _parts_of(model: keras.Model | None) -> set[int]:
    if model is None:
        return set()
    return set(map(id, [*keras_compat.all_layers(model), *model.variables, model.optimizer]))


def why_not_interleaved(attributes: Params) -> str | None:
    """Say how a net's callbacks could change the other fits of a search, if they can."""
    if not _user_callbacks(attributes):
        return None
    if shared_state(attributes):
        return "a callback shares a variable with the model or the loss, and so with other fits"

    functions = functions_of_callbacks(attributes)
    assigned = {name for function in functions for name in _assigned_names(function)}
    for path, obj in _reach(_step_parts(attributes)):
        is_code = isinstance(obj, CODE) and not is_library(obj)
        names = {str(name).rpartition(".")[2] for name, _ in contents(obj)} if is_code else set()
        if names & assigned:
            return f"a callback may assign to {min(names & assigned)}, which {path[0]} reads"
    return None


def functions_of_callbacks(attributes: Params) -> list[FunctionType]:
    """Return the user's own functions and methods that a net's callbacks may run."""
    reached = (obj for _, obj in _reach(enumerate(_user_callbacks(attributes))))
    return [obj for obj in reached if isinstance(obj, FunctionType) and not is_installed(obj)]


def check_callbacks(attributes: Params, copied_layers: list[keras.Layer]) -> None:
    """Refuse a callback that would act on another object than the one that the step uses."""
    callbacks = _user_callbacks(attributes)
    if not callbacks:
        return
    parted = _parted_variables(attributes)
    if parted:
        raise ValueError(
            f"A callback and the model or the loss each have their own copy of the variable "
            f"{min(parted)!r}, as after a pickle or for a callback in a search's grid. Let the "
            "callback reach it through `self.model`. Or make it an attribute of the callback, give "
            "the callback a name, and vary callbacks__<name>__<parameter>."
        )

    copied = list(copied_layers)
    copied += [
        each
        for each in _leaves([attributes["optimizer"], attributes["criterion"]])
        if _is_copied(each)
    ]
    copied_ids = set(map(id, copied))
    for (position, *_), obj in _reach(enumerate(callbacks)) if copied else ():
        if id(obj) in copied_ids:
            raise ValueError(
                f"The callback {type(callbacks[position]).__name__} refers to your "
                f"{type(obj).__name__}, but the net trains a copy of that. Let the callback use "
                "`self.model`, or in a skorch callback `net.module_`, `net.optimizer_` and "
                "`net.criterion_`."
            )


def _parted_variables(attributes: Params) -> set[str]:
    """Name the variables of the step of which a callback has only a copy. A copy keeps the name."""

    def variables_in(roots: Iterable[tuple[Any, object]]) -> dict[int, str]:
        variables = (obj for _, obj in _reach(roots) if isinstance(obj, keras.Variable))
        # The weights of a layer or a metric have its name in their path, and common names.
        return {id(each): each.name for each in variables if each.path == each.name}

    of_callbacks = variables_in(enumerate(_user_callbacks(attributes)))
    if not of_callbacks:
        return set()
    parts = _step_parts(attributes)
    of_step = variables_in(parts)
    given = variables_in(part for part in parts if part[0] != "module_")
    return {name for key, name in of_callbacks.items() if key not in of_step} & set(given.values())


# Storing


def links_of(attributes: Params) -> list[Link]:
    """Return the links between the callbacks and the step that a copy must restore."""
    shared = set(map(id, shared_state(attributes)))
    if not shared:
        return []
    paths = {id(obj): path for path, obj in _reach(_step_parts(attributes)) if id(obj) in shared}
    links = []
    for position, callback in enumerate(_user_callbacks(attributes)):
        for name, value in vars(callback).items():
            if id(value) in paths:
                links.append((position, name, paths[id(value)]))
    return links


def linked_objects(attributes: Params, links: list[Link]) -> list[object]:
    """Return the losses and layers that need not be stored with a callback, as it is relinked."""
    callbacks = _user_callbacks(attributes)
    linked = (vars(callbacks[position])[name] for position, name, _ in links)
    return [obj for obj in linked if isinstance(obj, keras.Loss | keras.Layer)]


def relink(attributes: Params, links: list[Link]) -> None:
    """Give the callbacks of a copy the objects that its own model and loss have."""
    callbacks = _user_callbacks(attributes)
    for position, name, (root, *steps) in links:
        obj = attributes.get(root)
        for step in steps:
            obj = dict(contents(obj)).get(step)
        if obj is not None:
            vars(callbacks[position])[name] = obj


# Searching


def _user_callbacks(attributes: Params) -> list[Any]:
    """Return the callbacks that may run the user's code, as the user has given them."""
    given = [value for name, value in sorted(attributes.items()) if _names_callbacks(name)]
    callbacks = [leaf for leaf in _leaves(given) if hasattr(leaf, "on_epoch_end")]
    instances = [callback for callback in callbacks if not isinstance(callback, type)]
    return [callback for callback in instances if _has_user_code(callback)]


def _names_callbacks(name: str) -> bool:
    return name.partition("__")[0] == "callbacks"


def _has_user_code(callback: object) -> bool:
    functions = (each for each in vars(callback).values() if isinstance(each, FunctionType))
    return not is_installed(type(callback)) or not all(map(is_installed, functions))


def _step_parts(attributes: Params) -> list[tuple[str, object]]:
    names = [name for name in attributes if name.partition("__")[0] in STEP_PARTS]
    names.sort(key=lambda name: STEP_PARTS.index(name.partition("__")[0]))
    return [(name, attributes[name]) for name in names]


def _leaves(value: object) -> Iterator[Any]:
    if type(value) is dict:
        value = list(value.values())
    if type(value) in (list, tuple):
        for item in value:  # type: ignore[attr-defined]
            yield from _leaves(item)
    else:
        yield value


def _reach(
    roots: Iterable[tuple[Any, object]], stop_at: set[int] | None = None
) -> Iterator[tuple[Path, Any]]:
    """Yield each object that named roots can reach, with the way to it, nearest first.

    The search does not enter a net, or the model that a Keras callback is given during a fit. Nor
    does it enter state whose id is in `stop_at`.
    """
    seen: dict[int, object] = {}
    queue: deque[tuple[Path, object]] = deque(((name,), obj) for name, obj in roots)
    while queue and len(seen) < MOST_OBJECTS:
        path, obj = queue.popleft()
        if is_atom(obj) or id(obj) in seen or isinstance(obj, NeuralNet):
            continue
        seen[id(obj)] = obj
        yield path, obj

        is_leaf = isinstance(obj, keras.Variable | torch.Tensor | ModuleType)
        is_foreign_code = isinstance(obj, FunctionType | type) and is_installed(obj)
        if is_leaf or is_foreign_code or (stop_at and id(obj) in stop_at and _is_state(obj)):
            continue
        held = list(islice(contents(obj), MOST_OBJECTS))
        if isinstance(obj, keras.callbacks.Callback):
            held = [(name, value) for name, value in held if name != "_model"]
        elif isinstance(obj, Callback):  # skorch's learn things of the net, under such names.
            held = [(name, value) for name, value in held if not name.endswith("_")]
        classes = obj.__bases__ if isinstance(obj, type) else (type(obj),)
        held += [("<class>", cls) for cls in classes if not is_library(cls)]
        queue += (((*path, name), value) for name, value in held)


def _is_state(obj: object) -> bool:
    """Tell whether an object is data that a callback could change."""
    if isinstance(obj, keras.Variable | torch.Tensor | keras.Layer | keras.Loss | keras.Optimizer):
        return True
    if isinstance(obj, CODE | MethodType | tuple | frozenset):
        return False
    is_namespace = type(obj).__name__ in ("SimpleNamespace", "Namespace")
    return isinstance(obj, dict | list | set) or is_namespace or not is_installed(type(obj))


def _is_copied(obj: object) -> bool:
    return isinstance(obj, keras.Optimizer | torch.nn.Module)


def _assigned_names(function: FunctionType) -> set[str]:
    """Return the globals and closure variables, and their attributes, that a function sets."""
    names = set()
    instructions = list(dis.get_instructions(function))
    for previous, instruction in pairwise(instructions):
        is_outside = previous.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        sets_attribute = instruction.opname == "STORE_ATTR" and is_outside
        if sets_attribute or instruction.opname in ("STORE_GLOBAL", "STORE_DEREF"):
            names.add(instruction.argval)
    return names
