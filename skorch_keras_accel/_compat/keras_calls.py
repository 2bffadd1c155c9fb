"""Private API of Keras for running a layer's call a second time, as rematerialization does."""

import copy
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import keras
import torch
from keras.src.backend.common import global_state
from keras.src.backend.common.remat import RematMode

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


def stored_value(variable: keras.Variable) -> torch.Tensor:
    """Return a variable's tensor, whatever autocast scope or stateless scope is open."""
    return variable._value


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
