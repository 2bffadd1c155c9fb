"""The training state: all that the next epoch depends on, as plain data."""

import json
from collections.abc import Callable

from skorch.callbacks import LRScheduler

from .._fit.adapter import ModelAdapter
from .._fit.precision import make_scaler
from .._fit.settings import Settings
from .._utils.history import history_as_json
from .._utils.seeding import CPU
from .._utils.types import Params
from .callbacks import restore_all, state_of
from .plain import from_plain, plain_items, to_plain
from .versions import STATE_VERSION, check_version

#: Attributes that end in `_` without being something that the net has learnt.
MACHINERY = {
    *("history_", "initialized_", "callbacks_", "scaler_", "virtual_params_"),
    *("prefixes_", "cuda_dependent_attributes_", "init_context_"),
}


class TrainingState:
    """Reads and writes the state of one net, which may be in the middle of a fit."""

    def __init__(self, adapter_of_net: Callable[[], ModelAdapter], in_fit: bool) -> None:
        # Loading may build the net, which registers its parts, so the adapter is made on demand.
        self._adapter, self.in_fit = adapter_of_net, in_fit

    def dump(self) -> Params:
        adapter = self._adapter()
        adapter.check_storable()
        net, carried = adapter.net, adapter.state.callback_states
        return {
            "version": STATE_VERSION,
            "layout": adapter.layout(),
            "parts": {k: to_plain(adapter.part(k).state_dict()) for k in adapter.part_names()},
            "attributes": plain_items(self._learnt(vars(net))),
            "history": history_as_json(net.history),
            "seed": Settings(adapter).seed(),
            "scaler": None if net.scaler_ is None else net.scaler_.state_dict(),
            "callbacks": {k: state_of(c) or carried.get(k, {}) for k, c in net.callbacks_},
            "in_fit": self.in_fit,
            **to_plain(adapter.further_state()),
        }

    def load(self, state: Params, prepare: Callable[[Params], None]) -> None:
        """Take on a state, once `prepare` has built the net for it. If that fails, undo it."""
        if not isinstance(state, dict) or not {"version", "parts"} <= state.keys():
            raise ValueError(
                "This is not what a net's state_dict returns. For a module's parameters, use "
                "load_params."
            )
        check_version(state["version"])
        try:
            prepare(state)
            self._check_layout(state["layout"])
            backup = self.dump()
            try:
                self._restore(state)
            except BaseException:
                self._restore(backup)
                raise
        except RuntimeError as error:
            raise ValueError(f"The stored state does not fit this net. {error}") from error
        except (KeyError, json.JSONDecodeError) as error:
            raise ValueError(f"The stored state is incomplete or damaged: {error!r}.") from error

    def _learnt(self, attributes: Params) -> Params:
        others = MACHINERY | {name + "_" for name in self._adapter().part_names()}
        return {k: v for k, v in attributes.items() if _is_fitted(k) and k not in others}

    def _check_layout(self, stored: Params) -> None:
        ours = self._adapter().layout()
        for key in {**stored, **ours}:
            if stored.get(key) != ours.get(key):
                raise ValueError(
                    f"The stored state does not fit this net: as its {key} it has "
                    f"{stored.get(key)}, but this net has {ours.get(key)}."
                )

    def _restore(self, state: Params) -> None:
        adapter = self._adapter()
        net, saved = adapter.net, state["callbacks"]
        for name in adapter.part_names():
            adapter.part(name).load_state_dict(from_plain(state["parts"][name]))
        vars(net).update(self._learnt(from_plain(state["attributes"])))
        net.history_[:] = json.loads(state["history"])
        adapter.state.seed = state["seed"]
        if not self.in_fit:
            net.scaler_ = state["scaler"] and make_scaler(CPU, state["scaler"])
        elif net.scaler_ is not None and state["scaler"]:
            net.scaler_.load_state_dict(state["scaler"])
        restore_all(net.callbacks_, saved)
        # A state from the middle of a fit resumes that fit. Any other starts a new one, as
        # `partial_fit` would have: with new patience, but on the same schedule.
        kept = (k for k, each in net.callbacks_ if state["in_fit"] or isinstance(each, LRScheduler))
        adapter.state.callback_states = {name: saved[name] for name in kept if name in saved}
        further = {key: value for key, value in state.items() if key not in ("parts", "callbacks")}
        adapter.load_further_state(from_plain(further))


def _is_fitted(name: str) -> bool:
    return name.endswith("_") and not name.startswith("_")
