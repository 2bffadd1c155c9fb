"""The training state: all that the next epoch depends on, as plain data."""

import json
from collections.abc import Callable

from skorch import NeuralNet
from skorch.callbacks import LRScheduler

from .._callbacks.states import restore_all, states_of
from .._fit.precision import make_scaler
from .._utils.devices import CPU
from .._utils.history import history_as_json
from .._utils.types import Params
from . import left_out
from .plain import from_plain, plain_items, to_plain
from .stored_model import StoredModel
from .versions import PARTIAL_STATE_VERSION, WHOLE_STATE_VERSION, check_version

#: Attributes that end in `_` without being something that the net has learnt.
MACHINERY = {
    "history_",
    "initialized_",
    "callbacks_",
    "scaler_",
    "virtual_params_",
    "prefixes_",
    "cuda_dependent_attributes_",
    "init_context_",
}


def dump_state(net: NeuralNet, stored: StoredModel, *, seed: int | None, in_fit: bool) -> Params:
    """Return the state of a net, which may be in the middle of a fit."""
    frozen = stored.model.left_out
    parts = {}
    for name in stored.part_names():
        parts[name] = to_plain(left_out.part_without(name, stored.part(name).state_dict(), frozen))

    state: Params = {
        "version": WHOLE_STATE_VERSION,
        "layout": stored.layout(),
        "parts": parts,
        "attributes": plain_items(_learnt(vars(net), stored)),
        "history": history_as_json(net.history),
        "seed": seed,
        "scaler": None if net.scaler_ is None else net.scaler_.state_dict(),
        "callbacks": states_of(net.callbacks_, stored.model.callback_states),
        "in_fit": in_fit,
    }
    further = to_plain(stored.further_state())
    if "needed_version" in further:
        state["version"] = further.pop("needed_version")
    state |= further

    if frozen:
        state["version"] = max(state["version"], PARTIAL_STATE_VERSION)
        state["frozen"] = frozen
        state["callbacks"] = left_out.without_copies(state["callbacks"], stored, frozen)
    return state


def load_state(
    net: NeuralNet,
    stored: StoredModel,
    state: Params,
    *,
    build_for: Callable[[Params], None],
    in_fit: bool,
) -> None:
    """Give a net a state, once `build_for` has built the net for it. If that fails, undo it."""
    if not isinstance(state, dict) or not {"version", "parts"} <= state.keys():
        raise ValueError(
            "This is not what a net's state_dict returns. For a module's parameters, use "
            "load_params."
        )
    check_version(state["version"])

    try:
        build_for(state)
        _check_layout(state["layout"], stored.layout())
        state = left_out.completed(state, stored)
        backup = dump_state(net, stored, seed=stored.model.seed, in_fit=in_fit)
        try:
            _restore(net, stored, state, in_fit)
        except BaseException:
            _restore(net, stored, backup, in_fit)
            raise
    except RuntimeError as error:
        raise ValueError(f"The stored state does not fit this net. {error}") from error
    except (KeyError, json.JSONDecodeError) as error:
        raise ValueError(f"The stored state is incomplete or damaged: {error!r}.") from error


def _learnt(attributes: Params, stored: StoredModel) -> Params:
    """Return the fitted attributes that are neither parts nor machinery."""
    others = MACHINERY | {name + "_" for name in stored.part_names()}
    return {
        name: value
        for name, value in attributes.items()
        if name.endswith("_") and not name.startswith("_") and name not in others
    }


def _check_layout(theirs: Params, ours: Params) -> None:
    for key in {**theirs, **ours}:
        if theirs.get(key) != ours.get(key):
            raise ValueError(
                f"The stored state does not fit this net: as its {key} it has "
                f"{theirs.get(key)}, but this net has {ours.get(key)}."
            )


def _restore(net: NeuralNet, stored: StoredModel, state: Params, in_fit: bool) -> None:
    for name in stored.part_names():
        stored.part(name).load_state_dict(from_plain(state["parts"][name]))
    vars(net).update(_learnt(from_plain(state["attributes"]), stored))
    net.history_[:] = json.loads(state["history"])
    stored.model.seed = state["seed"]

    if not in_fit:
        net.scaler_ = state["scaler"] and make_scaler(CPU, state["scaler"])
    elif net.scaler_ is not None and state["scaler"]:
        net.scaler_.load_state_dict(state["scaler"])

    # A state from the middle of a fit resumes that fit. Any other starts a new one, as
    # `partial_fit` would have: with new patience, but on the same schedule.
    saved = state["callbacks"]
    restore_all(net.callbacks_, saved)
    stored.model.callback_states = {
        name: saved[name]
        for name, callback in net.callbacks_
        if name in saved and (state["in_fit"] or isinstance(callback, LRScheduler))
    }

    further = {key: value for key, value in state.items() if key not in ("parts", "callbacks")}
    stored.load_further_state(from_plain(further))
