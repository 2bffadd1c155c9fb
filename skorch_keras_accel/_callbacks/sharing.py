"""Objects that a net's callbacks share with its model or its loss, such as an annealed variable.

The user means both sides to see the same object. So a clone must not copy it, a pickle must join
the two sides again, and fits that share it cannot take turns.

Here, `attributes` is the `__dict__` of a net, and "the step" is all that computes a training step:
the model, the loss, the metrics and the optimizer.
"""

import dis
from collections.abc import Container, Iterable, Iterator
from itertools import islice, pairwise
from types import FunctionType, MethodType, ModuleType
from typing import Any

import keras
import torch
from skorch import NeuralNet
from skorch.callbacks import Callback

from .._compat import keras as keras_compat
from .._compat.sklearn_callbacks import callbacks_in
from .._keras.object_graph import CODE, Contents, Node, contents, is_library, walk
from .._storage.keras_model.distributions import Distribution
from .._utils.introspection import is_installed
from .._utils.types import Params
from .sklearn_tasks import OBSERVERS

#: A search stops after this many objects, since code may refer to large data.
MOST_OBJECTS = 20_000
#: Clones share these, since a net only ever changes its own copies of them.
KERAS_OBJECTS = (
    keras.Layer,
    keras.Variable,
    keras.Optimizer,
    keras.Metric,
    keras.Loss,
    keras.optimizers.OptimizerMap,
    Distribution,
)
#: The parameters and attributes that decide what a step computes. The built ones come first.
STEP_PARTS = ("criterion_", "module_", "criterion", "module", "lr", "metrics", "optimizer")

#: The names of the attributes, items and globals that lead from a net to an object.
Path = tuple[Any, ...]
#: A callback's position in `_user_callbacks`, one of its attributes, and the path to the object
#: that this attribute must hold. Links are stored in pickles, so they are plain tuples.
Link = tuple[int, str, Path]


def shared_state(attributes: Params) -> list[object]:
    """Return the changeable objects that both a net's callbacks and its step can reach."""
    callbacks = _user_callbacks(attributes)
    if not callbacks:
        return []

    # A callback may keep a layer or a weight of the model that the net has built. Those belong to
    # this net alone, so they do not count, and neither does what is reached only through them.
    built_ids = _ids_built_by_net(attributes)
    ids_from_callbacks = _reachable_ids(callbacks, stop_at=built_ids) - built_ids

    # The search stops at each shared object, so the objects inside it are not listed too.
    shared = []
    for node in _search(_step_parts(attributes).values(), stop_at=ids_from_callbacks):
        if id(node.obj) in ids_from_callbacks and _is_state(node.obj):
            shared.append(node.obj)
    return shared


def _ids_built_by_net(attributes: Params) -> set[int]:
    """Return the ids of the layers, variables and optimizer in `module_` that no parameter has."""
    model = attributes.get("module_")
    if model is None:
        return set()
    in_model = [*keras_compat.all_layers(model), *model.variables, model.optimizer]

    parts = _step_parts(attributes)
    given_by_user = [part for name, part in parts.items() if not name.endswith("_")]
    return {id(obj) for obj in in_model} - _reachable_ids(given_by_user)


def functions_of_callbacks(attributes: Params) -> list[FunctionType]:
    """Return the user's own functions and methods that a net's callbacks may run."""
    reached = [node.obj for node in _search(_user_callbacks(attributes))]
    return [obj for obj in reached if isinstance(obj, FunctionType) and not is_installed(obj)]


# Cloning


def kept_by_clones(net: NeuralNet) -> list[object]:
    """Return the objects that a clone gets as they are: Keras's, and those that code refers to."""
    values = list(_leaves(net.get_params(deep=False)))
    kept = [value for value in values if isinstance(value, KERAS_OBJECTS)]
    if not _user_callbacks(vars(net)):
        return kept

    # Code and Keras's objects are not copied, so they go on referring to the original objects. A
    # callback of the clone must hold those originals too.
    uncopied = [value for value in values if isinstance(value, CODE + KERAS_OBJECTS)]
    classes = [type(value) for value in values]
    return kept + [node.obj for node in _search(uncopied + classes)]


# Taking turns in a search


def why_not_interleaved(attributes: Params) -> str | None:
    """Say how a net's callbacks could change the other fits of a search, if they can."""
    # The callbacks of `set_callbacks` count here, so they are listed under a name of that kind.
    of_sklearn = [
        callback for callback in callbacks_in(attributes) if type(callback) not in OBSERVERS
    ]
    attributes = attributes | {"callbacks__of_sklearn": of_sklearn}
    if not _user_callbacks(attributes):
        return None
    if shared_state(attributes):
        return "a callback shares a variable with the model or the loss, and so with other fits"

    assigned: set[str] = set()
    for function in functions_of_callbacks(attributes):
        assigned |= _names_assigned_by(function)

    parts = _step_parts(attributes)
    for node in _search(parts.values()):
        conflicts = _names_read_by(node.obj) & assigned
        if conflicts:
            part_name = _path_from_net(node, parts)[0]
            return f"a callback may assign to {min(conflicts)}, which {part_name} reads"
    return None


def _names_assigned_by(function: FunctionType) -> set[str]:
    """Return the globals and closure variables, and their attributes, that a function sets."""
    names = set()
    for previous, instruction in pairwise(dis.get_instructions(function)):
        sets_nonlocal = instruction.opname in ("STORE_GLOBAL", "STORE_DEREF")
        follows_nonlocal = previous.opname in ("LOAD_GLOBAL", "LOAD_DEREF")
        if sets_nonlocal or (instruction.opname == "STORE_ATTR" and follows_nonlocal):
            names.add(instruction.argval)
    return names


def _names_read_by(obj: object) -> set[str]:
    """Return the names that the user's code holds or reads. "config.rate" counts as "rate"."""
    if not isinstance(obj, CODE) or is_library(obj):
        return set()
    return {str(name).rpartition(".")[2] for name, _ in contents(obj)}


# Refusing callbacks that would have no effect


def check_callbacks(attributes: Params, copied_layers: list[keras.Layer]) -> None:
    """Refuse a callback that would act on another object than the one that the step uses.

    `copied_layers` are the user's layers and models of which the net trains a copy.
    """
    callbacks = _user_callbacks(attributes)
    if callbacks:
        _refuse_copies_of_variables(callbacks, attributes)
        _refuse_originals_of_copies(callbacks, attributes, copied_layers)


def _refuse_copies_of_variables(callbacks: list[Any], attributes: Params) -> None:
    """Refuse a callback that has only a copy of a variable of the step. A copy keeps the name."""
    of_callbacks = _standalone_variables(callbacks)
    if not of_callbacks:
        return

    parts = _step_parts(attributes)
    ids_in_step = {id(variable) for variable in _standalone_variables(parts.values())}
    unused_names = {variable.name for variable in of_callbacks if id(variable) not in ids_in_step}

    parts_but_model = [part for name, part in parts.items() if name != "module_"]
    names_in_step = {variable.name for variable in _standalone_variables(parts_but_model)}

    copied_names = unused_names & names_in_step
    if copied_names:
        raise ValueError(
            f"A callback and the model or the loss each have their own copy of the variable "
            f"{min(copied_names)!r}, as after a pickle or for a callback in a search's grid. Let "
            "the callback reach it through `self.model`. Or make it an attribute of the callback, "
            "give the callback a name, and vary callbacks__<name>__<parameter>."
        )


def _standalone_variables(roots: Iterable[object]) -> list[keras.Variable]:
    """Return the variables that the roots reach, less the weights of layers and metrics.

    Such weights have common names, such as "kernel". Their path starts with their owner's name.
    """
    variables = [node.obj for node in _search(roots) if isinstance(node.obj, keras.Variable)]
    return [variable for variable in variables if variable.path == variable.name]


def _refuse_originals_of_copies(
    callbacks: list[Any], attributes: Params, copied_layers: list[keras.Layer]
) -> None:
    """Refuse a callback that holds a layer, optimizer or loss of which the net trains a copy."""
    original_ids = {id(layer) for layer in copied_layers}
    for value in _leaves([attributes["optimizer"], attributes["criterion"]]):
        if isinstance(value, keras.Optimizer | torch.nn.Module):
            original_ids.add(id(value))
    if not original_ids:
        return

    for node in _search(callbacks):
        if id(node.obj) in original_ids:
            callback = callbacks[node.path[0]]
            raise ValueError(
                f"The callback {type(callback).__name__} refers to your "
                f"{type(node.obj).__name__}, but the net trains a copy of that. Let the callback "
                "use `self.model`, or in a skorch callback `net.module_`, `net.optimizer_` and "
                "`net.criterion_`."
            )


# Storing


def links_of(attributes: Params) -> list[Link]:
    """Return the links between the callbacks and the step that a copy must restore."""
    shared_ids = {id(obj) for obj in shared_state(attributes)}
    if not shared_ids:
        return []

    parts = _step_parts(attributes)
    paths = {}
    for node in _search(parts.values()):
        if id(node.obj) in shared_ids:
            paths[id(node.obj)] = _path_from_net(node, parts)

    links = []
    for position, callback in enumerate(_user_callbacks(attributes)):
        for name, value in vars(callback).items():
            if id(value) in paths:
                links.append((position, name, paths[id(value)]))
    return links


def linked_objects(attributes: Params, links: list[Link]) -> list[object]:
    """Return the losses and layers that need not be stored with a callback, thanks to `relink`."""
    callbacks = _user_callbacks(attributes)
    linked = [vars(callbacks[position])[name] for position, name, _ in links]
    return [obj for obj in linked if isinstance(obj, keras.Loss | keras.Layer)]


def relink(attributes: Params, links: list[Link]) -> None:
    """Give the callbacks of a copied net the objects that the copy's own model and loss have."""
    callbacks = _user_callbacks(attributes)
    for position, name, path in links:
        obj = _object_at(path, attributes)
        if obj is not None:
            vars(callbacks[position])[name] = obj


def _path_from_net(node: Node, parts: Params) -> Path:
    """Return the path to a node that a search from `parts.values()` has found."""
    position, *names = node.path
    return (list(parts)[position], *names)


def _object_at(path: Path, attributes: Params) -> object:
    """Return the object at the end of a path, or None if the path leads nowhere."""
    obj = attributes.get(path[0])
    for name in path[1:]:
        obj = dict(contents(obj)).get(name)
    return obj


# The two sides


def _user_callbacks(attributes: Params) -> list[Any]:
    """Return the callbacks that may run the user's code, as the user has given them."""
    names = sorted(name for name in attributes if _prefix(name) == "callbacks")
    callbacks = []
    for value in _leaves([attributes[name] for name in names]):
        has_hooks = hasattr(value, "on_epoch_end") or hasattr(value, "on_fit_task_end")
        if has_hooks and not isinstance(value, type) and _has_user_code(value):
            callbacks.append(value)
    return callbacks


def _has_user_code(callback: object) -> bool:
    if not is_installed(type(callback)):
        return True
    functions = [value for value in vars(callback).values() if isinstance(value, FunctionType)]
    return any(not is_installed(function) for function in functions)


def _step_parts(attributes: Params) -> Params:
    """Return the attributes that make up the step, in the order of `STEP_PARTS`."""
    names = [name for name in attributes if _prefix(name) in STEP_PARTS]
    names.sort(key=lambda name: STEP_PARTS.index(_prefix(name)))
    return {name: attributes[name] for name in names}


def _prefix(name: str) -> str:
    """Return "module" for a name such as "module__hidden"."""
    return name.partition("__")[0]


def _leaves(value: Any) -> Iterator[Any]:
    """Yield the values within nested plain dicts, lists and tuples."""
    if type(value) is dict:
        value = list(value.values())
    if type(value) in (list, tuple):
        for item in value:
            yield from _leaves(item)
    else:
        yield value


# Searching


def _search(roots: Iterable[object], stop_at: Container[int] = ()) -> Iterator[Node]:
    """Yield the objects that the roots can reach through the user's code and data, nearest first.

    The search leaves out nets. It does not look inside state whose id is in `stop_at`.
    """

    def is_dead_end(obj: object) -> bool:
        if isinstance(obj, (NeuralNet, keras.Variable, torch.Tensor, ModuleType)):
            return True
        if isinstance(obj, CODE):
            return is_installed(obj)
        return id(obj) in stop_at and _is_state(obj)

    nodes = walk(roots, stop_at=is_dead_end, follow=_contents_to_follow)
    return islice((node for node in nodes if not isinstance(node.obj, NeuralNet)), MOST_OBJECTS)


def _reachable_ids(roots: Iterable[object], stop_at: Container[int] = ()) -> set[int]:
    return {id(node.obj) for node in _search(roots, stop_at)}


def _contents_to_follow(node: Node) -> Contents:
    """Return an object's contents, less what a callback is given or learns during a fit."""
    held = node.contents[:MOST_OBJECTS]
    if isinstance(node.obj, keras.callbacks.Callback):
        return [(name, value) for name, value in held if name != keras_compat.CALLBACK_MODEL]
    if isinstance(node.obj, Callback):
        # skorch's callbacks keep what they learn of the net under names that end in "_".
        return [(name, value) for name, value in held if not name.endswith("_")]
    return held


def _is_state(obj: object) -> bool:
    """Tell whether an object is data that a callback could change."""
    if isinstance(obj, keras.Variable | torch.Tensor | keras.Layer | keras.Loss | keras.Optimizer):
        return True
    if isinstance(obj, (*CODE, MethodType, tuple, frozenset)):
        return False
    is_namespace = type(obj).__name__ in ("SimpleNamespace", "Namespace")
    return isinstance(obj, dict | list | set) or is_namespace or not is_installed(type(obj))
