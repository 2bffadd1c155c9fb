"""Pickles and state files of a Keras net."""

from collections.abc import Iterator
from typing import Any

import keras
from skorch.callbacks import LRScheduler

from .. import _targets
from .._keras import offload, probe, settings, storage, variables
from .._keras.object_graph import map_container, walk
from .._keras.optimizer import KerasOptimizer, load_optimizer_state, optimizer_state
from .._random import seeded
from .._state.plain import from_plain, to_plain
from ..callbacks._bridge import KerasCallback
from .components import Components
from .reading import FEATURES


class Storing(Components):
    """Stores what the mixin cannot: a Keras model, and what the net knows of its data."""

    #: What the estimator is for, as a state file names it.
    _task = "net"

    # State files

    def state_dict(self) -> dict[str, Any]:
        """Return a copy of the training state, as numbers, strings, containers and CPU tensors."""
        offload.refuse(self.module, "saved or loaded")
        state, model = super().state_dict(), self.module_
        ours = {
            "like": self._like,
            "columns": self._column_labels,
            "targets": _targets.to_plain(self._targets),
            "changes": settings.changes(model, self._initial_numbers),
            "optimizers": [optimizer_state(each, model) for each in self._further_optimizers()],
        }
        return {**state, "keras": to_plain(ours)}

    def _prepare_for(self, state: dict[str, Any]) -> None:
        """Build the net anew for the data that the state has seen."""
        if (task := state["layout"].get("task", "torch module")) != self._task:
            raise ValueError(f"The stored state is that of a {task}, but this is a {self._task}.")
        if self._runtime is None:
            stored = from_plain({**state["keras"], **state["attributes"]})
            self._like, self._targets = stored["like"], _targets.from_plain(stored["targets"])
            self._targets.keep_on_next_bind()
            self._forget_features()
            self._column_labels = stored.get("columns")
            self.__dict__.update({name: stored[name] for name in FEATURES if name in stored})
            self.initialize()

    def _layout(self) -> dict[str, Any]:
        layers = {f"layer {i}": kind for i, kind in enumerate(settings.kinds(self.module_))}
        return {"task": self._task, **layers, **super()._layout()}

    def _part(self, name: str) -> Any:
        part = super()._part(name)
        return variables.PositionalState(part) if isinstance(part, keras.Model) else part

    def _restore(self, state: dict[str, Any]) -> None:
        super()._restore(state)
        model, stored = self.module_, state["keras"]
        settings.apply_changes(model, stored["changes"])
        for optimizer, saved in zip(self._further_optimizers(), stored["optimizers"], strict=True):
            load_optimizer_state(optimizer, model, saved)

    def _further_optimizers(self) -> list[Any]:
        model = self.module_
        return [each for each in storage.optimizers_of(model) if each is not model.optimizer]

    def _hashable(self, value: Any) -> Any:
        kinds = keras.Layer | keras.Optimizer | keras.Loss | keras.Metric
        if not isinstance(value, kinds):
            return value
        # Default names are numbered in order of creation, so they differ when a cell runs again.
        reached = (
            obj for _, obj, _ in walk([value, getattr(value, "optimizer", None)], code=False)
        )
        names = {
            obj.name: index for index, obj in enumerate(o for o in reached if isinstance(o, kinds))
        }

        addresses: dict[int, int] = {}

        def unnamed(item: Any) -> Any:
            if type(item) is dict and (address := item.get("shared_object_id")) is not None:
                item = {**item, "shared_object_id": addresses.setdefault(address, len(addresses))}
            return names.get(item, item) if isinstance(item, str) else map_container(unnamed, item)

        return unnamed(storage.freeze(value))

    def _stateful(self, name: str) -> Any:
        return self._part(name)

    # Pickles

    def _substitutes(self) -> Iterator[tuple[Any, Any]]:
        yield from super()._substitutes()
        for _, callback in getattr(self, "callbacks_", ()):
            if isinstance(callback, LRScheduler):
                yield callback.lr_scheduler_, None  # It is made anew when training begins.
            if isinstance(logger := getattr(callback, "callback", None), keras.callbacks.CSVLogger):
                yield from ((logger.csv_file, None), (logger.writer, None))
        if self.initialized_:
            yield self.module_, None  # As a Keras callback holds it during a fit.

    def _pack(self, state: dict[str, Any]) -> dict[str, Any]:
        offload.refuse(self.module, "pickled or copied")
        built = {}
        if self.initialized_:
            if self.optimizer_ is not None:  # Unless trimmed for prediction.
                self._follow_compile()
                self._follow_variables()
                state.update(_n_learnable=self._n_learnable, _outdated=self._outdated)
            model, optimizer = state.pop("module_"), self.optimizer_
            del state["optimizer_"], state["criterion_"]
            recipe = state.pop("_recipe")
            built = {
                "module_": storage.freeze_model(model, recipe, self._described_inputs()),
                "criterion_": None if model.loss is not None else self.criterion_,
                "optimizer_": _optimizer_remainder(optimizer),
                "_compiled_with": storage.freeze(state.pop("_compiled_with"), model),
                "_targets": _targets.to_plain(state.pop("_targets")),
                "_recipe": storage.freeze(recipe),
            }
            state["callbacks_"] = [
                (name, getattr(cb, "callback", cb)) for name, cb in self.callbacks_
            ]
        return {**super()._pack(storage.freeze(state)), "_built": built}

    def _unpack(self, state: dict[str, Any]) -> None:
        built = state.pop("_built")
        super()._unpack({"distribution": None, **storage.thaw(state)})
        if not built:
            return
        model = storage.thaw(built["module_"])
        self.__dict__.update(
            module_=model,
            _input_dtypes=probe.declared_dtypes(model),
            criterion_=built["criterion_"] if model.loss is None else model.loss,
            _compiled_with=storage.thaw(built["_compiled_with"], model),
            _targets=_targets.from_plain(built["_targets"]),
            _recipe=storage.thaw(built["_recipe"]),
            callbacks_=[
                (name, KerasCallback(cb) if isinstance(cb, keras.callbacks.Callback) else cb)
                for name, cb in self.callbacks_
            ],
        )
        self.optimizer_ = None
        if model.optimizer is not None:
            self.optimizer_ = KerasOptimizer(model)
            self.optimizer_.load_extras(built["optimizer_"] or {})
        elif built["optimizer_"] is not None and "optimizer" not in self._outdated:
            with seeded(0), keras.device("cpu"), self._current_init_context("optimizer"):
                self.initialize_optimizer()
            self.optimizer_.load_state_dict(built["optimizer_"])


def _optimizer_remainder(optimizer: Any) -> Any:
    """Return the state of an optimizer that the stored model does not hold."""
    if isinstance(optimizer, KerasOptimizer):
        return optimizer.extras()
    return None if optimizer is None else optimizer.state_dict()
