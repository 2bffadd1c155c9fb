"""`StoredKerasModel`: what state files hold of a fitted Keras model."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import keras
import torch

from .. import _targets
from .._compat import keras as keras_compat
from .._data import leaves, tables
from .._data.inputs import SKLEARN_ATTRIBUTES, InputSpec
from .._keras import adapting, disk_weights, variables
from .._keras.model import FittedKerasModel
from .._keras.model_optimizers import held_by
from .._keras.object_graph import map_container, walk
from .._keras.optimizer import load_optimizer_state, optimizer_state
from .._utils.code_pickles import TrainingData
from .._utils.preserving import is_ordinary
from .._utils.seeding import seeded
from .._utils.types import Params
from .keras_model import adaptations as layer_adaptations
from .keras_model import (
    compilation,
    further_optimizers,
    layer_state,
    layer_values,
    safe_configs,
    serialization,
)
from .keras_model.params_file import ModuleParamsFile, ParamsFile
from .plain import from_plain
from .stored_model import StoredModel
from .versions import CONVERSIONS_VERSION, FURTHER_OPTIMIZERS_VERSION

NAMED_OBJECTS = keras.Layer | keras.Optimizer | keras.Loss | keras.Metric
#: The entries of a stored model that are not in the hashes which name checkpoints.
NOT_HASHED = ("paths", "loose", "further_optimizers")


class StoredKerasModel(StoredModel):
    """A view of a `FittedKerasModel`. `task` is what the estimator is for, such as "classifier"."""

    model: FittedKerasModel

    def __init__(
        self, model: FittedKerasModel, task: str, *, feature_names: Sequence[str], in_fit: bool
    ) -> None:
        super().__init__(model)
        self.task = task
        self.feature_names = feature_names
        self.in_fit = in_fit

    def part(self, name: str) -> Any:
        part = super().part(name)
        return variables.PositionalState(part) if isinstance(part, keras.Model) else part

    def part_in_files(self, name: str) -> Any:
        parts = self.model.parts.by_name()
        if name not in parts:
            return None
        if name == "module":
            return ModuleParamsFile(self.model, self.feature_names, in_fit=self.in_fit)
        return ParamsFile(parts[name]) if isinstance(parts[name], keras.Model) else self.part(name)

    def after_loading_params(self) -> None:
        self.model.is_new = False

    def layout(self) -> Params:
        kinds = layer_state.kinds(self.model.module)
        layers = {f"layer {index}": kind for index, kind in enumerate(kinds)}
        return {"task": self.task, **layers, **super().layout()}

    def further_state(self) -> Params:
        model = self.model
        module = model.module
        state = {
            "like": model.inputs.like,
            "columns": model.inputs.column_labels,
            "categories": model.inputs.categories,
            "frames": model.inputs.frames,
            "code_tables": model.inputs.code_tables,
            "boundaries": adapting.boundaries(module),
            "constants": layer_values.constants(module),
            "fixed": layer_values.fixed_digest(module),
            "loose": layer_values.loose_tensors(module),
            "is_new": model.is_new,
            "compiled": compilation.describe(module, model.overruled),
            "targets": _targets.to_plain(model.targets),
            "changes": layer_state.changes(module, model.initial_numbers),
            "optimizers": [
                optimizer_state(optimizer, module) for optimizer in self._other_optimizers()
            ],
        }
        adaptations = self.adaptations()
        if adaptations:
            state["adaptations"] = adaptations
        further = further_optimizers.states(module)
        if further:
            state["further_optimizers"] = further
            return {"keras": state, "needed_version": FURTHER_OPTIMIZERS_VERSION}
        if tables.has_conversions(model.inputs.categories):
            return {"keras": state, "needed_version": CONVERSIONS_VERSION}
        return {"keras": state}

    def adaptations(self) -> list[Params]:
        return layer_adaptations.describe(self.model.module)

    def adapt(self, adaptations: list[Params]) -> bool:
        if not adaptations:
            return False
        safe_configs.check(adaptations, objects={})
        module = self.model.module
        with seeded(0), keras.device("cpu"), disk_weights.writing_like(module):
            return bool(layer_adaptations.apply(module, adaptations))

    def has_same_layer_kinds(self, state: Params) -> bool:
        """Tell whether a training state is that of a model with the same kinds of layers."""
        stored_kinds = [kind for key, kind in state["layout"].items() if key.startswith("layer ")]
        return stored_kinds == layer_state.kinds(self.model.module)

    def check_task(self, state: Params) -> None:
        stored_task = state["layout"].get("task", "torch module")
        if stored_task != self.task:
            raise ValueError(
                f"The stored state is that of a {stored_task}, but this is a {self.task}."
            )

    def adopt_data(self, state: Params) -> Params:
        """Get ready to be built for the data that a training state has seen.

        Return what scikit-learn knew of those data, as attributes for the net.
        """
        stored = from_plain({**state["keras"], **state["attributes"]})
        self.model.inputs = InputSpec(
            like=stored["like"],
            column_labels=stored.get("columns"),
            categories=stored.get("categories"),
            frames=stored.get("frames", {}),
        )
        self.model.targets = _targets.from_plain(stored["targets"])
        self.model.targets.keep_on_next_bind()
        return {name: stored[name] for name in SKLEARN_ATTRIBUTES if name in stored}

    def load_further_state(self, state: Params) -> None:
        model = self.model
        module = model.module
        stored = state["keras"]
        model.is_new = stored.get("is_new", False)
        model.inputs = replace(model.inputs, code_tables=stored.get("code_tables"))
        adapting.set_boundaries(module, stored.get("boundaries", []))
        self._load_layer_values(stored)
        layer_state.apply_changes(module, stored["changes"])
        for optimizer, saved in zip(self._other_optimizers(), stored["optimizers"], strict=True):
            load_optimizer_state(optimizer, module, saved)
        further_optimizers.load_states(module, stored.get("further_optimizers", {}))

    def _load_layer_values(self, stored: Params) -> None:
        module = self.model.module
        if stored.get("fixed") not in (None, layer_values.fixed_digest(module)):
            raise ValueError(
                "The stored model had other constants in its graph or in a function's closure, as "
                "if they were random. Use the same random_state, or make them weights of a layer."
            )
        layer_values.set_constants(module, stored.get("constants", {}))
        if stored.get("loose"):
            variables.assign(layer_values.loose_tensors(module), stored["loose"], "model")

    def _other_optimizers(self) -> list[keras.Optimizer]:
        """Return the optimizers that are direct attributes of the model, less the compiled one."""
        module = self.model.module
        optimizers = [held.optimizer for held in held_by(module) if held.is_direct]
        return [optimizer for optimizer in optimizers if optimizer is not module.optimizer]

    def training_data(self, history: list[Params] | None) -> TrainingData:
        described = leaves([self.model.inputs.like, getattr(self.model.targets, "like", None)])
        row_shapes = tuple(array.shape[1:] for array in described)
        return replace(super().training_data(history), row_shapes=row_shapes)

    # The weights that a file may leave out

    def named_weights(self) -> dict[str, torch.Tensor]:
        named = super().named_weights()
        module = self.model.module
        # The state of a seed is no weight. A file keeps it, so that any `random_state` can load it.
        weight_ids = {id(variable) for variable in module.weights}
        for position, variable in enumerate(module.variables):
            if id(variable) in weight_ids and is_ordinary(variable.value):
                named[f"module/{position}"] = variable.value
        return named

    @contextmanager
    def preserved(self) -> Iterator[None]:
        # A build function may freeze the user's backbone, and this model's copy would follow that.
        flags = [(source.layer, source.layer.trainable) for source in self.model.sources]
        try:
            with super().preserved():
                yield
        finally:
            for layer, was_trainable in flags:
                if layer.trainable != was_trainable:
                    layer.trainable = was_trainable

    # What tells one fit from another

    def settings_of_parts(self) -> object:
        module = self.model.module
        changes = layer_state.changes(module, self.model.initial_numbers)
        # Until the user compiles the model, the net's parameters say it all.
        compiled = keras_compat.compile_arguments(module) if self.model.overruled else None
        return [super().settings_of_parts(), changes, compiled]

    def hashable(self, value: object) -> object:
        """Serialize a Keras object without its names and addresses, which differ in each run."""
        if not isinstance(value, NAMED_OBJECTS):
            return value
        nodes = walk([value, getattr(value, "optimizer", None)], code=False)
        named = [node.obj for node in nodes if isinstance(node.obj, NAMED_OBJECTS)]
        name_numbers = {obj.name: number for number, obj in enumerate(named)}
        address_numbers: dict[int, int] = {}

        def unnamed(item: object) -> object:
            if isinstance(item, str):
                return name_numbers.get(item, item)
            if type(item) is dict and item.get(serialization.TAG) == "model":
                item = {key: entry for key, entry in item.items() if key not in NOT_HASHED}
            if type(item) is dict and item.get("shared_object_id") is not None:
                number = address_numbers.setdefault(item["shared_object_id"], len(address_numbers))
                item = {**item, "shared_object_id": number}
            return map_container(unnamed, item)

        return unnamed(serialization.serialize(value))
