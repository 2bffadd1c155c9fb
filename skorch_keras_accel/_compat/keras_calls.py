"""Private API of Keras around a layer's call, to run it a second time or to do without it."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

import keras
import torch
from keras.src.backend.common import global_state
from keras.src.backend.common.remat import RematMode
from keras.src.models.functional import Functional

from .._utils.modules import replaced

#: The method of a layer that wraps its `call` for rematerialization.
REMAT_METHOD = "rematerialized_call"
#: The method of a variable through which every real assignment goes.
ASSIGN_METHOD = "_direct_assign"
#: The attribute of a layer with the list that `add_loss` appends to.
ADDED_LOSSES = "_losses"


def remat_mode(layer: keras.Layer) -> str | None:
    """Return the mode of the `RematScope` that a layer was created in, if any."""
    return None if layer._remat_mode is None else layer._remat_mode.mode


def in_remat_mode(layer: keras.Layer, mode: str | None) -> AbstractContextManager[None]:
    """In a block, have a layer act as if it had been created in `RematScope(mode)`."""
    settings = None if mode is None else RematMode(mode, 0, [])
    return replaced(layer, _remat_mode=settings)


def own_losses(layer: keras.Layer) -> list[torch.Tensor]:
    """Return the very list that a layer's `add_loss` appends to, and that a new call empties."""
    return layer._losses


def stored_value(variable: keras.Variable) -> torch.Tensor:
    """Return a variable's tensor, whatever autocast scope or stateless scope is open."""
    return variable._value


def stored_dtype(variable: keras.Variable) -> str:
    """Return the dtype that a variable was made with. In an autocast scope, `dtype` is another."""
    return variable._dtype


def global_seed_variables() -> list[keras.Variable]:
    """Return the state of the generator behind `keras.random` calls without a seed, if any."""
    generator = global_state.get_global_attribute("global_seed_generator")
    return [] if generator is None else [generator.state]


def thread_state() -> dict[str, Any]:
    """Return a snapshot of what a call inherits: `training`, the device, and the open scopes."""
    return _copied(vars(global_state.GLOBAL_STATE_TRACKER))


@contextmanager
def in_thread_state(snapshot: dict[str, Any]) -> Iterator[None]:
    """Give a block the result of `thread_state`, which may be that of another thread."""
    state = vars(global_state.GLOBAL_STATE_TRACKER)
    before = dict(state)
    state.clear()
    state.update(_copied(snapshot))
    try:
        yield
    finally:
        state.clear()
        state.update(before)


def _copied(state: dict[str, Any]) -> dict[str, Any]:
    """Copy Keras's thread-local state, with those parts of it that a call changes in place."""
    copied = dict(state)
    for name in ("current_call_ctx", "name_scope_stack", "stateless_scope"):
        if name in state:
            copied[name] = copy.copy(state[name])
    scope = copied.get("stateless_scope")
    if scope is not None:
        scope.state_mapping = dict(scope.state_mapping)
        scope.losses = list(scope.losses)
    return copied


# Doing without `__call__`


class Chain(NamedTuple):
    """A model's only input, and layers of which each takes nothing but the output of the last."""

    input: keras.KerasTensor
    layers: list[keras.Operation]


def chain_of(model: keras.Model) -> Chain | None:
    """Return what a Sequential or functional model consists of, if that is a single chain."""
    graph = model._functional if type(model) is keras.Sequential else model
    if type(graph) is not Functional or "call" in vars(graph):
        return None

    layers = []
    tensor = graph._inputs_struct
    for depth in sorted(graph._nodes_by_depth, reverse=True):
        node, *others = graph._nodes_by_depth[depth]
        if others or len(node.outputs) != 1:
            return None
        if node.is_input:
            continue
        args = node.arguments.args
        if len(args) != 1 or args[0] is not tensor or node.arguments.kwargs:
            return None
        layers.append(node.operation)
        tensor = node.outputs[0]
    return Chain(graph._inputs_struct, layers) if tensor is graph._outputs_struct else None


def is_plain_outermost_call(model: keras.Model) -> bool:
    """Tell whether a call of a model would inherit nothing, and check only its declared inputs."""
    return (
        global_state.get_global_attribute("current_call_ctx") is None
        and keras.distribution.distribution() is None
        and "_manual_input_spec" not in vars(model)
        and _is_from_keras(Functional.call)  # A Sequential model goes on to this method.
    )


def has_unpatched_class(layer: keras.Layer) -> bool:
    """Tell whether the methods that a call of a layer goes through are those that Keras defines."""
    cls = type(layer)
    return all(map(_is_from_keras, (cls.__call__, cls.forward, cls.call)))


def _is_from_keras(function: object) -> bool:
    # `__module__` would not do, since `functools.wraps` copies it to a patch.
    return getattr(function, "__globals__", {}).get("__name__", "").startswith("keras.")


def mark_called(model: keras.Model) -> None:
    """Note that a model has been called. Keras refuses to export one that has not."""
    vars(model)["_called"] = True
