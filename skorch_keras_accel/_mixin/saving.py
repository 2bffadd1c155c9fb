"""The whole training state of a net, as plain data and as one file."""

import json
import os
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Self

import torch
from skorch.callbacks import LRScheduler

from .._compat.torch import tree_map_only
from .._random import CPU
from .._runtime import Runtime, make_scaler
from .._state import FORMAT_VERSION, callbacks, check_version
from .._state.files import PathLike, read_state, replacing, write_state
from .._state.plain import from_plain, plain_items, to_plain
from ..callbacks._whole_files import with_whole_files
from ..callbacks.ema import EMA
from .ranks import Ranks

#: Attributes that end in `_` without being something that the net has learnt.
MACHINERY = {
    *("history_", "initialized_", "callbacks_", "scaler_", "virtual_params_"),
    *("prefixes_", "cuda_dependent_attributes_", "init_context_"),
}


class Saving(Ranks):
    """Saves and loads everything that the next epoch depends on."""

    #: The state that callbacks get back after `on_train_begin`, which resets them.
    _carried: dict[str, Any] = {}  # noqa: RUF012
    #: While `load_params` runs: puts back the parts that it has begun to load.
    _undo_loading: ExitStack | None = None

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the training state, as numbers, strings, containers and CPU tensors."""
        self.check_is_fitted()
        names = self._part_names()
        learnt = {k: v for k, v in self.__dict__.items() if self._is_learnt(k)}
        return {
            "version": FORMAT_VERSION,
            "layout": self._layout(),
            "parts": {name: to_plain(self._part(name).state_dict()) for name in names},
            "attributes": plain_items(learnt),
            "history": json.dumps(self.history.to_list(), default=_as_list),
            "seed": self._seed(),
            "scaler": None if self.scaler_ is None else self.scaler_.state_dict(),
            "callbacks": {
                name: callbacks.state_of(callback) or self._carried.get(name, {})
                for name, callback in self.callbacks_
            },
            "in_fit": self._runtime is not None,
        }

    def load_state_dict(self, state: dict[str, Any]) -> Self:
        """Take on a state from `state_dict`. If it does not fit, the net stays as it was."""
        if not isinstance(state, dict) or not {"version", "parts"} <= state.keys():
            raise ValueError(
                "This is not what a net's state_dict returns. For a module's parameters, use "
                "load_params."
            )
        check_version(state["version"])
        with self._undone_if_refused():
            try:
                self._prepare_for(state)
                self._check_layout(state["layout"])
                with self._restored_on_error(self.state_dict(), self._restore):
                    self._restore(state)
            except RuntimeError as error:
                raise ValueError(f"The stored state does not fit this net. {error}") from error
            except (KeyError, json.JSONDecodeError) as error:
                raise ValueError(
                    f"The stored state is incomplete or damaged: {error!r}."
                ) from error
        return self

    def save_state(self, path: PathLike) -> None:
        """Write the training state to one file, replacing an earlier one only once it is whole."""
        write_state(self.state_dict(), path)

    def load_state(self, path: PathLike) -> Self:
        """Read a file from `save_state`, which runs no code. The net need not be fitted."""
        return self.load_state_dict(read_state(path))

    @staticmethod
    @contextmanager
    def _restored_on_error(backup: Any, restore: Callable[[Any], None]) -> Iterator[None]:
        try:
            yield
        except BaseException:
            restore(backup)
            raise

    def _prepare_for(self, state: dict[str, Any]) -> None:
        if not self.initialized_:
            self.initialize()

    def _part_names(self) -> list[str]:
        return [*self._modules, *self._criteria, *self._optimizers]

    def _part(self, name: str) -> Any:
        part = getattr(self, name + "_")
        # An empty module stands in for a part without state.
        return (
            getattr(part, "_orig_mod", part) if hasattr(part, "state_dict") else torch.nn.Module()
        )

    def _is_learnt(self, name: str) -> bool:
        is_fitted = name.endswith("_") and not name.startswith("_")
        return is_fitted and name not in MACHINERY and name[:-1] not in self._part_names()

    def _layout(self) -> dict[str, Any]:
        """Return what must be the same in a net that takes this state, beside shapes."""
        optimizers = (getattr(each, "inner", each) for each in self._all_optimizers())
        parts = map(self._part, self._modules)
        modules = [each for each in parts if isinstance(each, torch.nn.Module)]
        leaves = (m for each in modules for m in each.modules() if not list(m.children()))
        return {
            "parts": sorted(self._part_names()),
            "optimizers": [type(each).__name__ for each in optimizers],
            **{
                f"torch module {i}": type(each).__name__.removeprefix("Lazy")
                for i, each in enumerate(leaves)
            },
        }

    def _check_layout(self, stored: dict[str, Any]) -> None:
        ours = self._layout()
        for key in {**stored, **ours}:
            if stored.get(key) != ours.get(key):
                raise ValueError(
                    f"The stored state does not fit this net: as its {key} it has "
                    f"{stored.get(key)}, but this net has {ours.get(key)}."
                )

    def _restore(self, state: dict[str, Any]) -> None:
        for name in self._part_names():
            self._part(name).load_state_dict(from_plain(state["parts"][name]))
        attributes = from_plain(state["attributes"])
        self.__dict__.update({k: v for k, v in attributes.items() if self._is_learnt(k)})
        self.history_[:] = json.loads(state["history"])
        self._drawn_seed = state["seed"]
        if self._runtime is None:
            self.scaler_ = state["scaler"] and make_scaler(CPU, state["scaler"])
        elif self.scaler_ is not None and state["scaler"]:
            self.scaler_.load_state_dict(state["scaler"])
        known = [(name, each) for name, each in self.callbacks_ if name in state["callbacks"]]
        for name, callback in known:
            callbacks.restore(callback, state["callbacks"][name])
        # A state from the middle of a fit resumes that fit. Any other starts a new one, as
        # `partial_fit` would have: with new patience, but on the same schedule.
        self._carried = {
            name: state["callbacks"][name]
            for name, callback in known
            if state["in_fit"] or isinstance(callback, LRScheduler)
        }

    # Carrying state past `on_train_begin`

    def notify(self, method_name: str, **cb_kwargs: Any) -> None:
        """Call a hook on the net and on each callback."""
        super().notify(method_name, **cb_kwargs)
        if method_name == "on_train_begin":
            for name, callback in self.callbacks_:
                if name in self._carried:
                    callbacks.restore(callback, self._carried[name])

    def _callbacks_for(self, method_name: str) -> list[Any]:
        found = super()._callbacks_for(method_name)
        if method_name in ("on_epoch_end", "on_train_end"):
            return [(name, with_whole_files(callback)) for name, callback in found]
        if method_name != "on_train_begin":
            return found
        return [(n, _Rescheduling(n, cb) if isinstance(cb, LRScheduler) else cb) for n, cb in found]

    def _schedules(self) -> dict[str, Any]:
        """Return where each schedule stands. skorch would guess it from the number of epochs."""
        schedulers = [each for each in self.callbacks_ if isinstance(each[1], LRScheduler)]
        return {
            name: callbacks.state_of(each) or self._carried.get(name, {})
            for name, each in schedulers
        }

    @contextmanager
    def _new_training(self) -> Iterator[Runtime]:
        with super()._new_training() as runtime:
            try:
                yield runtime
            finally:
                self._carried = self._schedules()
                for _, callback in self.callbacks_:
                    if isinstance(callback, EMA):  # After an error, no one else would tell it.
                        callback.on_train_end(self)

    def _pack(self, state: dict[str, Any]) -> dict[str, Any]:
        if self._runtime is not None:
            state["_carried"] = self._schedules()
        return super()._pack(state)

    # skorch's files

    def save_params(
        self,
        f_params: Any = None,
        f_optimizer: Any = None,
        f_criterion: Any = None,
        f_history: Any = None,
        use_safetensors: bool = False,
        **kwargs: Any,
    ) -> None:
        """Save parameters as skorch does, replacing earlier files only once all are whole."""
        named = {"f_params": f_params, "f_optimizer": f_optimizer, "f_criterion": f_criterion}
        with ExitStack() as stack:
            files = {
                name: stack.enter_context(replacing(f)) if isinstance(f, str | os.PathLike) else f
                for name, f in {**named, "f_history": f_history, **kwargs}.items()
            }
            super().save_params(**files, use_safetensors=use_safetensors)

    def load_params(self, *args: Any, **kwargs: Any) -> None:
        """Load parameters as skorch does. If any file fails, the net stays as it was."""
        device, history = self.device, self.history_
        with self._undone_if_refused(), ExitStack() as self._undo_loading:
            self.device = device or "cpu"
            try:
                super().load_params(*args, **kwargs)
            except (json.JSONDecodeError, UnicodeDecodeError, EOFError) as error:
                raise ValueError(
                    f"One of the files is cut short, damaged, or not from save_params: {error!r}."
                ) from error
            self._undo_loading.pop_all()
        del self._undo_loading
        if device is None:
            self.device = None
        if self._runtime is None:
            self._placed_on = None
        if self.history_ is not history:
            self._forget_schedules()

    def _get_module(self, name: str, msg: str) -> Any:
        """Return what `save_params` and `load_params` take the state of."""
        is_ours = self.initialized_ and name[:-1] in self._part_names()
        part = self._stateful(name[:-1]) if is_ours else None
        part = super()._get_module(name, msg) if part is None else part
        if self._undo_loading is not None:
            backup = tree_map_only(torch.Tensor, _copied, part.state_dict())
            self._undo_loading.callback(part.load_state_dict, backup)
        return part

    def _stateful(self, name: str) -> Any:
        """Return what stands for a part in skorch's files, if that is not the part itself."""
        return None

    def _forget_schedules(self) -> None:
        """Leave it to skorch to place each schedule, after a change of history or optimizer."""
        self._carried = {}
        for _, callback in getattr(self, "callbacks_", ()) if self._runtime is None else ():
            if isinstance(callback, LRScheduler):
                callback.lr_scheduler_ = None


class _Rescheduling:
    """Keeps a schedule that is about to be restored from moving the learning rate as it starts."""

    def __init__(self, name: str, callback: LRScheduler) -> None:
        self.name, self.callback = name, callback

    def on_train_begin(self, net: Any, **kwargs: Any) -> None:
        groups = net.optimizer_.param_groups if net._carried.get(self.name) else []
        before = [{key: group[key] for key in group if key != "params"} for group in groups]
        self.callback.on_train_begin(net, **kwargs)
        for group, values in zip(groups, before, strict=True):
            for key, value in values.items():
                group[key] = value


def _copied(tensor: torch.Tensor) -> torch.Tensor:
    return tensor if torch.nn.parameter.is_lazy(tensor) else tensor.detach().to("cpu", copy=True)


def _as_list(value: Any) -> Any:
    if not hasattr(value, "tolist"):
        raise TypeError(f"The history holds a {type(value).__name__}, which JSON cannot store.")
    return value.tolist()
